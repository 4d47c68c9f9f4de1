"""What earlier versions stored. No other module knows an older format."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedpriv.arrays import Flags, Indices
from fedpriv.data.splits import Holders, Splitter
from fedpriv.randomness import Randomness, Stream


@dataclass(frozen=True)
class SplitByPosition(Splitter):
    """The split of version 0.1.0, whose coins followed a row's place in the whole table.

    A run that was trained with it keeps it, or its test rows would be rows that it has seen.
    """

    is_admitted = True

    def named(self, randomness: Randomness, clients: Sequence[str]) -> Randomness:
        return randomness

    def person_ids(self, names: Sequence[str]) -> Indices:
        return np.arange(len(names))

    def images_in_order(self, files: list[Path]) -> list[Path]:
        return files

    def kept_together(self, persons: Indices | None) -> Indices | None:
        return persons

    def set_aside(
        self, holders: Holders, share: float, randomness: Randomness, purpose: str
    ) -> Flags:
        return _set_aside(*holders, share, randomness.public(purpose))

    def test_rows(
        self, holders: Holders, usable: Flags, share: float, randomness: Randomness
    ) -> Flags:
        (owners, persons), stream = holders, randomness.public("test rows")
        persons, count = None if persons is None else persons[usable], int(usable.sum())
        drawn, tested = _set_aside(owners[usable], persons, share, stream), np.zeros_like(usable)
        tested[usable] = drawn if drawn.any() else np.arange(count) == stream.below(count)
        return tested

    def rows_with_a_place(self, usable: Flags) -> Flags:
        return usable

    def test_ratings(self, users: Indices, share: float, randomness: Randomness) -> Flags:
        return randomness.public("test ratings").uniform(len(users)) <= share

    def held_out_clients(self, clients: int, share: float, randomness: Randomness) -> list[int]:
        count = min(max(round(share * clients), 1), clients - 1)
        return sorted(randomness.public("held-out clients").permutation(clients)[:count].tolist())


def splitter_of_bundle(bundle_format: int) -> Splitter | None:
    """The counts in a bundle of format 1 leave out rows that have no label."""
    return SplitByPosition() if bundle_format == 1 else None


def _set_aside(owners: Indices, persons: Indices | None, share: float, stream: Stream) -> Flags:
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
