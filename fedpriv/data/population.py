"""A run's data and its division among clients, each made when it is first needed."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv.arrays import Indices
from fedpriv.data.dataset import Dataset, DataSource
from fedpriv.data.partitions import Partition, partition
from fedpriv.data.pooled import PooledSource
from fedpriv.randomness import Randomness


@dataclass(frozen=True)
class PersonalTests:
    """Test rows, each with the client that is scored on it and the label that client gives it."""

    rows: Indices
    owners: Indices
    labels: NDArray[Any]


@dataclass(frozen=True)
class Population:
    source: DataSource
    randomness: Randomness

    @cached_property
    def clients(self) -> int:
        if count := self.source.client_count():
            return count
        assert self._loaded.owners is not None
        return int(self._loaded.owners.max()) + 1

    @property
    def relabels(self) -> bool:
        return isinstance(self.source, PooledSource) and bool(self.source.relabel)

    @cached_property
    def data(self) -> Dataset:
        """The training rows carry their clients' labels, and the test rows the published ones."""
        if not self.relabels:
            return self._loaded
        labels, rows = self._loaded.labels.copy(), self.partition.rows
        labels[rows] = self._own_labels(self.partition.owners, labels[rows])
        return replace(self._loaded, labels=labels)

    @cached_property
    def partition(self) -> Partition:
        return self.divide(self._loaded.train_rows, self.randomness)

    def divide(self, rows: Indices, randomness: Randomness) -> Partition:
        data = self._loaded
        if data.owners is not None:
            return Partition.by_owner(rows, data.owners[rows], self.clients)
        assert isinstance(self.source, PooledSource)
        generator = randomness.public("partition").numpy_generator()
        return partition(rows, data.labels, self.source, generator)

    def absent_clients(self) -> Partition | None:
        """Deals the test rows to clients like those that train, if the data comes as a pool."""
        data, size = self._loaded, self._loaded.train_count / self.clients
        count = min(int(len(data.test_rows) / size), self.clients)
        if not count or data.owners is not None or not isinstance(self.source, PooledSource):
            return None
        generator = self.randomness.public("absent clients").numpy_generator()
        rows = generator.permutation(data.test_rows)[: round(count * size)]
        dealing = self.source.model_copy(update={"clients": count})
        return partition(rows, data.labels, dealing, generator)

    @cached_property
    def personal_tests(self) -> PersonalTests:
        """In a pooled set, a client gets a test row of the same class for each row it trains on."""
        data, tests = self._loaded, self._loaded.test_rows
        if data.owners is not None:
            return PersonalTests(tests, data.owners[tests], data.labels[tests])
        by_class = Partition.by_owner(tests, data.labels[tests], data.classes)
        classes = data.labels[self.partition.rows]
        testable = by_class.sizes[classes] > 0
        classes, owners = classes[testable], self.partition.owners[testable]
        generator = self.randomness.public("personal tests").numpy_generator()
        rows = by_class.rows[
            by_class.offsets[classes] + generator.integers(by_class.sizes[classes])
        ]
        labels = self._own_labels(owners, classes) if self.relabels else classes
        return PersonalTests(rows, owners, labels)

    @cached_property
    def _loaded(self) -> Dataset:
        return self.source.load(self.randomness)

    def _own_labels(self, owners: Indices, classes: Indices) -> Indices:
        names = np.tile(np.arange(self._loaded.classes), (self.clients, 1))
        generator = self.randomness.public("own labels").numpy_generator()
        return generator.permuted(names, axis=1)[owners, classes]
