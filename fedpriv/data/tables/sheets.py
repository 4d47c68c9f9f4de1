"""The rows of delimited text or of a workbook's sheet, before anything is known of their layout."""

import csv
import io
import itertools
import re
import statistics
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, TextIO

from fedpriv.data.files import read_content, require_small_archive
from fedpriv.data.tables.cells import Cell, as_cell, name_key, sign_of
from fedpriv.data.tables.formats import FORMATS_READ
from fedpriv.data.tables.layout import RawRows, Row, values_among
from fedpriv.errors import InputError
from fedpriv.settings.base import one_of, show

_SEPARATORS = "\t;|,"
_LONGEST_CELL = 2**17
_LINES_EXAMINED, _CHARACTERS_EXAMINED = 100, 20_000
# What would mislead the detector: quoted cells, commas between words, and marks that it takes for
# quotes or cannot read.
_PROSE = re.compile(r"""(?<![^\s;,|])"(?:[^"]++|"")*+"|(?<=[^\W\d]), (?=[^\W\d])|['~\\\0]""")
_EXCELS_HINT = re.compile(r"sep=(.)\s*")
# It stands in for a separator of several characters, which the libraries do not take.
_UNIT_SEPARATOR = "\x1f"
_OPEN_QUOTE = re.compile(r'(?<![^\t])"[^\t\r\n]*')

_ROWS_EXAMINED = 50
# In a number format, this names a language, as in [$€-407].
_LOCALE = re.compile(r"\[\$([^-\]]*)[^\]]*\]")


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
    sample = [line for line in first if line.strip()]
    separator = separator or _separator_of(sample)
    lines = itertools.chain(first, lines)
    if separator == "\t" and sample:
        lines = _with_quotes_paired(lines, statistics.mode(line.count("\t") for line in sample))
    return RawRows(
        origin=str(path),
        rows=_without_strays(_rows(path, lines, separator), separator, sample),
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
    sample = _PROSE.sub("x", "".join(lines)).replace("::", _UNIT_SEPARATOR)
    dialect = clevercsv.Detector().detect(sample.replace("\0", ""), [*_SEPARATORS, _UNIT_SEPARATOR])
    if dialect and dialect.delimiter:
        return dialect.delimiter.replace(_UNIT_SEPARATOR, "::")
    return " " if _are_aligned(lines) else ","


def _are_aligned(lines: list[str]) -> bool:
    """Tells columns of values with spaces between them from one column of phrases or dates."""
    rows = [[] if "," in line else line.split() for line in lines]
    values = values_among(itertools.chain(lines, *rows))
    widths = [len(row) for row in rows if values.intersection(row) and " ".join(row) not in values]
    return any(width > 1 and 2 * widths.count(width) > len(rows) for width in set(widths))


def _rows(path: Path, lines: Iterator[str], separator: str) -> Iterator[Row]:
    if separator == " ":
        lines = (line.replace("\t", " ") for line in lines)
    if len(separator) > 1:
        lines = (line.replace(separator, _UNIT_SEPARATOR) for line in lines)
    mark = _UNIT_SEPARATOR if len(separator) > 1 else separator
    taken: list[str] = []

    def tapped() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    # The limit is the whole process's, and SciPy's reader of ARFF lifts it.
    csv.field_size_limit(_LONGEST_CELL)
    reader = csv.reader(tapped(), delimiter=mark, skipinitialspace=True, strict=True)
    for number in itertools.count(1):
        taken.clear()
        try:
            cells = next(reader, None)
        except csv.Error:
            cells = _oddly_quoted(f"{path}, row {number}", taken, mark)
        if cells is None:
            return
        yield number, [cell.strip() for cell in cells]


def _oddly_quoted(place: str, lines: list[str], mark: str) -> list[str]:
    """Text after a closing quote is harmless, unless the quotes hold a line break."""
    try:
        # A quote that is left open takes in the second line too.
        cells, *rest = csv.reader([lines[0], "end"], delimiter=mark, skipinitialspace=True)
    except csv.Error as error:
        raise InputError(
            f"{place}: {error}. Check that data.separator and data.encoding suit the file."
        ) from None
    if not rest:
        raise InputError(
            f"{place}, column {len(cells)}: a quote is opened, and no cell ends with the one that "
            'closes it. Close it; a quote inside quotes is written twice, as "".'
        )
    return cells


def _with_quotes_paired(lines: Iterator[str], tabs: int) -> Iterator[str]:
    """Many programs quote nothing between tabs. A quote is then text, and must join no rows.

    That is so where both its line and the next are whole rows.
    """

    def quoted(cell: re.Match[str]) -> str:
        return '"{}"'.format(cell[0].replace('"', '""')) if cell[0].count('"') % 2 else cell[0]

    for line, following in itertools.pairwise(itertools.chain(lines, [""])):
        is_open = '"' in line and any(cell.count('"') % 2 for cell in _OPEN_QUOTE.findall(line))
        is_text = is_open and line.count("\t") == tabs and _is_like(following, line)
        yield _OPEN_QUOTE.sub(quoted, line) if is_text else line


def _is_like(line: str, other: str) -> bool:
    """Tells a row between tabs from the rest of a quoted cell. The file's end counts as a row."""
    cells, others = line.strip("\r\n").split("\t"), other.split("\t")
    if len(cells) != len(others):
        return not line
    return '"' not in cells[-1] or bool(values_among(cells)) == bool(values_among(others))


def _without_strays(rows: Iterator[Row], separator: str, sample: list[str]) -> Iterator[Row]:
    """A program that took a file for one with another separator fills its lines up with that."""
    strays = _SEPARATORS.replace(separator, "")
    is_filled = [line.rstrip().endswith(tuple(strays)) for line in sample]
    is_filled_up = any(is_filled[:1]) or 2 * sum(is_filled) > len(sample)
    for number, cells in rows:
        last = cells[-1] if cells else ""
        # Elsewhere a cell may end with a mark, or be one.
        if isinstance(last, str) and (is_filled_up or (last[1:] and not last.strip(strays))):
            cells[-1:] = [last.rstrip(strays)]
        yield number, cells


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
        merits = {
            name: _merit(_sheet_rows(path, found, {}), wanted) for name, found in sheets.items()
        }
        best = [name for name in sheets if merits[name] == max(merits.values())]
        named = [name for name in sheets if name_key(name) == name_key(sheet or "")]
        if not (chosen := named if sheet else best):
            raise InputError(
                f"{path} has no sheet {show(sheet)}. Set data.sheet to {one_of([*sheets] or [''])}."
            )
        units: dict[int, dict[str, int]] = {}
        rows = _sheet_rows(path, sheets[chosen[0]], units)
        raw = RawRows(origin=str(path), rows=rows, separator=None, units=units)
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


def _sheet_rows(path: Path, sheet: Any, units: dict[int, dict[str, int]]) -> Iterator[Row]:
    """Adds to `units` the signs that each column's numbers are shown with."""
    with _as_workbook(path):
        # Programs often state a wrong size for a sheet.
        sheet.reset_dimensions()
        for number, row in enumerate(sheet.iter_rows(), start=1):
            cells: list[Cell] = [as_cell(cell.value) for cell in row]
            for place, value in enumerate(cells):
                if not isinstance(value, str) and (sign := _sign_in(row[place].number_format)):
                    units.setdefault(place, {}).setdefault(sign, number)
            while cells and cells[-1] == "":
                cells.pop()
            yield number, cells


@lru_cache
def _sign_in(number_format: str) -> str:
    # A percent sign in quotes or after a backslash is only shown, and the number is not a fraction.
    if re.search(r'"\s*%"|\\%', number_format):
        return "percent"
    return sign_of(_LOCALE.sub(r"\1", number_format))


def _merit(rows: Iterator[Row], wanted: Sequence[str]) -> tuple[int, int]:
    top = [cells for _, cells in itertools.islice(rows, _ROWS_EXAMINED)]
    names = {name_key(cell) for cells in top for cell in cells if isinstance(cell, str)}
    widest = max((len(cells) - cells.count("") for cells in top), default=0)
    return len(names.intersection(map(name_key, wanted))), widest
