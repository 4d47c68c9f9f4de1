"""Finds the table in a file's rows: below its titles and its header, and above its footnotes."""

import itertools

from fedpriv.data.body import Body
from fedpriv.data.header import Shape, find_header
from fedpriv.data.limits import require_shape
from fedpriv.data.raw_rows import Layout, RawRows, Row, filled_count
from fedpriv.data.tables import Table
from fedpriv.errors import InputError

_ROWS_EXAMINED = 100
_MOST_FOOTNOTES = 20
_CELLS_AT_ONCE = 50_000


def table_in(raw: RawRows, layout: Layout) -> Table:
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
        raw.leave_out(top[start], "units")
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
    body = Body(raw, header, [cells for _, cells in top[start:]])
    rest, waiting = itertools.chain(top[start:], rows), list[Row]()
    while block := list(itertools.islice(rest, _CELLS_AT_ONCE // body.width + _MOST_FOOTNOTES)):
        waiting += block
        body.add(waiting[:-_MOST_FOOTNOTES])
        del waiting[:-_MOST_FOOTNOTES]
    body.add(body.without_footnotes(waiting) if guesses_rows else waiting)
    return body.table(layout.names)
