"""FedCEO beside DP-FedAvg on the authors' large network and full Fashion-MNIST.

It takes too long for a ready study. docs/concepts/reproductions.md has the command and the results.
"""

import argparse
import logging
import statistics
import tempfile
from pathlib import Path
from typing import Any

from torch import nn

import fedpriv
from fedpriv.data.images import named
from fedpriv.data.images.named import FILES

VALIDATION_ROWS = 10_000
TUNING_SEED, FRESH_SEEDS = 100, (0, 1, 2)


def large_convolutional_net() -> nn.Module:
    """The paper's LeNet-5 for one channel of 28 x 28: 845,000 weights."""
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(32, 64, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(1024, 512), nn.ReLU()),
        *(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)),
    )


# The authors' own randomizer, at their heaviest noise.
BASE = {
    "rounds": 40,
    "data": {"name": "fashion-mnist", "clients": 100, "features": "standardised"},
    "sampling": {"name": "fixed", "clients_per_round": 10},
    "model": {"name": large_convolutional_net},
    "training": {"batch_size": 32, "steps": 2},
    "privacy": {"mode": "local", "unit": "record", "noise_multiplier": 2.0, "clip_norm": 1.0},
    "evaluation": {"every": 0},
    "engine": {"backend": "local"},
}
FEDCEO = {"name": "fedceo", "interval": 5, "personalize": True}
CANDIDATES: dict[str, list[dict[str, Any]]] = {
    "DP-FedAvg": [
        {"training.learning_rate": rate}
        for rate in (0.18, 0.25, 0.3, 0.35, 0.42, 0.5, 0.6, 0.7, 1.0)
    ],
    "FedCEO": [
        {"training.learning_rate": rate, "strategy": FEDCEO | {"relative_threshold": share}}
        for share, rates in (
            (0.005, (0.35, 0.5)),
            (0.02, (0.25, 0.35, 0.5, 1.0)),
            (0.1, (0.25, 0.5, 1.0)),
        )
        for rate in rates
    ],
}


def write_splits(full_set: Path, validation: Path, test: Path) -> None:
    """Both folders train on the first 50,000 images. One is scored on the rest of them."""
    full = [named.read(full_set, name) for name in FILES]
    training = [values[:-VALIDATION_ROWS] for values in full[:2]]
    held_out = [values[-VALIDATION_ROWS:] for values in full[:2]]
    for folder, scored in ((validation, held_out), (test, full[2:])):
        folder.mkdir()
        for name, values in zip(FILES, training + scored, strict=True):
            (folder / name).write_bytes(named.encode(values))


def accuracy(changes: dict[str, Any], folder: Path, seed: int) -> float:
    run = fedpriv.run(BASE, overrides=changes | {"data.path": folder, "seed": seed})
    found = 100 * run.summary["utility"]["accuracy"]
    print(f"{folder.name}, seed {seed}: {found:.1f} with {changes}", flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the full Fashion-MNIST folder")
    logging.getLogger("fedpriv").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        validation, test = Path(scratch, "validation"), Path(scratch, "test")
        write_splits(parser.parse_args().data, validation, test)
        for name, candidates in CANDIDATES.items():
            best = max(candidates, key=lambda each: accuracy(each, validation, TUNING_SEED))
            found = [accuracy(best, test, seed) for seed in FRESH_SEEDS]
            print(f"{name}: {statistics.fmean(found):.1f} +- {statistics.stdev(found):.1f}")


if __name__ == "__main__":
    main()
