"""Tells a file's titles, header and units from its data, by the look of its first rows."""

import itertools
import re
from collections import Counter

from fedpriv.data.raw_rows import Layout, RawRows, Row, filled_count
from fedpriv.data.spellings import (
    GAPS,
    GAPS_AMONG_NUMBERS,
    Cell,
    is_gap,
    is_value,
    name_key,
    spelled,
)
from fedpriv.errors import InputError

_MOST_TITLES = 50


class Shape:
    """Which columns of the first rows hold numbers or dates. Other rows are judged against it."""

    def __init__(self, rows: list[list[Cell]]) -> None:
        self.rows = rows
        self._fullest = max(map(filled_count, rows))
        balance, typed = Counter[int](), set()
        for cells in filter(self.is_wide, rows):
            for place, cell in enumerate(cells):
                if is_value(cell):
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
        return list(filter(is_value, filled)), list(itertools.filterfalse(is_value, filled))


def find_header(raw: RawRows, top: list[Row], shape: Shape, layout: Layout) -> int | None:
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
