"""Distances and spreads of n long vectors, all taken from their n x n Gram matrix."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv.arrays import Doubles

# A block of this many columns of a hundred rows stays in the cache.
_BLOCK = 1024


def gram_matrix(rows: NDArray[Any]) -> Doubles:
    """Returns the inner products, in float64, of the rows minus the one of median length.

    Centring on the mean would let one huge row take all the precision.
    """
    with np.errstate(over="ignore"):
        lengths = np.einsum("ij,ij->i", rows, rows)
    centre = rows[np.argsort(lengths, kind="stable")[len(rows) // 2]].astype(np.float64)
    gram = np.zeros((len(rows), len(rows)))
    for start in range(0, rows.shape[1], _BLOCK):
        block = rows[:, start : start + _BLOCK].astype(np.float64)
        block -= centre[start : start + _BLOCK]
        gram += block @ block.T
    return gram


def pairwise_bytes(count: int) -> int:
    """Returns the memory for a Gram matrix, with the copies that its spread or distances take."""
    return 8 * 8 * count**2


def squared_distances(gram: Doubles) -> Doubles:
    lengths = np.diag(gram)
    return np.maximum(lengths[:, None] + lengths - 2 * gram, 0.0)


def principal_spread(gram: Doubles, weights: Doubles) -> tuple[float, Doubles]:
    """Returns the top eigenvalue of the rows' weighted covariance, and each row's position.

    Positions are along the top eigenvector, from the weighted mean, up to a common factor.
    """
    pulls = gram @ weights
    centred = gram - pulls[:, None] - pulls + weights @ pulls
    roots = np.sqrt(weights)
    values, vectors = np.linalg.eigh(roots[:, None] * centred * roots)
    return max(float(values[-1]), 0.0), centred @ (roots * vectors[:, -1])


def weighted_sum(rows: NDArray[Any], weights: Doubles) -> Doubles:
    """Sums in float64, without a float64 copy of all the rows."""
    return np.einsum("i,ij->j", weights, rows)
