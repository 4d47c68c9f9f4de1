"""A file's rows before the table in them is found, and what the user says of their layout."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from fedpriv.data.spellings import Cell, spelled

# A row's number, as a spreadsheet shows it, and its cells.
Row = tuple[int, list[Any]]


@dataclass(kw_only=True)
class RawRows:
    """A file's rows, with its titles and its header still among them."""

    origin: str
    rows: Iterator[Row]
    # None for a workbook, whose rows end at their last value.
    separator: str | None
    # How it was read; what was left out; and what a run must be told before it starts.
    # A run stores the notes, so they name a place and never quote a cell.
    guesses: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)

    def leave_out(self, row: Row, kind: str) -> None:
        self.notes.append(f"{self.origin}, row {row[0]} was left out as {kind} (data.skip_rows).")


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What the user says of a file, or wants from it."""

    header: bool | int | None = None
    # Each is a way to name a file's columns, and the first that is long enough counts.
    names: Sequence[Sequence[str]] = ()
    # With None, rows of units, totals and footnotes are found by their look.
    skip_rows: frozenset[int] | None = None
    wanted: Sequence[str] = ()


def filled_count(cells: list[Cell]) -> int:
    return len(cells) - cells.count("")


def text_of(cells: list[Cell]) -> str:
    return " ".join(spelled(cell) for cell in cells if cell != "")
