"""The neighbour test's part for queries: how far one unit moves each before its noise."""

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from fedpriv.experiment.schema import Experiment
from fedpriv.ledger.entries import Ledger
from fedpriv.querying import Querier
from fedpriv.statistics.query import Noise
from fedpriv.statistics.set_union import FrequentValues

# A sum travels as float32, which at 30,000 rows rounds a count by more than a thousandth of one.
_ROUNDING = 2.0**-21


@dataclass(frozen=True, kw_only=True)
class _Counts(FrequentValues):
    """Returns the counts that would be thresholded."""

    def released(self, counts: Mapping[str, float], noise: Noise) -> Any:
        return counts


class Questioning:
    """An `Ask` whose noise follows the seed, and so cancels between two inputs.

    Given an `earlier` one it returns that one's answers, so that what follows them is held equal.
    """

    def __init__(self, earlier: "Questioning | None" = None) -> None:
        self._earlier, self._answers = earlier, dict[str, Any]()
        # By query: a sum with its noise, or counts by value
        self._seen: dict[str, Any] = {}

    def about(self, experiment: Experiment) -> "Questioning":
        self._experiment = _seeded(experiment)
        return self

    def __call__(self, name: str, /, **asked: Any) -> Any:
        experiment, query = self._experiment, self._experiment.queries[name]
        if name not in self._answers:
            self._answers[name] = answer = _answer(experiment, name, asked)
            if query.is_sum and answer:
                self._seen[name] = answer.total
            elif isinstance(query, FrequentValues):
                own = {field.name: getattr(query, field.name) for field in fields(query)}
                counts = replace(_Counts(**own), at_server=True, most_values=2**62)
                self._seen[name] = _answer(replace(experiment, queries={name: counts}), name, asked)
        return (self._earlier or self)._answers.get(name)

    def shifts_from(self, other: "Questioning") -> Iterator[tuple[str, float]]:
        """Yields each query with the distance between the two, in bounds on one unit's vector."""
        for name in sorted(self._seen.keys() & other._seen.keys()):
            one, two = self._seen[name], other._seen[name]
            if isinstance(one, dict):
                yield name, math.hypot(*(one.get(v, 0) - two.get(v, 0) for v in one | two))
            else:
                order = 1 if self._experiment.queries[name].law == "laplace" else 2
                moved, size = (float(np.linalg.norm(v, order)) for v in (one - two, one))
                yield name, max(moved - _ROUNDING * size, 0.0)


def _answer(experiment: Experiment, name: str, asked: Mapping[str, Any]) -> Any:
    ledger = Ledger("neighbours")
    return Querier(experiment, lambda: ledger)(name, **asked)


def _seeded(experiment: Experiment) -> Experiment:
    """Masks depend on no data, and take long. Exact noise would be drawn by rejection."""
    population = copy.copy(experiment.population)
    vars(population)["named_randomness"] = replace(population.named_randomness, secure=False)
    plans = {
        name: replace(
            own,
            correlated_multiplier=0.0,
            draws_exactly=False,
            secure_sum=own.secure_sum and replace(own.secure_sum, skips_masks=True),
        )
        for name, own in experiment.plan.queries.items()
    }
    return replace(
        experiment,
        population=population,
        plan=replace(experiment.plan, queries=plans),
        privacy=experiment.privacy.model_copy(update={"masks": "auto", "randomness": "seeded"}),
    )
