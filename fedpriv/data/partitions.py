"""Divides rows among clients. Each way takes one pass and never redraws, so it always ends."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv.arrays import Flags, Indices
from fedpriv.data.dataset import Dealing
from fedpriv.data.row_format import as_matrix

_BANDS = 10
_ROWS_FOR_AN_AXIS = 1000
_POWER_STEPS = 20


@dataclass(frozen=True)
class Partition:
    """Client i holds `rows[offsets[i]:offsets[i + 1]]`, which may be nothing."""

    rows: Indices
    offsets: Indices
    # Where some rows were left out: the same clients' rows, with a `blank` in each one's place.
    with_blanks: "Partition | None" = None

    @classmethod
    def by_owner(cls, rows: Indices, owners: Indices, clients: int) -> "Partition":
        """Each client's rows keep their order."""
        sizes = np.bincount(owners, minlength=clients)
        return cls(rows[np.argsort(owners, kind="stable")], np.concatenate([[0], np.cumsum(sizes)]))

    @classmethod
    def empty(cls, clients: int) -> "Partition":
        return cls(np.zeros(0, dtype=np.int64), np.zeros(clients + 1, dtype=np.int64))

    @property
    def roll(self) -> "Partition":
        """The rows that DP-SGD counts and draws from. A blank among them contributes zeros."""
        return self if self.with_blanks is None else self.with_blanks

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def renumbered(self, places: Indices, clients: Flags) -> "Partition":
        """Returns just those clients' rows, each under its new number in `places`."""
        kept = clients[self.owners]
        rows = self.rows[kept]
        rows = np.where(rows < 0, rows, places[np.maximum(rows, 0)])
        offsets = np.concatenate([[0], np.cumsum(self.sizes * clients)])
        roll = None if self.with_blanks is None else self.with_blanks.renumbered(places, clients)
        return Partition(rows, offsets, roll)

    def rows_of(self, client: int) -> Indices:
        return self.rows[self.offsets[client] : self.offsets[client + 1]]

    def largest_first(self, clients: Iterable[int]) -> list[int]:
        return sorted(clients, key=lambda client: (-len(self.rows_of(client)), client))

    @property
    def sizes(self) -> Indices:
        return np.diff(self.offsets)

    @property
    def owners(self) -> Indices:
        """The client of each of `rows`."""
        return np.repeat(np.arange(len(self)), self.sizes)

    def groups(
        self, clients: Iterable[int], most_rows: int | None = None
    ) -> Iterator[tuple[Indices, Indices]]:
        """Yields the places in `clients` of some with equally many rows, and those rows, [k, m]."""
        ids = np.fromiter(clients, dtype=np.int64)
        starts, sizes = self.offsets[ids], self.offsets[ids + 1] - self.offsets[ids]
        for size in np.unique(sizes[sizes > 0]):
            places = np.flatnonzero(sizes == size)
            step = max(most_rows // size, 1) if most_rows else len(places)
            for some in np.split(places, range(step, len(places), step)):
                yield some, self.rows[starts[some, None] + np.arange(size)]


def blanks(persons: Indices) -> Indices:
    """Returns what stands on a roll for left-out rows of those persons: negative numbers."""
    return -1 - persons


def persons_on(roll: Indices, persons: Indices) -> Indices:
    """Returns the person of each entry of a roll. `persons` has one for each row of the data."""
    found, is_row = blanks(roll), roll >= 0
    found[is_row] = persons[roll[is_row]]
    return found


def partition(
    rows: Indices, labels: Indices, settings: Dealing, generator: np.random.Generator
) -> Partition:
    """Gives each of `rows` to exactly one client. `labels` covers the whole data set."""
    shuffled = generator.permutation(rows)
    owners = _OWNERS[settings.partition](labels[shuffled], settings, generator)
    return Partition.by_owner(shuffled, owners, settings.clients)


def bands_of(values: NDArray[Any]) -> Indices:
    """Returns each value's tenth, by rank. It stands in for a class where rows have none."""
    return np.searchsorted(np.quantile(values, np.arange(1, _BANDS) / _BANDS), values)


def main_axis_positions(inputs: NDArray[Any]) -> NDArray[Any]:
    """Returns where each row lies along the direction in which the inputs vary most."""
    flat = as_matrix(inputs)
    sample = flat[:: max(len(flat) // _ROWS_FOR_AN_AXIS, 1)].astype(np.float64)
    sample -= sample.mean(axis=0)
    axis = sample[np.square(sample).sum(axis=1).argmax()]
    for _ in range(_POWER_STEPS):
        axis = sample.T @ (sample @ axis)
        axis /= np.linalg.norm(axis) or 1
    return flat @ axis.astype(np.float32)


def _iid(labels: Indices, settings: Dealing, generator: np.random.Generator) -> Indices:
    return np.arange(len(labels)) % settings.clients


def _dirichlet(labels: Indices, settings: Dealing, generator: np.random.Generator) -> Indices:
    """Spreads each class over the clients in shares drawn from Dirichlet(alpha)."""
    owners = np.empty(len(labels), dtype=np.int64)
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        shares = generator.dirichlet(np.full(settings.clients, settings.alpha))
        positions = (np.arange(len(members)) + 0.5) / len(members)
        owners[members] = np.searchsorted(np.cumsum(shares)[:-1], positions)
    return owners


def _quantity(labels: Indices, settings: Dealing, generator: np.random.Generator) -> Indices:
    """Draws the clients' sizes from Dirichlet(alpha), whatever the labels."""
    return _dirichlet(np.zeros_like(labels), settings, generator)


def _shards(labels: Indices, settings: Dealing, generator: np.random.Generator) -> Indices:
    """Cuts the rows, sorted by label, into equal shards, and deals those out."""
    shards = settings.clients * settings.shards_per_client
    shard_of_rank = np.arange(len(labels)) * shards // max(len(labels), 1)
    # Only the shards that hold a row are dealt, as there may be far more shards than rows.
    filled, position = np.unique(shard_of_rank, return_inverse=True)
    dealt = generator.choice(shards, size=len(filled), replace=False)
    owners = np.empty(len(labels), dtype=np.int64)
    owners[np.argsort(labels, kind="stable")] = dealt[position] // settings.shards_per_client
    return owners


# For "feature", the caller passes bands of the inputs in place of the labels.
_OWNERS = {
    "iid": _iid,
    "dirichlet": _dirichlet,
    "shards": _shards,
    "quantity": _quantity,
    "feature": _dirichlet,
}
