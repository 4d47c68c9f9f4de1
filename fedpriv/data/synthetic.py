"""Synthetic data: Gaussian classes, and users whose rules share a subspace (arXiv 2506.19220)."""

from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from fedpriv.arrays import Doubles
from fedpriv.data.dataset import ClientCount, Dataset, DataSource, digest_of
from fedpriv.data.files import MOST_NUMBERS, require_numbers
from fedpriv.randomness import Randomness
from fedpriv.settings.base import NonNegative

# The mean distance between two classes' centres, in deviations of a row from its centre.
_SEPARATION = 5.0
_NUMBERS_AT_ONCE = 2**20

_Dimensions = Annotated[int, Field(ge=1, le=10**4)]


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


@dataclass(frozen=True, kw_only=True)
class KnownRegression(Dataset):
    """Its truth is known, so the error on the whole distribution needs no test rows."""

    # [clients, dimensions]
    true_weights: Doubles
    true_basis: Doubles
    label_noise: float


class _Subspace(DataSource):
    usual_model = "subspace"

    clients: ClientCount
    """How many users there are."""
    rows_per_client: Annotated[int, Field(ge=4, le=10**6)]
    """How many rows each has."""
    dimensions: _Dimensions = 50
    """The length of an input."""
    rank: _Dimensions
    """The dimension of the subspace in which all users' rules lie."""

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.rank > self.dimensions:
            raise ValueError(
                f"data.rank = {self.rank} is above data.dimensions = {self.dimensions}. Lower it."
            )
        if (numbers := self.clients * self.rows_per_client * self.dimensions) > MOST_NUMBERS:
            raise ValueError(
                f"data.clients, data.rows_per_client and data.dimensions make {numbers:,} numbers, "
                f"and the limit is {MOST_NUMBERS:,}. Lower one of them."
            )
        return self

    @property
    def is_public(self) -> bool:
        return True

    def client_count(self) -> int:
        return self.clients

    def _truth(self, generator: np.random.Generator) -> tuple[Doubles, Doubles]:
        """Returns an orthonormal basis, and for each client a rule of length 1 in its span."""
        basis = np.linalg.qr(generator.standard_normal((self.dimensions, self.rank))).Q
        return basis, _unit(generator.standard_normal((self.clients, self.rank))) @ basis.T


class SyntheticRegression(_Subspace):
    """Synthetic: each user's labels are a noisy linear function in a shared subspace."""

    task = "regression"

    clients: ClientCount = 20_000
    rows_per_client: Annotated[int, Field(ge=4, le=10**6)] = 10
    rank: _Dimensions = 2
    label_noise: Annotated[NonNegative, Field(le=1e6)] = 0.01
    """The deviation of the noise on each label."""

    def load(self, randomness: Randomness) -> Dataset:
        generator = randomness.public("synthetic data").numpy_generator()
        basis, weights = self._truth(generator)
        shape = (self.clients, self.rows_per_client)
        inputs = generator.standard_normal((*shape, self.dimensions), dtype=np.float32)
        labels = np.einsum("umd,ud->um", inputs, weights)
        labels += self.label_noise * generator.standard_normal(shape)
        return KnownRegression(
            inputs=inputs.reshape(labels.size, -1),
            labels=labels.reshape(-1),
            train_count=labels.size,
            classes=1,
            sha256=digest_of(inputs, labels),
            owners=np.repeat(np.arange(self.clients), self.rows_per_client),
            is_synthetic=True,
            true_weights=weights,
            true_basis=basis,
            label_noise=self.label_noise,
        )


class SyntheticMargin(_Subspace):
    """Synthetic: two classes, which each user's own rule in a shared subspace keeps apart."""

    clients: ClientCount = 500
    rows_per_client: Annotated[int, Field(ge=4, le=10**6)] = 20
    dimensions: Annotated[_Dimensions, Field(ge=2)] = 50
    rank: _Dimensions = 1
    margin: Annotated[float, Field(gt=0, le=1)] = 0.5
    """The distance of each row from its user's boundary."""

    def load(self, randomness: Randomness) -> Dataset:
        """Inputs have length 1, and lie at exactly the margin. There are as many test rows."""
        generator = randomness.public("synthetic data").numpy_generator()
        rules = self._truth(generator)[1][:, None]
        shape = (2, self.clients, self.rows_per_client)
        labels = generator.integers(2, size=shape)
        across = generator.standard_normal((*shape, self.dimensions))
        across = _unit(across - np.sum(across * rules, axis=-1, keepdims=True) * rules)
        along = (2 * labels[..., None] - 1) * rules
        inputs = self.margin * along + np.sqrt(1 - self.margin**2) * across
        return Dataset(
            inputs=inputs.reshape(labels.size, -1).astype(np.float32),
            labels=labels.reshape(-1),
            train_count=labels.size // 2,
            classes=2,
            sha256=digest_of(inputs, labels),
            owners=np.broadcast_to(np.arange(self.clients)[:, None], shape).reshape(-1),
            is_synthetic=True,
        )


def _unit(vectors: Doubles) -> Doubles:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
