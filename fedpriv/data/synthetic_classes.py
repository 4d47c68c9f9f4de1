"""A synthetic task that one shared model can learn, for populations of any size."""

from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from fedpriv.data.dataset import ClientCount, Dataset, DataSource, digest_of
from fedpriv.data.limits import require_numbers
from fedpriv.randomness import Randomness

# The mean distance between two classes' centres, in deviations of a row from its centre.
_SEPARATION = 5.0
_NUMBERS_AT_ONCE = 2**20


class SyntheticClasses(DataSource):
    """Synthetic: Gaussian classes, shifted for each client. It scales to millions of clients."""

    clients: ClientCount = 10_000
    """How many clients there are. Each has the same number of rows, and one test row."""
    rows_per_client: Annotated[int, Field(ge=1, le=10**6)] = 5
    """The training rows of each client."""
    dimensions: Annotated[int, Field(ge=1, le=10**4)] = 16
    """The numbers in a row."""
    classes: Annotated[int, Field(ge=2, le=1000)] = 4
    """How many classes there are."""
    client_shift: Annotated[float, Field(ge=0, le=1e6)] = 0.5
    """The deviation of the offset that all of a client's rows share. That of a row's own noise is
    1, and with 0 all clients are alike."""

    @model_validator(mode="after")
    def _fits(self) -> Self:
        require_numbers(
            self.clients * (self.rows_per_client + 1) * self.dimensions,
            "Lower data.clients, data.rows_per_client or data.dimensions.",
        )
        return self

    @property
    def is_public(self) -> bool:
        return True

    def client_count(self) -> int:
        return self.clients

    def load(self, randomness: Randomness) -> Dataset:
        """The classes follow from the seed alone, so populations of two sizes share one task."""
        generator = randomness.public("synthetic data").numpy_generator()
        centres = generator.standard_normal((self.classes, self.dimensions), dtype=np.float32)
        centres *= _SEPARATION / np.sqrt(2 * self.dimensions)
        shifts = generator.standard_normal((self.clients, self.dimensions), dtype=np.float32)
        shifts *= self.client_shift
        clients = np.arange(self.clients)
        owners = np.concatenate([clients.repeat(self.rows_per_client), clients])
        labels = generator.integers(self.classes, size=len(owners))
        inputs = generator.standard_normal((len(owners), self.dimensions), dtype=np.float32)
        # In blocks, so that the rows are in memory only once.
        step = max(_NUMBERS_AT_ONCE // self.dimensions, 1)
        for block in (slice(start, start + step) for start in range(0, len(owners), step)):
            inputs[block] += centres[labels[block]] + shifts[owners[block]]
        return Dataset(
            inputs=inputs,
            labels=labels,
            train_count=self.clients * self.rows_per_client,
            classes=self.classes,
            sha256=digest_of(inputs, labels),
            owners=owners,
            is_synthetic=True,
        )
