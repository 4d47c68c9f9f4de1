"""Private FedRep beside its baselines: the linear form, or with --data the neural form.

docs/private-fedrep.md has the commands, the method and the results.
"""

import argparse
import logging
import statistics
import tempfile
from pathlib import Path
from typing import Any

import tuning

import fedpriv

EPSILONS = (1, 2, 4, 8)
LINEAR = {
    "Private FedRep": {},
    "The same, `distributed`": {"privacy.mode": "distributed", "privacy.adjacency": "replace"},
    "The same, `local`": {"privacy.mode": "local"},
    "The same, 2,000 users": {"data.clients": 2000},
    "Priv-AltMin": {"strategy.name": "priv-altmin", "rounds": 1},
}
LINEAR_WITHOUT_NOISE = {
    "FedRep without privacy": {"privacy": {"mode": "none"}},
    "Local only": {"strategy.name": "local-only"},
}
IMAGES = {
    "rounds": 40,
    "data": {
        "name": "fashion-mnist",
        "clients": 2000,
        "rows_per_client": 10,
        "partition": "shards",
        "shards_per_client": 5,
        "features": "normalised",
        "downscale": 2,
    },
    "model": {"name": "mlp", "hidden": [16], "activation": "tanh"},
    "privacy": {"mode": "central", "adjacency": "replace", "delta": 1e-5, "clip_norm": 1.0},
}
FINE_TUNED = {"training.steps": 1, "training.learning_rate": 1.0, "evaluation.fine_tune": True}
NEURAL = {
    "Private FedRep": {"strategy.name": "private-fedrep"},
    "DP-FedAvg, fine-tuned": FINE_TUNED,
}
RATES, RIDGES = (0.3, 1.0, 3.0), (0.3, 3.0)


def median_error(changes: dict[str, Any]) -> str:
    fixed = {"evaluation.every": 0, "engine.backend": "local"}
    runs = (
        fedpriv.run("private-fedrep", overrides=changes | fixed | {"seed": seed})
        for seed in tuning.FRESH_SEEDS
    )
    return f"{statistics.median(run.summary['utility']['mse'] for run in runs):.2g}"


def linear_study() -> None:
    logging.getLogger("fedpriv").setLevel(logging.ERROR)
    for name, changes in LINEAR.items():
        cells = [median_error(changes | {"privacy.epsilon": epsilon}) for epsilon in EPSILONS]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    for name, changes in LINEAR_WITHOUT_NOISE.items():
        print(f"| {name} | {median_error(changes)} |", flush=True)


def neural_study(splits: tuning.Splits) -> None:
    for relabel in (True, False):
        for name, changes in NEURAL.items():
            cells = []
            for epsilon in (8, 1):
                setting = changes | {"data.relabel": relabel, "privacy.epsilon": epsilon}
                candidates = [
                    setting | {"strategy.server_learning_rate": rate, "training.ridge": ridge}
                    for rate in RATES
                    for ridge in RIDGES
                ]
                best = tuning.tuned(IMAGES, candidates, splits)
                cells.append(tuning.test_accuracy(IMAGES, best, splits))
            print(f"| relabel {relabel} | {name} | {' | '.join(cells)} |", flush=True)
    alone = {"strategy.name": "local-only", "privacy": {"mode": "none"}}
    candidates = [alone | {"training.ridge": ridge} for ridge in (0.1, 0.3, 1, 3, 10, 30)]
    best = tuning.tuned(IMAGES, candidates, splits)
    print(f"| Local only | {tuning.test_accuracy(IMAGES, best, splits)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the full Fashion-MNIST folder")
    if (folder := parser.parse_args().data) is None:
        linear_study()
        return
    with tempfile.TemporaryDirectory() as scratch:
        neural_study(tuning.make_splits(folder, Path(scratch)))


if __name__ == "__main__":
    main()
