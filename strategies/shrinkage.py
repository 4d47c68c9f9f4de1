"""FedCEO's operator (arXiv 2402.07002): soft-thresholding a stack's tensor singular values."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from fedpriv.arrays import Doubles


def as_matrices(stack: NDArray[Any]) -> NDArray[Any]:
    """Turns [k, ...] into [k, m, n]: a convolution's filters are rows, and a bias is one row."""
    return stack.reshape(len(stack), stack.shape[1] if stack.ndim > 2 else 1, -1)


def shrink(stack: NDArray[Any], threshold: float) -> tuple[Doubles, int]:
    """Returns the shrunken stack, and the rank that its mean keeps.

    The stack is real, so Fourier slices i and k - i are conjugates and only one is processed.
    The transform and its inverse are each one real matrix product.
    """
    matrices = as_matrices(stack)
    count, shape = len(stack), matrices.shape[1:]
    basis = _fourier_basis(count)
    spectrum = (basis @ matrices.reshape(count, -1)).reshape(count, *shape)
    if shape[0] > shape[1]:
        spectrum = spectrum.swapaxes(1, 2)
    rank = _shrink_slice(spectrum[:1], threshold)
    for first in range(1, count, 2):
        # Two rows hold a slice's real and imaginary parts. An even count ends on a real slice.
        _shrink_slice(spectrum[first : first + 2], threshold)
    if shape[0] > shape[1]:
        spectrum = spectrum.swapaxes(1, 2)
    inverse = basis.T / np.square(basis).sum(axis=1)
    return (inverse @ spectrum.reshape(count, -1)).reshape(stack.shape), rank


def largest_singular_value(tensor: NDArray[Any]) -> float:
    matrix = as_matrices(tensor[None])[0].astype(np.float64)
    gram = matrix @ matrix.T if matrix.shape[0] <= matrix.shape[1] else matrix.T @ matrix
    return math.sqrt(max(np.linalg.eigvalsh(gram)[-1], 0))


def _fourier_basis(count: int) -> Doubles:
    """Returns rows 1, cos, sin, cos, sin, ... of rising frequency. They are orthogonal."""
    rows = np.arange(count)[:, None]
    angles = 2 * np.pi * ((rows + 1) // 2 * np.arange(count) % count) / count
    return np.where((rows > 0) & (rows % 2 == 0), np.sin(angles), np.cos(angles))


def _shrink_slice(parts: Doubles, threshold: float) -> int:
    """Shrinks the wide matrix M = parts[0] + i parts[1] in place, and returns its rank.

    With M M^H = U L U^H, the result is U diag(1 - threshold / sqrt(L)) U^H M, which needs only
    the small side's eigenvectors and no singular value decomposition.
    """
    height = parts.shape[1]
    rows = parts.reshape(-1, parts.shape[2])
    if np.vdot(rows, rows) <= threshold**2:
        parts[:] = 0
        return 0
    gram: NDArray[Any] = rows @ rows.T
    if len(parts) == 2:
        cross = gram[height:, :height]
        gram = gram[:height, :height] + gram[height:, height:] + 1j * (cross - cross.T)
    values, vectors = linalg.eigh(gram, driver="evd", check_finite=False)
    kept = values > threshold**2
    if threshold > 0:
        vectors = vectors[:, kept]
        factor = (vectors * (1 - threshold / np.sqrt(values[kept]))) @ vectors.conj().T
        if len(parts) == 2:
            factor = np.block([[factor.real, -factor.imag], [factor.imag, factor.real]])
        parts[:] = (factor @ rows).reshape(parts.shape)
    return int(kept.sum())
