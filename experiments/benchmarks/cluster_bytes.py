"""Measures what a round costs a cluster's head, in CPU and bytes, and projects it to 100 nodes.

It starts a head and two workers in network namespaces, so it needs Linux, root and the `dev`
extra. The counts are the kernel's, at the head's link, with all of Ray's and TCP's overhead.
"""

import argparse
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import on_fedpriv
import psutil
import workload

from fedpriv.engine.aggregator import PartialSum, SumTree
from fedpriv.experiment.schema import load_experiment
from fedpriv.runs.preparation import prepare_site
from fedpriv.runs.runner import carry_out
from fedpriv.simulation import worker_pool
from fedpriv.simulation.placement import borders
from fedpriv.simulation.ray_backend import RayBackend
from fedpriv.simulation.transport import Backend, LocalBackend
from fedpriv.watcher import Watcher

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from clusters import ADDRESS, HEAD, LINK, Cluster

ROUNDS = 10
# Workers start and fetch the data in the first round, and caches warm up in the second.
WARM_ROUNDS = 2
WORKERS = 2
COHORTS = (workload.COHORT, 500)
CASES = {
    "MLP": ("MLP", {}),
    "CNN": ("CNN", {}),
    "MLP, local noise, failures": (
        "MLP",
        {"privacy.mode": "local", "sampling.dropout_rate": 0.1, "sampling.straggler_rate": 0.01},
    ),
}
# What the projection assumes
CORES_PER_NODE = 8
LINK_BYTES_PER_SECOND = 10e9 / 8
COHORT = 10_000
NODES = (1, 10, 100)
IDLE_SECONDS = 5


class Reading(NamedTuple):
    bytes_out: float
    bytes_in: float
    cpu_seconds: float
    seconds: float
    # The main thread's CPU time outside the transport, which no node adds to
    server_seconds: float


def reading(transport_seconds: float) -> Reading:
    link = psutil.net_io_counters(pernic=True)[LINK]
    times = time.process_time(), time.perf_counter(), time.thread_time() - transport_seconds
    return Reading(link.bytes_sent, link.bytes_recv, *times)


@dataclass(frozen=True)
class Measured:
    model_size: int
    chunk_size: int
    first_bytes_out: float
    # A round of the smaller cohort, in one process on one thread
    one_process_seconds: float
    # A median round on the cluster, for each of `COHORTS`
    bytes_out: list[float]
    bytes_in: list[float]
    head_seconds: list[float]
    # The same without what Ray's own threads use while the head only waits
    work_seconds: list[float]
    # The part of that which is the server's own
    server_seconds: list[float]

    @property
    def seconds_alone(self) -> float:
        return self.one_process_seconds * COHORT / COHORTS[0]

    def round_seconds(self, nodes: int) -> dict[str, float]:
        """Returns what a round of `COHORT` clients costs the workers, the link and the head."""
        chunks = math.ceil(COHORT / self.chunk_size)
        stretches = list(pairwise(borders(np.ones(chunks), [CORES_PER_NODE] * nodes)))
        turns = math.ceil(max(end - first for first, end in stretches) / CORES_PER_NODE)
        sums = sum(subtrees(first, end) for first, end in stretches)
        sent = (4 * nodes + 8 * sums) * self.model_size + COHORT * slope(self.bytes_out)
        each_client = slope(self.work_seconds)
        server = self.server_seconds[0] - COHORTS[0] * slope(self.server_seconds)
        # All else is held against the nodes, also what is done once for all of them.
        each_node = (self.work_seconds[0] - COHORTS[0] * each_client - server) / WORKERS
        return {
            "training": self.seconds_alone * turns / chunks,
            "the link": sent / LINK_BYTES_PER_SECOND,
            "the head": server + max(nodes, WORKERS) * each_node + COHORT * each_client,
        }


def slope(values: list[float]) -> float:
    """Returns what one more client adds, between the two measured cohorts."""
    return max(values[1] - values[0], 0) / (COHORTS[1] - COHORTS[0])


def subtrees(first: int, end: int) -> int:
    """Returns how many vectors a node sends back for that stretch of chunks."""
    tree = SumTree(first)
    for _ in range(first, end):
        tree.add(PartialSum(np.zeros(0)))
    return len(tree.subtrees)


class Lent(Backend):
    """Lets several runs use one backend, whose workers then start once, and times its sums."""

    name = "lent"

    def __init__(self, backend: Backend) -> None:
        self._backend, self.seconds = backend, 0.0

    def answer(self, *arguments: Any) -> Any:
        return self._backend.answer(*arguments)

    def summed(self, *arguments: Any) -> Any:
        start = time.thread_time()
        tally = self._backend.summed(*arguments)
        self.seconds += time.thread_time() - start
        return tally

    def close(self) -> None:
        pass


class Meter(Watcher):
    """Reads this process's CPU time, and its link's bytes, at the start and after each round."""

    def __init__(self, backend: Lent, idle_seconds: float) -> None:
        self._backend, self._idle_seconds = backend, idle_seconds
        self.readings = [reading(backend.seconds)]

    def round_ended(self, metrics: Mapping[str, Any]) -> None:
        self.readings.append(reading(self._backend.seconds))
        if metrics["round"] == ROUNDS:
            time.sleep(self._idle_seconds)
            self.readings.append(reading(self._backend.seconds))

    def median_round(self) -> list[float]:
        """Returns what `Measured` holds for each cohort, in its order."""
        steps = [Reading(*np.subtract(b, a)) for a, b in pairwise(self.readings)]
        idle = steps[-1].cpu_seconds / steps[-1].seconds
        # The last round also scores the model.
        rounds = [
            (*one[:3], one.cpu_seconds - idle * one.seconds, one.server_seconds)
            for one in steps[WARM_ROUNDS : ROUNDS - 1]
        ]
        return [statistics.median(values) for values in zip(*rounds, strict=True)]


def measure(case: str, data: Path, on_ray: Lent) -> Measured:
    """Runs on the head."""
    name, changes = CASES[case]
    content = on_fedpriv.experiment(workload.Task(name, ROUNDS, data))

    def metered(cohort: int, backend: Lent, idle_seconds: float) -> Meter:
        experiment = load_experiment(content, changes | {"sampling.clients_per_round": cohort})
        with mock.patch("fedpriv.runs.runner.backend_for", return_value=backend):
            carry_out(experiment, None, meter := Meter(backend, idle_seconds))
        return meter

    there = [metered(cohort, on_ray, IDLE_SECONDS) for cohort in COHORTS]
    here = metered(COHORTS[0], Lent(LocalBackend()), 0)
    experiment = load_experiment(content, changes)
    site, (start, first, *_) = prepare_site(experiment), there[0].readings
    return Measured(
        site.network.size,
        experiment.client_half(site).chunk_size,
        first.bytes_out - start.bytes_out,
        here.median_round()[2],
        *map(list, zip(*(meter.median_round() for meter in there), strict=True)),
    )


def report(results: Mapping[str, Measured]) -> None:
    print(f"Measured on {WORKERS} worker nodes, for {COHORTS[0]} / {COHORTS[1]} clients a round\n")
    print("| | Out until round 1 ends, MB | Out a round, MB | In a round, MB ", end="")
    print("| Head's CPU a round, ms | Less idling, ms | One process, ms |\n" + "|---" * 7 + "|")
    for case, one in results.items():
        cells = [
            f"{one.first_bytes_out / 1e6:.0f}",
            *(" / ".join(f"{n / 1e6:.2f}" for n in way) for way in (one.bytes_out, one.bytes_in)),
            *(
                f"{1e3 * few:.0f} / {1e3 * many:.0f} ({many / few:.2f})"
                for few, many in (one.head_seconds, one.work_seconds)
            ),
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
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--on-head", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    data = given.data.absolute()
    if given.on_head:
        pool = worker_pool.cluster(ADDRESS, [], workers=WORKERS, worker_bytes=1, warn=print)
        with closing(RayBackend(pool)) as backend:
            pool.start()
            results = {}
            for case in given.cases:
                results[case] = measure(case, data, Lent(backend))
                print(case, results[case], file=sys.stderr)
        report(results)
        return
    with tempfile.TemporaryDirectory() as folder, Cluster(folder, hidden=[data]) as cluster:
        cluster.up(WORKERS)
        script = (sys.executable, Path(__file__).absolute(), "--data", data, "--on-head")
        subprocess.run(
            cluster.on(HEAD, *script, "--cases", *given.cases, folder=folder), check=True
        )


if __name__ == "__main__":
    main()
