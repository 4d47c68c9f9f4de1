"""Reads a table from a file or a DataFrame, by the settings that say how."""

import codecs
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from fedpriv.data.files import MOST_COLUMNS, require_size
from fedpriv.data.tables.cells import natural_order
from fedpriv.data.tables.formats import FORMAT_SUFFIXES, PARQUET, format_of, read_parquet, read_text
from fedpriv.data.tables.summaries import summary_rows
from fedpriv.data.tables.table import Table, listed, table_of_frame
from fedpriv.errors import InputError
from fedpriv.settings.base import Count, Settings, show

_WORKBOOKS = (".xlsx", ".xlsm")
TABLE_SUFFIXES = (
    ".csv",
    ".tsv",
    ".tab",
    ".data",
    ".dat",
    ".txt",
    *_WORKBOOKS,
    *PARQUET,
    *FORMAT_SUFFIXES,
)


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
    """By default a tab, `;`, `,`, `|`, `::` or spaces, as CleverCSV detects it from the first
    lines."""
    sheet: str | None = None
    """By default the widest sheet among those that name the label; a tie is refused. Formulas count
    by their saved values."""
    header: bool | Count | None = None
    """The header's row number, or false. By default the fullest row of text above the numbers; rows
    above it are titles."""
    names: Annotated[list[str], Field(min_length=1, max_length=MOST_COLUMNS)] | None = None
    """The columns' names. Without these or a header they are `column_1`, `column_2` and so on."""
    skip_rows: list[Count] | None = None
    """Rows of `path` to leave out. Setting it, even to `[]`, replaces the guess, which leaves out
    units, sums, headings and footnotes."""
    decimal: Literal[".", ","] | None = None
    """By default `1,234` follows the other cells of its column, or else of its file. If none tells
    it is refused, as is `1.234` in a file with semicolons. A run with noise makes no such guess."""
    date_order: Literal["day-first", "month-first"] | None = None
    """For dates such as `01/02/2024`; guessed like `decimal`. Dates with full stops are
    day-first."""

    def read_table(
        self,
        source: Any,
        *,
        wanted: Sequence[str] = (),
        optional: str = "",
        skips: bool = True,
        finds_sums: bool = True,
    ) -> Table:
        """Takes a path or a DataFrame. A file without a header may lack the column `optional`."""
        # pandas takes long to import, and most runs read no table.
        import pandas as pd

        skipped = frozenset(self.skip_rows) if skips and self.skip_rows is not None else None

        def sifted(table: Table) -> Table:
            found = summary_rows(table) if finds_sums and skipped != frozenset() else {}
            if found and skipped:
                table.notes.append(
                    f"{table.origin}, row {min(found)} looks like {found[min(found)]}, and was "
                    "kept, as data.skip_rows is set and does not list it."
                )
            return table if skipped else table.without(found)

        if isinstance(source, pd.DataFrame):
            table = sifted(table_of_frame(source, "The DataFrame", skipped or ()))
        elif isinstance(source, Path):
            table = self._read_file(source, skipped, wanted, optional, sifted)
        else:
            raise InputError(
                f"The rows are a {type(source).__name__}. Give a pandas DataFrame or a path."
            )
        table.decimal, table.date_order = self.decimal, self.date_order
        return table

    def _read_file(
        self,
        path: Path,
        skipped: frozenset[int] | None,
        wanted: Sequence[str],
        optional: str,
        sifted: Callable[[Table], Table],
    ) -> Table:
        from fedpriv.data.tables.layout import TableLayout, table_in
        from fedpriv.data.tables.sheets import decoded_lines, opened_sheet, read_delimited

        require_file(path)
        if path.suffix.lower() in PARQUET:
            return sifted(read_parquet(path, wanted, skipped or ()))
        if format := format_of(path, is_delimited=bool(self.separator)):
            lines = decoded_lines(path, self.encoding)[0]
            table = read_text(format, str(path), lines, skipped or ())
            # Of these, only JSON is ever exported from a spreadsheet with its sums.
            return sifted(table) if format == "JSON" else table
        names = [self.names, [n for n in self.names if n != optional]] if self.names else []
        layout = TableLayout(header=self.header, names=names, skip_rows=skipped, wanted=wanted)
        if path.suffix.lower() in _WORKBOOKS:
            with opened_sheet(path, self.sheet, wanted) as raw:
                return table_in(raw, layout, sifted)
        return table_in(read_delimited(path, self.encoding, self.separator), layout, sifted)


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
    # Beside other tables, a .json file describes them.
    files = [file for file in files if not is_folder or file.suffix.lower() != ".json"] or files
    if not files:
        raise InputError(
            f"{show(str(path))} holds no file that ends in {listed(suffixes)}. Check the path."
        )
    if left := sorted({file.name for file in found} - {file.name for file in files}):
        notes.append(f"In {path}, these were not read: {listed(left)}.")
    return files
