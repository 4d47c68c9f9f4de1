"""Neighbours of a user's own files, made from their cells before anything is split or encoded."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from fedpriv.arrays import Flags
from fedpriv.auditing.neighbours.neighbour import Loader, Neighbour, changes_for, distorted, some_of
from fedpriv.data.own_clients import ids_in
from fedpriv.data.own_data import OwnData, Sides
from fedpriv.data.population import Population
from fedpriv.data.rating_files import RatingRows
from fedpriv.data.ratings import Ratings
from fedpriv.data.spellings import Cell
from fedpriv.data.tables import Cells, Table
from fedpriv.data.values import gaps_in
from fedpriv.experiment.checking import Named
from fedpriv.experiment.schema import Experiment
from fedpriv.privacy.events import Adjacency
from fedpriv.randomness import Randomness


def of_tables(source: OwnData, experiment: Experiment, load: Loader) -> Iterator[list[Neighbour]]:
    """Yields those of one unit after another: the first, the last, one of the rarest label, ..."""
    training, test = source.read_sides()
    terms, ends = experiment.plan.terms, np.cumsum(list(map(len, training)))
    units = _units(source, training, terms.unit)

    def changed(unit: int, change: Adjacency) -> Experiment:
        marks = np.split(units == unit, ends[:-1])
        tables = map(partial(_changed, source, change, terms.unit), training, marks)
        sides = Sides([table for table in tables if len(table)], list(map(_copy, test)))
        return load(data=Named(experiment.data.name, source.holding(sides)))

    seen = set()
    for row in some_of(len(units), _of_the_rarest_label(source, training)):
        if (unit := int(units[row])) not in seen:
            seen.add(unit)
            table = training[number := int(np.searchsorted(ends, row, side="right"))]
            place = table.row_numbers[row - ends[number]]
            name = f"the {terms.unit} in row {place} of {table.origin}"
            yield [
                Neighbour(unit=name, change=change, load=partial(changed, unit, change))
                for change in changes_for(terms)
            ]


def of_ratings(source: Ratings, experiment: Experiment, load: Loader) -> Iterator[list[Neighbour]]:
    """The list of items counts as public, so it stays as it is."""
    found = source.read()

    def changed(user: int, change: Adjacency) -> Experiment:
        def populate(same: Ratings, randomness: Randomness) -> Population:
            rows = same.rated_items(_changed_ratings(found, user, change), randomness)
            return Population(same, randomness, preloaded=rows)

        return load(populate=populate)

    for user in some_of(len(found.user_ids), int(np.bincount(found.users).argmin())):
        name = f"user {user + 1:,} of {found.tables[0].origin}"
        yield [
            Neighbour(unit=name, change=change, load=partial(changed, user, change))
            for change in changes_for(experiment.plan.terms)
        ]


def _units(source: OwnData, tables: list[Table], unit: str) -> np.ndarray:
    """Returns a number for each row's unit."""
    if unit == "record":
        return np.arange(sum(map(len, tables)))
    if name := getattr(source.roles(), unit):
        return ids_in(tables, name, source.column(name), unit).codes
    return np.unique([t.site for t in tables], return_inverse=True)[1].repeat(
        list(map(len, tables))
    )


def _of_the_rarest_label(source: OwnData, tables: list[Table]) -> int:
    cells = [table.column(source.roles().label, "data.label") for table in tables]
    keys = np.concatenate([np.array(column.keys)[column.codes] for column in cells])
    _, first, counts = np.unique(keys, return_index=True, return_counts=True)
    return int(first[counts.argmin()])


def _copy(table: Table) -> Table:
    return table.rearranged(np.arange(len(table)))


def _changed(source: OwnData, change: Adjacency, unit: str, table: Table, marked: Flags) -> Table:
    rows = np.arange(len(table))
    if change == "add-remove" or not marked.any():
        return table.rearranged(rows[~marked])
    if change == "replace" and unit != "record":
        # A client or a person may have any number of rows.
        rows = np.sort(np.append(rows, marked.argmax()))
    table, marked, (label, *ids) = table.rearranged(rows), marked[rows], source.roles()
    kept, labels = [table.find(name) for name in ids if name], table.find(label)
    for place, cells in enumerate(table.columns):
        if change == "zero-out" and cells is labels:
            table.columns[place] = _with(cells, marked, "")
        elif change == "replace" and cells not in kept:
            other = _other_cell(source, cells, marked, may_be_new=cells is not labels)
            table.columns[place] = _with(cells, marked, other)
    if change == "replace" and table.tensor is not None:
        table.tensor[marked] = distorted(table.tensor[marked])
    return _copy(table)


def _with(cells: Cells, marked: Flags, cell: Cell) -> Cells:
    distinct = cells.distinct if cell in cells.distinct else [*cells.distinct, cell]
    return replace(
        cells, codes=np.where(marked, distinct.index(cell), cells.codes), distinct=distinct
    )


def _other_cell(source: OwnData, cells: Cells, marked: Flags, *, may_be_new: bool) -> Cell:
    """Returns an extreme number, or else the next value that the column holds."""
    column, numbers = source.column(cells.name), np.fmax(*cells.numbers.T)
    filled = np.flatnonzero(~gaps_in(cells, column, "category"))
    is_number = len(filled) and not np.isnan(numbers[filled]).any()
    if may_be_new and is_number and column.type in (None, "number"):
        return 3 * float(np.abs(numbers[filled]).max()) + 1
    later = filled[filled > cells.codes[marked.argmax()]]
    return cells.distinct[[*later, *filled, 0][0]]


def _changed_ratings(found: RatingRows, user: int, change: Adjacency) -> RatingRows:
    theirs, user_ids, users = found.users == user, found.user_ids, found.users
    ends = found.ratings.min() + found.ratings.max()
    kept = ~theirs
    if change == "replace":
        kept = np.arange(len(users)) != theirs.argmax()
    elif change == "add-remove":
        user_ids, users = [*user_ids[:user], *user_ids[user + 1 :]], users - (users > user)
    return replace(
        found,
        users=users[kept],
        items=found.items[kept],
        ratings=np.where(theirs, ends - found.ratings, found.ratings)[kept],
        is_test=found.is_test[kept],
        user_ids=user_ids,
    )
