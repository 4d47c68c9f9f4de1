"""Finds rows among the data that only describe others: sums, subtotals and headings."""

import re
from collections.abc import Sequence

import numpy as np

from fedpriv.arrays import Doubles, Flags
from fedpriv.data.tables.cells import GAPS_AMONG_NUMBERS
from fedpriv.data.tables.table import Cells, Table

TOTAL = re.compile(
    r"(grand |sub[ -]?)?totals?:?|sum(me|ma)?:?|gesamt|totale?|totaal|average|mean", re.IGNORECASE
)
_TOTAL_OF_SOMETHING = re.compile(rf"({TOTAL.pattern})(\W.*)?|.*\W({TOTAL.pattern})", re.IGNORECASE)

# The terms may have been rounded after they were added up.
_TOLERANCE = 1e-3
# Fewer rows, or fewer or smaller numbers, may well add up by chance.
_FEWEST_ROWS, _FEWEST_TERMS, _LEAST_WHOLE_SUM = 4, 6, 15
_MOST_GROUPS_OF_ONE = 20
_MOST_NUMBERS_AT_ONCE = 2**18

# The place of each row that is a sum, and that of the first row that it adds up.
_Blocks = dict[int, int]


def summary_rows(table: Table) -> dict[int, str]:
    """Returns what each such row is, by its number."""
    if len(table) <= _FEWEST_ROWS or not table.columns:
        return {}
    words = [_words_in(cells) for cells in table.columns]
    headings, totals = _headings(table, words), _marked(table, words, _TOTAL_OF_SOMETHING)
    found = _bare_totals(table, words)
    for values in _amounts(table.columns):
        found |= _labelled_sums(values, totals)
        rest = np.flatnonzero(~found & ~headings)
        found[rest[_unlabelled_sums(values[rest])]] = True
    kinds = np.where(found, "totals", "a heading")[found | headings].tolist()
    return dict(zip(table.row_numbers[found | headings].tolist(), kinds, strict=True))


def _words_in(cells: Cells) -> Flags:
    """Marks the spellings that are no number, date or gap."""
    return ~cells.is_value & ~cells.gaps(GAPS_AMONG_NUMBERS)


def _is_mostly(cells: Cells, marked: Flags) -> bool:
    return bool(2 * cells.counts[marked].sum() > len(cells.codes))


def _marked(table: Table, words: Sequence[Flags], pattern: re.Pattern[str]) -> Flags:
    rows = np.zeros(len(table), dtype=bool)
    for cells, own in zip(table.columns, words, strict=True):
        fits = own.copy()
        fits[own] = [bool(pattern.fullmatch(str(cells.distinct[p]))) for p in own.nonzero()[0]]
        rows |= fits[cells.codes]
    return rows


def _headings(table: Table, words: Sequence[Flags]) -> Flags:
    """A heading is alone in its row, and unlike the other cells of its column."""
    filled = sum(np.not_equal(np.array(c.distinct, object), "")[c.codes] for c in table.columns)
    rows = np.zeros(len(table), dtype=bool)
    if np.median(filled) < 2:
        return rows
    follows_a_gap = np.diff(table.row_numbers, prepend=table.row_numbers[0]) > 1
    for cells, own in zip(table.columns, words, strict=True):
        is_single = (own & (cells.counts == 1))[cells.codes]
        is_odd = follows_a_gap | (np.median(filled) > 2 and is_single.mean() < 0.25)
        # Where a column holds names or texts, a row of data may have nothing else.
        rows |= is_single & is_odd & (filled == 1)
    return rows


def _bare_totals(table: Table, words: Sequence[Flags]) -> Flags:
    """Marks rows whose only text is a word such as "Mean", where data has values or more text."""
    pairs = list(zip(table.columns, words, strict=True))
    texts = sum(own[cells.codes] for cells, own in pairs)
    if np.median(texts) < 2:
        words = [own & _is_mostly(cells, cells.is_value) for cells, own in pairs]
    marked = _marked(table, words, TOTAL)
    bare: Flags = marked & (texts == 1)
    return bare & (2 * bare.sum() > marked.sum())


def _amounts(columns: Sequence[Cells]) -> list[Doubles]:
    """Returns the columns of numbers with 0 for a gap, once for each decimal mark that matters."""
    typed = [c for c in columns if _is_mostly(c, np.isfinite(np.fmax(*c.numbers.T)))]
    is_open = any((np.abs(c.numbers[:, 0] - c.numbers[:, 1]) > 0).any() for c in typed)

    def read(cells: Cells, way: int) -> Doubles:
        wanted, other = cells.numbers[:, way], cells.numbers[:, 1 - way]
        return np.nan_to_num(np.where(np.isnan(wanted), other, wanted)).clip(-1e100, 1e100)

    ways = range(1 + is_open) if typed else ()
    return [np.column_stack([read(c, way)[c.codes] for c in typed]) for way in ways]


def _labelled_sums(values: Doubles, labelled: Flags) -> Flags:
    """A label such as "Total" may also be a category, so most of its rows must add up."""
    found, places = np.zeros_like(labelled), np.flatnonzero(labelled).tolist()
    if not places:
        return found
    sums, blocks = _Sums(np.where(labelled[:, None], 0, values)), _Blocks()
    for earlier, row in zip([-1, *places], places, strict=False):
        if (start := sums.start_of(values[row], row, floor=earlier + 1)) is not None:
            blocks[row] = start
        elif sums.is_of_all(values[row], row):
            blocks[row] = 0
    found[list(blocks)] = 2 * len(blocks) > len(places) and sums.are_telling(values, blocks)
    return found


def _unlabelled_sums(values: Doubles) -> list[int]:
    """Such sums count only if together they cover every other row, from below or from above."""
    last = len(values) - 1
    return _covering_sums(values) or [last - row for row in _covering_sums(values[::-1])]


def _covering_sums(values: Doubles) -> list[int]:
    if len(values) <= _FEWEST_ROWS:
        return []
    sums, last = _Sums(values), len(values) - 1
    # Above a grand total each amount stands twice: in its row, and in its subtotal.
    grand = [last] if sums.is_of_all(2 * values[last], last) else []
    row, blocks = last - len(grand), _Blocks()
    while row > 0 and (start := sums.start_of(values[row], row)) is not None:
        blocks[row], row = start, start - 1
        # Rows that repeat each other are no sums, and need not be followed to the top.
        if len(blocks) > _MOST_GROUPS_OF_ONE and last - row < 2.5 * len(blocks):
            return []
    covers = row == -1 and len(values) - len(blocks) - len(grand) >= _FEWEST_ROWS
    return [*blocks, *grand] if covers and sums.are_telling(values, blocks) else []


class _Sums:
    """Tells which of the rows above it a row adds up, in most of the cells that it fills."""

    def __init__(self, terms: Doubles) -> None:
        self._terms = terms
        self._above = np.zeros((len(terms) + 1, terms.shape[1]))
        np.cumsum(terms, axis=0, out=self._above[1:])

    def is_of_all(self, total: Doubles, row: int) -> bool:
        return bool(self._agreement(total, row, 0, 1)[0] > 0.5)

    def start_of(self, total: Doubles, row: int, floor: int = 0) -> int | None:
        """Looks at ever more rows at once, so the time follows the number that it has to pass."""
        end, size = row, 16
        best, found = 0.5, None
        while end > floor:
            start = max(end - size, floor)
            shares = self._agreement(total, row, start, end)
            fitting = np.flatnonzero(shares > 0.5)
            if found is None and len(fitting):
                shares = shares[: fitting[-1] + 1]
            # Rows of zeros, or the tolerance, let several starts in a row fit.
            for place in range(len(shares) - 1, -1, -1) if len(fitting) or found else ():
                if shares[place] <= 0.5:
                    return found
                if shares[place] >= best:
                    best, found = shares[place], start + place
            end, size = start, min(2 * size, _MOST_NUMBERS_AT_ONCE // len(total) + 1)
        return found

    def are_telling(self, values: Doubles, blocks: _Blocks) -> bool:
        """Most sums must exceed their terms, and differ as the thirds of 1, 2, 3, 1, 2, 3 don't."""
        counts = []
        for row, start in blocks.items():
            terms, total = self._terms[start:row], values[row]
            adds_up = np.isclose(terms.sum(axis=0), total, rtol=_TOLERANCE, atol=0)
            exceeds = np.abs(total) > (1 + 10 * _TOLERANCE) * np.abs(terms).max(axis=0, initial=0)
            is_rare = (np.abs(total) >= _LEAST_WHOLE_SUM) | (total % 1 != 0)
            counts.append(int(np.count_nonzero(terms[:, adds_up & exceeds & is_rare])))
        if sum(counts) < _FEWEST_TERMS or 2 * counts.count(0) > len(counts):
            return False
        return 2 * len(np.unique(values[list(blocks)], axis=0)) > len(blocks)

    def _agreement(self, total: Doubles, row: int, start: int, end: int) -> Doubles:
        """Returns the share of cells that add up, for each first row from `start` to `end`."""
        used = total != 0
        # A subtotal may repeat its group's number, such as a year.
        if (differs := used & (total != self._terms[row - 1])).any():
            used = differs
        error = self._above[row, used] - self._above[start:end, used] - total[used]
        agrees = np.abs(error) <= _TOLERANCE * np.abs(total[used])
        shares: Doubles = agrees.sum(axis=1) / max(used.sum(), 1)
        return shares
