"""Measures a million registered clients, and a model of 11 million parameters. It needs Linux.

Usage: python experiments/benchmarks/scale.py

Each run is a whole call of `fedpriv.run` in a new process, with its usual evaluation, a run folder
and the report. docs/reference/benchmarks.md describes the runs.
"""

import json
import logging
import resource
import subprocess
import sys
import tempfile
import time
from typing import Any
from unittest import mock

from turns import Rows, print_rows

FEW, MANY, COHORT = 10_000, 1_000_000, 1_000
LARGE_COHORT = 200
SETTINGS = [(mode, sampler) for mode in ("central", "local") for sampler in ("fixed", "poisson")]


def population(clients: int, mode: str, sampler: str, rounds: int = 30) -> dict[str, Any]:
    size = {"clients_per_round": COHORT} if sampler == "fixed" else {"rate": COHORT / clients}
    privacy = {"mode": mode, "noise_multiplier": 1.0, "clip_norm": 0.5, "delta": 1e-7}
    return {
        "rounds": rounds,
        "data": {"name": "synthetic-classes", "clients": clients},
        "model": {"name": "mlp"},
        "sampling": {"name": sampler, **size},
        # The usual cap would turn clients away in the smaller population, and spare it work.
        "privacy": privacy | ({"max_participations": rounds} if mode == "local" else {}),
        "engine": {"backend": "local"},
    }


def large_model() -> dict[str, Any]:
    return {
        "rounds": 2,
        "data": {"name": "fashion-mnist-12k", "clients": 1000},
        "model": {"name": "mlp", "hidden": [3000, 2880]},
        "sampling": {"name": "fixed", "clients_per_round": LARGE_COHORT},
        "privacy": {"mode": "central", "noise_multiplier": 1.0, "clip_norm": 0.5},
        "engine": {"backend": "local"},
    }


def measure_here(experiment: dict[str, Any]) -> dict[str, float]:
    """A round's time is a mean, with the scores, prices and checkpoints between the rounds.

    It leaves out the first round, which warms caches up, and the last, which scores every client.
    """
    import fedpriv
    from fedpriv.watcher import Watcher

    ends: list[float] = []
    noting = mock.patch.object(Watcher, "round_ended", lambda *_: ends.append(time.perf_counter()))
    with tempfile.TemporaryDirectory() as folder, noting:
        started = time.perf_counter()
        summary = fedpriv.run(
            experiment, out=folder, overrides={"evaluation.baselines": False}
        ).summary
    if summary["status"] != "completed":
        sys.exit(f"The run ended as {summary['status']}.")
    return {
        "seconds": time.perf_counter() - started,
        "round_seconds": (ends[-2] - ends[0]) / max(len(ends) - 2, 1),
        "gigabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
        "parameters": summary["model"]["parameters"],
        "client_updates": summary["cost"]["client_updates"],
    }


def measure(experiment: dict[str, Any]) -> dict[str, float]:
    command = [sys.executable, __file__, json.dumps(experiment)]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    found = json.loads(output.splitlines()[-1])
    clients, mode = experiment["data"]["clients"], experiment["privacy"]["mode"]
    print(
        f"{clients:,} clients, {mode}, {experiment['sampling']['name']}: {found}", file=sys.stderr
    )
    return found


def rows() -> Rows:
    found = {}
    for mode, sampler in SETTINGS:
        few, many = (measure(population(clients, mode, sampler)) for clients in (FEW, MANY))
        ratio, name = many["round_seconds"] / few["round_seconds"], f"{mode} DP, {sampler} sampling"
        found[f"Round time of {MANY:,} clients over {FEW:,}, {name}"] = f"{ratio:.2f}"
        found[f"Peak memory, {MANY:,} clients, {name}"] = f"{many['gigabytes']:.2f} GB"
    large = measure(large_model())
    name = f"{LARGE_COHORT} clients a round, {large['parameters'] / 1e6:.1f} million parameters"
    return found | {f"Peak memory, {name}": f"{large['gigabytes']:.2f} GB"}


def main() -> None:
    if sys.argv[1:]:
        logging.disable()
        print(json.dumps(measure_here(json.loads(sys.argv[1]))))
        return
    print_rows(rows())


if __name__ == "__main__":
    main()
