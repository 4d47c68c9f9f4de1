"""Reads a table from delimited text, a workbook, a Parquet file or a DataFrame."""

import codecs
import csv
import io
import itertools
import os
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, TextIO

from pydantic import AfterValidator, Field

from fedpriv.data.files import (
    MOST_COLUMNS,
    read_content,
    require_shape,
    require_size,
    require_small_archive,
)
from fedpriv.data.tables.cells import as_cell, is_value, name_key, natural_order
from fedpriv.data.tables.layout import RawRows, Row, TableLayout, table_in
from fedpriv.data.tables.table import Table, listed, table_of_frame
from fedpriv.errors import InputError
from fedpriv.settings.base import Count, Settings, one_of, show

_SEPARATORS = "\t;|,"
_LINES_EXAMINED = 100
_QUOTED = re.compile(r'(?<![^\s;,|])"(?:[^"]++|"")*+"')
_EXCELS_HINT = re.compile(r"sep=(.)\s*")
# It stands in for a separator of several characters, which the csv module does not take.
_UNIT_SEPARATOR = "\x1f"
_LAST_LINE = "\x1e"

_ROWS_EXAMINED = 50

_WORKBOOKS = (".xlsx", ".xlsm")
_PARQUET = (".parquet", ".pq")
_UNSUPPORTED = (".xls", ".xlsb", ".ods", ".numbers", ".json", ".jsonl", ".zip", ".pkl", ".pickle")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".data", ".dat", ".txt", *_WORKBOOKS, *_PARQUET)


def read_delimited(path: Path, encoding: str | None, separator: str | None) -> RawRows:
    import chardet

    content = read_content(path)
    encoding = encoding or chardet.detect(content, max_bytes=len(content) + 1)["encoding"]
    if encoding is None:
        raise _not_text(path, "it looks like binary data")
    lines = _lines(path, io.TextIOWrapper(io.BytesIO(content), encoding, newline=""))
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
    # A quoted cell may hold any mark, and run over several lines.
    bare = re.findall(r"[^\r\n]+", _QUOTED.sub("_", "".join(lines)))
    if _agree([line.count("::") for line in lines], least=2):
        return "::"
    found = {mark: sum(mark in line for line in bare) for mark in _SEPARATORS}
    # Titles do not count against a mark, however many they are.
    below = list(itertools.dropwhile(set(_SEPARATORS).isdisjoint, bare))
    likely = [
        mark for mark, count in found.items() if 4 * count > len(below if below[1:] else bare)
    ]
    # A mark that every line has equally often is not there by chance.
    steady = [mark for mark in likely if _agree([line.count(mark) for line in below])] or likely
    if not steady:
        words = [line.split() for line in bare]
        widths = [len(own) if any(map(is_value, own)) else 0 for own in words]
        return " " if _agree(widths, least=2) else ","
    if len(steady) == 1:
        return steady[0]
    # Marks also turn up inside cells. The true one is in the header too, and cuts out clean values.
    return max(steady, key=lambda mark: (found[mark], _share_of_values(below, mark)))


def _share_of_values(lines: list[str], mark: str) -> float:
    cells = [cell for line in lines for cell in line.split(mark)]
    return sum(is_value(cell.strip()) for cell in cells) / len(cells)


def _agree(counts: list[int], least: int = 1) -> bool:
    """Tells whether most lines have one count, which is at least `least`."""
    return any(n >= least and 2 * times > len(counts) for n, times in Counter(counts).items())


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


def _known_codec(name: str) -> str:
    try:
        "".encode(codecs.lookup(name).name)
    except (LookupError, ValueError):
        raise ValueError('is not a text encoding. Set it to one such as "utf-8".') from None
    return name


def _usable_separator(mark: str) -> str:
    if not 0 < len(mark) <= 8 or set(mark) & set('"\r\n\0'):
        raise ValueError('cannot separate cells. Set it to a mark such as ";" or "\\t".')
    return mark


class Reading(Settings):
    """The settings that replace a guess about a file."""

    encoding: Annotated[str, AfterValidator(_known_codec)] | None = None
    """By default chardet detects it from the whole file. A few words in an old one-byte encoding
    can mislead it."""
    separator: Annotated[str, AfterValidator(_usable_separator)] | None = None
    """By default a tab, `;`, `,`, `|`, `::` or spaces: the one that the first lines have equally
    often."""
    sheet: str | None = None
    """By default the widest sheet among those that name the label; a tie is refused. Formulas count
    by their saved values."""
    header: bool | Count | None = None
    """The header's row number, or false. By default the fullest row of text above the numbers; rows
    above it are titles."""
    names: Annotated[list[str], Field(min_length=1, max_length=MOST_COLUMNS)] | None = None
    """The columns' names. Without these or a header they are `column_1`, `column_2` and so on."""
    skip_rows: list[Count] | None = None
    """Rows of `path` to leave out. Setting it, even to `[]`, replaces the guess, which leaves out a
    row of units under the header, and totals or footnotes at the end."""
    decimal: Literal[".", ","] | None = None
    """By default `1,234` follows the other cells of its column, or else of its file. If none tells
    it is refused, as is `1.234` in a file with semicolons. A run with noise makes no such guess."""
    date_order: Literal["day-first", "month-first"] | None = None
    """For dates such as `01/02/2024`; guessed like `decimal`. Dates with full stops are
    day-first."""

    def read_table(
        self, source: Any, *, wanted: Sequence[str] = (), optional: str = "", skips: bool = True
    ) -> Table:
        """Takes a path or a DataFrame. A file without a header may lack the column `optional`."""
        skipped = frozenset(self.skip_rows) if skips and self.skip_rows is not None else None
        if isinstance(source, Path):
            names = [self.names, [n for n in self.names if n != optional]] if self.names else []
            layout = TableLayout(header=self.header, names=names, skip_rows=skipped, wanted=wanted)
            table = self._read_file(source, layout)
        else:
            import pandas as pd

            if not isinstance(source, pd.DataFrame):
                raise InputError(
                    f"The rows are a {type(source).__name__}. Give a pandas DataFrame or a path."
                )
            table = table_of_frame(source, "The DataFrame", skipped or ())
        table.decimal, table.date_order = self.decimal, self.date_order
        return table

    def _read_file(self, path: Path, layout: TableLayout) -> Table:
        suffix = path.suffix.lower()
        require_file(path)
        if suffix in _UNSUPPORTED:
            raise InputError(f"{path} is of a kind that is not read. Save it as CSV or .xlsx.")
        if suffix in _PARQUET:
            return _read_parquet(path, layout.skip_rows or ())
        if suffix in _WORKBOOKS:
            with opened_sheet(path, self.sheet, layout.wanted) as raw:
                return table_in(raw, layout)
        return table_in(read_delimited(path, self.encoding, self.separator), layout)


def require_file(path: Path) -> None:
    # Path's own tests raise on a name that is too long.
    if not os.path.isfile(path):  # noqa: PTH113
        raise InputError(f"{path} is not a file. Check the path.")
    require_size(path, size := path.stat().st_size)
    if not size:
        raise InputError(f"{path} is empty. Save or fetch it again.")


def files_at(
    path: Path, suffixes: Collection[str], notes: list[str], others: Collection[Path] = ()
) -> list[Path]:
    """Returns the file itself, a folder's files or a pattern's, but none of the `others`."""
    is_folder = os.path.isdir(path)  # noqa: PTH112
    if not is_folder and (os.path.lexists(path) or not {"*", "?"} & set(path.name)):
        return [path]
    try:
        found = list(path.iterdir() if is_folder else path.parent.glob(path.name))
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be listed: {error}. Check the path.") from error
    # The system and Excel leave hidden files and locks beside the data.
    found = [f for f in found if not f.name.startswith((".", "~$", "_")) and f not in others]
    found.sort(key=lambda file: natural_order(file.name.lower()))
    files = [file for file in found if file.is_file() and not is_folder] or [
        file
        for file in found
        if file.is_file()
        and Path(file.name.lower().removesuffix(".gz")).suffix in suffixes
        and not file.name.lower().startswith(("readme", "licen"))
    ]
    if not files:
        raise InputError(
            f"{show(str(path))} holds no file that ends in {listed(suffixes)}. Check the path."
        )
    if left := sorted({file.name for file in found} - {file.name for file in files}):
        notes.append(f"In {path}, these were not read: {listed(left)}.")
    return files


def _read_parquet(path: Path, skip_rows: Collection[int]) -> Table:
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            about = file.metadata
            require_shape(str(path), rows=about.num_rows, columns=about.num_columns)
            groups = map(about.row_group, range(about.num_row_groups))
            require_size(path, sum(group.total_byte_size for group in groups))
            # Whole numbers with gaps would become floats, which lose the last digits of an id.
            frame = file.read().to_pandas(integer_object_nulls=True)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, pyarrow.ArrowException) as error:
        raise InputError(f"{path} cannot be read as Parquet ({error}). Save it again.") from error
    return table_of_frame(frame, str(path), skip_rows)
