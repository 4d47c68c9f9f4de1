"""A model as a shared body and a personal head, and the linear algebra of fitting them."""

import copy
import math
from functools import lru_cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from torch import nn

from fedpriv.arrays import Doubles, Floats, Indices

# A "body" is a model without its last layer, the head, which each client fits for itself.
Shares = Literal["model", "body", "nothing"]


def body_of(module: nn.Module) -> nn.Module | None:
    """Returns a copy without the last linear layer, or None if there is no such layer."""
    names = [name for name, layer in module.named_modules() if isinstance(layer, nn.Linear)]
    if not names or not names[-1]:
        return nn.Identity() if names else None
    body = copy.deepcopy(module)
    body.set_submodule(names[-1], nn.Identity())
    return body


def under_the_head(shared: nn.Module, shares: Shares) -> nn.Module | None:
    """Returns what gives a personal head its features, from the module that clients share."""
    if shares == "nothing":
        return nn.Flatten()
    return shared if shares == "body" else body_of(shared)


def as_targets(labels: NDArray[Any], classes: int) -> Doubles:
    """Adds a last axis: one-hot for classes, and of length 1 for real numbers."""
    return np.eye(classes)[labels] if classes > 1 else labels[..., None].astype(np.float64)


def ridge_heads(features: Doubles, targets: Doubles, ridge: float) -> Doubles:
    """Minimises |features head - targets|^2 + ridge |head|^2, for each entry of the first axes.

    Features that are not finite give a head that is not finite, and spoil no other entry.
    """
    rows, width = features.shape[-2:]
    across = features.swapaxes(-1, -2)
    gram = features @ across if rows < width else across @ features
    # The second term keeps the matrix regular where rounding would swallow a tiny ridge.
    diagonal = np.einsum("...ii->...i", gram)
    diagonal += ridge + 1e-13 * diagonal.sum(axis=-1, keepdims=True)
    if rows < width:
        return across @ np.linalg.solve(gram, targets)
    return np.linalg.solve(gram, across @ targets).astype(np.float64, copy=False)


def packed_size(side: int) -> int:
    return side * (side + 1) // 2


def packed(matrices: Floats) -> Floats:
    """Returns the upper triangles of symmetric matrices, scaled to keep each matrix's norm.

    Noise on the triangle then equals noise on the whole matrix that is made symmetric afterwards.
    """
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
