"""Prints the table of strategy by attack by observer that docs/guides/attacks.md holds."""

import logging
from typing import Any

import fedpriv
from fedpriv.report.text import metric_text

_EACH = {"view": "client_update"}
ON_IMAGES = [
    ("`membership`", "public", {"name": "membership"}),
    ("`inversion`", "server", {"name": "inversion", **_EACH}),
    ("`inversion`, imprint", "server", {"name": "inversion", "method": "imprint", **_EACH}),
    (
        "`inversion`, imprint",
        "server, from the sum",
        {"name": "inversion", "method": "imprint", "view": "aggregate", "bins": 1024},
    ),
    ("`active-membership`", "server", {"name": "active-membership"}),
    ("`property`", "server", {"name": "property", **_EACH}),
]
ON_RATINGS = [
    ("`rated-items`", observer, {"name": "rated-items", "view": view})
    for view, observer in {
        "client_update": "server",
        "first_server": "first server",
        "second_server": "second server",
        "both_servers": "both servers",
        "aggregate": "server, from the sum",
    }.items()
]
IMAGES = {
    "rounds": 100,
    "data": {"name": "fashion-mnist-12k", "clients": 200, "rows_per_client": 5, "downscale": 2},
    "model": {"name": "mlp", "hidden": [32]},
    "training": {"learning_rate": 0.5, "steps": 1},
    "sampling": {"rate": 0.25},
    "privacy": {"mode": "central", "epsilon": 8.0, "adjacency": "replace", "clip_norm": 1.0},
}
RUNS: dict[str, tuple[Any, dict[str, Any]]] = {
    "FedAvg, `central`": (IMAGES, {}),
    "FedAvg, `central`, secure sum": (
        IMAGES,
        {"privacy.secure_aggregation": True, "privacy.masks": "simulated"},
    ),
    "FedAvg, `distributed`": (IMAGES, {"privacy.mode": "distributed"}),
    "FedAvg, `local`": (IMAGES, {"privacy.mode": "local"}),
    "FedCEO, `central`": (IMAGES, {"strategy.name": "fedceo"}),
    "CafCor, `correlated`": (
        IMAGES,
        {"strategy": {"name": "cafcor", "malicious": 5}, "privacy.mode": "correlated"},
    ),
    "Private FedRep, `central`": (IMAGES, {"strategy.name": "private-fedrep"}),
}
RECOMMENDERS = {
    "Plain upload": {"strategy.layout": "plain"},
    "SecEmb": {},
    "SecEmb, `distributed`": {"privacy.mode": "distributed", "privacy.epsilon": 8.0},
}


def cell(found: dict[str, Any]) -> str:
    if found["value"] is None:
        return "n/a"
    text = metric_text(found["metric"], found["value"])
    if "share_recovered" in found:
        text = f"{found['share_recovered']:.0%}"
    return f"**{text}**" if found["verdict"] == "leakage found" else text


def print_table(attacks: list[Any], runs: dict[str, tuple[Any, dict[str, Any]]]) -> None:
    names = (f"{name}: {observer}" for name, observer, _ in attacks)
    print(f"| Run | {' | '.join(names)} |\n|{'---|' * (len(attacks) + 1)}")
    fixed: dict[str, Any] = {
        "attacks": [table for _, _, table in attacks],
        "engine.backend": "local",
    }
    fixed["evaluation.baselines"] = False
    controls = []
    for name, (experiment, changes) in runs.items():
        leakage = fedpriv.run(experiment, overrides=changes | fixed).summary["leakage"]
        controls = controls or [found.get("control", found) for found in leakage]
        print(f"| {name} | {' | '.join(map(cell, leakage))} |", flush=True)
    if attacks is ON_IMAGES:
        print(f"| The first row's controls | {' | '.join(map(cell, controls))} |")
    print()


def main() -> None:
    logging.getLogger("fedpriv").setLevel(logging.ERROR)
    print_table(ON_IMAGES, RUNS)
    short = {"rounds": 2}
    print_table(ON_RATINGS, {n: ("secemb", short | c) for n, c in RECOMMENDERS.items()})


if __name__ == "__main__":
    main()
