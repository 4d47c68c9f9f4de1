"""The workload through `fedpriv.run`, with the ledger and report on disk. The whole call counts."""

import tempfile
import time
from dataclasses import dataclass
from typing import Any

import workload
from workload import Outcome, Task

import fedpriv

VARIANTS: dict[str, dict[str, Any]] = {
    "": {},
    "auto": {"engine.backend": "auto"},
    "local": {"privacy.mode": "local"},
    # The sizes' standard deviation is then 1.4 times their mean.
    "unequal": {"data.partition": "quantity", "data.alpha": 0.5},
    "record": {"privacy.mode": "local", "privacy.unit": "record"},
}
VARIANTS |= {
    f"secure {name}".strip(): VARIANTS[name] | {"privacy.randomness": "secure"}
    for name in ("", "local", "record")
}


@dataclass(frozen=True)
class RunOutcome(Outcome):
    """`rate_in_rounds` leaves out what comes before the first round and after the last."""

    rate_in_rounds: float


def experiment(task: Task) -> dict[str, Any]:
    return {
        "rounds": task.rounds,
        "data": {"name": "fashion-mnist", "path": task.data, "clients": workload.CLIENTS},
        "model": {"name": workload.MODELS[task.workload]},
        "training": {"learning_rate": workload.LEARNING_RATE, "batch_size": workload.BATCH_SIZE},
        "sampling": {"name": "fixed", "clients_per_round": workload.COHORT},
        "privacy": {
            "mode": "central",
            "clip_norm": workload.CLIP_NORM,
            "noise_multiplier": workload.NOISE_MULTIPLIER,
        },
        "evaluation": {"every": 0, "per_client": False},
        "engine": {"backend": "local"},
    }


def measure(task: Task) -> Outcome:
    run = fedpriv.run  # Naming it imports the engine; no system is timed on its imports.
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        summary = run(experiment(task), out=folder, overrides=VARIANTS[task.variant]).summary
        seconds = time.perf_counter() - start
    updates, in_rounds = summary["cost"]["client_updates"], summary["cost"]["training_seconds"]
    return RunOutcome(updates / seconds, summary["utility"]["accuracy"], updates / in_rounds)


if __name__ == "__main__":
    workload.main(measure)
