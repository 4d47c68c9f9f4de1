"""The data on which a study tunes: a share of each client's training rows, and no test row."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedpriv.data.dataset import Dataset
from fedpriv.data.partitions import Partition
from fedpriv.data.population import Population
from fedpriv.data.splits import set_aside
from fedpriv.errors import InputError


@dataclass(frozen=True)
class ValidatingPopulation(Population):
    """The rows that are set aside stand where the test rows stood, so every scorer reads them."""

    share: float = 0.2

    @cached_property
    def _arranged(self) -> tuple[Dataset, Partition, Partition]:
        whole = Population(self.source, self.randomness)
        # Labels are still the published ones here. The clients' own are put on afterwards.
        data, dealt, _ = whole._arranged
        rows, owners = dealt.rows, dealt.owners
        persons = None if data.persons is None else data.persons[rows]
        aside = set_aside(owners, persons, self.share, self.randomness.public("validation rows"))
        if aside.all() or not aside.any():
            raise InputError(
                f"validation_share = {self.share} leaves no rows to train on, or none to tune on."
            )
        kept = int(np.sum(~aside))
        data = data.rearranged(np.concatenate([rows[~aside], rows[aside]]), train_count=kept)
        training = Partition.by_owner(np.arange(kept), owners[~aside], len(dealt))
        return data, training, Partition.empty(len(dealt))
