"""Reads a path by the best guess, and says what it found. It refuses only what it cannot read."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fedpriv.data.arrays import Arrays
from fedpriv.data.files import MOST_CATEGORIES, kind_at
from fedpriv.data.hugging_face import HuggingFace
from fedpriv.data.images.folders import ImageFolder
from fedpriv.data.ratings import holds_ratings, usual_file_in
from fedpriv.data.roles import site_names
from fedpriv.data.tables.cells import name_key, spelled
from fedpriv.data.tables.columns import (
    Column,
    Columns,
    Kind,
    Parts,
    as_declared,
    categories_in,
    gaps_in,
    kind_of,
    numbers_in,
    setting_of,
)
from fedpriv.data.tables.reading import TABLE_SUFFIXES, Reading, files_at
from fedpriv.data.tables.source import reason_to_leave_out
from fedpriv.data.tables.table import Table, listed
from fedpriv.data.text.files import FOLDER, table_with_texts
from fedpriv.data.text.source import Text
from fedpriv.errors import InputError

# The images of a folder may differ in size, and only their number is wanted.
_THUMBNAIL = 1
_VALUES_EXAMINED, _WORDS_OF_PROSE = 1000, 3


class Hints(Reading):
    """The keys of `[data]` that `inspect` takes in place of its guesses."""

    label: str | int | None = None
    client_column: str | int | None = None
    person_column: str | int | None = None
    text_column: str | None = None
    columns: Columns | None = None
    split: str | None = None

    @property
    def reading(self) -> dict[str, Any]:
        return {key: own for key, own in self.table().items() if key in Reading.model_fields}

    @property
    def roles(self) -> dict[str, str]:
        keys = ("label", "client_column", "person_column")
        return {key: str(name) for key in keys if (name := getattr(self, key)) is not None}


@dataclass(kw_only=True, eq=False)
class ColumnFacts:
    name: str
    # What the user has said of it.
    stated: Column
    kind: Kind
    missing: int
    missing_codes: list[str]
    # Why a run would leave it out unless told otherwise.
    unused_because: str | None
    # For numbers, and dates in days, the least and the greatest. None if a cell cannot be read.
    extent: tuple[float, float] | None = None
    # How many different values it has, and whether they are text or whole numbers without a gap.
    distinct: int = 0
    can_be_ids: bool = False
    # The values of text, and of whole numbers that are few enough to be classes.
    categories: list[str] = field(default_factory=list)

    @property
    def is_prose(self) -> bool:
        """Tells free text from ids, which no run uses as categories either."""
        words = [len(value.split()) for value in self.categories[:_VALUES_EXAMINED]]
        is_idle = bool(self.unused_because and not self.stated.type)
        return is_idle and sum(words) >= _WORDS_OF_PROSE * len(words) > 0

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

    @property
    def has_image_files(self) -> bool:
        tensor = self.tables[0].tensor
        is_thumbnail = tensor is not None and tensor.shape[2:] == (_THUMBNAIL, _THUMBNAIL)
        return is_thumbnail and self.source != "arrays"

    def summary(self) -> dict[str, object]:
        return {
            "rows": self.rows,
            "columns": [column.name for column in self.columns],
            "types": [column.type for column in self.columns],
            "missing": sum(column.missing for column in self.columns),
        }


def inspect(path: Path, hints: Hints) -> Inspection:
    source, notes = kind_at(path), list[str]()
    tables = _tables_at(path, source, hints, notes)
    stated = {}
    for name, column in (hints.columns or {}).items():
        table = next((table for table in tables if table.find(name)), tables[0])
        stated[table.column(name, setting_of(name)).name] = column
    doubts = [doubt for table in tables for doubt in table.doubts]
    columns, empty = [], []
    for name in _names_in(tables):
        parts = [(table, cells) for table in tables if (cells := table.find(name))]
        if all(cells.is_empty for _, cells in parts) and any(map(len, tables)):
            empty.append(name)
            continue
        columns.append(facts := _facts(name, stated.get(name, Column()), parts, doubts))
        if len(parts) < len(tables):
            facts.unused_because = "it is not in all files"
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


def _tables_at(path: Path, source: str, hints: Hints, notes: list[str]) -> list[Table]:
    if source == "table":
        if not (hints.roles or hints.columns) and (file := usual_file_in(path)):
            table = hints.read_table(file, finds_sums=False)
            if holds_ratings(table):
                notes.append(f"In {path}, only {file.name} was read.")
                return [table]
        files = files_at(path, TABLE_SUFFIXES, notes)
        wanted = list(hints.roles.values())
        if hints.text_column:
            wanted.append(hints.text_column)
            tables = [table_with_texts(hints, file, wanted, skips=True) for file in files]
        else:
            tables = [hints.read_table(file, wanted=wanted) for file in files]
        for table, site in zip(tables, site_names(files), strict=True):
            table.site = site
        return tables
    if source == "arrays":
        return Arrays(path=str(path)).read_sides().training
    if source == "text":
        return Text(path=str(path), label=FOLDER, encoding=hints.encoding).read_sides().training
    if source == "image-folder":
        return ImageFolder(path=str(path), size=_THUMBNAIL).read_sides().training
    given = {"path": str(path), "size": _THUMBNAIL, **hints.table(), **hints.roles}
    given.pop("text_column", None)
    return HuggingFace.model_validate(given).read_sides().training


def _names_in(tables: list[Table]) -> list[str]:
    names: list[str] = []
    for table in tables:
        known = set(map(name_key, names))
        names += [cells.name for cells in table.columns if name_key(cells.name) not in known]
    return names


def _facts(name: str, column: Column, parts: Parts, doubts: list[str]) -> ColumnFacts:
    found = [cells for _, cells in parts]
    seen = kind_of(found, column)
    kind = seen or "category"
    gaps = [(cells, gaps_in(cells, column, kind)) for cells in found]
    facts = ColumnFacts(
        name=name,
        stated=column,
        kind=kind,
        missing=sum(int(cells.counts[own].sum()) for cells, own in gaps),
        missing_codes=sorted({spelled(c.distinct[p]) for c, own in gaps for p in own.nonzero()[0]}),
        unused_because=None if column.type else reason_to_leave_out(found, seen),
        # Until they are read, each spelling counts as a value.
        distinct=max(int((~own).sum()) for _, own in gaps),
    )
    if column.type == "ignore":
        facts.unused_because = 'its type is "ignore"'
        return facts
    try:
        if kind == "category":
            declared = as_declared(column, found)
            coded = categories_in(parts, declared)
            facts.stated = column.model_copy(update={"exact": declared.exact})
            facts.categories, values = coded.names, np.unique(coded.codes[coded.codes >= 0])
        else:
            values = np.concatenate([numbers_in(*part, column, kind) for part in parts])
            values = np.unique(values[~np.isnan(values)])
            facts.extent = (float(values[0]), float(values[-1])) if len(values) else None
    except InputError as error:
        doubts.append(str(error))
        return facts
    is_whole = kind != "date" and not (values % 1).any()
    facts.distinct, facts.can_be_ids = len(values), is_whole and not facts.missing
    if kind == "number" and is_whole and len(values) <= MOST_CATEGORIES:
        facts.categories = list(map(spelled, values.tolist()))
    return facts
