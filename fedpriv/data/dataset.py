"""A loaded data set, and the interface of the plugins that load one."""

import hashlib
import os
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, Field

from fedpriv.arrays import Indices
from fedpriv.data.splits import HoldoutSetting
from fedpriv.errors import InputError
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
    """Training rows, test rows, then held-out rows, in one array. A subset is a list of rows.

    A label is a class's number, or else a real number, and then `classes` is 1.
    """

    inputs: NDArray[Any]
    labels: NDArray[Any]
    train_count: int
    classes: int
    sha256: str
    # Each row's client, where the data comes with its own. A test row of no client has -1.
    owners: Indices | None = None
    # Each row's person, where the data names them. A person has one number at all clients.
    persons: Indices | None = None
    held_out_count: int = 0
    client_names: tuple[str, ...] = ()
    class_names: tuple[str, ...] = ()
    # A difference of 1 between two real labels is this much in the user's own unit.
    label_scale: float = 1.0
    # How new rows become inputs, as JSON. It is saved with the model.
    preprocessing: Mapping[str, Any] | None = None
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
        return np.arange(self.train_count, len(self.labels) - self.held_out_count)

    def rearranged(self, rows: Indices, *, train_count: int, held_out_count: int = 0) -> Self:
        """Returns a set of just these rows, in this order."""
        return replace(
            self,
            inputs=self.inputs[rows],
            labels=self.labels[rows],
            owners=None if self.owners is None else self.owners[rows],
            persons=None if self.persons is None else self.persons[rows],
            train_count=train_count,
            held_out_count=held_out_count,
        )


class DataSource(Settings):
    """A plugin whose fields are the options of the `[data]` table."""

    task: ClassVar[Task] = "classification"
    usual_model: ClassVar[str] = "linear"

    holdout: HoldoutSetting | None = None
    """Keeps rows out of training, to measure the generalisation gaps. A share holds out that much
    of the clients, and of the others' rows; a table sets each."""
    forgotten: list[Annotated[int, Field(ge=0)]] | None = None
    """The ids of clients that `fedpriv forget` took out. They hold no rows."""

    @abstractmethod
    def load(self, randomness: Randomness) -> Dataset:
        """Reads or makes the set. Raises InputError."""

    @abstractmethod
    def client_count(self) -> int | None:
        """Returns None where only the data can tell."""

    def suited_to(self, features: Features) -> Self:
        """Returns the source with the defaults that follow from the model."""
        return self

    def require_declared(self) -> None:
        """Raises InputError unless the settings alone decide how a row is encoded."""
        raise InputError(
            "This data.name cannot be read one site at a time. Use a table with [data.columns], "
            "arrays, a folder of images or a named set of images."
        )

    def read_part(self, path: Path | None, *, test: bool = False) -> Dataset:
        """Reads one party's file or folder with the declared encoding, and fits nothing.

        All its rows are training rows, or with `test` test rows. None gives a set of no rows.
        """
        self.require_declared()
        raise NotImplementedError(f"{type(self).__name__} reads no part alone.")


def digest_of(*arrays: NDArray[Any]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
