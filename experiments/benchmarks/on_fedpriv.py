"""The workload through `fedpriv.run`, in one process, with the ledger and report on disk."""

import tempfile
import time

import workload
from workload import Outcome, Task

import fedpriv


def measure(task: Task) -> Outcome:
    experiment = {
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
    run = fedpriv.run  # Naming it imports the engine; no system is timed on its imports.
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        summary = run(experiment, out=folder).summary
        seconds = time.perf_counter() - start
    updates = summary["cost"]["client_updates"]
    return Outcome(
        rate=updates / summary["cost"]["training_seconds"],
        accuracy=summary["utility"]["accuracy"],
        whole_call_rate=updates / seconds,
    )


if __name__ == "__main__":
    workload.main(measure)
