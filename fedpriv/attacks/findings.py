"""An attack's result, and the statistics that judge it. A high score means "member"."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import special

from fedpriv.arrays import Doubles, Flags
from fedpriv.privacy.accountant import Ceiling
from fedpriv.tasks.scores import share_below

FOUND = "leakage found"
INCONCLUSIVE = "inconclusive"
NOT_APPLICABLE = "not applicable"
ABOVE_CEILING = "above the ceiling"

_Shares = Doubles | Flags

# Each end of a 95% interval.
TAIL = 0.025
# Passing the ceiling fails the run, so correct code may do it only once in a million runs.
ALARM = 1e-6

# A rate that rests on fewer false positives than this is mostly luck.
LEAST_FALSE_POSITIVES = 10
_CURVE_POINTS = 40
_REPORTED_RATES = (0.01, 0.001)


@dataclass(frozen=True, kw_only=True)
class Truth:
    """The answers to questions of yes or no: one for each candidate, or for each game."""

    is_member: Flags
    ceiling: Ceiling | None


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


def auc_with_interval(
    members: Doubles, others: Doubles, confidence: float = 0.95
) -> tuple[float, float, float]:
    """Returns the AUC, ties counting half, and the ends of DeLong's interval around it."""
    beaten = share_below(members, others)
    beating = share_below(others, members)
    auc = float(beaten.mean())
    if min(len(members), len(others)) < LEAST_FALSE_POSITIVES:
        return auc, 0.0, 1.0
    variance = beaten.var(ddof=1) / len(members) + beating.var(ddof=1) / len(others)
    margin = float(special.ndtri((1 + confidence) / 2) * np.sqrt(variance))
    return auc, max(auc - margin, 0.0), min(auc + margin, 1.0)


def true_positive_rates(
    members: Doubles, others: Doubles, false_positive_rates: Doubles
) -> Doubles:
    """Returns the best TPR at or under each FPR, without interpolating or splitting ties."""
    allowed = np.floor(false_positive_rates * len(others) + 1e-9).astype(np.int64)
    # A member counts if it beats the highest non-member that must stay negative.
    thresholds = np.append(np.sort(others)[::-1], -np.inf)[allowed]
    missed = np.searchsorted(np.sort(members), thresholds, side="right")
    return np.where(allowed == len(others), 1.0, (len(members) - missed) / len(members))


def auc_finding(scores: Doubles, truth: Truth) -> Finding:
    members, others = scores[truth.is_member], scores[~truth.is_member]
    auc, low, high = auc_with_interval(members, others)
    least_rate = min(LEAST_FALSE_POSITIVES / len(others), 0.5)
    rates = np.geomspace(least_rate, 1, _CURVE_POINTS)
    reported = np.array([rate for rate in _REPORTED_RATES if rate >= least_rate])
    caught = true_positive_rates(members, others, reported)
    ceiling = truth.ceiling
    most = ceiling.auc if ceiling else 1.0
    # DeLong's variance vanishes near an AUC of 1. So the alarm allows for the most that an AUC
    # can vary, which is as much as the mean of this many coins.
    fewer = min(len(members), len(others))
    return Finding(
        metric="auc",
        value=auc,
        baseline=0.5,
        interval=(low, high),
        beats_baseline=low > 0.5,
        ceiling=most if ceiling else None,
        beats_ceiling=lower_limit(auc * fewer, fewer, ALARM) > most,
        details={
            "members": len(members),
            "non_members": len(others),
            "tpr_at_fpr": dict(zip(map(str, reported.tolist()), caught.tolist(), strict=True)),
            "roc": {
                "fpr": rates.tolist(),
                "tpr": true_positive_rates(members, others, rates).tolist(),
                "ceiling": ceiling and ceiling.true_positive_rates(rates).tolist(),
            },
        },
    )
