"""Reads rows that a finished run has never seen, and encodes them as it encoded its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv.arrays import Indices
from fedpriv.data.arrays import (
    are_images,
    finite_inputs,
    joined,
    read_npz,
    side_of,
    table_of_arrays,
)
from fedpriv.data.files import IMAGE_SUFFIXES
from fedpriv.data.images.folders import decode_images, image_files
from fedpriv.data.preprocessing import Pictures, Preprocessing, encode
from fedpriv.data.ratings import rating_rows
from fedpriv.data.tables.columns import Column, categories_in
from fedpriv.data.tables.reading import Reading
from fedpriv.data.tables.table import Table, listed
from fedpriv.data.text.encoding import TextEncoding, TextRows
from fedpriv.data.text.files import new_texts
from fedpriv.errors import InputError
from fedpriv.settings.base import validate


@dataclass(frozen=True, kw_only=True)
class NewRows:
    table: Table
    inputs: NDArray[Any]
    # What tells the rows apart in the output: their numbers, or their files.
    names: Mapping[str, Any]
    # For ratings: each row's user, and its rating or NaN. An unknown item's input is -1.
    users: Indices | None = None
    ratings: NDArray[Any] | None = None
    # For a language model: the texts' windows, whose inputs those are.
    windows: TextRows | None = None

    def owners(self, column: str | None) -> Indices:
        """Without the clients' column, all rows are one client's."""
        if self.users is not None:
            return self.users
        if column and (cells := self.table.find(column)):
            return categories_in([(self.table, cells)], Column()).codes + 1
        return np.zeros(len(self.inputs), dtype=np.int64)


def read_new_rows(source: Any, saved: Preprocessing, options: Mapping[str, Any]) -> NewRows:
    """Takes a Path, a DataFrame or an array. `options` are settings of how to read a file."""
    reading = validate(
        Reading, (saved.reading.table() if saved.reading else {}) | dict(options), "data"
    )
    if saved.items is not None:
        return _ratings(source, saved.items, reading)
    if saved.text:
        return _texts(source, saved.text, reading, are_classified=bool(saved.label))
    if saved.columns:
        wanted = [column.name for column in saved.columns]
        table = reading.read_table(
            source, wanted=wanted, optional=saved.label.name if saved.label else ""
        )
        table.require_rows()
        table.conventions, table.ignores_units = saved.conventions or {}, not saved.reads_units
        return NewRows(table=table, inputs=encode(saved.columns, [table]), names=_numbered(table))
    if not isinstance(source, Path):
        table = table_of_arrays("The array", {"inputs": source})
    elif saved.pictures and source.suffix.lower() not in (".npz", ".npy"):
        return _images(source, saved.pictures)
    else:
        sides = read_npz(source)
        table = side_of(sides, test=True)
        table.notes += [f"Of {source}, the test rows were read."] if len(sides) > 1 else []
    if not saved.pictures:
        inputs = finite_inputs([table], saved.array_shape)
    elif table.tensor is not None and are_images(table.tensor):
        inputs = saved.pictures.inputs(joined([table], saved.pictures.shape))
    else:
        raise InputError(f"{table.origin} holds no images. Give uint8 pixels, as in training.")
    return NewRows(table=table, inputs=inputs, names=_numbered(table))


def _numbered(table: Table) -> dict[str, Any]:
    return {"row": table.row_numbers}


def _images(source: Path, pictures: Pictures) -> NewRows:
    notes: list[str] = []
    is_one = source.suffix.lower() in IMAGE_SUFFIXES
    files = [source] if is_one else image_files(source, notes)
    channels, *size = pictures.shape
    images = decode_images([(str(file), file) for file in files], size, channels > 1)
    table = table_of_arrays(str(source), {"inputs": images[:, 0]})
    table.tensor, table.notes = images, notes
    names = [file.name if is_one else file.relative_to(source).as_posix() for file in files]
    inputs = pictures.inputs(joined([table], pictures.shape))
    return NewRows(table=table, inputs=inputs, names={"file": names})


def _texts(source: Any, saved: TextEncoding, reading: Reading, *, are_classified: bool) -> NewRows:
    table, names = new_texts(source, saved.column, saved.one_text_per, reading)
    if are_classified:
        return NewRows(table=table, inputs=saved.for_a_classifier(table).inputs, names=names)
    windows = saved.for_the_next_token(table, windows=True)
    return NewRows(table=table, inputs=windows.inputs, names=names, windows=windows)


def _ratings(source: Any, known: list[str], reading: Reading) -> NewRows:
    found, numbers = (
        rating_rows([source], reading, gaps=True),
        {id: n for n, id in enumerate(known)},
    )
    table = found.tables[0]
    if unknown := [id for id in found.item_ids if id not in numbers]:
        table.notes.append(
            f"The run knows no item {listed(unknown)}: those rows get no prediction."
        )
    items = np.array([numbers.get(id, -1) for id in found.item_ids])[found.items]
    ids = {
        "user": np.array(found.user_ids, dtype=object)[found.users],
        "item": np.array(found.item_ids, dtype=object)[found.items],
    }
    names = _numbered(table) | ids
    return NewRows(table=table, inputs=items, names=names, users=found.users, ratings=found.ratings)
