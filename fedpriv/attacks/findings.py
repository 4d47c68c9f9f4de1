"""An attack's result, and the statistics that judge it. A high score means "member"."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import special, stats

from fedpriv.arrays import Doubles, Flags
from fedpriv.privacy.accountant import Ceiling
from fedpriv.tasks.scores import share_below

FOUND = "leakage found"
INCONCLUSIVE = "inconclusive"
NOT_APPLICABLE = "not applicable"
ABOVE_CEILING = "above the ceiling"

_Shares = Doubles | Flags

# Each end of a 95% interval, and the chance that any of a run's attacks finds a leak by luck.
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
    # By itself. With a `p_value`, it must also hold up beside the run's other attacks.
    beats_baseline: bool
    # The chance of so good a result from a view that shows nothing.
    p_value: float | None = None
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
            **({} if self.p_value is None else {"p_value": self.p_value}),
            **self.details,
        }


def allow_for_several(entries: Iterable[dict[str, Any]]) -> None:
    """Takes back each "leakage found" that Holm's method does not confirm, in place.

    An entry without a p-value counts as a test, and keeps its verdict.
    """
    tested = [entry for entry in entries if entry["verdict"] != NOT_APPLICABLE]
    holds = True
    for place, entry in enumerate(sorted(tested, key=lambda entry: entry.get("p_value", 1.0))):
        holds &= entry.get("p_value", 1.0) <= TAIL / (len(tested) - place)
        if not holds and "p_value" in entry and entry["verdict"] == FOUND:
            entry.update(verdict=INCONCLUSIVE, found_if_alone=True)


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


def sign_test(values: _Shares, rivals: _Shares) -> float:
    """Returns the p-value for the values being higher than their rivals, pair by pair."""
    wins, losses = int(np.sum(values > rivals)), int(np.sum(values < rivals))
    return float(special.bdtr(losses, wins + losses, 0.5)) if wins else 1.0


def rank_test(members: _Shares, others: _Shares) -> float:
    """Returns Mann and Whitney's p-value for the members scoring higher than the others."""
    samples = (side.astype(np.float64) for side in (members, others))
    found = stats.mannwhitneyu(*samples, alternative="greater", method="asymptotic")
    # Scores that are all equal have no variance.
    return float(np.nan_to_num(found.pvalue, nan=1))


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
        p_value=rank_test(members, others),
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
