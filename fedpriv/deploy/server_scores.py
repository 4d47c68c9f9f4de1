"""Utility in a deployment. No site sends a score, so it comes from the server's test rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedpriv.arrays import Floats
from fedpriv.data.dataset import Dataset
from fedpriv.data.partitions import Partition
from fedpriv.data.population import Population
from fedpriv.engine.client_half import Site
from fedpriv.experiment.schema import Experiment
from fedpriv.runs.scorers import Utility, scorer_for

# Half of them fit a head, and half score it.
_LEAST_FOR_A_HEAD = 2


@dataclass(frozen=True)
class _StandIns(Population):
    """Clients that the server plays itself."""

    rows: Dataset

    @cached_property
    def clients(self) -> int:
        assert self.rows.owners is not None
        return int(self.rows.owners.max()) + 1

    @property
    def relabels(self) -> bool:
        return False

    @cached_property
    def _arranged(self) -> tuple[Dataset, Partition, Partition]:
        dealt = self._divide(self.rows, self.rows.train_rows, self.randomness)
        return self.rows, dealt, Partition.empty(len(dealt))


def can_score(experiment: Experiment, site: Site) -> bool:
    return len(site.data.test_rows) >= (_LEAST_FOR_A_HEAD if experiment.is_personal else 1)


def server_scorer(experiment: Experiment, site: Site) -> Callable[[Floats], Utility]:
    if not can_score(experiment, site):
        return lambda weights: {}
    if not experiment.is_personal:
        return scorer_for(experiment, site)
    data = site.data
    owners = np.zeros_like(data.test_rows) if data.owners is None else data.owners
    # Every second row of each owner fits that owner's head.
    order = np.argsort(owners, kind="stable")
    halved = replace(data, owners=np.unique(owners, return_inverse=True)[1]).rearranged(
        np.concatenate([order[::2], order[1::2]]), train_count=len(order[::2])
    )
    players = _StandIns(experiment.population.source, site.randomness, halved)
    played = replace(site, data=halved, partition=players.partition)
    return scorer_for(replace(experiment, population=players), played)
