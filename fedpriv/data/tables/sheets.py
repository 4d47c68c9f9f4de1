"""The rows of delimited text or of a workbook's sheet, before anything is known of their layout."""

import csv
import io
import itertools
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from fedpriv.data.files import read_content, require_small_archive
from fedpriv.data.tables.cells import as_cell, name_key
from fedpriv.data.tables.formats import FORMATS_READ
from fedpriv.data.tables.layout import RawRows, Row, values_among
from fedpriv.errors import InputError
from fedpriv.settings.base import one_of, show

_SEPARATORS = "\t;|,"
_LINES_EXAMINED, _CHARACTERS_EXAMINED = 100, 20_000
_EXCELS_HINT = re.compile(r"sep=(.)\s*")
# It stands in for a separator of several characters, which the libraries do not take.
_UNIT_SEPARATOR = "\x1f"
_LAST_LINE = "\x1e"

_ROWS_EXAMINED = 50


def decoded_lines(path: Path, encoding: str | None) -> tuple[Iterator[str], str]:
    """Returns a file's lines, and the encoding that they were read in."""
    import chardet

    content = read_content(path)
    encoding = encoding or chardet.detect(content, max_bytes=len(content) + 1)["encoding"]
    if encoding is None:
        raise InputError(
            f"{path} holds binary data, of a kind that is not read. {FORMATS_READ} If it is text, "
            "set data.encoding."
        )
    return _lines(path, io.TextIOWrapper(io.BytesIO(content), encoding, newline="")), encoding


def read_delimited(path: Path, encoding: str | None, separator: str | None) -> RawRows:
    lines, encoding = decoded_lines(path, encoding)
    first = list(itertools.islice(lines, _LINES_EXAMINED))
    if first:
        first[0] = first[0].removeprefix("\ufeff")
        if hint := _EXCELS_HINT.fullmatch(first[0]):
            separator, first[0] = separator or hint[1], "\n"
    separator = separator or _separator_of([line for line in first if line.strip()])
    return RawRows(
        origin=str(path),
        rows=_rows(path, itertools.chain(first, lines), separator),
        separator=separator,
        guesses=[
            f"The text is {encoding} (data.encoding).",
            f"Cells are separated by {show(separator)} (data.separator).",
        ],
    )


def _lines(path: Path, text: TextIO) -> Iterator[str]:
    try:
        yield from text
    except UnicodeError as error:
        raise _not_text(path, str(error)) from None


def _not_text(path: Path, cause: str) -> InputError:
    return InputError(
        f"{path} cannot be read as text ({cause}). Set data.encoding to the file's encoding, "
        "or save it as CSV in UTF-8."
    )


def _separator_of(lines: list[str]) -> str:
    import clevercsv

    starts = itertools.accumulate(map(len, lines), initial=0)
    # The detector is slow, so of long lines it gets only a few.
    lines = lines[: max(sum(start < _CHARACTERS_EXAMINED for start in starts), 5)]
    sample = "".join(lines).replace("::", _UNIT_SEPARATOR)
    dialect = clevercsv.Detector().detect(sample, [*_SEPARATORS, _UNIT_SEPARATOR])
    if dialect and dialect.delimiter:
        return dialect.delimiter.replace(_UNIT_SEPARATOR, "::")
    return " " if _are_aligned(lines) else ","


def _are_aligned(lines: list[str]) -> bool:
    """Tells columns of values with spaces between them from one column of phrases or dates."""
    rows = [line.split() for line in lines]
    values = values_among(itertools.chain(lines, *rows))
    widths = [len(row) for row in rows if values.intersection(row) and " ".join(row) not in values]
    return any(width > 1 and 2 * widths.count(width) > len(rows) for width in set(widths))


def _rows(path: Path, lines: Iterator[str], separator: str) -> Iterator[Row]:
    if separator == " ":
        lines = (line.replace("\t", " ") for line in lines)
    if len(separator) > 1:
        lines = (line.replace(separator, _UNIT_SEPARATOR) for line in lines)
    mark = _UNIT_SEPARATOR if len(separator) > 1 else separator
    # A quote that is never closed swallows this line too, and so gives itself away.
    reader = csv.reader(itertools.chain(lines, [_LAST_LINE]), delimiter=mark, skipinitialspace=True)
    number = 0
    try:
        for number, cells in enumerate(reader, start=1):
            if cells and cells[-1].endswith(_LAST_LINE) and cells != [_LAST_LINE]:
                raise InputError(
                    f"{path}, row {number}, column {len(cells)}: a quote is opened and never "
                    'closed. Close it; a quote inside quotes is written twice, as "".'
                )
            yield number, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise InputError(
            f"{path}, row {number + 1}: {error}. Check it for a quote that is never closed, and "
            "that data.separator and data.encoding suit the file."
        ) from None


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
        merits = {name: _merit(_sheet_rows(path, found), wanted) for name, found in sheets.items()}
        best = [name for name in sheets if merits[name] == max(merits.values())]
        named = [name for name in sheets if name_key(name) == name_key(sheet or "")]
        if not (chosen := named if sheet else best):
            raise InputError(
                f"{path} has no sheet {show(sheet)}. Set data.sheet to {one_of([*sheets] or [''])}."
            )
        raw = RawRows(origin=str(path), rows=_sheet_rows(path, sheets[chosen[0]]), separator=None)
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


def _sheet_rows(path: Path, sheet: Any) -> Iterator[Row]:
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
