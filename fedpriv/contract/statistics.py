"""The clauses of a statistic. They try it on the synthetic table of patients."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse, stats

from fedpriv.arrays import Doubles, Indices
from fedpriv.contract.candidate import FALSE_ALARM, BreachError, Candidate, NotForItError, require
from fedpriv.errors import InputError
from fedpriv.experiment.schema import Experiment, load_experiment
from fedpriv.ledger.entries import Ledger
from fedpriv.querying import Querier
from fedpriv.report.statistics import render_statistics
from fedpriv.statistics.asking import described
from fedpriv.statistics.interface import Domains, Estimate, SumStatistic, usable_rows
from fedpriv.statistics.local import LocalQuantile
from fedpriv.statistics.query import CONFIDENCE, Ask, NoisySum

_ROWS, _ROWS_ALONE, _TRIALS = 5000, 40, 1000
# What an approximate interval may lack of its stated rate.
_SLACK = 0.02
_NOISE_STD, _SWAMPING = 10.0, 1e5
_OF_THE_TABLE = {
    "column": "age",
    "time": "week",
    "event": "relapsed",
    "event_value": "yes",
    "null": {"female": 0.5, "male": 0.5},
    "alternative": {"female": 0.2, "male": 0.8},
}


def usual_options(cls: Any) -> dict[str, Any]:
    """Returns the columns to try it on, for those of its options that have no default."""
    needed = {key for key, field in cls.model_fields.items() if field.is_required()}
    usual = {key: value for key, value in _OF_THE_TABLE.items() if key in needed}
    reads = cls.model_construct(**usual).reads() if needed <= usual.keys() else {}
    category = "diagnosis" if cls.only_estimates_columns else "sex"
    return usual | ({"column": category} if reads.get("age") in ("category", "text") else {})


def _experiment(candidate: Candidate, noise: float = 1.0) -> Experiment:
    is_sum = issubclass(candidate.cls, SumStatistic)
    clients = 5 if is_sum else _ROWS if issubclass(candidate.cls, LocalQuantile) else 500
    privacy = {"mode": "central" if candidate.cls.only_estimates_columns else "local"}
    return load_experiment(
        {
            "rounds": 0,
            "data": {
                "name": "synthetic-patients",
                "clients": clients,
                "rows_per_client": _ROWS // clients,
            },
            "privacy": privacy
            | {"unit": "record" if is_sum else "client", "noise_multiplier": noise},
            "statistics": [{"name": candidate.cls, **candidate.options}],
        }
    )


def _asker(experiment: Experiment) -> Querier:
    ledger = Ledger("contract")
    return Querier(experiment, lambda: ledger)


def _results(candidate: Candidate, ask: Ask | None = None) -> list[dict[str, Any]]:
    experiment = _experiment(candidate)
    return experiment.asking.results(ask or _asker(experiment))


def whole_run(candidate: Candidate) -> None:
    entries = _results(candidate)
    for entry in entries:
        _require_shape(entry)
    render_statistics(entries)


def stored_answers(candidate: Candidate) -> None:
    ask = _asker(_experiment(candidate))
    require(
        _results(candidate, ask) == _results(candidate, ask),
        "The same noisy answers give other results the second time, as they would in a run that "
        "resumes. Draw nothing at random, and remember nothing.",
        "estimate",
    )


def lost_answers(candidate: Candidate) -> None:
    require(
        all(entry["value"] is None for entry in _results(candidate, lambda name, /, **asked: None)),
        "It gives a value where every answer was lost.",
        "estimates",
    )


def too_few_rows(candidate: Candidate) -> None:
    """With this much noise on so few rows, a run must be refused before any work."""
    try:
        _experiment(candidate, noise=_SWAMPING)
    except InputError:
        return
    raise BreachError("It accepts noise that leaves nothing of its result.", "least_units")


def _require_shape(entry: dict[str, Any]) -> None:
    try:
        json.dumps(entry, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise BreachError(f"An estimate must be finite numbers: {error}.", "estimate") from None
    if entry["interval"] is None:
        return
    value, interval = np.asarray(entry["value"]), np.asarray(entry["interval"])
    require(
        value.ndim < 2 and interval.shape == (*value.shape, 2),
        f"A value of shape {value.shape} has an interval of shape {interval.shape}. Give a number "
        "or a list of them, and two ends for each.",
        "estimate",
    )
    require(
        len(entry.get("labels", ())) in (0, value.size), "Give a label for each value.", "estimate"
    )
    require((interval[..., 0] <= interval[..., 1]).all(), "Give the lower end first.", "estimate")


class _Sums:
    """A sum statistic outside a run, with the domains that a run gave it."""

    def __init__(self, candidate: Candidate) -> None:
        if not issubclass(candidate.cls, SumStatistic):
            raise NotForItError("it is no single sum")
        experiment = _experiment(candidate)
        (domains,) = experiment.asking.domains(_asker(experiment))
        self.domains: Domains = domains
        self.statistic: SumStatistic = candidate.make()
        self._data = experiment.population.data
        self.rows = usable_rows(self._data, self._data.train_rows, self.domains)[0]
        self.size = self.statistic.size(self.domains)

    def vectors(self, rows: Indices, *, factor: float = 1.0) -> Doubles:
        usable = usable_rows(self._data, rows, self.domains)[1]
        for name in (name for name, domain in self.domains.items() if domain.bounds):
            usable[name][:] *= factor
        found: Any = self.statistic.vectors(usable, self.domains)
        found = found.toarray() if sparse.issparse(found) else np.asarray(found)
        require(
            found.shape == (len(rows), self.size),
            f"vectors returned the shape {found.shape}, and must return {len(rows), self.size}.",
        )
        return found

    def estimate(self, total: Doubles, std: float) -> Estimate:
        return self.statistic.estimate(NoisySum(total, std), self.domains)

    def noises(self, count: int) -> Iterator[Doubles]:
        generator = np.random.default_rng(0)
        return (_NOISE_STD * generator.standard_normal(self.size) for _ in range(count))


def vectors(candidate: Candidate) -> None:
    """A client may have no row, and a number may lie anywhere."""
    sums = _Sums(candidate)
    sums.vectors(sums.rows[:0])
    for factor in (1.0, -1e9, 1e9, 0.0):
        longest = np.linalg.norm(sums.vectors(sums.rows, factor=factor), axis=1).max()
        require(
            longest <= 1 + 1e-9,
            f"A vector has the length {longest:.3g}. The engine would clip it to 1, and so bias "
            "the result. Clip each number to its domain's bounds, and scale the vector.",
        )


def each_row_alone(candidate: Candidate) -> None:
    sums = _Sums(candidate)
    alone = [sums.vectors(sums.rows[place : place + 1])[0] for place in range(_ROWS_ALONE)]
    require(
        np.allclose(sums.vectors(sums.rows)[:_ROWS_ALONE], alone, rtol=0, atol=1e-9),
        "A row's vector changes with the rows beside it, so one row moves the sum further than is "
        "charged. Use only that row's cells, and the domains.",
    )


def any_noise(candidate: Candidate) -> None:
    """A group may be empty, and its noisy count 0 or less."""
    sums = _Sums(candidate)
    for total, std in [(np.zeros(sums.size), 0.0), *((n, _NOISE_STD) for n in sums.noises(20))]:
        with np.errstate(all="ignore"):
            _require_shape(described(sums.estimate(total, std), in_days=False))


def interval(candidate: Candidate) -> None:
    sums = _Sums(candidate)
    total = sums.vectors(sums.rows).sum(axis=0)
    truth = np.asarray(sums.estimate(total, 0.0).value)
    ends = np.array([sums.estimate(total + n, _NOISE_STD).interval for n in sums.noises(_TRIALS)])
    room = 1e-9 * abs(truth)
    hits = ((ends[..., 0] <= truth + room) & (truth - room <= ends[..., 1])).sum(axis=0).min()
    require(
        stats.binom.cdf(hits, _TRIALS, CONFIDENCE - _SLACK) > FALSE_ALARM / truth.size,
        f"An interval held the value without noise in {hits / _TRIALS:.0%} of the trials, and "
        f"must in {CONFIDENCE:.0%}. Each number of the sum lies within `noisy.margin` that often.",
        "estimate",
    )
