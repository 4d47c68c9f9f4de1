"""Utility in a deployment. No site sends a score, so it comes from the server's test rows."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fedpriv.arrays import Floats
from fedpriv.data.partitions import Partition
from fedpriv.data.population import GivenPopulation
from fedpriv.engine.client_half import Site
from fedpriv.experiment.schema import Experiment
from fedpriv.runs.scorers import Utility, scorer_for

# Half of them fit a head, and half score it.
_LEAST_FOR_A_HEAD = 2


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
    distinct, numbers = np.unique(owners, return_inverse=True)
    halved = replace(data, owners=numbers).rearranged(
        np.concatenate([order[::2], order[1::2]]), train_count=len(order[::2])
    )
    fitting = Partition.by_owner(halved.train_rows, numbers[order[::2]], len(distinct))
    # The server plays these clients itself.
    players = GivenPopulation(experiment.population.source, site.randomness, halved, fitting)
    played = replace(site, data=halved, partition=fitting)
    return scorer_for(replace(experiment, population=players), played)
