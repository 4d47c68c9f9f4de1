"""The server's check and sum of updates.

A simulator may sum a chunk where it was trained, so that one vector comes back in place of many.
It is the same code in both places, and gives the same bytes.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fedpriv.arrays import Doubles, Floats
from fedpriv.privacy import clipping, exact_noise
from fedpriv.privacy.clipping import Randomizer


class Entry(NamedTuple):
    """`metric` is the client's count of rows, or its vote on the clip norm."""

    client: int
    update: Floats
    metric: float | None


@dataclass(frozen=True, kw_only=True)
class SumSpec:
    """With `by_rows`, for runs with neither clipping nor noise, each update weighs its rows."""

    by_rows: bool = False
    bound: float | None = None
    on_grid: bool = False

    def count_for(self, metric: float | None) -> float:
        if self.by_rows:
            return metric or 0
        return clipping.centred(metric)

    def fits(self, update: Doubles, randomizer: Randomizer) -> bool:
        """Clips again, in place, what a client should have. Returns False if it is not finite."""
        norm, bound = randomizer.norm(update), self.bound
        if bound is not None and bound < norm < math.inf:
            update *= clipping.clip_factors(np.float64(norm), bound)
        if bound is not None and self.on_grid:
            update[:] = exact_noise.on_grid(update, bound)
        return math.isfinite(norm)


@dataclass
class PartialSum:
    """`count` is the sum of the rows, or how many more than half of the updates fitted."""

    total: Doubles
    count: float = 0.0
    added: list[int] = field(default_factory=list)
    rejected: list[int] = field(default_factory=list)

    def add(self, entries: list[Entry], spec: SumSpec, randomizer: Randomizer) -> "PartialSum":
        row = self._row
        for client, update, metric in entries:
            row[:] = update
            if _weighed(row, metric) if spec.by_rows else spec.fits(row, randomizer):
                self.total += row
                self.count += spec.count_for(metric)
                self.added.append(client)
            else:
                self.rejected.append(client)
        return self

    def merge(self, other: "PartialSum") -> None:
        self.total += other.total
        self.count += other.count
        self.added += other.added
        self.rejected += other.rejected

    @cached_property
    def _row(self) -> Doubles:
        return np.empty_like(self.total)


def _weighed(update: Doubles, rows: float | None) -> bool:
    if rows is None or not (0 <= rows < math.inf and np.isfinite(update).all()):
        return False
    update *= rows
    return True
