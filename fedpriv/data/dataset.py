"""A loaded data set, and the interface of the plugins that load one."""

import hashlib
import os
from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, Field

from fedpriv.arrays import Indices
from fedpriv.paths import user_path
from fedpriv.randomness import Randomness
from fedpriv.settings.base import Settings

Features = Literal["normalised", "standardised", "pixels"]
Task = Literal["classification", "regression", "ratings"]

ClientCount = Annotated[int, Field(ge=1, le=10**7)]
# Made absolute, so that a run's record names the same file from anywhere.
DataPath = Annotated[
    str,
    Field(min_length=1),
    AfterValidator(lambda path: os.path.abspath(user_path(path))),  # noqa: PTH100
]


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """Training rows, then test rows, in one array. Every subset is a list of row numbers.

    A label is a class's number, or else a real number, and then `classes` is 1.
    """

    inputs: NDArray[Any]
    labels: NDArray[Any]
    train_count: int
    classes: int
    sha256: str
    # Each row's client, where the data comes with its own.
    owners: Indices | None = None
    is_synthetic: bool = False
    warnings: tuple[str, ...] = ()

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.inputs.shape[1:]

    @property
    def train_rows(self) -> Indices:
        return np.arange(self.train_count)

    @property
    def test_rows(self) -> Indices:
        return np.arange(self.train_count, len(self.labels))


class DataSource(Settings):
    """A plugin whose fields are the options of the `[data]` table."""

    task: ClassVar[Task] = "classification"
    usual_model: ClassVar[str] = "linear"

    @abstractmethod
    def load(self, randomness: Randomness) -> Dataset:
        """Reads or makes the set. Raises InputError."""

    @abstractmethod
    def client_count(self) -> int | None:
        """Returns None where only the data can tell."""

    def suited_to(self, features: Features) -> Self:
        """Returns the source with the defaults that follow from the model."""
        return self


def digest_of(*arrays: NDArray[Any]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
