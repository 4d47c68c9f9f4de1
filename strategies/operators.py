"""CAF (arXiv 2505.01874) and FedCEO's shrinkage (arXiv 2402.07002), on arrays or tensors."""

import math
import sys
from typing import Annotated, Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from scipy import linalg

from fedpriv.arrays import Doubles
from fedpriv.errors import InputError
from fedpriv.robustness import Verdict, gram_matrix, principal_spread, weighted_sum
from fedpriv.settings.base import NonNegative, Settings, plain, validate

# Identical attack rows must go in the same pass; without this, rounding would pick among them.
_NEGLIGIBLE = 1e-9
# The squares of larger float64 entries overflow. They stay just as far out at this size.
_HUGE = 1e60


_ArrayT = TypeVar("_ArrayT")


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


class _Arguments(Settings):
    malicious: Annotated[int, Field(ge=0)] = 0
    threshold: NonNegative = 0.0


def caf(updates: _ArrayT, malicious: int) -> _ArrayT:
    """Returns CAF's robust mean [d] of updates [n, d], of which `malicious` may be anything.

    It takes a NumPy array or a tensor, and returns the same kind. Rows that are not finite are
    dropped, and count as malicious. Raises InputError unless 2 `malicious` < n.
    """
    malicious = validate(_Arguments, plain({"malicious": malicious})).malicious
    rows = _as_array(updates, "updates")
    if rows.ndim != 2 or 2 * malicious >= len(rows):
        raise InputError(
            f"updates has shape {list(rows.shape)} and malicious = {malicious}. Give a matrix "
            f"[n, d] with n above {2 * malicious}, so that the honest rows are a majority."
        )
    finite = np.isfinite(rows).all(axis=1)
    if not finite.any():
        raise InputError("updates has no finite row. Give at least one.")
    dropped = int(np.sum(~finite))
    verdict = filter_by_covariance(rows[finite] if dropped else rows, max(malicious - dropped, 0))
    return _like(updates, verdict.update.astype(rows.dtype))


def shrink_stack(weights: _ArrayT, threshold: float) -> _ArrayT:
    """Returns FedCEO's shrinkage of one layer of k clients, [k, ...], in the same shape.

    It soft-thresholds the singular values of each slice of the Fourier transform along k. Each
    client's tensor is a matrix of its first axis by the rest, and a vector is one row. It takes
    a NumPy array or a tensor, and returns the same kind.
    """
    threshold = validate(_Arguments, plain({"threshold": threshold})).threshold
    stack = _as_array(weights, "weights")
    if not np.isfinite(stack).all():
        raise InputError("weights holds NaN or infinity. Leave out those clients.")
    return _like(weights, shrink(stack, threshold)[0].astype(stack.dtype, copy=False))


def _is_tensor(values: Any) -> bool:
    return "torch" in sys.modules and isinstance(values, sys.modules["torch"].Tensor)


def _as_array(values: Any, name: str) -> NDArray[Any]:
    if _is_tensor(values):
        # NumPy has no bfloat16.
        values = (values.float() if values.element_size() < 4 else values).numpy(force=True)
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InputError(f"{name} is not one array: {error} Give rows of one shape.") from None
    if array.dtype.kind not in "fiu" or array.ndim == 0 or array.size == 0:
        raise InputError(
            f"{name} has type {array.dtype} and shape {list(array.shape)}. Give real numbers, "
            "with one client for each index of the first axis."
        )
    return array if array.dtype.kind == "f" else array.astype(np.float64)


def _like(given: _ArrayT, result: NDArray[Any]) -> _ArrayT:
    tensor: Any = given
    if not _is_tensor(tensor):
        return cast(_ArrayT, result)
    made = sys.modules["torch"].from_numpy(np.ascontiguousarray(result))
    return made.to(tensor) if tensor.is_floating_point() else made.to(tensor.device)
