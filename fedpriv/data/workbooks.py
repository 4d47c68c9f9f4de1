"""Turns one sheet of an Excel workbook into rows of cells."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedpriv.data.limits import require_small_archive
from fedpriv.data.raw_rows import RawRows, Row
from fedpriv.data.spellings import as_cell, name_key
from fedpriv.errors import InputError
from fedpriv.settings.validation import one_of, show

_ROWS_EXAMINED = 50


@contextmanager
def opened_sheet(path: Path, sheet: str | None, wanted: Sequence[str]) -> Iterator[RawRows]:
    """Without a `sheet`, it is the widest of those that name the most `wanted` columns."""
    import openpyxl

    with _as_workbook(path):
        require_small_archive(path)
    with path.open("rb") as file, warnings.catch_warnings():
        # These are about styles and charts, which are not read.
        warnings.filterwarnings("ignore", module="openpyxl")
        with _as_workbook(path):
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets = {found.title: found for found in book.worksheets}
        merits = {name: _merit(_rows(path, found), wanted) for name, found in sheets.items()}
        best = [name for name in sheets if merits[name] == max(merits.values())]
        named = [name for name in sheets if name_key(name) == name_key(sheet or "")]
        if not (chosen := named if sheet else best):
            raise InputError(
                f"{path} has no sheet {show(sheet)}. Set data.sheet to {one_of([*sheets] or [''])}."
            )
        raw = RawRows(origin=str(path), rows=_rows(path, sheets[chosen[0]]), separator=None)
        if not sheet and len(sheets) > 1:
            raw.notes.append(f"Of the sheets of {path}, {show(chosen[0])} was read (data.sheet).")
        if not sheet and len(best) > 1:
            raw.doubts.append(f"{path} has several like tables. Set data.sheet to {one_of(best)}.")
        yield raw


@contextmanager
def _as_workbook(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{path} cannot be read as an Excel workbook ({error!r}). Save it again as .xlsx, "
            "without a password, or as CSV."
        ) from error


def _rows(path: Path, sheet: Any) -> Iterator[Row]:
    with _as_workbook(path):
        # Programs often state a wrong size for a sheet.
        sheet.reset_dimensions()
        for number, values in enumerate(sheet.iter_rows(values_only=True), start=1):
            cells = list(map(as_cell, values))
            while cells and cells[-1] == "":
                cells.pop()
            yield number, cells


def _merit(rows: Iterator[Row], wanted: Sequence[str]) -> tuple[int, int]:
    top = [cells for _, cells in itertools.islice(rows, _ROWS_EXAMINED)]
    names = {name_key(cell) for cells in top for cell in cells if isinstance(cell, str)}
    widest = max((len(cells) - cells.count("") for cells in top), default=0)
    return len(names.intersection(map(name_key, wanted))), widest
