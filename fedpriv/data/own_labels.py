"""The label of a user's own rows: whether it is a class or an amount, and how it is encoded."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv.arrays import Flags
from fedpriv.data.columns import Column, Kind, setting_of
from fedpriv.data.encoders import Encoder
from fedpriv.data.tables import Table, listed
from fedpriv.data.values import gaps_in, kind_of, numbers_in
from fedpriv.errors import InputError
from fedpriv.settings.validation import show

MOST_GUESSED_CLASSES = 20


def guessed_kind(name: str, column: Column, tables: Sequence[Table]) -> Kind:
    """Text is a class, and so are a few whole numbers."""
    parts = [(table, table.column(name, "data.label")) for table in tables]
    if kind_of([cells for _, cells in parts], column) != "number":
        return "category"
    values = np.concatenate([numbers_in(*part, column, "number") for part in parts])
    distinct = np.unique(values[~np.isnan(values)])
    most = min(MOST_GUESSED_CLASSES, max(len(values) // 2, 2))
    is_whole = not (distinct % 1).any()
    are_classes = is_whole and len(distinct) <= most
    if is_whole and len(distinct) > 2:
        reading, other = ("classes", "number") if are_classes else ("amounts", "category")
        tables[0].notes.append(
            f"The {len(distinct):,} different numbers in the label {show(name)} were read as "
            f'{reading}. If they are not, set {setting_of(name, "type")} = "{other}".'
        )
    return "category" if are_classes else "number"


def checked_labels(label: Encoder, tables: Sequence[Table]) -> tuple[NDArray[Any], Flags]:
    """Returns the labels and which rows have one, and leaves a note of the others."""
    unlabelled = []
    for table, cells in label.parts_of(tables, "data.label"):
        if (gaps := gaps_in(cells, label, label.type)).any():
            place = table.place_of(cells, gaps)[0]
            unlabelled += [place] if gaps.all() else []
            table.notes.append(
                f"{place} holds no label, so that row was left out, with "
                f"{cells.counts[gaps].sum() - 1:,} others like it. If it is a class, list it in "
                f"{setting_of(label.name, 'categories')}."
            )
    if unlabelled and len(unlabelled) == len(tables):
        raise InputError(f"{unlabelled[0]}: no row has a label. Check data.label.")
    if label.type == "category" and len(label.class_names) < 2:
        raise InputError(
            f"The label {show(label.name)} has the classes [{listed(label.class_names)}], and "
            "there is nothing to learn from fewer than two. Check data.label."
        )
    return label.labels(tables)
