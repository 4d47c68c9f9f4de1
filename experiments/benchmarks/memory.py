"""Measures how a process's memory grows over 1,000 rounds, and over ten runs.

Usage: python experiments/benchmarks/memory.py [EXPERIMENT]

One experiment a process, since memory that another has freed would hide any growth.
"""

import gc
import logging
import sys
import tempfile
from pathlib import Path

import psutil

import fedpriv
from fedpriv.experiment.schema import load_experiment
from fedpriv.runs.folder import RunFolder
from fedpriv.runs.runner import carry_out
from fedpriv.watcher import Watcher

# The ready experiments, with cohorts small enough for a thousand rounds to take seconds.
SMALL = {
    "quickstart": {"sampling.rate": 0.05, "training.epochs": 1, "attacks": []},
    "fedceo": {"sampling.rate": 0.02, "training.steps": 1},
    "cafcor": {"data.clients": 12, "poisoning.clients": 1},
    "private-fedrep": {"data.clients": 500},
    "secemb": {"data.items": 200, "strategy.slots": 20, "sampling.clients_per_round": 4},
}
COMMON = {"evaluation.every": 50, "engine.backend": "local"}


def megabytes() -> float:
    gc.collect()
    return psutil.Process().memory_info().rss / 1e6


class Gauge(Watcher):
    def __init__(self) -> None:
        self.readings: list[float] = []

    def round_ended(self, metrics) -> None:
        if metrics["round"] in (200, 600, 1000):
            self.readings.append(megabytes())


def measure(name: str, folder: Path) -> None:
    changes, gauge, after_runs = SMALL[name] | COMMON, Gauge(), []
    for seed in range(10):
        fedpriv.run(name, overrides=changes | {"rounds": 5, "seed": seed}, out=folder / str(seed))
        after_runs.append(megabytes())
    carry_out(load_experiment(name, changes | {"rounds": 1000}), RunFolder(folder / "long"), gauge)
    print(name, "MB after rounds 200, 600, 1000:", *(f"{mb:.1f}" for mb in gauge.readings))
    print(name, "MB after each run:", *(f"{mb:.1f}" for mb in after_runs), flush=True)


if __name__ == "__main__":
    logging.disable()
    with tempfile.TemporaryDirectory() as folder:
        measure(sys.argv[1] if sys.argv[1:] else "quickstart", Path(folder))
