"""A symmetric matrix as its upper triangle, scaled so that the two have the same length.

Noise on the triangle then equals noise on the whole matrix that is made symmetric afterwards.
"""

import math
from functools import lru_cache

import numpy as np

from fedpriv.arrays import Doubles, Floats, Indices


def packed_size(side: int) -> int:
    return side * (side + 1) // 2


def packed(matrices: Floats) -> Floats:
    places, scales = _triangle(matrices.shape[-1])
    triangles = matrices.reshape(*matrices.shape[:-2], -1).take(places, axis=-1)
    triangles *= scales
    return triangles


def unpacked(triangle: Floats) -> Doubles:
    side = math.isqrt(2 * len(triangle))
    places, scales = _triangle(side)
    upper = np.zeros((side, side))
    upper.flat[places] = triangle / scales
    return upper + np.triu(upper, 1).T


@lru_cache(maxsize=4)
def _triangle(side: int) -> tuple[Indices, Floats]:
    rows, columns = np.triu_indices(side)
    return rows * side + columns, np.where(rows == columns, 1, math.sqrt(2)).astype(np.float32)
