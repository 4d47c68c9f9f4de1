"""Checks every arm before anything runs, and says which cells tune it and which measure it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from fedpriv.data.dataset import digest_of
from fedpriv.data.population import Population
from fedpriv.data.splits import Splitter
from fedpriv.errors import InputError
from fedpriv.experiment.plugin_code import Code
from fedpriv.experiment.schema import Experiment
from fedpriv.privacy.ledger import canonical
from fedpriv.randomness import Randomness
from fedpriv.runs.preparation import prepare_site
from fedpriv.runs.update_memory import require_room
from fedpriv.studies.arms import Arm, naming
from fedpriv.studies.cells import Job, cell_key
from fedpriv.studies.reading import Study

Cell = tuple[str, Job]


@dataclass(frozen=True)
class _Data:
    sha256: str
    tests_sha256: str
    # It tells test rows apart however their inputs were encoded.
    test_labels_sha256: str
    is_synthetic: bool


class Schedule:
    def __init__(self, study: Study, arms: list[Arm]) -> None:
        self._study = study
        self._seeds = study.settings.seeds
        self._data: dict[tuple[bytes, Splitter], _Data] = {}
        self._tests: defaultdict[bytes, set[str]] = defaultdict(set)
        self._keys: dict[tuple[str, int, int, bool], Cell] = {}
        self._tuning_seeds: dict[str, dict[int, int]] = {}
        self.settings: dict[tuple[str, int], dict[str, Any]] = {}
        self.code: set[Code] = set()
        self.task = ""
        for arm in arms:
            with naming(arm.label):
                self._check(arm)

    @property
    def tests_differ(self) -> bool:
        """Tells whether two variants split the same data, under one seed, into other test rows."""
        return any(len(found) > 1 for found in self._tests.values())

    def tuning_seed(self, arm: Arm, seed: int) -> int:
        return self._tuning_seeds[arm.label][seed]

    def tuning_cells(self, arm: Arm, seed: int) -> list[Cell]:
        """Returns one for each candidate, or none where there is no choice."""
        places = range(len(arm.candidates) if len(arm.candidates) > 1 else 0)
        return [self._keys[arm.label, place, self.tuning_seed(arm, seed), True] for place in places]

    def final_cell(self, arm: Arm, place: int, seed: int) -> Cell:
        return self._keys[arm.label, place, seed, False]

    def _check(self, arm: Arm) -> None:
        for place, candidate in enumerate(arm.candidates):
            experiment = self._job(candidate.content, self._seeds[0]).experiment()
            if not place:
                require_room(experiment, prepare_site(experiment), lambda _: None)
                self._tuning_seeds[arm.label] = self._seeds_to_tune_on(experiment)
            if experiment.task != (self.task or experiment.task):
                raise InputError("Its task is not that of the others, so no score compares.")
            self.task = experiment.task
            self.settings[arm.label, place] = experiment.content()
            self.code.update(experiment.code.values())
            for seed in self._seeds:
                self._add(arm, place, experiment, seed, tunes=False)
            if len(arm.candidates) > 1:
                for seed in set(self._tuning_seeds[arm.label].values()):
                    self._add(arm, place, experiment, seed, tunes=True)

    def _add(self, arm: Arm, place: int, experiment: Experiment, seed: int, *, tunes: bool) -> None:
        data, content, share = self._data_of(experiment, seed), arm.candidates[place].content, None
        if tunes:
            content = content | {"attacks": []}
            share = None if data.is_synthetic else self._study.settings.validation_share
        else:
            table = experiment.data.table() | {"features": None}
            self._tests[canonical([table, seed])].add(data.test_labels_sha256)
        job = replace(self._job(content, seed, share), splitter=experiment.data.plugin.splitter)
        self._keys[arm.label, place, seed, tunes] = cell_key(job, experiment, data.sha256), job

    def _seeds_to_tune_on(self, experiment: Experiment) -> dict[int, int]:
        """Where the seed picks the test rows, one seed's training rows are another's test rows."""
        found = [self._data_of(experiment, seed) for seed in self._seeds]
        if found[0].is_synthetic:
            return dict.fromkeys(self._seeds, max(self._seeds) + 1)
        if len({data.tests_sha256 for data in found}) == 1:
            return dict.fromkeys(self._seeds, self._seeds[0])
        return {seed: seed for seed in self._seeds}

    def _data_of(self, experiment: Experiment, seed: int) -> _Data:
        name = canonical([experiment.data.table(), seed]), experiment.data.plugin.splitter
        if name not in self._data:
            data = Population(experiment.data.plugin, Randomness(seed)).data
            inputs, labels = data.inputs[data.test_rows], data.labels[data.test_rows]
            tests = digest_of(inputs, labels), digest_of(labels)
            self._data[name] = _Data(data.sha256, *tests, data.is_synthetic)
        return self._data[name]

    def _job(self, content: Mapping[str, Any], seed: int, share: float | None = None) -> Job:
        seeded = {**content, "seed": seed}
        return Job(content=seeded, folder=self._study.base.folder, validation_share=share)
