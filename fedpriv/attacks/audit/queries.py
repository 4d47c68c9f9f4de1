"""Passes canaries through the noise of each of a run's queries."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fedpriv.arrays import Doubles, Flags
from fedpriv.attacks.audit.mechanism import MechanismAudit
from fedpriv.data.dataset import Dataset
from fedpriv.experiment.schema import Experiment
from fedpriv.privacy.events import DpEvent
from fedpriv.privacy.plan import PrivacyPlan
from fedpriv.randomness import Randomness
from fedpriv.settings import plugins
from fedpriv.statistics.local import OneAnswer
from fedpriv.statistics.query import Noise
from fedpriv.statistics.set_union import FrequentValues

# Counts up to this many deviations of the noise are tried, to find the threshold among them.
_FARTHEST_THRESHOLD, _COUNTS_TRIED = 60, 20_000


class ReportAudit:
    """A query that adds its own noise. A score is 1 where its answer points to the canary."""

    def __init__(self, experiment: Experiment, plan: PrivacyPlan) -> None:
        self._query = plan.demand
        # A canary here adds 1 to one count, and so is held to what that alone may cost.
        self.plan = replace(plan, guarantee=replace(plan.guarantee, adjacency="zero-out"))
        self._randomness = Randomness(experiment.top.seed).detached("audit of a report")
        stream = self._randomness.secret("noise")
        self._noise = Noise(plan.noise_multiplier, plan.failure_chance, stream)

    @property
    def event(self) -> DpEvent:
        query, law = self._query, self.plan.facts.law
        steps = query.steps if isinstance(query, FrequentValues) and law == "pure" else 1
        return DpEvent(law=law, noise_multiplier=steps * self.plan.noise_multiplier)

    def trials(self, count: int) -> tuple[Doubles, Flags]:
        is_in = self._randomness.public("coins").uniform(count) <= 0.5
        if isinstance(query := self._query, FrequentValues):
            # The canary is one more holder of a value that is named about every other time.
            most = _FARTHEST_THRESHOLD * self._noise.multiplier + 2
            tried = np.linspace(1, most, _COUNTS_TRIED)
            threshold = np.quantile(tried, 1 - self._named(query, tried).mean())
            shown = self._named(query, math.floor(threshold) + is_in)
        else:
            assert isinstance(query, OneAnswer)
            shown = self._answered(query, is_in)
        return shown.astype(np.float64)[None], is_in

    def _named(self, query: FrequentValues, holders: Doubles) -> Flags:
        counts = {str(value): float(count) for value, count in enumerate(holders)}
        named = np.array(query.released(counts, self._noise), dtype=np.int64)
        return np.isin(np.arange(len(holders)), named)

    def _answered(self, query: OneAnswer, is_in: Flags) -> Flags:
        columns, asked, telling = query.canaries(self._noise.multiplier)
        empty = np.zeros(2)
        data = Dataset(
            inputs=empty, labels=empty, train_count=2, classes=1, sha256="", columns=columns
        )
        rows = is_in.astype(np.int64)[:, None]
        return np.array([query.report(data, [row], asked, self._noise) == telling for row in rows])


def query_audits(
    experiment: Experiment, width: int
) -> Iterator[tuple[str, MechanismAudit | ReportAudit]]:
    """Sums with the same noise pass through the same code, so one audit stands for them all."""
    alike = defaultdict(list)
    for name, query in experiment.queries.items():
        plan = experiment.plan.queries[name]
        alike[(query.law, plan.noise_multiplier) if query.is_sum else name].append(name)
    for first, *others in alike.values():
        plan = experiment.plan.queries[first]
        subject = f'the query "{first}"' + f" and {len(others)} like it" * bool(others)
        if not experiment.queries[first].is_sum:
            yield subject, ReportAudit(experiment, plan)
            continue
        as_run = replace(
            experiment,
            privacy=experiment.privacy.model_copy(update={"epsilon": None}),
            randomizer=plugins.build("randomizer", plan.facts.law, None, key="privacy.randomizer"),
        )
        # Laplace noise hides a canary least when it lies along one axis.
        yield subject, MechanismAudit(as_run, plan, 1 if plan.facts.law == "laplace" else width)
