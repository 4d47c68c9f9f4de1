"""A synthetic table with named columns, for statistics that need no download."""

from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from fedpriv.data.dataset import ClientCount, Dataset, DataSource, Kept, digest_of
from fedpriv.data.files import require_numbers
from fedpriv.data.tables.columns import Column, Kind
from fedpriv.errors import InputError
from fedpriv.randomness import Randomness
from fedpriv.settings.base import did_you_mean, one_of, show

_DIAGNOSES = ["asthma", "diabetes", "fracture", "infection", "migraine", "stroke"]
_COLUMNS = {
    "age": Column(type="number", bounds=[0, 100]),
    "sex": Column(type="category", categories=["female", "male"]),
    "treatment": Column(type="category", categories=["drug", "placebo"]),
    "week": Column(type="number", bounds=[0, 52]),
    "months": Column(type="number", bounds=[0, 60]),
    "relapsed": Column(type="category", categories=["no", "yes"]),
    # These two are not declared, so a statistic must estimate their bounds or categories.
    "cost": Column(type="number"),
    "diagnosis": Column(type="category"),
}


class SyntheticPatients(DataSource):
    """Synthetic: a table of patients in a made-up trial, with named columns for statistics."""

    has_columns = True

    clients: ClientCount = 10
    """How many hospitals there are."""
    rows_per_client: Annotated[int, Field(ge=1, le=10**6)] = 1000
    """The patients of each. A quarter as many more are test rows."""

    @model_validator(mode="after")
    def _fits(self) -> Self:
        numbers = 2 * self.clients * self.rows_per_client * len(_COLUMNS)
        require_numbers(numbers, "Lower data.clients or data.rows_per_client.")
        return self

    @property
    def is_public(self) -> bool:
        return True

    def client_count(self) -> int:
        return self.clients

    def column(self, name: str) -> Column:
        if name not in _COLUMNS:
            raise InputError(
                f"The synthetic table has no column {show(name)}. {did_you_mean(name, _COLUMNS)}"
                f"Use {one_of(_COLUMNS)}."
            )
        return _COLUMNS[name]

    def kind_of_column(self, name: str) -> Kind:
        return "number" if self.column(name).type == "number" else "category"

    def keeping(self, columns: Kept) -> Self:
        """It has all its columns anyway."""
        for name in (name for name, kind in columns.items() if kind != self.column(name).type):
            raise InputError(
                f"The synthetic column {show(name)} has the type {show(self.column(name).type)}. "
                "Choose another."
            )
        return self

    def load(self, randomness: Randomness) -> Dataset:
        generator = randomness.public("synthetic data").numpy_generator()
        clients = np.arange(self.clients)
        sizes = self.rows_per_client, -(-self.rows_per_client // 4)
        owners = np.concatenate([clients.repeat(size) for size in sizes])
        is_male, has_drug = generator.integers(2, size=(2, count := len(owners)))
        age = generator.normal(58 - 5 * is_male, 14).clip(18, 99).round()
        relapse = generator.exponential(30 * (1 + has_drug) * np.exp((55 - age) / 25))
        leaving = generator.uniform(6, 90, count)
        labels = (relapse < leaving).astype(np.int64)
        chances = 0.55 ** np.arange(len(_DIAGNOSES))
        inputs = np.column_stack([age / 50 - 1, is_male, has_drug]).astype(np.float32)
        columns = {
            "age": age,
            "sex": np.array(["female", "male"])[is_male],
            "treatment": np.array(["placebo", "drug"])[has_drug],
            "week": np.ceil(52 * generator.beta(2, 2, count)),
            "months": np.minimum(relapse, leaving).round(1),
            "relapsed": np.array(["no", "yes"])[labels],
            "cost": generator.lognormal(7, 0.6, count).round(2),
            "diagnosis": generator.choice(_DIAGNOSES, count, p=chances / chances.sum()),
        }
        return Dataset(
            inputs=inputs,
            labels=labels,
            train_count=self.clients * self.rows_per_client,
            classes=2,
            sha256=digest_of(inputs, labels),
            owners=owners,
            columns=columns,
            class_names=("no", "yes"),
            is_synthetic=True,
        )
