"""Finds the table in a file's rows: below its titles and its header, and above its footnotes."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from fedpriv.data.files import require_shape
from fedpriv.data.tables.cells import GAPS, GAPS_AMONG_NUMBERS, Cell, is_gap, name_key, spelled
from fedpriv.data.tables.table import Cells, Table, distinct_names
from fedpriv.errors import InputError

# A row's number, as a spreadsheet shows it, and its cells.
Row = tuple[int, list[Cell]]

_MOST_TITLES = 50
_ROWS_EXAMINED = 100
_MOST_FOOTNOTES = 20
_CELLS_AT_ONCE = 250_000

_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum(me|ma)?:?|gesamt|totale?|totaal|average|mean")
_SKIP = "If the row is not data, add it to data.skip_rows."


@dataclass(kw_only=True)
class RawRows:
    """A file's rows, with its titles and its header still among them. The rest is as in `Table`."""

    origin: str
    rows: Iterator[Row]
    # None for a workbook, whose rows end at their last value.
    separator: str | None
    guesses: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)

    def leave_out(self, number: int, kind: str) -> None:
        self.notes.append(f"{self.origin}, row {number} was left out as {kind} (data.skip_rows).")


@dataclass(frozen=True, kw_only=True)
class TableLayout:
    """What the user says of a file, or wants from it."""

    header: bool | int | None = None
    # Each is a way to name a file's columns, and the first that is long enough counts.
    names: Sequence[Sequence[str]] = ()
    # With None, rows of units, totals and footnotes are found by their look.
    skip_rows: frozenset[int] | None = None
    wanted: Sequence[str] = ()


def filled_count(cells: list[Cell]) -> int:
    return len(cells) - cells.count("")


def values_among(cells: Iterable[Cell]) -> set[Cell]:
    """Returns those that are numbers or dates."""
    found = Cells(pd.Series(list(cells), dtype=object))
    is_value = ~np.isnan(np.hstack([found.numbers, found.dates])).all(axis=1)
    return set(itertools.compress(found.distinct, np.ravel(is_value)))


class Shape:
    """Which columns of the first rows hold numbers or dates. Other rows are judged against it."""

    def __init__(self, rows: list[list[Cell]]) -> None:
        self.rows = rows
        self._fullest = max(map(filled_count, rows))
        self._values = values_among(itertools.chain(*rows))
        balance, typed = Counter[int](), set()
        for cells in filter(self.is_wide, rows):
            for place, cell in enumerate(cells):
                if cell in self._values:
                    balance[place] += 1
                    typed.add(place)
                elif not is_gap(cell, GAPS_AMONG_NUMBERS):
                    balance[place] -= 1
        self._typed = sorted(place for place in typed if balance[place] >= 0)

    def is_wide(self, cells: list[Cell]) -> bool:
        return 2 * filled_count(cells) > self._fullest

    def header_place(self) -> int | None:
        top = self.rows[:_MOST_TITLES]
        merits = [len(set(cells) - {""}) if self._could_name(cells) else 0 for cells in top]
        best = merits.index(max(merits))
        # Two cells above a wider header are a detail of the export, such as its date.
        least = min(3, merits[best])
        if not merits[best] or any(
            filled_count(cells) >= least and self._is_data(cells) for cells in top[:best]
        ):
            return None
        below = self.rows[best + 1 :]
        repeated = sum(
            any(cell in cells[place : place + 1] for cells in below if cells != top[best])
            for place, cell in enumerate(top[best])
            if cell != ""
        )
        return best if self._typed or 2 * repeated < merits[best] else None

    def title_count(self) -> int:
        """For a file without a header."""
        is_title = (
            filled_count(cells) <= 2 and not self.is_wide(cells) and not self._is_data(cells)
            for cells in self.rows
        )
        return len(list(itertools.takewhile(bool, is_title)))

    def holds_units(self, cells: list[Cell]) -> bool:
        values, words = self._under_typed(cells)
        typed = [cells[place] for place in self._typed if place < len(cells)]
        is_bare = filled_count(typed) == filled_count(cells) > 1 and not all(
            is_gap(c, GAPS) for c in typed
        )
        return not values and (len(words) > 1 or is_bare) and not self._is_named_data(cells)

    def _is_named_data(self, cells: list[Cell]) -> bool:
        """Tells whether a cell outside the typed columns is a category that other rows have."""
        others = set(range(len(cells))).difference(self._typed)
        return any(
            row is not cells and cells[place] != "" and cells[place] in row[place : place + 1]
            for place in others
            for row in self.rows
        )

    def _could_name(self, cells: list[Cell]) -> bool:
        values, words = self._under_typed(cells)
        is_names = not self._typed or len(words) > len(values) or _counts_up(values, words)
        return is_names and self.is_wide(cells)

    def _is_data(self, cells: list[Cell]) -> bool:
        values, words = self._under_typed(cells)
        return len(values) > len(words)

    def _under_typed(self, cells: list[Cell]) -> tuple[list[Cell], list[Cell]]:
        under = [cells[place] for place in self._typed if place < len(cells)]
        filled = [cell for cell in under if not is_gap(cell, GAPS_AMONG_NUMBERS)]
        values = [cell for cell in filled if cell in self._values]
        return values, [cell for cell in filled if cell not in self._values]


def find_header(raw: RawRows, top: list[Row], shape: Shape, layout: TableLayout) -> int | None:
    if layout.header is False:
        return None
    if layout.header is not None and layout.header is not True:
        if layout.header not in (numbers := [number for number, _ in top]):
            raise InputError(
                f"data.header = {layout.header} is not one of the first {len(top)} rows of "
                f"{raw.origin} that hold anything. Set it to the row of the columns' names."
            )
        return numbers.index(layout.header)
    if (place := shape.header_place()) is not None:
        return place
    first = shape.title_count()
    names = {name_key(spelled(cell)) for cell in top[first][1]}
    is_named = layout.wanted and names.issuperset(map(name_key, layout.wanted))
    return first if layout.header or (is_named and not layout.names) else None


def _counts_up(values: list[Cell], words: list[Cell]) -> bool:
    """Columns are also named by years, or from 0 as a DataFrame's are."""
    texts = list(map(spelled, values))
    if len(texts) < (2 if words else 3) or not re.fullmatch(r"0|(19|20)\d\d", texts[0]):
        return False
    return texts == [str(int(texts[0]) + step) for step in range(len(texts))]


class Body:
    """The rows under the header, as a DataFrame whose columns are numbered from 0."""

    def __init__(self, raw: RawRows, header: list[Cell] | None, rows: Iterator[Row]) -> None:
        self._raw, self._header = raw, header
        top = list(itertools.islice(rows, _ROWS_EXAMINED))
        sample = [cells for _, cells in top]
        lengths = Counter(map(len, sample or [header or []]))
        usual = lengths.most_common(1)[0][0]
        ends = (_end_of(cells) for cells in sample if len(cells) == usual)
        # Every row of a text file must reach this far. Some programs add gaps past it.
        self._needed = _end_of(header) if header else max(ends)
        self._width = len(header) if header else usual
        if raw.separator is None:
            self._width = max(self._width, *lengths)
        self._usual = max(usual, self._needed)
        # The rows that have too many or too few cells, which is a fault if they are data.
        self._uneven: dict[int, list[Cell]] = {}
        self._frame = pd.concat(self._blocks(itertools.chain(top, rows)))

    def leave_out_repeated_headers(self) -> None:
        if self._header:
            repeats = self._rows_like(self._header)
            if repeats:
                self._raw.leave_out(repeats[0], "the header again")
            self._frame = self._frame.drop(repeats)

    def leave_out_footnotes(self) -> None:
        for _ in range(_MOST_FOOTNOTES):
            if len(self._frame) < 2 or not (kind := self._footnote_kind()):
                break
            self._raw.leave_out(self._frame.index[-1], kind)
            self._frame = self._frame.iloc[:-1]

    def table(self, ways_to_name: Sequence[Sequence[str]]) -> Table:
        raw, frame = self._raw, self._frame
        for number, cells in self._uneven.items():
            if number in frame.index:
                raise self._fault_of(number, cells)
        header = [*map(spelled, self._header or []), *[""] * self._width]
        kept = [p for p in range(self._width) if header[p] or frame[p].ne("").any()]
        names = [header[p] or f"column_{n}" for n, p in enumerate(kept, start=1)]
        if not (self._header or ways_to_name) and kept and kept[-1] - kept[0] >= len(kept):
            raw.notes.append(
                f"{raw.origin} has empty columns between others, and names such as column_3 do "
                "not count them. Set data.names to name every column yourself."
            )
        if ways_to_name and not self._header:
            # A column that is empty at this site still has its name.
            options = (kept, list(range(self._needed)), list(range(self._width)))
            fits = [(o, way) for way in ways_to_name for o in options if len(o) == len(way)]
            if not fits:
                raise InputError(
                    f"{raw.origin} has {len(kept)} columns and no header, and data.names has "
                    f"{len(ways_to_name[0])}. Give one name for each column."
                )
            kept, names = fits[0][0], list(fits[0][1])
        names = distinct_names(names, raw.origin, raw.notes)
        return Table(
            origin=raw.origin,
            frame=frame[kept].set_axis(names, axis="columns"),
            unnamed={n for n, p in zip(names, kept, strict=True) if self._header and not header[p]},
            has_header=bool(self._header or ways_to_name),
            separator=raw.separator,
            guesses=raw.guesses,
            notes=raw.notes,
            doubts=raw.doubts,
        )

    def _blocks(self, rows: Iterator[Row]) -> Iterator[pd.DataFrame]:
        """Text is kept by Arrow, which takes a fraction of the memory that Python's strings do."""
        size, kind = _CELLS_AT_ONCE // self._width + 1, "str" if self._raw.separator else object
        for done in itertools.count(0, size):
            block = list(itertools.islice(rows, size))
            require_shape(self._raw.origin, rows=done + len(block), columns=self._width)
            numbers = np.array([number for number, _ in block], dtype=np.int64)
            cells = list(itertools.starmap(self._evened, block))
            yield pd.DataFrame(cells, numbers, range(self._width), dtype=kind)
            if len(block) < size:
                return

    def _evened(self, number: int, cells: list[Cell]) -> list[Cell]:
        if len(cells) == self._width == self._usual:
            return cells
        if self._is_short(cells) or filled_count(cells[self._limit_for(cells) :]):
            self._uneven[number] = cells
        return cells[: self._width] + [""] * (self._width - len(cells))

    def _is_short(self, cells: list[Cell]) -> bool:
        return self._raw.separator is not None and len(cells) < self._needed

    def _limit_for(self, cells: list[Cell]) -> int:
        return self._needed if self._raw.separator and len(cells) > self._usual else self._width

    def _fault_of(self, number: int, cells: list[Cell]) -> InputError:
        place = f"{self._raw.origin}, row {number}"
        if not self._is_short(cells):
            return InputError(
                f"{place}: it has more columns than the table's {self._limit_for(cells)}. Put a "
                "value that holds the separator, such as a decimal comma, in quotes, or set "
                f"data.separator. {_SKIP}"
            )
        name = self._header and spelled(self._header[len(cells)])
        return InputError(
            f"{place}: the {name or f'column {len(cells) + 1}'} is missing, for the row has "
            f"{len(cells)} of {self._needed} cells. Add the missing separators. {_SKIP}"
        )

    def _cells_of(self, number: int) -> list[Cell]:
        return self._uneven.get(number) or list(self._frame.loc[number])

    def _rows_like(self, cells: list[Cell]) -> list[int]:
        alike = self._frame
        for place, cell in enumerate(cells[: self._width]):
            if len(alike) and not (same := alike[place].eq(cell)).all():
                alike = alike[same]
        return alike.index.tolist()

    def _footnote_kind(self) -> str | None:
        above, number = self._frame.index[-2:]
        cells = self._cells_of(number)
        (place, first), *others = ((p, cell) for p, cell in enumerate(cells) if cell != "")
        values = values_among(cells)
        if first in values or (place < self._width and self._frame[place].eq(first).sum() > 1):
            return None
        if _TOTAL.fullmatch(spelled(first).lower()) and all(c in values for _, c in others):
            return "totals"
        # A row of data may hold a name and nothing else.
        stands_apart = number > above + 1 or len(spelled(first).split()) > 2
        return "a footnote" if not others and (self._is_short(cells) or stands_apart) else None


def _end_of(cells: list[Cell]) -> int:
    return max(place for place, cell in enumerate(cells, start=1) if cell != "")


def table_in(raw: RawRows, layout: TableLayout) -> Table:
    skipped, guesses_rows = layout.skip_rows or (), layout.skip_rows is None
    rows = (row for row in raw.rows if filled_count(row[1]) and row[0] not in skipped)
    top = list(itertools.islice(rows, _ROWS_EXAMINED))
    if not top:
        raise InputError(f"{raw.origin} is empty. Give a file that holds rows.")
    require_shape(raw.origin, rows=0, columns=max(len(cells) for _, cells in top))
    shape = Shape([cells for _, cells in top])
    place = find_header(raw, top, shape, layout)
    header = None if place is None else top[place][1]
    titles = shape.title_count() if place is None else place
    start = titles + (header is not None)
    if guesses_rows and header and start + 1 < len(top) and shape.holds_units(top[start][1]):
        raw.leave_out(top[start][0], "units")
        start += 1
    if titles and start < len(top):
        raw.notes.append(
            f"{raw.origin} was read from row {top[start][0]}. What stands in row {top[0][0]} was "
            "taken for a title (data.header)."
        )
    raw.guesses.append(
        f"The header is row {top[titles][0]} (data.header)."
        if header
        else "There is no header (data.header, data.names)."
    )
    body = Body(raw, header, itertools.chain(top[start:], rows))
    body.leave_out_repeated_headers()
    if guesses_rows:
        body.leave_out_footnotes()
    return body.table(layout.names)
