"""Counts the bytes that a round sends over a cluster's links, and projects them to 100 nodes.

It starts a head and two workers in network namespaces, so it needs Linux, root and the `dev`
extra. The counts are the kernel's, at the head's link, with all of Ray's and TCP's overhead.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import on_fedpriv
import psutil
import workload

from fedpriv.experiment.schema import load_experiment
from fedpriv.runs.preparation import prepare_site
from fedpriv.runs.runner import carry_out
from fedpriv.watcher import Watcher

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from clusters import ADDRESS, HEAD, LINK, Cluster

ROUNDS = 8
# Workers start and fetch the data in the first round, and caches warm up in the second.
WARM_ROUNDS = 2
WORKERS = 2
COHORTS = (workload.COHORT, 500)
CASES = {
    "MLP": ("MLP", {}),
    "CNN": ("CNN", {}),
    # An update that may come late cannot be summed where it was trained.
    "MLP, each update": ("MLP", {"privacy.mode": "local", "sampling.straggler_rate": 0.01}),
}
# What the projection assumes
CORES_PER_NODE = 8
LINK_BYTES_PER_SECOND = 10e9 / 8
COHORT = 10_000
NODES = (1, 10, 100)


@dataclass(frozen=True)
class Measured:
    model_bytes: int
    chunk_size: int
    first_bytes_out: float
    # A round of the smaller cohort, in one process
    one_process_seconds: float
    # A mean round on the cluster, for each of `COHORTS`
    bytes_out: list[float]
    bytes_in: list[float]
    head_seconds: list[float]

    @property
    def seconds_alone(self) -> float:
        return self.one_process_seconds * COHORT / COHORTS[0]

    def round_seconds(self, nodes: int) -> dict[str, float]:
        """Returns what a round of `COHORT` clients costs the workers, the link and the head."""
        chunks = math.ceil(COHORT / self.chunk_size)
        turns = math.ceil(chunks / (nodes * CORES_PER_NODE))
        sent = nodes * self.model_bytes + extended(self.bytes_out) + extended(self.bytes_in)
        return {
            "training": self.seconds_alone * turns / chunks,
            "the link": sent / LINK_BYTES_PER_SECOND,
            "the head": extended(self.head_seconds),
        }


def extended(values: list[float]) -> float:
    """Follows the line through the two measured cohorts to `COHORT`."""
    slope = max(values[1] - values[0], 0) / (COHORTS[1] - COHORTS[0])
    return values[1] + slope * (COHORT - COHORTS[1])


class Meter(Watcher):
    """Reads this process's CPU time, and its link's bytes, at the start and after each round."""

    def __init__(self) -> None:
        self.readings: list[tuple[float, float, float]] = []
        self._read()

    def round_ended(self, metrics: Mapping[str, Any]) -> None:
        self._read()

    def mean_round(self) -> list[float]:
        # The last round also scores the model.
        first, last = self.readings[WARM_ROUNDS], self.readings[ROUNDS - 1]
        return [(b - a) / (ROUNDS - 1 - WARM_ROUNDS) for a, b in zip(first, last, strict=True)]

    def _read(self) -> None:
        link = psutil.net_io_counters(pernic=True)[LINK]
        self.readings.append((link.bytes_sent, link.bytes_recv, time.process_time()))


def measure(case: str, data: Path) -> Measured:
    """Runs on the head."""
    name, changes = CASES[case]
    content = on_fedpriv.experiment(workload.Task(name, ROUNDS, data))

    def metered(cohort: int, engine: dict[str, str]) -> Meter:
        sampling = {"sampling.clients_per_round": cohort}
        experiment, meter = load_experiment(content, changes | engine | sampling), Meter()
        carry_out(experiment, None, meter)
        return meter

    there = [metered(n, {"engine.backend": "ray", "engine.address": ADDRESS}) for n in COHORTS]
    here = metered(COHORTS[0], {"engine.backend": "local"})
    experiment = load_experiment(content, changes)
    site, (start, first, *_) = prepare_site(experiment), there[0].readings
    return Measured(
        4 * site.network.size,
        experiment.client_half(site).chunk_size,
        first[0] - start[0],
        here.mean_round()[2],
        *map(list, zip(*(meter.mean_round() for meter in there), strict=True)),
    )


def report(results: Mapping[str, Measured]) -> None:
    print(f"Measured on {WORKERS} worker nodes, for {COHORTS[0]} / {COHORTS[1]} clients a round\n")
    print("| | Out until round 1 ends, MB | Out a round, MB | In a round, MB ", end="")
    print("| Head's CPU a round, ms | One process, ms |\n|---|---|---|---|---|---|")
    for case, one in results.items():
        cells = [
            f"{one.first_bytes_out / 1e6:.0f}",
            *(" / ".join(f"{n / 1e6:.2f}" for n in way) for way in (one.bytes_out, one.bytes_in)),
            " / ".join(f"{1e3 * seconds:.0f}" for seconds in one.head_seconds),
            f"{1e3 * one.one_process_seconds:.0f}",
        ]
        print(f"| {case} | {' | '.join(cells)} |")
    print(
        f"\nA projection, not a measurement: {COHORT:,} clients a round, {CORES_PER_NODE} cores a "
        f"node, {8 * LINK_BYTES_PER_SECOND / 1e9:.0f} Gbit/s at the head. Times one process:\n"
    )
    print(f"| Nodes | {' | '.join(map(str, NODES))} | Link a round, MB | Largest cost |")
    print("|---" * (len(NODES) + 3) + "|")
    for case, one in results.items():
        alone, costs = one.seconds_alone, [one.round_seconds(nodes) for nodes in NODES]
        # The three costs overlap not at all, or fully.
        cells = [f"{alone / sum(c.values()):.1f} to {alone / max(c.values()):.1f}" for c in costs]
        last = costs[-1]
        cells += [f"{last['the link'] * LINK_BYTES_PER_SECOND / 1e6:.0f}", max(last, key=last.get)]
        print(f"| {case} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of Fashion-MNIST")
    parser.add_argument("--on-head", choices=CASES, help=argparse.SUPPRESS)
    given = parser.parse_args()
    data = given.data.absolute()
    if given.on_head:
        print(json.dumps(vars(measure(given.on_head, data))))
        return
    results = {}
    with tempfile.TemporaryDirectory() as folder, Cluster(folder, hidden=[data]) as cluster:
        cluster.up(WORKERS)
        for case in CASES:
            script = (sys.executable, Path(__file__).absolute(), "--data", data, "--on-head", case)
            printed = subprocess.check_output(cluster.on(HEAD, *script, folder=folder))
            results[case] = Measured(**json.loads(printed.splitlines()[-1]))
    report(results)


if __name__ == "__main__":
    main()
