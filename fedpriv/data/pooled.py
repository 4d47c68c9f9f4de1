"""The options of data sets that come as one pool of rows, which is then dealt out to clients."""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from fedpriv.arrays import Indices
from fedpriv.data.dataset import ClientCount, Dataset, DataSource
from fedpriv.errors import InputError
from fedpriv.randomness import Randomness
from fedpriv.settings.base import Count, OnlyWith, Positive, Settings


class Dealing(Settings):
    clients: ClientCount = 200
    """How many clients to deal the rows to. One that gets none sends zero updates."""
    partition: Literal["iid", "dirichlet", "shards", "quantity", "feature"] = "iid"
    """`iid` gives equal sizes. `dirichlet` spreads each class in random shares. `shards` sorts by
    label and deals out equal shards. `quantity` draws only the sizes at random. `feature` is
    `dirichlet` over the tenths along the inputs' first principal axis. For regression, the label's
    tenths stand in for classes."""
    alpha: Annotated[Positive, OnlyWith("partition", "dirichlet", "quantity", "feature")] = 0.5
    """Smaller is more uneven."""
    shards_per_client: Annotated[int, Field(ge=1, le=10**4), OnlyWith("partition", "shards")] = 2
    """How many shards each client gets."""


class PooledSource(Dealing, DataSource):
    rows_per_client: Count | None = None
    """Keeps a random choice of this many rows for each client, on average. By default all are
    used."""
    relabel: bool | None = None
    """If true, each client permutes the labels in a way of its own. It is tested on rows of the
    classes that it trains on."""

    @property
    def deals_rows(self) -> bool:
        return True

    def client_count(self) -> int | None:
        return self.clients

    def thinned(self, data: Dataset, randomness: Randomness) -> Dataset:
        """Keeps a random choice of the training rows, `rows_per_client` for each on average."""
        if self.rows_per_client is None:
            return data
        by_rows = self.splitter.unit != "person" and data.owners is None
        if self.splitter.has_claim and not (by_rows or self.is_public):
            raise InputError(
                f"data.rows_per_client = {self.rows_per_client} chooses among all the rows, so one "
                f"{self.splitter.unit}'s number of rows would decide which of the others' are "
                "kept. Remove it."
            )
        count = self.clients * self.rows_per_client
        if count > data.train_count:
            raise InputError(
                f"data.rows_per_client = {self.rows_per_client} for {self.clients:,} clients "
                f"takes {count:,} rows, and the set has {data.train_count:,}. Lower one of them."
            )
        rows = np.concatenate([self.rows_in_use(data.train_count, randomness), data.test_rows])
        return data.rearranged(rows, train_count=count)

    def rows_in_use(self, rows: int, randomness: Randomness) -> Indices:
        count = self.clients * self.rows_per_client if self.rows_per_client else rows
        return np.sort(randomness.public("rows in use").permutation(rows)[:count])
