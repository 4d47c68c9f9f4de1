"""The two parts of the generalisation error (arXiv 2503.04091), from each client's mean loss.

The intervals treat clients as the sample. They are Student's, because a bootstrap of a few sites
gives intervals that are far too narrow.
"""

import math
from typing import Any

import numpy as np
from scipy import special

from fedpriv.arrays import Doubles

LEVEL = 0.95


def describe_gaps(trained: Doubles, unseen: Doubles, absent: Doubles) -> dict[str, Any]:
    """Takes the participants' losses on their training and unseen rows, and absent clients'."""
    gaps = {"out_of_sample": _difference(unseen - trained) | {"clients": len(unseen)}}
    if len(absent):
        gaps["participation"] = _difference(absent, unseen) | {"clients": len(absent)}
        gaps["total"] = _difference(absent, trained)
    return {"level": LEVEL, "training_loss": float(trained.mean()), **gaps}


def _difference(first: Doubles, second: Doubles | None = None) -> dict[str, Any]:
    """Returns the first group's mean, less the second's, with Welch's interval if there is one."""
    groups = [first] if second is None else [first, second]
    value = float(first.mean() - (0 if second is None else second.mean()))
    if min(map(len, groups)) < 2:
        return {"value": value, "interval": None}
    variances = np.array([group.var(ddof=1) / len(group) for group in groups])
    margin = math.sqrt(variances.sum())
    if margin:
        shares = variances / variances.sum()
        freedom = 1 / np.sum(shares**2 / [len(group) - 1 for group in groups])
        margin *= float(special.stdtrit(freedom, (1 + LEVEL) / 2))
    return {"value": value, "interval": [value - margin, value + margin]}
