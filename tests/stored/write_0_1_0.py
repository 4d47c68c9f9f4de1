"""Wrote the samples in `0.1.0/`. It runs under fedpriv 0.1.0 alone, from that version's clone.

It is kept to show how they were made. They must never be written again: secure noise differs each
time, and the tests are about what that version left on users' disks. Every row is made up.
"""

import json
import logging
import os
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import fedpriv
from fedpriv.experiment.schema import load_experiment
from fedpriv.models.repeatable import single_thread
from fedpriv.privacy.ledger import Ledger
from fedpriv.runs import training
from fedpriv.runs.keeper import Keeper

HOME = Path("/tmp/samples")
WEIGHTS = (40.0, 120.0)
TABLE = {
    "path": "visits.csv",
    "label": "outcome",
    "client_column": "hospital",
    "test_share": 0.25,
    "columns": {
        "weight": {"bounds": list(WEIGHTS)},
        "age": {"bounds": [18, 100]},
        "seen": {"type": "ignore"},
        "patient": {"type": "ignore"},
        "outcome": {"categories": ["healthy", "sick"]},
    },
}
USUAL = {"rounds": 6, "data": TABLE, "engine": {"backend": "local"}}
SECURE = {"privacy.randomness": "secure"}
PERSONS = {"data.person_column": "patient", "data.columns.patient": None}
DEALT = {"data.client_column": None, "data.columns.hospital": {"type": "ignore"}, "data.clients": 6}
RATINGS = {
    "data": {"name": "ratings", "path": "ratings.csv", "min_ratings": 5},
    "model": {"name": "matrix-factorisation"},
    "strategy": {"name": "secemb", "slots": 8},
}
PUBLIC = {
    "data": {"name": "fashion-mnist-12k", "clients": 8, "rows_per_client": 4, "downscale": 7},
}
USERS = {
    "data": {"name": "synthetic-regression", "clients": 12, "rows_per_client": 10, "dimensions": 5},
    "model.name": "subspace",
    "strategy.name": "private-fedrep",
    "sampling": {"name": "fixed", "clients_per_round": 4},
}
VIEWS = [
    {"name": "inversion", "method": "labels"},
    {"name": "membership", "references": 2},
]
TYPED = """\
rounds = 6

[data]
path = "visits.csv"
label = "outcome"
client_column = "hospital"

[data.columns]
age = { bounds = [18, 100] }
weight = { bounds = [40, 120] }
outcome = { categories = ["healthy", "sick"] }
patient = { type = "ignore" }
seen = { type = "ignore" }

[privacy]
mode = "central"
epsilon = 4
"""


def private(mode, **more):
    return {"privacy": {"mode": mode, "epsilon": 4.0, **more}}


NONE = {"privacy": {"mode": "none"}}
CORRELATED = private("correlated") | {"strategy": {"name": "cafcor", "rule": "mean"}}
ACROSS_ROUNDS = private("central", server_noise="square-root") | {"sampling.rate": 0.5}
ZERO_OUT_ADAPTIVE = private("central", clipping="adaptive", adjacency="zero-out")
CAPPED = private("local", max_participations=3) | {"sampling.rate": 0.7}
FINISHED = {
    "none": NONE | {"data.holdout": 0.2, "training.weight_decay": 0.1},
    "none-fitted": NONE | {"data": TABLE | {"columns": {"weight": {"bounds": list(WEIGHTS)}}}},
    "central": private("central") | {"sampling.rate": 0.5},
    "central-secure": private("central") | SECURE,
    "central-record": private("central", unit="record") | {"training.steps": 1} | SECURE,
    "central-adaptive": ZERO_OUT_ADAPTIVE,
    "central-dealt": private("central") | DEALT | SECURE,
    "central-public": private("central") | PUBLIC | SECURE,
    "local-balanced": private("local", unit="record") | {"training.class_weights": "balanced"},
    "local-dates": private("local", unit="record")
    | {"data.columns.seen": {"type": "date", "bounds": ["2020-01-01", "2021-01-01"]}}
    | SECURE,
    "local-person": private("local", unit="person") | PERSONS | {"data.holdout.rows": 0.2},
    "local-views": private("local") | {"rounds": 2, "attacks": VIEWS} | SECURE,
    "distributed": private("distributed") | SECURE,
    "correlated": CORRELATED,
    "ratings": RATINGS | private("distributed"),
}
KILLED = {
    "killed-none": NONE | {"data.holdout": 0.2},
    "killed-central-adaptive": ZERO_OUT_ADAPTIVE,
    "killed-central-across-rounds": ACROSS_ROUNDS,
    "killed-central-public": private("central") | PUBLIC | {"sampling.rate": 0.5},
    "killed-central-secure": private("central") | {"sampling.rate": 0.5} | SECURE,
    "killed-central-record": private("central", unit="record") | {"training.steps": 1},
    "killed-local-capped": CAPPED,
    "killed-local-balanced": private("local", unit="record")
    | {"training.class_weights": "balanced"},
    "killed-local-person-secure": private("local", unit="person") | PERSONS | SECURE,
    "killed-local-heads-secure": USERS | private("local", max_participations=3) | SECURE,
    "killed-distributed": private("distributed"),
    "killed-distributed-secure": private("distributed") | SECURE,
    "killed-correlated": CORRELATED,
    "killed-correlated-secure": CORRELATED | SECURE,
    "killed-ratings": RATINGS | private("distributed"),
}
FORGOTTEN = {
    "forgot-covered": ("central-secure", "covered"),
    "forgot-retrain": ("central", "retrain"),
    "forgot-estimate": ("none", "estimate"),
}
WITH_REPORT = ("none",)


def write_data():
    generator, rows = np.random.default_rng(0), 120
    patients = generator.integers(50, size=rows)
    age = generator.integers(20, 90, rows)
    outcome = np.where(age + generator.normal(0, 15, rows) > 65, "sick", "healthy")
    outcome[[3, 40, 77]] = ""
    # Only one date tells that the day comes first.
    days = np.where(np.arange(rows) == 10, 25, generator.integers(1, 13, rows))
    visits = {
        "hospital": generator.choice(["north", "east", "south", "west", "city", "coast"], rows),
        "patient": [f"p{number}" for number in patients],
        "age": age,
        # No two are the same, so a weight names its row.
        "weight": 50 + generator.permutation(rows) / 2,
        "seen": [f"{day:02}/{generator.integers(1, 13):02}/2020" for day in days],
        "outcome": outcome,
    }
    pd.DataFrame(visits).to_csv("visits.csv", index=False)
    ratings = [
        (user, item, generator.integers(1, 6))
        for user, count in enumerate([9, 3, 8, 10, 2, 7, 9, 8, 6, 10], start=1)
        for item in sorted(1 + generator.permutation(12)[:count])
    ]
    pd.DataFrame(ratings, columns=["user", "item", "rating"]).to_csv("ratings.csv", index=False)
    Path("typed.toml").write_text(TYPED)


def killed(work, *, after=("release", 4), saves_until=2):
    """Does the work in a child, which gets SIGKILL once its ledger has that entry."""
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        return
    append, save = Ledger.append, Keeper.save

    def append_or_die(ledger, *entry):
        append(ledger, *entry)
        if entry[:2] == after:
            os.kill(os.getpid(), signal.SIGKILL)

    def save_if_due(keeper):
        # A seeded run saves by the clock, and these runs take less than a second.
        if keeper._is_secure or keeper._training.federation.round <= saves_until:
            save(keeper)

    training._SECONDS_BETWEEN_CHECKPOINTS = 0
    Ledger.append, Keeper.save = append_or_die, save_if_due
    try:
        work()
    except Exception:
        logging.getLogger("samples").critical("It failed.", exc_info=True)
    os._exit(0)


def rows_in(folder):
    """Returns which rows the run tests on, holds out and trains on, in terms of its file."""
    population = load_experiment(folder / "experiment.toml").population
    data = population.data
    if population.source.task == "ratings":
        items = data.preprocessing["items"]
        names = np.array([f"{o}:{items[i]}" for o, i in zip(data.owners, data.inputs, strict=True)])
    elif getattr(population.source, "label", None):
        low, high = WEIGHTS
        weights = np.round(low + (data.inputs[:, -1] + 1) * (high - low) / 2, 2)
        line_of = {w: line for line, w in enumerate(pd.read_csv("visits.csv")["weight"], start=2)}
        names = np.array([line_of[float(weight)] for weight in weights])
    else:
        return {"sha256": data.sha256}
    part = population.partition
    return {
        "sha256": data.sha256,
        "test": sorted(names[data.test_rows].tolist()),
        "held_out": sorted(names[population.held_out.rows].tolist()),
        "training": [names[part.rows_of(client)].tolist() for client in range(len(part))],
    }


def expected_of(folder):
    run = fedpriv.load(folder)
    expected = {"privacy": run.summary["privacy"], "rows": rows_in(folder)}
    file = {"table": "visits.csv", "ratings": "ratings.csv"}.get(run.summary["data"]["name"])
    if file:
        expected["predictions"] = run.predict(file).iloc[:8, -1].round(6).tolist()
    return expected


def write_run(name, changes):
    tables = {key: value for key, value in changes.items() if "." not in key}
    dotted = {key: value for key, value in changes.items() if "." in key}
    fedpriv.run(USUAL | tables, overrides=dotted, out=name)


def write_runs():
    for name, changes in FINISHED.items():
        write_run(name, changes)
    for name, changes in KILLED.items():
        killed(partial(write_run, name, changes))
    killed(partial(fedpriv.run, "typed.toml", out="killed-typed"))
    for name, (origin, mode) in FORGOTTEN.items():
        fedpriv.forget(origin, 1, mode=mode, out=name)
    names = [*FINISHED, *KILLED, "killed-typed", *FORGOTTEN]
    expected = {name: expected_of(Path(name)) for name in names}
    for name in ("none", "central", "local-person", "forgot-retrain"):
        found = fedpriv.attack(name, [{"name": "membership", "method": "loss"}])
        expected[name]["membership_by_loss"] = found.summary["leakage"][0]["value"]
    retrained = fedpriv.forget("none", 1, mode="retrain")
    expected["none"]["utility_without_client_1"] = retrained.summary["utility"]
    lines = (f"{json.dumps(name)}: {json.dumps(found)}" for name, found in expected.items())
    Path("expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for name in set(names) - set(WITH_REPORT):
        Path(name, "report.html").unlink(missing_ok=True)


def write_study():
    Path("study.toml").write_text(
        'base = "typed.toml"\nseeds = [0, 1]\n\n[[variants]]\nname = "central"\n\n'
        '[[variants]]\nname = "local"\nset = { "privacy.mode" = "local" }\n'
    )
    fedpriv.compare("study.toml", out="study")
    for path in Path("study").rglob("*"):
        if path.suffix in (".html", ".png", ".svg", ".pdf"):
            path.unlink()


def write_flower():
    from flower_apps import served, shifting_client, zeros
    from flwr.serverapp.strategy import FedAvg

    from fedpriv.flower import LocalDpMod, PrivateStrategy

    mod = LocalDpMod(clip_norm=0.5, rounds=3, noise_multiplier=2.0, ledger="mod-ledger")
    stock = FedAvg(fraction_evaluate=0)
    served(lambda grid: stock.start(grid, zeros(8), 2), shifting_client(lambda *_: 0.1, [mod]), 2)
    for name, seed in (("seeded", 0), ("secure", None)):
        privacy = {"mode": "central", "epsilon": 4.0, "clip_norm": 0.5}
        ledger = f"private-strategy/{name}.jsonl"
        ours = PrivateStrategy(num_nodes=3, privacy=privacy, ledger=ledger, seed=seed)
        start = partial(ours.start, initial_arrays=zeros(8), num_rounds=3)
        served(start, shifting_client(lambda *_: 0.1), 3)


def write_deployments():
    """Their keys protect nothing. What only the daemons and containers read is left out."""
    import deployments

    data = TABLE | {"clients": 3, "columns": TABLE["columns"] | {"hospital": {"type": "ignore"}}}
    del data["client_column"]
    momentum = {"name": "cafcor", "rule": "mean", "momentum": 0.5}
    for name, tables in {
        "deployment-finished": private("central"),
        "deployment-central": private("central"),
        "deployment-local": private("local") | {"strategy": momentum},
        "deployment-distributed": private("distributed"),
    }.items():
        folder = deployments.write(HOME / name, {"rounds": 4, "data": data, **tables})
        if name == "deployment-finished":
            deployments.DirectLink(folder).run()
        else:
            killed(lambda folder=folder: deployments.DirectLink(folder).run(), after=("release", 2))
        for path in folder.iterdir():
            if path.name in ("image", "proxy", "superlink"):
                shutil.rmtree(path)
            elif path.is_file():
                path.unlink()
        for path in list(folder.rglob("*")):
            if path.suffix in (".html", ".pem", ".crt", ".secret") or path.name == "node.key":
                path.unlink()


if __name__ == "__main__":
    assert fedpriv.__version__ == "0.1.0"
    sys.path.append(str(Path(fedpriv.__file__).parents[1] / "tests"))
    logging.disable(logging.ERROR)
    HOME.mkdir()
    os.chdir(HOME)
    write_data()
    # A forked child would hang in the parent's pool of threads.
    with single_thread():
        write_runs()
        write_deployments()
    write_study()
    write_flower()
