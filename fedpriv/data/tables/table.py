"""A table as it was read: named columns of cells that are not yet numbers or categories."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from fedpriv.arrays import Doubles, Flags, Indices
from fedpriv.data.files import require_shape
from fedpriv.data.tables.cells import (
    Cell,
    Readings,
    as_cell,
    category_key,
    date_readings,
    is_gap,
    name_key,
    number_readings,
    tidy,
)
from fedpriv.errors import InputError
from fedpriv.settings.base import nearest, show

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class Cells:
    """A column. Row i holds `distinct[codes[i]]`, so each spelling is worked out once."""

    name: str
    codes: NDArray[np.integer[Any]]
    distinct: list[Cell]
    # The header has a gap above it, as above a DataFrame's index or a remark in the margin.
    is_unnamed: bool = False

    @cached_property
    def counts(self) -> Indices:
        return np.bincount(self.codes, minlength=len(self.distinct))

    @cached_property
    def keys(self) -> list[str]:
        return list(map(category_key, self.distinct))

    @cached_property
    def numbers(self) -> Doubles:
        """Both readings of each spelling."""
        return self._readings(number_readings, np.arange(len(self.distinct)))

    @cached_property
    def dates(self) -> Doubles:
        return self._readings(date_readings, self._not_numbers)

    def gaps(self, known: frozenset[str]) -> Flags:
        """Marks the spellings that are among the `known` ones for a missing value."""
        marks = np.zeros(len(self.distinct), dtype=bool)
        others = self._not_numbers.tolist()
        marks[others] = [is_gap(self.distinct[place], known) for place in others]
        return marks

    @property
    def is_empty(self) -> bool:
        return all(cell == "" for cell in self.distinct)

    @cached_property
    def _not_numbers(self) -> Indices:
        return np.flatnonzero(np.isnan(self.numbers).all(axis=1))

    def _readings(self, read: Callable[[Cell], Readings], places: Indices) -> Doubles:
        found = np.full((len(self.distinct), 2), np.nan)
        cells = map(self.distinct.__getitem__, places.tolist())
        found[places] = np.fromiter(map(read, cells), dtype=(float, 2), count=len(places))
        return found


@dataclass(kw_only=True, eq=False)
class Table:
    origin: str
    row_numbers: Indices
    columns: list[Cells]
    has_header: bool = True
    separator: str | None = None
    # The settings that say which reading of numbers and dates is meant.
    decimal: str | None = None
    date_order: str | None = None
    # Then one row may not decide how the others are read, so neither setting is guessed.
    has_claim: bool = False
    # An image or an array for each row. The columns then hold only labels, clients and persons.
    tensor: NDArray[Any] | None = None
    # The client that holds the rows, where each has a file.
    site: str = ""
    guesses: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    # For numbers and for dates, the conventions that its columns show. Filled in when needed.
    ways_shown: dict[str, set[int]] = field(default_factory=dict)
    # The values that were guessed for `decimal` and `date_order`.
    guessed: dict[str, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.row_numbers)

    def require_rows(self) -> None:
        """Raises InputError unless there are rows, and no doubt about which they are."""
        if self.doubts:
            raise InputError(self.doubts[0])
        if not len(self):
            raise InputError(f"{self.origin} has a header and no rows. Give a file with rows.")

    def rearranged(self, rows: Indices) -> Self:
        """Returns a table of just these rows, in this order, of which nothing is known yet."""
        columns = []
        for cells in self.columns:
            used, codes = np.unique(cells.codes[rows], return_inverse=True)
            columns.append(replace(cells, codes=codes, distinct=[cells.distinct[n] for n in used]))
        return replace(
            self,
            row_numbers=self.row_numbers[rows],
            columns=columns,
            tensor=None if self.tensor is None else self.tensor[rows],
            notes=[],
            ways_shown={},
        )

    def find(self, name: str) -> Cells | None:
        """Letter case, spaces and underscores count only where two columns differ in no more."""
        alike = self._by_key.get(name_key(name), [])
        same = alike if len(alike) == 1 else [cells for cells in alike if cells.name == name]
        return same[0] if same else None

    def column(self, name: str, setting: str) -> Cells:
        if cells := self.find(name):
            return cells
        names = {cells.name.lower(): cells.name for cells in self.columns}
        hint = f" Did you mean {show(names[match])}?" if (match := nearest(name, names)) else ""
        if not self.has_header:
            hint += " It seems to have no header: set data.names, or data.header to its row."
        raise InputError(
            f"{self.origin} has no column {show(name)}, which {setting} needs.{hint} "
            f"Its columns are {listed(cells.name for cells in self.columns)}."
        )

    def place_of(self, cells: Cells, marked: Flags) -> tuple[str, str]:
        """Returns where the first of the `marked` spellings stands, and that spelling."""
        row = int(marked[cells.codes].argmax())
        place = f"{self.origin}, row {self.row_numbers[row]}, column {show(cells.name)}"
        return place, show(cells.distinct[cells.codes[row]])

    @cached_property
    def _by_key(self) -> dict[str, list[Cells]]:
        found: dict[str, list[Cells]] = {}
        for cells in self.columns:
            found.setdefault(name_key(cells.name), []).append(cells)
        return found


def table_of_frame(frame: "pd.DataFrame", origin: str, skip_rows: Collection[int] = ()) -> Table:
    import pandas as pd

    require_shape(origin, rows=len(frame), columns=frame.shape[1])
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    numbers = np.arange(1, len(frame) + 1)
    numbers = numbers[~np.isin(numbers, np.fromiter(skip_rows, dtype=np.int64))]
    frame = frame.iloc[numbers - 1] if skip_rows else frame
    table = Table(origin=origin, row_numbers=numbers, columns=[])
    names = distinct_names([str(name) for name in frame.columns], origin, table.notes)
    for name, (_, series) in zip(names, frame.items(), strict=True):
        try:
            codes, found = pd.factorize(series)
        except (TypeError, NotImplementedError):
            table.notes.append(
                f"{origin}: the column {show(name)} was left out, as its cells hold lists or "
                "tables, and a cell may hold one value. Spread it over several columns to use it."
            )
            continue
        distinct = [as_cell(v.item() if isinstance(v, np.generic) else v) for v in found.tolist()]
        if (codes < 0).any():
            codes, distinct = np.where(codes < 0, len(distinct), codes), [*distinct, ""]
        # This is what pandas calls a column that had no name in its file.
        is_unnamed = bool(re.fullmatch(r"Unnamed: \d+", name))
        table.columns.append(Cells(name, codes, distinct, is_unnamed))
    return table


def distinct_names(names: list[str], origin: str, notes: list[str]) -> list[str]:
    seen, distinct = Counter[str](), []
    for name in map(tidy, names):
        seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
        if seen[name] > 1:
            notes.append(f"{origin} repeats a name, so one column is called {show(distinct[-1])}.")
    return distinct


def listed(values: Iterable[Any], most: int = 12) -> str:
    shown = list(values)
    more = f" and {len(shown) - most:,} more" if len(shown) > most else ""
    return ", ".join(map(show, shown[:most])) + more
