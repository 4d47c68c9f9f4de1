"""Sets the derived settings beside the best of a search, and measures them on whole data sets.

docs/guides/defaults.md has the command, the method and the results.
"""

import argparse
import logging
import math
import statistics
import tomllib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedpriv.data.files import anchor_paths
from fedpriv.experiment.reading import apply_overrides
from fedpriv.privacy.accountant import Accountant
from fedpriv.runs.runner import carry_out
from fedpriv.studies.cells import CellJob, Loaded
from fedpriv.watcher import Watcher

Changes = dict[str, Any]

REAL = Path(__file__).parents[1] / "real"
QUIET = {"evaluation": {"every": 0, "per_client": False}, "engine": {"backend": "local"}}
LOCAL, CENTRAL = ({"privacy": {"mode": mode, "unit": "record"}} for mode in ("local", "central"))
CLIENTS = {"privacy": {"mode": "central", "unit": "client"}, "sampling.rate": 0.25}
MLP = {"model": {"name": "mlp", "hidden": [32]}}
SMALL_IMAGES = {"data": {"name": "fashion-mnist-12k", "downscale": 2}}
BY_MARRIAGE = {"data.clients": None, "data.client_column": "marriage"}
RATE, CLIP = "training.learning_rate", "privacy.clip_norm"
MOMENTUM, AVERAGED = "strategy.server_momentum", "strategy.averaged_share"
FIRST_TUNING_SEED = 100


class Task(NamedTuple):
    # The file of experiments/real whose [data] it takes, if any
    data: str | None
    changes: Changes
    # A small test set needs more seeds, both to choose a setting and to score it.
    tuning_seeds: int = 1
    seeds: int = 3
    # Settings to try: anywhere in the range, and then near the best so far
    trials: tuple[int, int] = (6, 6)


SEARCHED = {
    "heart": Task("heart-disease", LOCAL, 6, 20, (10, 12)),
    "adult": Task("adult", CLIENTS),
    "parkinsons": Task("parkinsons", LOCAL, 2, 6, (10, 12)),
    "parkinsons-mlp": Task("parkinsons", CENTRAL | MLP | {"data.client_column": "sex"}),
    "fashion-mlp": Task(
        None, SMALL_IMAGES | CENTRAL | MLP | {"data.clients": 10, "data.rows_per_client": 400}
    ),
    "fashion-clients": Task(None, SMALL_IMAGES | CLIENTS),
}


def untuned_tasks(fashion: Path | None, cifar: Path | None) -> dict[str, Task]:
    tasks = {
        "adult, 7 even sites": Task("adult", LOCAL | {"data.clients": 7}),
        "adult, by marriage": Task("adult", LOCAL | BY_MARRIAGE),
    }
    sets: dict[str, Changes] = {"fashion-mnist-12k": {"name": "fashion-mnist-12k"}}
    if fashion:
        sets["fashion-mnist"] = {"name": "fashion-mnist", "path": str(fashion)}
    if cifar:
        sets["cifar-10"] = {"path": str(cifar), "columns": {"label": {"categories": [*range(10)]}}}
    for name, data in sets.items():
        for features in ("normalised", "gradients", "scattering"):
            changes = CENTRAL | {"data": data | {"clients": 10, "features": features}}
            tasks[f"{name}, {features}"] = Task(None, changes)
    return tasks


class Bench:
    """One task. Its rows are read once for each seed."""

    def __init__(self, task: Task, folder: Path) -> None:
        content: dict[str, Any] = {}
        if task.data:
            content["data"] = tomllib.loads((REAL / f"{task.data}.toml").read_text())["data"]
            anchor_paths(content["data"], folder)
        self.task, self._content = task, apply_overrides(content, QUIET | task.changes)
        self._rows: dict[int, Loaded] = {}

    def _experiment(self, seed: int, changes: Changes) -> Any:
        content = apply_overrides(self._content, {"seed": seed, **changes})
        job = CellJob(content=content, folder=Path.cwd())
        if seed not in self._rows:
            self._rows[seed] = job.load_data()
        return job.experiment(self._rows[seed])

    def derived(self, epsilon: float) -> Changes:
        return dict(self._experiment(FIRST_TUNING_SEED, {"privacy.epsilon": epsilon}).derived)

    def scores(self, epsilon: float, changes: Changes, seeds: range) -> list[float]:
        """Returns the accuracy in percent, or minus the RMSE, so that more is better."""
        found = []
        for seed in seeds:
            experiment = self._experiment(seed, {"privacy.epsilon": epsilon, **changes})
            utility = carry_out(experiment, None, Watcher()).summary["utility"]
            if "accuracy" in utility:
                found.append(100 * (utility["accuracy"] or 0))
            else:
                found.append(-(utility.get("rmse") or math.inf))
        return found

    def forget_rows(self) -> None:
        self._rows.clear()


def drawn(start: Changes, generator: np.random.Generator, *, is_wide: bool) -> Changes:
    """Returns other settings: anywhere in the search's range, or near `start`."""
    trial, reach = dict(start), math.log(10 if is_wide else 2.5)
    for key in (RATE, CLIP):
        trial[key] = float(f"{start[key] * math.exp(generator.uniform(-reach, reach)):.2g}")
    if is_wide:
        trial["rounds"] = round(start["rounds"] * generator.choice([0.25, 0.5, 1, 2]))
        trial[MOMENTUM] = float(generator.choice([0, 0.5, 0.8, 0.9, 0.95]))
        trial[AVERAGED] = float(generator.choice([0.001, 0.25, 0.5]))
        if start["training.steps"] > 1:
            trial["training.steps"] = int(generator.choice([1, 2, 5, 10]))
    return trial


def tuned(bench: Bench, epsilon: float) -> Changes:
    """The derived settings are the first trial, so the search can only gain on its own seeds."""
    seeds = range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + bench.task.tuning_seeds)
    generator, first = np.random.default_rng(0), bench.derived(epsilon)
    best, most = first, statistics.fmean(bench.scores(epsilon, first, seeds))
    wide, near = bench.task.trials
    for is_wide in [True] * wide + [False] * near:
        trial = drawn(first if is_wide else best, generator, is_wide=is_wide)
        if (score := statistics.fmean(bench.scores(epsilon, trial, seeds))) > most:
            best, most = trial, score
    return best


def text_of(scores: list[float]) -> str:
    spread = f" ± {statistics.stdev(scores):.2f}" if len(scores) > 1 else ""
    return f"{abs(statistics.fmean(scores)):.2f}{spread}"


def compared(name: str, bench: Bench, epsilons: list[float]) -> Iterator[tuple[str, float]]:
    """Prints a row for each epsilon, and yields how far the derived settings fall short."""
    for epsilon in epsilons:
        best, seeds = tuned(bench, epsilon), range(bench.task.seeds)
        own, other = (bench.scores(epsilon, changes, seeds) for changes in ({}, best))
        gap, unit = statistics.fmean(other) - statistics.fmean(own), " points"
        if own[0] < 0:
            gap, unit = -100 * gap / statistics.fmean(other), "% of the RMSE"
        cells = (name, f"{epsilon:g}", text_of(own), text_of(other), f"{gap:.2f}{unit}", best)
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
        yield unit, gap


def reuse_prices() -> None:
    """A search asks the accountant the same questions again and again."""
    price = Accountant.epsilon

    @cache
    def known(counts: Any, adjacency: Any, rough: bool, delta: float) -> float:
        accountant = Accountant({}, adjacency, rough=rough)
        accountant._counts = dict(counts)
        return price(accountant, delta)

    def epsilon(self: Accountant, delta: float) -> float:
        return known(tuple(self._counts.items()), self._adjacency, self._rough, delta)

    Accountant.epsilon = epsilon  # type: ignore[method-assign]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="it holds a folder for each data set")
    parser.add_argument("--untuned", action="store_true", help="measure whole sets, at epsilon 3")
    parser.add_argument("--fashion", type=Path, help="the folder of Fashion-MNIST's idx files")
    parser.add_argument("--cifar", type=Path, help="CIFAR-10 as arrays or as a folder of images")
    parser.add_argument("--only", nargs="+", help="the names of some tasks")
    parser.add_argument("--epsilons", type=float, nargs="+", default=[1.0, 3.0, 8.0])
    parser.add_argument("--seeds", type=int, help="in place of each task's own number")
    parser.add_argument("--trials", type=int, nargs=2, help="likewise: wide ones, and near ones")
    arguments = parser.parse_args()
    logging.getLogger("fedpriv").setLevel(logging.ERROR)
    reuse_prices()
    gaps: dict[str, list[float]] = {}
    tasks = untuned_tasks(arguments.fashion, arguments.cifar) if arguments.untuned else SEARCHED
    for name, task in tasks.items():
        if arguments.only and name not in arguments.only:
            continue
        counts = {"seeds": arguments.seeds or task.seeds, "trials": arguments.trials or task.trials}
        bench = Bench(task._replace(**counts), arguments.folder.absolute())
        if not arguments.untuned:
            for unit, gap in compared(name, bench, arguments.epsilons):
                gaps.setdefault(unit, []).append(gap)
            continue
        scores = []
        for seed in range(bench.task.seeds):
            scores += bench.scores(3.0, {}, range(seed, seed + 1))
            bench.forget_rows()
        print(f"| {name} | {text_of(scores)} |", flush=True)
    for unit, found in gaps.items():
        print(
            f"Short by {statistics.median(found):.2f}{unit} in the median, {max(found):.2f} at most"
        )


if __name__ == "__main__":
    main()
