"""CAF, the covariance-bound agnostic filter of arXiv 2505.01874, with exact eigenvectors."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv.robustness.geometry import gram_matrix, principal_spread, weighted_sum
from fedpriv.robustness.rule import Verdict

# Identical attack rows must go in the same pass; without this, rounding would pick among them.
_NEGLIGIBLE = 1e-9
# The squares of larger float64 entries overflow. They stay just as far out at this size.
_HUGE = 1e60


def filter_by_covariance(rows: NDArray[Any], malicious: int) -> Verdict:
    """Fades out the rows furthest along the top eigenvector, and returns the tightest mean seen.

    Each pass removes at least one row, so there are at most 2 `malicious` passes.
    """
    count = len(rows)
    gram = gram_matrix(np.clip(rows, -_HUGE, _HUGE) if rows.dtype.itemsize > 4 else rows)
    trust = np.ones(count)
    best_weights, best_spread = trust / count, math.inf
    while trust.sum() > count - 2 * malicious:
        kept = np.flatnonzero(trust)
        weights = trust / trust.sum()
        spread, positions = principal_spread(gram[np.ix_(kept, kept)], weights[kept])
        if spread < best_spread:
            best_weights, best_spread = weights, spread
        furthest = np.abs(positions).max()
        if spread == 0 or furthest == 0:
            break
        factors = 1 - (positions / furthest) ** 2
        trust[kept] *= np.where(factors < _NEGLIGIBLE, 0, factors)
    return Verdict(
        weighted_sum(rows, best_weights), best_weights, best_spread if malicious else None
    )
