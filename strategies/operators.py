"""The two papers' operators, for callers with arrays or tensors of their own."""

import sys
from typing import Annotated, Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedpriv.errors import InputError
from fedpriv.settings.base import NonNegative, Settings
from fedpriv.settings.validation import plain, validate

from .covariance_filter import filter_by_covariance
from .shrinkage import shrink

_ArrayT = TypeVar("_ArrayT")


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
