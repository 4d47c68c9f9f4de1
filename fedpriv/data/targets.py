"""Labels that are more than one for each row: several flags, several numbers, or the tokens'."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedpriv.data.row_format import IGNORED, WideKind
from fedpriv.data.tables.table import Table
from fedpriv.errors import InputError

_CHOICES = (
    'Set data.label_kind to "several" for labels of yes or no, "numbers" for real targets, or '
    '"tokens" for a class for each token.'
)


class Targets(NamedTuple):
    """Labels as `Dataset` holds them, for all the tables' rows."""

    labels: NDArray[Any]
    classes: int


def guessed_wide_kind(table: Table, *, has_claim: bool) -> WideKind:
    """Under a claim only the array's type may decide, since one row's values could."""
    labels = table.targets
    assert labels is not None
    shape = f"{table.origin}: the labels have the shape {list(labels.shape)}"
    if has_claim and labels.dtype != bool:
        raise InputError(
            f"{shape}, and in a run with noise their values may not decide what they are. "
            f"{_CHOICES}"
        )
    if not has_claim and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        raise InputError(
            f"{shape}, with one 1 in each row. Give one label for each row, not a one-hot matrix; "
            'or if a row may have more, set data.label_kind = "several".'
        )
    if np.isin(labels, (0, 1)).all():
        return "several"
    return "numbers" if labels.dtype.kind == "f" else "tokens"


def checked_targets(
    tables: Sequence[Table], kind: WideKind, classes: int | None, *, has_claim: bool
) -> Targets:
    if kind == "tokens" and has_claim and not classes:
        raise InputError(
            "data.classes is missing, and in a run with noise the largest label may not decide "
            "it. Set it to the number of classes, such as the size of the vocabulary."
        )
    parts: list[NDArray[Any]] = []
    for table in tables:
        if (own := table.targets) is None or (parts and own.shape[1:] != parts[0].shape[1:]):
            wanted = f"[rows, {parts[0].shape[1] if parts else 'labels'}]"
            raise InputError(f"{table.origin} has no labels of the shape {wanted}. Give it those.")
        is_valid, wanted = _valid(own, kind, classes)
        if not is_valid.all():
            raise InputError(
                f"{table.origin}, row {is_valid.argmin() // own.shape[1] + 1}: a label is not "
                f"{wanted}. Correct it, or check data.label_kind and data.classes."
            )
        parts.append(own)
    types = {"several": np.bool_, "numbers": np.float32, "tokens": np.int64}
    labels: NDArray[Any] = np.concatenate(parts).astype(types[kind])
    if kind != "tokens":
        return Targets(labels, labels.shape[1])
    if (labels == IGNORED).all():
        raise InputError(f"{tables[0].origin}: no token has a label. All are {IGNORED}.")
    return Targets(labels, classes or max(int(labels.max()) + 1, 2))


def _valid(labels: NDArray[Any], kind: WideKind, classes: int | None) -> tuple[NDArray[Any], str]:
    if kind == "several":
        return np.isin(labels, (0, 1)), "0 or 1"
    if kind == "numbers":
        return np.abs(labels.astype(np.float64)) <= np.finfo(np.float32).max, "a finite number"
    is_class = (labels >= 0) & (labels < (classes or 2**31)) & (labels == np.round(labels))
    upper = f"to {classes - 1}" if classes else "up"
    return is_class | (labels == IGNORED), f"a class from 0 {upper}, or {IGNORED} for none"
