"""Gathers a file's rows of data into columns, and leaves out its totals and footnotes."""

import re
from array import array
from collections import Counter
from collections.abc import Sequence

import numpy as np

from fedpriv.data.limits import require_shape
from fedpriv.data.raw_rows import RawRows, Row, filled_count
from fedpriv.data.spellings import Cell, is_value, spelled
from fedpriv.data.tables import Cells, Table, distinct_names
from fedpriv.errors import InputError

_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum(me|ma)?:?|gesamt|totale?|totaal|average|mean")
_SKIP = "If the row is not data, add it to data.skip_rows."


class Body:
    """Gathers the rows of data a block at a time, and keeps each spelling once."""

    def __init__(self, raw: RawRows, header: list[Cell] | None, sample: list[list[Cell]]) -> None:
        self._raw, self._header = raw, header
        lengths = Counter(map(len, sample or [header or []]))
        usual = lengths.most_common(1)[0][0]
        ends = Counter(_end_of(cells) for cells in sample if len(cells) == usual)
        # Every row of a text file must reach this far. Some programs add gaps past it.
        self._needed = _end_of(header) if header else max(ends)
        self.width = len(header) if header else usual
        if raw.separator is None:
            self.width = max(self.width, *lengths)
        self._usual = max(usual, self._needed)
        self._places: list[dict[Cell, int]] = [{} for _ in range(self.width)]
        self._codes = [array("i") for _ in range(self.width)]
        self._numbers = array("q")

    def add(self, rows: list[Row]) -> None:
        if repeats := [row for row in rows if row[1] == self._header]:
            self._raw.leave_out(repeats[0], "the header again")
            rows = [row for row in rows if row[1] != self._header]
        self._numbers.extend(number for number, _ in rows)
        require_shape(self._raw.origin, rows=len(self._numbers), columns=self.width)
        is_usual = self.width == self._usual
        even = (r[1] if is_usual and len(r[1]) == self.width else self._evened(r) for r in rows)
        for places, codes, cells in zip(
            self._places, self._codes, zip(*even, strict=True), strict=False
        ):
            codes.extend([places.setdefault(cell, len(places)) for cell in cells])

    def without_footnotes(self, rows: list[Row]) -> list[Row]:
        while len(rows) > 1 and (kind := self._footnote_kind(rows)):
            self._raw.leave_out(rows.pop(), kind)
        return rows

    def table(self, ways_to_name: Sequence[Sequence[str]]) -> Table:
        raw = self._raw
        header = [*map(spelled, self._header or []), *[""] * self.width]
        kept = [p for p in range(self.width) if header[p] or set(self._places[p]) - {""}]
        names = [header[p] or f"column_{n}" for n, p in enumerate(kept, start=1)]
        if not (self._header or ways_to_name) and kept and kept[-1] - kept[0] >= len(kept):
            raw.notes.append(
                f"{raw.origin} has empty columns between others, and names such as column_3 do "
                "not count them. Set data.names to name every column yourself."
            )
        if ways_to_name and not self._header:
            # A column that is empty at this site still has its name.
            options = (kept, list(range(self._needed)), list(range(self.width)))
            fits = [(o, way) for way in ways_to_name for o in options if len(o) == len(way)]
            if not fits:
                raise InputError(
                    f"{raw.origin} has {len(kept)} columns and no header, and data.names has "
                    f"{len(ways_to_name[0])}. Give one name for each column."
                )
            kept, names = fits[0][0], list(fits[0][1])
        return Table(
            origin=raw.origin,
            row_numbers=np.array(self._numbers, dtype=np.int64),
            columns=[
                Cells(
                    name,
                    np.frombuffer(self._codes[p], dtype=np.intc),
                    list(self._places[p]),
                    is_unnamed=bool(self._header) and not header[p],
                )
                for name, p in zip(distinct_names(names, raw.origin, raw.notes), kept, strict=True)
            ],
            has_header=bool(self._header or ways_to_name),
            separator=raw.separator,
            guesses=raw.guesses,
            notes=raw.notes,
            doubts=raw.doubts,
        )

    def _evened(self, row: Row) -> list[Cell]:
        (number, cells), is_text = row, self._raw.separator is not None
        place = f"{self._raw.origin}, row {number}"
        limit = self._needed if is_text and len(cells) > self._usual else self.width
        if filled_count(cells[limit:]):
            raise InputError(
                f"{place}: it has more columns than the table's {limit}. Put a value that holds "
                f"the separator, such as a decimal comma, in quotes, or set data.separator. {_SKIP}"
            )
        if is_text and len(cells) < self._needed:
            name = self._header and spelled(self._header[len(cells)])
            raise InputError(
                f"{place}: the {name or f'column {len(cells) + 1}'} is missing, for the row has "
                f"{len(cells)} of {self._needed} cells. Add the missing separators. {_SKIP}"
            )
        return cells[: self.width] + [""] * (self.width - len(cells))

    def _footnote_kind(self, rows: list[Row]) -> str | None:
        *above, (number, cells) = rows
        (place, first), *others = ((p, cell) for p, cell in enumerate(cells) if cell != "")
        known = self._places[place] if place < self.width else {}
        if is_value(first) or first in known or any(first in row for _, row in above):
            return None
        if _TOTAL.fullmatch(spelled(first).lower()) and all(is_value(c) for _, c in others):
            return "totals"
        is_short = self._raw.separator is not None and len(cells) < self._needed
        # A row of data may hold a name and nothing else.
        stands_apart = number > above[-1][0] + 1 or len(spelled(first).split()) > 2
        return "a footnote" if not others and (is_short or stands_apart) else None


def _end_of(cells: list[Cell]) -> int:
    return max(place for place, cell in enumerate(cells, start=1) if cell != "")
