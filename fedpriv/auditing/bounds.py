"""Lower bounds on epsilon from canaries' scores. Each is wrong with probability at most `tail`."""

import math
from statistics import NormalDist

import numpy as np
from scipy import optimize, special, stats

from fedpriv.arrays import Doubles, Flags
from fedpriv.attacks.findings import upper_limit
from fedpriv.privacy.curves import gaussian_epsilon

_NORMAL = NormalDist()
_LARGEST_TESTED = 40.0


def error_rates(
    inside: Doubles, outside: Doubles, threshold: float, tail: float
) -> tuple[float, float]:
    """Returns upper limits on the false positive and false negative rates."""
    return (
        upper_limit(int(np.sum(outside > threshold)), len(outside), tail / 2),
        upper_limit(int(np.sum(inside <= threshold)), len(inside), tail / 2),
    )


def plain_bound(false_positives: float, false_negatives: float, delta: float) -> float:
    """Holds for any mechanism (arXiv 2302.03098)."""
    rates = (false_positives, false_negatives)
    return math.log(max(1.0, *((1 - delta - one) / other for one, other in (rates, rates[::-1]))))


def gaussian_shift(false_positives: float, false_negatives: float) -> float:
    """Returns the least mu of a Gaussian mechanism with such errors (arXiv 2302.07956).

    Errors above a half give 0. Their absolute value would find a leak in two equal samples.
    """
    return max(-float(special.ndtri(false_positives) + special.ndtri(false_negatives)), 0.0)


def epsilon_of_shift(mu: float, delta: float) -> float:
    return gaussian_epsilon(delta, mu) if mu > 0 else 0.0


def right_guesses(scores: Doubles, is_in: Flags, guesses: int) -> int:
    """Says "in" of the highest half of that many scores, and "out" of the lowest."""
    ordered = is_in[np.argsort(scores, kind="stable")]
    return int(np.sum(~ordered[: guesses // 2]) + np.sum(ordered[len(ordered) - guesses // 2 :]))


def one_run_bound(canaries: int, guesses: int, right: int, delta: float, tail: float) -> float:
    """Holds for any mechanism (Steinke, Nasr and Jagielski, arXiv 2305.08846)."""

    def excess(epsilon: float) -> float:
        hits = stats.binom(guesses, special.expit(epsilon))
        just_below = np.cumsum(hits.pmf(np.arange(right)[::-1])) / np.arange(1, right + 1)
        return float(hits.sf(right - 1) + 2 * canaries * delta * just_below.max(initial=0) - tail)

    return float(optimize.brentq(excess, 0, _LARGEST_TESTED)) if excess(0) < 0 else 0.0


def one_run_shift(canaries: int, guesses: int, right: int, tail: float) -> float:
    """Returns the largest mu that the guesses rule out (Mahloujifar et al., arXiv 2410.22235)."""

    def rejects(mu: float) -> bool:
        hit, missed = tail * right / canaries, tail * (guesses - right) / canaries
        for count in range(right - 1, -1, -1):
            more = _NORMAL.cdf(_NORMAL.inv_cdf(hit) - mu) - missed
            if more <= 0 or hit + missed > guesses / canaries:
                break
            hit, missed = min(hit + more * count / (guesses - count), 1 - 1e-16), missed + more
        return hit + missed > guesses / canaries

    if not rejects(0):
        return 0.0
    return float(optimize.bisect(lambda mu: rejects(mu) - 0.5, 0, _LARGEST_TESTED, xtol=1e-8))
