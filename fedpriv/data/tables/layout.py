"""Finds the table in a file's rows: below its titles and its header, and above its footnotes."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from fedpriv.data.files import require_shape
from fedpriv.data.tables.cells import (
    GAPS,
    GAPS_AMONG_NUMBERS,
    Cell,
    as_unit,
    is_gap,
    name_key,
    number_readings,
    spelled,
)
from fedpriv.data.tables.summaries import TOTAL
from fedpriv.data.tables.table import Cells, Table, distinct_names, notes_of_left_out
from fedpriv.errors import InputError

# A row's number, as a spreadsheet shows it, and its cells.
Row = tuple[int, list[Cell]]

_MOST_TITLES = 50
_ROWS_EXAMINED = 100
_MOST_FOOTNOTES = 20
_CELLS_AT_ONCE = 250_000

_YEAR = r"(19|20)\d\d"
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
    # By the place of its column.
    units: dict[int, dict[str, int]] = field(default_factory=dict)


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
    return set(itertools.compress(found.distinct, found.is_value))


class Shape:
    """Which columns of the first rows hold numbers or dates. Other rows are judged against it."""

    def __init__(self, top: list[Row]) -> None:
        self._numbers, self.rows = [number for number, _ in top], [cells for _, cells in top]
        self._fullest = max(map(filled_count, self.rows))
        self._values = values_among(itertools.chain(*self.rows))
        balance, typed = Counter[int](), set()
        for cells in filter(self.is_wide, self.rows):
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
        # A title may fill as many cells as the header does. An empty row then stands between them.
        for later in range(best + 1, len(top) - 1) if self._typed else ():
            if self._is_data(top[later]):
                break
            before, own, after = self._numbers[later - 1 : later + 2]
            if merits[later] == merits[best] and own - before > 1 == after - own:
                best = later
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

    def is_words_above_values(self, cells: list[Cell]) -> bool:
        return bool(self._typed) and self._could_name(cells)

    def holds_units(self, cells: list[Cell]) -> bool:
        values, words = self._under_typed(cells)
        typed = [cells[place] for place in self._typed if place < len(cells)]
        # Several words in a single cell are a heading.
        is_heading = filled_count(cells) == 1 and any(" " in spelled(word) for word in words)
        is_bare = filled_count(typed) == filled_count(cells) and not is_heading
        is_bare &= not all(is_gap(cell, GAPS) for cell in typed)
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
        is_names = not self._typed or len(words) > len(values) or self._are_labels(cells)
        return is_names and self.is_wide(cells)

    def _are_labels(self, cells: list[Cell]) -> bool:
        """Columns are also named by years or days, or from 0 as a DataFrame's are."""
        values, words = self._under_typed(cells)
        texts = list(map(spelled, values))
        if not texts or len(set(texts)) < len(texts):
            return False
        may_count = len(texts) >= (2 if words else 3) and re.fullmatch(f"0|{_YEAR}", texts[0])
        if may_count and texts == [str(int(texts[0]) + step) for step in range(len(texts))]:
            return True
        if not all(map(_is_a_time, values)) or self._is_named_data(cells):
            return False
        if len(texts) == filled_count(cells) == 1:
            return False
        # A row of data could hold years too, but then others would.
        places = [place for place in self._typed if place < len(cells) and cells[place] in values]
        others = (row for row in self.rows if row != cells and self.is_wide(row))
        below = [c for row in others for p in places for c in row[p : p + 1] if c in self._values]
        in_order = len(texts) > 2 and texts in (sorted(texts), sorted(texts, reverse=True))
        if in_order:
            return 2 * sum(map(_is_a_time, below)) < len(below)
        return bool(below) and not any(_is_a_time(cell) or _is_near_a_year(cell) for cell in below)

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
    place, wanted = shape.header_place(), set(map(name_key, layout.wanted))
    if wanted and not layout.names:
        named = [
            number
            for number, cells in enumerate(shape.rows[:_MOST_TITLES])
            if wanted <= {name_key(spelled(cell)) for cell in cells}
            and (shape.is_words_above_values(cells) or number == shape.title_count())
        ]
        if named and place not in named:
            return named[0]
    return shape.title_count() if place is None and layout.header else place


def _is_a_time(value: Cell) -> bool:
    """Tells a year or a date from other values."""
    return bool(re.fullmatch(_YEAR, spelled(value)) or np.isnan(number_readings(value)).all())


def _is_near_a_year(value: Cell) -> bool:
    return any(1000 <= number <= 3000 and not number % 1 for number in number_readings(value))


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
        self._left_out: dict[int, str] = {}

    def leave_out_units(self) -> None:
        """Takes the first row for the columns' units."""
        number = self._frame.index[0]
        for place, cell in enumerate(cells := self._cells_of(number)):
            if not is_gap(cell, GAPS_AMONG_NUMBERS):
                unit = as_unit(spelled(cell))
                # Under this unit a cell holds 12, and not 0.12 as it would with the sign.
                self._raw.units.setdefault(place, {})[unit.replace("%", "percent")] = number
        self._leave_out(self._rows_like(cells), "units")

    def leave_out_repeated_headers(self, *, with_titles: bool) -> None:
        repeats = self._rows_like(self._header) if self._header else []
        titles: list[int] = []
        for place in self._frame.index.get_indexer(pd.Index(repeats)) if with_titles else ():
            above = self._frame.index[max(place - _MOST_TITLES, 0) : place][::-1]
            titles += itertools.takewhile(self._is_a_title, above)
        self._leave_out(titles, "a title")
        self._leave_out(repeats, "the header again")

    def leave_out_footnotes(self) -> None:
        for _ in range(_MOST_FOOTNOTES):
            if not (kind := self.footnote_kind()):
                break
            self._leave_out([self._frame.index[-1]], kind)

    def footnote_kind(self) -> str | None:
        """Says what the last row is, unless it is data."""
        if len(self._frame) < 2:
            return None
        above, number = self._frame.index[-2:]
        cells = self._cells_of(number)
        (place, first), *others = ((p, cell) for p, cell in enumerate(cells) if cell != "")
        values = values_among(cells)
        if first in values or (place < self._width and self._frame[place].eq(first).sum() > 1):
            return None
        if TOTAL.fullmatch(spelled(first)) and all(cell in values for _, cell in others):
            return "totals"
        # A row of data may hold a name and nothing else.
        stands_apart = number > above + 1 or len(spelled(first).split()) > 2
        return "a footnote" if not others and (self._is_short(cells) or stands_apart) else None

    def require_even(self, table: Table) -> None:
        """Raises InputError if one of the table's rows had too many or too few cells."""
        for number, cells in self._uneven.items():
            if number in table.frame.index:
                raise self._fault_of(number, cells)

    def table(self, ways_to_name: Sequence[Sequence[str]]) -> Table:
        raw, frame = self._raw, self._frame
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
            units={
                name: raw.units[p] for name, p in zip(names, kept, strict=True) if p in raw.units
            },
            left_out=sorted(self._left_out),
            notes=raw.notes + notes_of_left_out(raw.origin, self._left_out),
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
        return self._uneven.get(number) or self._frame.loc[[number]].to_numpy()[0].tolist()

    def _rows_like(self, cells: list[Cell]) -> list[int]:
        alike = self._frame
        for place, cell in enumerate(cells[: self._width]):
            if len(alike) and not (same := alike[place].eq(cell)).all():
                alike = alike[same]
        return alike.index.tolist()

    def _leave_out(self, numbers: Sequence[int], kind: str) -> None:
        if numbers:
            self._left_out |= dict.fromkeys(map(int, numbers), kind)
            self._frame = self._frame.drop(index=list(numbers))

    def _is_a_title(self, number: int) -> bool:
        """For a row just above a header."""
        filled = [cell for cell in self._cells_of(number) if cell != ""]
        is_narrow = len(filled) <= 2 and 2 * len(filled) <= self._needed
        return is_narrow and not values_among(filled[:1])


def _end_of(cells: list[Cell]) -> int:
    return max(place for place, cell in enumerate(cells, start=1) if cell != "")


def table_in(raw: RawRows, layout: TableLayout, sifted: Callable[[Table], Table]) -> Table:
    """`sifted` may leave out further rows, whose number of cells then does not matter."""
    skipped, guesses_rows = layout.skip_rows or (), layout.skip_rows is None
    rows = (row for row in raw.rows if filled_count(row[1]) and row[0] not in skipped)
    top = list(itertools.islice(rows, _ROWS_EXAMINED))
    if not top:
        raise InputError(f"{raw.origin} is empty. Give a file that holds rows.")
    require_shape(raw.origin, rows=0, columns=max(len(cells) for _, cells in top))
    shape = Shape(top)
    place = find_header(raw, top, shape, layout)
    header = None if place is None else top[place][1]
    titles = shape.title_count() if place is None else place
    start = titles + (header is not None)
    has_units = header and start + 1 < len(top) and shape.holds_units(top[start][1])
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
    if guesses_rows and has_units:
        body.leave_out_units()
    body.leave_out_repeated_headers(with_titles=guesses_rows)
    if guesses_rows:
        body.leave_out_footnotes()
    table = sifted(body.table(layout.names))
    body.require_even(table)
    return table
