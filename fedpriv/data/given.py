"""Rows as Python holds them: a torch `Dataset`, named inputs, or sequences of different lengths."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv.data.files import require_numbers
from fedpriv.data.row_format import IGNORED
from fedpriv.data.tables.table import listed
from fedpriv.errors import InputError

INPUTS, LABEL, CLIENT, PERSON = "inputs", "label", "client", "person"
# What files and items call each array
NAMES = {
    INPUTS: ("inputs", "x", "images", "features", "data", "arr_0"),
    LABEL: ("labels", "y", "label", "target", "targets", "arr_1"),
    CLIENT: ("client_ids", "clients", "client", "groups", "client_id"),
    PERSON: ("person_ids", "persons", "person", "person_id"),
}
# Where a setting has a value for each input, this key has that of the tokens' labels.
LABELS = "labels"

# An array, or rows that differ in length
Values = NDArray[Any] | list[NDArray[Any]]


@dataclass
class Given:
    """Some rows, before they are padded. The one input that has no name is called ""."""

    origin: str
    inputs: dict[str, Values]
    # The labels, clients and persons, by role
    others: dict[str, Values] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # The client that holds the rows, where each has a file
    site: str = ""


def given_rows(origin: str, arrays: Mapping[str, Any]) -> Given:
    """Takes "inputs", and under their roles' names any labels, clients and persons."""
    arrays = {role: values for role, values in arrays.items() if values is not None}
    notes: list[str] = []
    if _has_items(inputs := arrays.pop(INPUTS)):
        inputs, found = _unpacked(origin, inputs, notes, has_labels=LABEL in arrays)
        arrays = found | arrays
    if isinstance(inputs, np.ndarray) and inputs.dtype.names:
        inputs = {name: inputs[name] for name in inputs.dtype.names}
    if not isinstance(inputs, Mapping):
        inputs = {"": inputs}
    elif len(inputs) == 1:
        # A model seldom calls its one argument what the data calls it.
        inputs = {"": next(iter(inputs.values()))}
    if not inputs:
        raise InputError(f"{origin} holds no inputs. Give an array, or a dict of arrays.")
    return Given(
        origin,
        {name: _values(origin, name or INPUTS, own) for name, own in inputs.items()},
        {role: _values(origin, role, own) for role, own in arrays.items()},
        notes,
    )


def _has_items(given: Any) -> bool:
    """Tells a data set, of torch or Hugging Face, or a list of dicts, from an array."""
    if isinstance(given, list):
        return bool(given) and isinstance(given[0], Mapping)
    names = {kind.__name__ for kind in type(given).__mro__}
    if "DataLoader" in names:
        raise InputError(
            "data.inputs is a DataLoader, and clients make their own batches. Give its `.dataset`."
        )
    is_array = hasattr(given, "__array__") or isinstance(given, Mapping | str | range)
    return not is_array and (hasattr(given, "__getitem__") or "IterableDataset" in names)


def _unpacked(
    origin: str, dataset: Any, notes: list[str], *, has_labels: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Reads each item once. Returns the inputs by name, and the other values by role."""
    is_stream = "IterableDataset" in {kind.__name__ for kind in type(dataset).__mro__}
    columns: dict[str, list[Any]] = {}
    count = numbers = 0
    try:
        for item in dataset if is_stream else (dataset[row] for row in range(len(dataset))):
            parts = _parts_of(item, has_labels=has_labels)
            if count and parts.keys() != columns.keys():
                raise ValueError("its parts are not those of the first item")
            for name, part in parts.items():
                columns.setdefault(name, []).append(part := _array_of(part))
                numbers += part.size
            require_numbers(numbers, "Use fewer rows.")
            count += 1
        again = _parts_of(dataset[0], has_labels=has_labels) if count and not is_stream else {}
    except InputError:
        raise
    # It is the user's code.
    except Exception as error:
        raise InputError(
            f"{origin}, item {count}, cannot be read: {error!r}. Give a data set whose items are "
            "tuples that end with the label, or dicts."
        ) from error
    if any(
        _array_of(part).tobytes() != columns[name][0].tobytes()
        for name, part in again.items()
        if columns[name][0].dtype != object
    ):
        notes.append(
            f"{origin} gives another item each time it is read, as with a random transform. Each "
            "was read once, so that does not augment the training. Use training.augment."
        )
    roles = {name: role for role in (LABEL, CLIENT, PERSON) for name in NAMES[role]}
    others = {roles[name]: columns.pop(name) for name in list(columns) if name in roles}
    if texts := [name for name, own in columns.items() if own[0].dtype.kind not in "biuf"]:
        notes.append(f"In {origin}, {listed(texts)} hold no numbers, and were left out.")
    return {name: own for name, own in columns.items() if name not in texts}, others


def _parts_of(item: Any, *, has_labels: bool) -> Mapping[str, Any]:
    if isinstance(item, Mapping):
        return item
    parts = list(item) if isinstance(item, tuple | list) else [item]
    label = {LABEL: parts.pop()} if len(parts) > 1 and not has_labels else {}
    if len(parts) == 1 and isinstance(parts[0], Mapping):
        return {**parts[0], **label}
    return {str(place): part for place, part in enumerate(parts)} | label


def _array_of(given: Any) -> NDArray[Any]:
    if hasattr(given, "detach"):
        # NumPy has no bfloat16.
        is_half = given.is_floating_point() and given.element_size() < 4
        given = (given.float() if is_half else given).detach().cpu()
    return np.asarray(given)


def _values(origin: str, name: str, given: Any) -> Values:
    try:
        is_list = isinstance(given, list) or getattr(given, "dtype", None) == np.dtype(object)
        if not is_list or np.isscalar(first := next(iter(given), 0)) or first is None:
            return _array_of(given)
        rows = list(map(_array_of, given))
        if len({row.shape for row in rows}) == 1:
            return np.stack(rows)
        if len({row.shape[1:] for row in rows if row.size}) > 1 or not all(r.ndim for r in rows):
            raise ValueError("its rows differ in more than their length")
    except (ValueError, TypeError) as error:
        raise InputError(f"{origin}: the {name} are no array ({error}). Even them out.") from None
    return rows


def pad(
    sides: Sequence[Given],
    length: int | Mapping[str, int] | None,
    padding: int | Mapping[str, int],
    *,
    has_claim: bool,
    has_token_labels: bool,
) -> dict[str, int]:
    """Brings all sequences to one length, in place. Returns what each padded input is filled with.

    Under a claim the longest row may not set that length, since the model's shape would show it.
    """
    names, filled = list(sides[0].inputs), dict[str, int]()
    for setting, stated in (("length", length), ("padding", padding)):
        if isinstance(stated, Mapping) and (unknown := set(stated) - {*names, LABELS}):
            raise InputError(
                f"data.{setting} names {listed(sorted(unknown))}, which is no input. Give one "
                "number, or a table by the inputs' names."
            )
    for name in (*names, LABEL):
        is_label = name == LABEL and name not in names
        held = [(s, own) for s in sides if name in (own := s.others if is_label else s.inputs)]
        columns = [own[name] for _, own in held]
        if not columns or any(isinstance(own, np.ndarray) and own.ndim < 2 for own in columns):
            continue
        is_ragged = any(isinstance(own, list) for own in columns)
        size = length.get(LABELS if is_label else name) if isinstance(length, Mapping) else length
        if not (is_ragged or (size and (has_token_labels or not is_label))):
            continue
        if not size and has_claim:
            raise InputError(
                f"{sides[0].origin} holds sequences of different lengths, and in a run with noise "
                "the longest may not decide the length for the others. Set data.length: shorter "
                "ones are padded to it, and longer ones cut."
            )
        size = size or max(len(row) for own in columns for row in own)
        fill = padding.get(name, 0) if isinstance(padding, Mapping) else padding
        for side, own in held:
            if cut := sum(len(row) > size for row in own[name]):
                side.notes.append(f"In {side.origin}, {cut:,} rows were cut to {size:,} steps.")
            own[name] = _padded(own[name], size, IGNORED if is_label else fill)
        filled |= {} if is_label else {name: fill}
    return filled


def _padded(rows: Values, length: int, fill: int) -> NDArray[Any]:
    # An empty list has a type by chance.
    full = [row for row in rows if row.size] or list(rows)
    dtype = np.result_type(*{row.dtype for row in full})
    dtype = np.promote_types(dtype, np.min_scalar_type(fill)) if fill else dtype
    require_numbers(len(rows) * length * full[0][:1].size, "Lower data.length.")
    padded = np.full((len(rows), length, *full[0].shape[1:]), fill, dtype=dtype)
    for into, row in zip(padded, rows, strict=True):
        if row.size:
            into[: len(row)] = row[:length]
    return padded
