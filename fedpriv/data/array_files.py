"""Rows that are arrays of numbers already: from an .npz file or from Python."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv.arrays import Floats
from fedpriv.data import limits
from fedpriv.data.table_files import require_file
from fedpriv.data.tables import Table, listed, table_of_frame
from fedpriv.errors import InputError

LABEL, CLIENT, PERSON = "label", "client", "person"
_INPUTS = "inputs"
# What files call each array, once "train" or "test" is taken off its name.
_NAMES = {
    _INPUTS: ("inputs", "x", "images", "features", "data", "arr_0"),
    LABEL: ("labels", "y", "label", "target", "targets", "arr_1"),
    CLIENT: ("client_ids", "clients", "client", "groups"),
    PERSON: ("person_ids", "persons", "person"),
}


def read_npz(path: Path) -> dict[str, Table]:
    """Returns the file's "train" and "test" rows, as far as it has them."""
    sides: dict[str, dict[str, Any]] = {}
    unknown = []
    for name, values in _arrays_in(path).items():
        words = name.lower().split("_")
        bare = "_".join(word for word in words if word not in ("train", "test"))
        role = next((role for role, names in _NAMES.items() if bare in names), None)
        side = sides.setdefault("test" if "test" in words else "train", {}) if role else {}
        if role is None or role in side:
            unknown.append(name)
        else:
            side[role] = values
    if not sides or any(_INPUTS not in side for side in sides.values()):
        raise InputError(
            f"{path} holds no inputs{f' among {listed(unknown)}' if unknown else ''}. Save it "
            "with numpy.savez(path, inputs=..., labels=...)."
        )
    tables = {name: table_of_arrays(str(path), side) for name, side in sides.items()}
    if unknown:
        next(iter(tables.values())).notes.append(f"In {path}, {listed(unknown)} were not read.")
    return tables


def side_of(sides: Mapping[str, Table], *, test: bool) -> Table:
    """A file that has only one side serves as either."""
    return sides.get("test" if test else "train") or next(iter(sides.values()))


def table_of_arrays(origin: str, arrays: Mapping[str, Any]) -> Table:
    """Takes "inputs", and under their roles' names any labels, clients and persons."""
    import pandas as pd

    inputs = _as_array(origin, _INPUTS, arrays[_INPUTS])
    if (
        inputs.dtype.kind not in "biuf"
        or not 0 < inputs.ndim <= limits.MOST_AXES
        or not inputs.size
    ):
        raise InputError(
            f"{origin}: the inputs are {inputs.dtype} of shape {list(inputs.shape)}. Give numbers "
            f"with a row for each example and at most {limits.MOST_AXES} axes, or use a table."
        )
    limits.require_numbers(inputs.size, "Use fewer rows.")
    columns = {}
    for role in (LABEL, CLIENT, PERSON):
        if arrays.get(role) is not None:
            values = _as_array(origin, role, arrays[role])
            if values.shape not in ((len(inputs),), (len(inputs), 1)):
                raise InputError(
                    f"{origin}: the {role}s have the shape {list(values.shape)}, and the inputs "
                    f"{len(inputs):,} rows. Give one {role} for each row, not a one-hot matrix."
                )
            values = values.reshape(-1)
            wide = {"S": str, "f": np.float64}.get(values.dtype.kind)
            columns[role] = values.astype(wide or values.dtype.newbyteorder("="))
    table = table_of_frame(pd.DataFrame(columns, index=range(len(inputs))), origin)
    table.tensor = _channels_first(inputs) if are_images(inputs) else inputs
    return table


def are_images(inputs: NDArray[Any]) -> bool:
    return inputs.dtype == np.uint8 and inputs.ndim in (3, 4)


def joined(tables: Sequence[Table], shape: Sequence[int] | None = None) -> NDArray[Any]:
    """Returns the tables' arrays as one. Each row must have the `shape`, or else the first's."""
    tensors = [table.tensor for table in tables if table.tensor is not None]
    tensors = [tensor[:, None] if tensor.ndim == 1 else tensor for tensor in tensors]
    wanted = list(shape or tensors[0].shape[1:])
    for table, tensor in zip(tables, tensors, strict=True):
        if list(tensor.shape[1:]) != wanted or are_images(tensor) != are_images(tensors[0]):
            raise InputError(
                f"{table.origin} has rows of {tensor.dtype} and shape {list(tensor.shape[1:])}. "
                f"Give it rows of shape {wanted}, and of the same type as the others."
            )
    limits.require_numbers(sum(tensor.size for tensor in tensors), "Use fewer rows.")
    if len(tensors) == 1:
        return np.ascontiguousarray(tensors[0])
    return np.concatenate(tensors) if tensors else np.zeros((0, *wanted), dtype=np.uint8)


def finite_inputs(tables: Sequence[Table], shape: Sequence[int] | None = None) -> Floats:
    with np.errstate(over="ignore"):
        inputs = joined(tables, shape).astype(np.float32, copy=False)
    is_finite = np.asarray(np.isfinite(inputs).all(axis=tuple(range(1, inputs.ndim))))
    for table in tables:
        own, is_finite = is_finite[: len(table)], is_finite[len(table) :]
        if not own.all():
            raise InputError(
                f"{table.origin}, row {own.argmin() + 1}: an input is NaN or infinite. Fill it in, "
                "or give the rows as a table, which may have gaps."
            )
    return inputs


def _arrays_in(path: Path) -> dict[str, Any]:
    require_file(path)
    try:
        if zipfile.is_zipfile(path):
            limits.require_small_archive(path)
            with np.load(path, allow_pickle=False) as file:
                return dict(file)
        return {_INPUTS: np.load(path, allow_pickle=False)}
    except InputError:
        raise
    # NumPy's parser of headers raises many kinds of error on damage.
    except Exception as error:
        raise InputError(
            f"{path} cannot be read as plain arrays ({type(error).__name__}). Save it with "
            "numpy.savez, from arrays of numbers or strings; Python objects are never unpickled."
        ) from error


def _as_array(origin: str, role: str, given: Any) -> NDArray[Any]:
    try:
        return np.asarray(given.detach().cpu() if hasattr(given, "detach") else given)
    except (ValueError, TypeError) as error:
        raise InputError(f"{origin}: the {role} are no array ({error}). Even them out.") from None


def _channels_first(images: NDArray[Any]) -> NDArray[Any]:
    if images.ndim == 3:
        return images[:, None]
    is_last = images.shape[3] in (1, 3, 4) and images.shape[1] not in (1, 3)
    return images.transpose(0, 3, 1, 2) if is_last else images
