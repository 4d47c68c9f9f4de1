"""An attack's result, and the statistics that judge it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import special

from fedpriv.arrays import Doubles, Flags
from fedpriv.privacy.ceilings import Ceiling

FOUND = "leakage found"
INCONCLUSIVE = "inconclusive"
NOT_APPLICABLE = "not applicable"
ABOVE_CEILING = "above the ceiling"

_Shares = Doubles | Flags

# Each end of a 95% interval.
TAIL = 0.025
# Passing the ceiling fails the run, so correct code may do it only once in a million runs.
ALARM = 1e-6


@dataclass(frozen=True, kw_only=True)
class Finding:
    metric: str
    value: float
    # What a guess without the view scores.
    baseline: float
    interval: tuple[float, float]
    beats_baseline: bool
    ceiling: float | None = None
    beats_ceiling: bool = False
    # Further keys for the summary, in JSON's types.
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def verdict(self) -> str:
        if self.beats_ceiling:
            return ABOVE_CEILING
        return FOUND if self.beats_baseline else INCONCLUSIVE

    def entry(self) -> dict[str, Any]:
        return {
            "metric": self.metric,
            "value": self.value,
            "baseline": self.baseline,
            "interval": list(self.interval),
            "ceiling": self.ceiling,
            "verdict": self.verdict,
            **self.details,
        }


def upper_limit(successes: float, trials: int, tail: float) -> float:
    """Returns Clopper and Pearson's limit, which the true rate passes with probability `tail`."""
    if successes >= trials:
        return 1.0
    return float(special.betainccinv(successes + 1, trials - successes, tail))


def lower_limit(successes: float, trials: int, tail: float) -> float:
    return 1 - upper_limit(trials - successes, trials, tail)


def mean_interval(shares: _Shares, tail: float = TAIL) -> tuple[float, float]:
    """For values from 0 to 1. They vary less than coins with their mean, so it errs wide."""
    total = float(shares.sum())
    return lower_limit(total, len(shares), tail), upper_limit(total, len(shares), tail)


def median_interval(values: Doubles, least: float, most: float) -> tuple[float, float]:
    """Returns two order statistics. Under six values, only the metric's range is sure enough."""
    count = len(values)
    rank = int(np.sum(special.bdtr(np.arange(count), count, 0.5) <= TAIL))
    ends = np.concatenate([[least], np.sort(values), [most]])
    return float(ends[rank]), float(ends[-1 - rank])


def is_higher(values: _Shares, rivals: _Shares) -> bool:
    """A one-sided sign test on pairs."""
    wins, losses = int(np.sum(values > rivals)), int(np.sum(values < rivals))
    return wins > 0 and special.bdtr(losses, wins + losses, 0.5) <= TAIL


def against_ceiling(
    hits: _Shares, false_hits: _Shares, ceiling: Ceiling | None
) -> tuple[float | None, bool]:
    """Returns the most hits that the guarantee allows, and whether there clearly were more.

    `hits` is how well each guess fits the data that was used, and `false_hits` how well it fits
    data that was not. They are the true and false positives of one test.
    """
    if ceiling is None:
        return None, False
    rates = np.array([mean_interval(false_hits, tail)[1] for tail in (TAIL, ALARM / 2)])
    usual, utmost = ceiling.true_positive_rates(rates)
    return float(usual), bool(mean_interval(hits, ALARM / 2)[0] > utmost)
