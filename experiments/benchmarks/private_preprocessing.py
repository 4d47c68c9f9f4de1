"""Trains on raw heart disease and Adult files under record-level DP, undeclared and declared.

docs/guides/data.md has the command and the results.
"""

import argparse
import logging
import statistics
import tomllib
from pathlib import Path
from typing import Any

import fedpriv
from fedpriv.data.files import anchor_paths

EXPERIMENTS = Path(__file__).parents[1] / "real"
READING = ("path", "test_path", "names", "header", "label", "separator")
QUIET = {"every": 0, "per_client": False}
# The default settings train too little to show all that an encoding can do.
TUNED = {
    "heart-disease": {"learning_rate": 0.5, "steps": 2, "batch_size": 64},
    "adult": {"learning_rate": 2.0, "steps": 10, "batch_size": 256},
}
TRAINING = ("default", "tuned")


def data_of(name: str, folder: Path) -> dict[str, dict[str, Any]]:
    """Heart disease's label is mapped to two classes in both."""
    written = tomllib.loads((EXPERIMENTS / f"{name}.toml").read_text())["data"]
    anchor_paths(written, folder)
    raw = {key: written[key] for key in READING if key in written}
    raw |= {"clients": 10} if name == "adult" else {}
    label = written["columns"][written["label"]]
    mapped = {"columns": {written["label"]: label}} if name == "heart-disease" else {}
    return {"declared": raw | {"columns": written["columns"]}, "private": raw | mapped}


def accuracy(data: dict[str, Any], seed: int, epsilon: float, changes: dict[str, Any]) -> float:
    experiment = {
        "seed": seed,
        "data": data,
        "privacy": {"mode": "local", "unit": "record", "epsilon": epsilon, "randomness": "seeded"},
        "evaluation": QUIET,
        "engine": {"backend": "local"},
    }
    return 100 * float(fedpriv.run(experiment, overrides=changes).summary["utility"]["accuracy"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds heart-disease/ and adult/")
    parser.add_argument("name", choices=TUNED)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epsilon", type=float, default=3.0)
    parser.add_argument("--training", choices=TRAINING, nargs="+", default=TRAINING)
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    tables = data_of(given.name, given.folder.resolve())
    for training in given.training:
        tuned = {"rounds": 20, "training": TUNED[given.name], "privacy.clip_norm": 1.0}
        changes = tuned if training == "tuned" else {}
        declared, private = (
            [accuracy(data, seed, given.epsilon, changes) for seed in range(given.seeds)]
            for data in tables.values()
        )
        # A seed gives both the same test rows, so their difference varies less than either.
        gaps = [one - other for one, other in zip(private, declared, strict=True)]
        print(
            f"{given.name}, {training} training: declared {statistics.mean(declared):.1f}, private "
            f"{statistics.mean(private):.1f}, difference {statistics.mean(gaps):+.1f} ± "
            f"{statistics.stdev(gaps) / len(gaps) ** 0.5:.1f} (standard error)",
            flush=True,
        )


if __name__ == "__main__":
    main()
