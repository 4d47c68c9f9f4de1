"""Sets some rows aside, for testing or for measuring how well a model generalises."""

from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field

from fedpriv.arrays import Flags, Indices
from fedpriv.errors import InputError
from fedpriv.randomness import Stream
from fedpriv.settings.base import Settings
from fedpriv.settings.validation import show, validate

TestShare = Annotated[float, Field(gt=0, lt=1)]
_Share = Annotated[float, Field(ge=0, lt=1)]


class Holdout(Settings):
    """What is kept out of training: a share of each client's rows, and some whole clients."""

    rows: _Share = 0.0
    """The share of each client's rows."""
    clients: _Share | list[Annotated[int, Field(ge=0)]] = 0.0
    """A share of the clients, or their ids. Each keeps its id and sends zero updates."""

    def client_ids(self, population: int, stream: Stream) -> list[int]:
        if isinstance(self.clients, list):
            ids = sorted(set(self.clients))
        else:
            count = max(round(self.clients * population), 1) if self.clients else 0
            ids = sorted(stream.permutation(population)[: min(count, population - 1)].tolist())
        if len(ids) >= population or (ids and ids[-1] >= population):
            raise InputError(
                f"data.holdout.clients = {show(self.clients)} does not fit {population} clients. "
                f"List ids from 0 to {population - 1}, and leave at least one to train."
            )
        return ids


def _as_holdout(given: Any) -> Any:
    if isinstance(given, Holdout):
        return given
    if isinstance(given, dict):
        return validate(Holdout, given, "data.holdout")
    if isinstance(given, bool) or not isinstance(given, int | float) or not 0 <= given < 1:
        raise ValueError(
            "is not valid. Set it to a share below 1, such as 0.2, or to a table such as "
            "{rows = 0.2, clients = [7]}."
        )
    return Holdout(rows=given, clients=float(given))


HoldoutSetting = Annotated[Holdout, BeforeValidator(_as_holdout)]


def set_aside(owners: Indices, persons: Indices | None, share: float, stream: Stream) -> Flags:
    """Marks `share` of each client's rows, rounded up or down by chance.

    So no client's choice depends on another's rows. A person's rows stay on one side, unless each
    client is one person, whose rows must then be on both.
    """
    units = np.arange(len(owners))
    if persons is not None and len(persons):
        _, first, numbers = np.unique(persons, return_index=True, return_inverse=True)
        if np.bincount(owners[first]).max() > 1:
            owners, units = owners[first], numbers
    sizes, draws = np.bincount(owners), stream.uniform(2 * len(owners)).reshape(-1, 2)
    order, starts = np.lexsort((draws[:, 0], owners)), (np.cumsum(sizes) - sizes)[sizes > 0]
    sizes = sizes[sizes > 0]
    ends = starts + np.ceil(share * sizes - draws[order[starts], 1])
    is_aside = np.empty(len(owners), dtype=bool)
    is_aside[order] = np.arange(len(owners)) < ends.repeat(sizes)
    return is_aside[units]


def rows_to_test(
    rows: int, owners: Indices | None, persons: Indices | None, share: float, stream: Stream
) -> Flags:
    """Raises InputError unless both sides get a row."""
    owners = np.zeros(rows, dtype=np.int64) if owners is None else owners
    tested = set_aside(owners, persons, share, stream)
    if rows > 1 and not tested.any():
        # A very small table can draw no test row at all.
        tested = np.arange(rows) == stream.below(rows)
    if tested.all() or not tested.any():
        raise InputError(
            f"data.test_share = {share} leaves {np.sum(~tested)} rows to train on and "
            f"{np.sum(tested)} to test on. Change it, give more rows, or set data.test_path."
        )
    return tested
