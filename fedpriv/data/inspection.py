"""Reads a path by the best guess, and says what it found. It refuses only what it cannot read."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fedpriv.data.arrays import Arrays
from fedpriv.data.files import kind_at
from fedpriv.data.images.folders import ImageFolder
from fedpriv.data.roles import site_names
from fedpriv.data.tables.cells import name_key, spelled
from fedpriv.data.tables.columns import (
    Column,
    Kind,
    Parts,
    categories_in,
    gaps_in,
    kind_of,
    numbers_in,
)
from fedpriv.data.tables.reading import TABLE_SUFFIXES, Reading, files_at
from fedpriv.data.tables.source import reason_to_leave_out
from fedpriv.data.tables.table import Table, listed
from fedpriv.errors import InputError

# The images of a folder may differ in size, and only their number is wanted.
_THUMBNAIL = 1


@dataclass(kw_only=True)
class ColumnFacts:
    name: str
    kind: Kind
    missing: int
    missing_codes: list[str]
    # Why a run would leave it out unless told otherwise.
    unused_because: str | None
    # For numbers, and dates in days, the least and the greatest. None if a cell cannot be read.
    extent: tuple[float, float] | None = None
    # The values, of text and of numbers that are whole.
    categories: list[str] = field(default_factory=list)

    @property
    def type(self) -> str:
        return "text" if self.kind == "category" else self.kind


@dataclass(kw_only=True)
class Inspection:
    path: Path
    source: str
    tables: list[Table]
    columns: list[ColumnFacts]
    guesses: list[str]
    # What would stop a run until it is corrected or decided.
    doubts: list[str]

    @property
    def rows(self) -> int:
        return sum(map(len, self.tables))

    def summary(self) -> dict[str, object]:
        return {
            "rows": self.rows,
            "columns": [column.name for column in self.columns],
            "types": [column.type for column in self.columns],
            "missing": sum(column.missing for column in self.columns),
        }


def inspect(path: Path, reading: Reading) -> Inspection:
    source, notes = kind_at(path), list[str]()
    if source == "table":
        files = files_at(path, TABLE_SUFFIXES, notes)
        tables = list(map(reading.read_table, files))
        for table, site in zip(tables, site_names(files), strict=True):
            table.site = site
    else:
        own = Arrays if source == "arrays" else ImageFolder
        options = {} if source == "arrays" else {"size": _THUMBNAIL}
        tables = own.model_validate({"path": str(path), **options}).read_sides().training
    doubts = [doubt for table in tables for doubt in table.doubts]
    columns, empty = [], []
    for name in _names_in(tables):
        parts = [(table, cells) for table in tables if (cells := table.find(name))]
        if len(parts) < len(tables):
            doubts.append(f"The column {listed([name])} is not in all files. Leave it out.")
        if all(cells.is_empty for _, cells in parts) and any(map(len, tables)):
            empty.append(name)
        else:
            columns.append(_facts(name, parts, doubts))
    notes += [f"These columns are empty: {listed(empty)}."] if empty else []
    guesses = [line for table in tables for line in (*table.guesses, *table.notes)]
    return Inspection(
        path=path,
        source=source,
        tables=tables,
        columns=columns,
        guesses=list(dict.fromkeys(guesses + notes)),
        doubts=doubts,
    )


def _names_in(tables: list[Table]) -> list[str]:
    names: list[str] = []
    for table in tables:
        known = set(map(name_key, names))
        names += [cells.name for cells in table.columns if name_key(cells.name) not in known]
    return names


def _facts(name: str, parts: Parts, doubts: list[str]) -> ColumnFacts:
    column, found = Column(), [cells for _, cells in parts]
    seen = kind_of(found, column)
    kind, gaps = seen or "category", [gaps_in(cells, column, seen or "category") for cells in found]
    pairs = list(zip(found, gaps, strict=True))
    facts = ColumnFacts(
        name=name,
        kind=kind,
        missing=sum(int(cells.counts[own].sum()) for cells, own in pairs),
        missing_codes=sorted(
            {spelled(c.distinct[p]) for c, own in pairs for p in own.nonzero()[0]}
        ),
        unused_because=reason_to_leave_out(found, seen),
    )
    if kind != "category":
        try:
            values = np.concatenate([numbers_in(*part, column, kind) for part in parts])
        except InputError as error:
            doubts.append(str(error))
            return facts
        facts.extent = float(np.nanmin(values)), float(np.nanmax(values))
        if kind == "date" or (np.nan_to_num(values) % 1).any():
            return facts
        facts.categories = list(map(spelled, np.unique(values[~np.isnan(values)]).tolist()))
        return facts
    facts.categories = categories_in(parts, column).names
    return facts
