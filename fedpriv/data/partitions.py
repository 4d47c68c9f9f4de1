"""Divides rows among clients. Each way takes one pass and never redraws, so it always ends."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from fedpriv.arrays import Indices
from fedpriv.data.pooled import Dealing


@dataclass(frozen=True)
class Partition:
    """Client i holds `rows[offsets[i]:offsets[i + 1]]`, which may be nothing."""

    rows: Indices
    offsets: Indices

    @classmethod
    def by_owner(cls, rows: Indices, owners: Indices, clients: int) -> "Partition":
        """Each client's rows keep their order."""
        sizes = np.bincount(owners, minlength=clients)
        return cls(rows[np.argsort(owners, kind="stable")], np.concatenate([[0], np.cumsum(sizes)]))

    def __len__(self) -> int:
        return len(self.offsets) - 1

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


def partition(
    rows: Indices, labels: Indices, settings: Dealing, generator: np.random.Generator
) -> Partition:
    """Gives each of `rows` to exactly one client. `labels` covers the whole data set."""
    shuffled = generator.permutation(rows)
    owners = _OWNERS[settings.partition](labels[shuffled], settings, generator)
    return Partition.by_owner(shuffled, owners, settings.clients)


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


_OWNERS = {"iid": _iid, "dirichlet": _dirichlet, "shards": _shards}
