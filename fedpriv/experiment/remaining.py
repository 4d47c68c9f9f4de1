"""A run's data once `data.forgotten` has left. Every other client keeps its id and its rows."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedpriv.arrays import Indices
from fedpriv.data.dataset import Dataset
from fedpriv.data.own_data import OwnData
from fedpriv.data.partitions import Partition
from fedpriv.data.population import Arrangement, Population
from fedpriv.errors import InputError


def remaining(everyone: Population) -> Population:
    """Leaves a deployment's party as it is, since it holds only the rows that it was given."""
    gone = tuple(sorted(set(everyone.source.forgotten or ())))
    if not gone or type(everyone) is not Population:
        return everyone
    if gone[-1] >= everyone.clients:
        raise InputError(
            f"data.forgotten = {list(gone)} does not fit {everyone.clients} clients. List ids "
            f"from 0 to {everyone.clients - 1}."
        )
    randomness = replace(everyone.randomness, without=gone)
    return _Remaining(everyone.source, randomness, everyone, is_deployed=everyone.is_deployed)


@dataclass(frozen=True)
class _Remaining(Population):
    everyone: Population

    @cached_property
    def held_out_clients(self) -> list[int]:
        return sorted({*self.everyone.held_out_clients, *self._gone})

    @property
    def _gone(self) -> tuple[int, ...]:
        return self.randomness.without

    @cached_property
    def dealt(self) -> Partition:
        return self.everyone.dealt

    @cached_property
    def loaded(self) -> Dataset:
        """Scales and categories are fitted again. The digest still names the whole of the data."""
        data = self.everyone.loaded
        if not (isinstance(self.source, OwnData) and (data.preprocessing or {}).get("fitted")):
            return data
        theirs = self._rows_of_the_gone(self.dealt)
        self._require_a_row(data.train_count - len(theirs), "train")
        return replace(self.source.load(self.randomness, unfitted=theirs), sha256=data.sha256)

    @cached_property
    def arranged(self) -> Arrangement:
        data, training, held_out = super().arranged
        stays = np.ones(len(data.labels), dtype=bool)
        if data.owners is not None:
            stays = ~np.isin(data.owners, self._gone)
        stays[self._rows_of_the_gone(training)] = stays[self._rows_of_the_gone(held_out)] = False
        self._require_a_row(int(stays[training.rows].sum()), "train")
        if len(data.test_rows):
            self._require_a_row(int(stays[data.test_rows].sum()), "test")
        places, remain = np.cumsum(stays) - 1, ~np.isin(np.arange(self.clients), self._gone)
        left = data.rearranged(
            np.flatnonzero(stays),
            train_count=int(stays[data.train_rows].sum()),
            held_out_count=int(stays[held_out.rows].sum()),
        )
        parts = (part.renumbered(places, remain) for part in (training, held_out))
        return Arrangement(left, *parts)

    def _rows_of_the_gone(self, part: Partition) -> Indices:
        return part.rows[np.isin(part.owners, self._gone)]

    def _require_a_row(self, rows: int, use: str) -> None:
        if not rows:
            raise InputError(
                f"Without the clients {list(self._gone)}, no row is left to {use} on. Delete the "
                "model, or train a new one on other data."
            )
