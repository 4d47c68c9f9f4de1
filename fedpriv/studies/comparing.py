"""Carries out a study: checks it, tunes each arm, measures it under every seed, and reports."""

import os
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from fedpriv.errors import InputError
from fedpriv.experiment.reading import Source
from fedpriv.studies.arms import Arm, arms_of
from fedpriv.studies.cell_logs import CellLogs
from fedpriv.studies.cells import estimate_seconds
from fedpriv.studies.comparison import Comparison
from fedpriv.studies.pool import Pool
from fedpriv.studies.reading import Study, read_study
from fedpriv.studies.schedule import Cell, Schedule
from fedpriv.studies.scores import ArmResult, merit, score
from fedpriv.studies.store import Store

# A process's first run also loads libraries, which would be counted for every run like it.
_RUNS_THAT_REPAY_A_WARM_UP = 10


class StudyWatcher:
    """Shows nothing. The command line's subclass shows progress."""

    def planned(self, *, runs: int, reused: int, seconds: float, workers: int) -> None:
        pass

    def cell_ended(self, label: str, error: str | None) -> None:
        pass


def compare(
    study: Source,
    *,
    out: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Comparison:
    """Runs a ready study's name, a TOML file's path, or a dict with the same tables.

    `out` is the study's folder; with None nothing is written. Runs that it already holds are not
    made again. `overrides` maps dotted keys of the study, or else of its base, to new values, and
    None removes a key. Bad input raises InputError before the first run. A run that fails leaves
    a gap.
    """
    return carry_out_study(read_study(study, overrides), Store(out), StudyWatcher())


def carry_out_study(study: Study, store: Store, watcher: StudyWatcher) -> Comparison:
    arms = arms_of(study)
    schedule = Schedule(study, arms)
    _refuse_misfit_limits(study, schedule.task)
    comparer = _Comparer(study, arms, schedule, store, watcher)
    with store.opened():
        results = comparer.results()
        comparison = Comparison(study, results, schedule.task, tests_differ=schedule.tests_differ)
        if store.path:
            comparison._write(store)
    return comparison


class _Comparer:
    def __init__(
        self, study: Study, arms: list[Arm], schedule: Schedule, store: Store, watcher: StudyWatcher
    ) -> None:
        self._settings = study.settings
        self._arms = arms
        self._schedule = schedule
        self._store = store
        self._watcher = watcher
        self._pool = Pool(study, schedule.code)
        self._logs = CellLogs(study)
        self._pairs = [(arm, seed) for arm in arms for seed in study.settings.seeds]

    def results(self) -> list[ArmResult]:
        with self._pool:
            self._plan()
            tuning, pairs = self._schedule.tuning_cells, self._pairs
            self._run(((arm, c) for arm, seed in pairs for c in tuning(arm, seed)), tunes=True)
            self._run(((arm, self._final(arm, seed)) for arm, seed in pairs), tunes=False)
        return list(map(self._result, self._arms))

    def _plan(self) -> None:
        """Sizes the pool, and tells what is left to do and how long it may take."""
        cells: dict[str, tuple[Arm, bool]] = {}
        for arm, seed in self._pairs:
            cells |= {key: (arm, False) for key, _ in self._schedule.tuning_cells(arm, seed)}
            cells[self._final(arm, seed)[0]] = arm, True
        left = [cells[key] for key in cells if not self._store.get(key)]
        # What is swept may change the cost, so a variant is timed halfway along its arms.
        waiting = defaultdict(list)
        for arm, _ in left:
            waiting[arm.variant].append(arm)
        seed = self._settings.seeds[0]
        jobs = {name: self._final(arms[len(arms) // 2], seed)[1] for name, arms in waiting.items()}
        if len(left) > _RUNS_THAT_REPAY_A_WARM_UP:
            estimate_seconds(next(iter(jobs.values())))
        guesses = {variant: estimate_seconds(job) for variant, job in jobs.items()}
        seconds = sum(guesses[arm.variant][is_final] for arm, is_final in left)
        on_cpu = all(s["engine"]["device"] == "cpu" for s in self._schedule.settings.values())
        workers = self._pool.size_for(runs=len(left), seconds=seconds, on_cpu=on_cpu)
        reused = len(cells) - len(left)
        self._watcher.planned(
            runs=len(left), reused=reused, seconds=seconds / workers, workers=workers
        )

    def _run(self, cells: Iterable[tuple[Arm, Cell]], *, tunes: bool) -> None:
        left = {key: (arm, job) for arm, (key, job) in cells if not self._store.get(key)}
        for key, outcome in self._pool.run({key: job for key, (_, job) in left.items()}):
            self._store.put(key, outcome)
            arm, job = left[key]
            self._logs.add(arm.label, job, outcome, tunes=tunes)
            self._watcher.cell_ended(
                f"{arm.label}, seed {job.content['seed']}", outcome.get("error")
            )

    def _choice(self, arm: Arm, seed: int) -> int:
        """The candidate that scored best on validation data. One that failed scores worst."""
        outcomes = (self._store.get(key) or {} for key, _ in self._schedule.tuning_cells(arm, seed))
        scores = [score(found["summary"]) if "summary" in found else None for found in outcomes]
        merits = [merit(value, self._schedule.task) for value in scores]
        return merits.index(max(merits)) if merits else 0

    def _final(self, arm: Arm, seed: int) -> Cell:
        return self._schedule.final_cell(arm, self._choice(arm, seed), seed)

    def _result(self, arm: Arm) -> ArmResult:
        summaries, errors, seeds = {}, {}, self._settings.seeds
        for seed in seeds:
            cells = (self._final(arm, seed), *self._schedule.tuning_cells(arm, seed))
            final, *trials = (self._store.get(key) or {} for key, _ in cells)
            if "summary" in final:
                summaries[seed] = final["summary"]
            # A lost trial shrinks the arm's tuning budget, so it is a gap too.
            if failed := [found["error"] for found in (final, *trials) if "error" in found]:
                errors[seed] = failed[0]
        place = statistics.mode(self._choice(arm, seed) for seed in seeds)
        return ArmResult(
            arm=arm,
            summaries=summaries,
            errors=errors,
            tuned=arm.candidates[place].tuned,
            settings=self._schedule.settings[arm.label, place],
        )


def _refuse_misfit_limits(study: Study, task: str) -> None:
    wrong, right = ("error", "accuracy") if task == "classification" else ("accuracy", "error")
    if study.limits and getattr(study.limits, wrong) is not None:
        raise InputError(f"limits.{wrong} does not fit this data's task. Use limits.{right}.")
