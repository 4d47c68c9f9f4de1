"""How well scores separate members from non-members. A high score means member."""

import numpy as np
from scipy import special

from fedpriv.arrays import Doubles
from fedpriv.attacks.findings import ALARM, Finding, lower_limit
from fedpriv.attacks.truths import Truth
from fedpriv.models.scoring import share_below

# A rate that rests on fewer false positives than this is mostly luck.
LEAST_FALSE_POSITIVES = 10
_CURVE_POINTS = 40
_REPORTED_RATES = (0.01, 0.001)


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
