"""Scores a large population between rounds on a fixed sample, so that a round's cost stays put."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedpriv.arrays import Floats, Indices
from fedpriv.data.dataset import Dataset
from fedpriv.data.partitions import Partition
from fedpriv.data.population import GivenPopulation, PersonalTests
from fedpriv.data.subspaces import KnownRegression
from fedpriv.engine.client_half import Site
from fedpriv.experiment.schema import Experiment
from fedpriv.runs.scorers import Utility, scorer_for

_USUAL_CLIENTS = 10_000


@dataclass(frozen=True)
class _Sample(GivenPopulation):
    """Some clients, numbered from 0, with copies of the rows that their scores need."""

    tests: PersonalTests

    @cached_property
    def data(self) -> Dataset:
        """The rows have their clients' own labels already."""
        return self.rows

    @cached_property
    def held_out_clients(self) -> list[int]:
        return []

    @cached_property
    def personal_tests(self) -> PersonalTests:
        return self.tests


def estimator_for(experiment: Experiment, site: Site) -> Callable[[Floats], Utility] | None:
    """Returns None where the whole score costs no more, or the clients' rows are not here."""
    most = experiment.evaluation.clients or _USUAL_CLIENTS
    if len(site.partition) <= most or not len(site.partition.rows):
        return None
    generator = site.randomness.public("clients to score").numpy_generator()

    def some(places: Indices, count: int) -> Indices:
        return np.sort(generator.choice(places, count, replace=False))

    if experiment.is_personal or experiment.population.relabels:
        everyone = _scored_clients(experiment, site)
        if len(everyone) <= most:
            return None
        share, sample = most / len(everyone), _sample_of(experiment, site, some(everyone, most))
        experiment = replace(experiment, population=sample)
        site = replace(site, data=sample.rows, partition=sample.training)
    else:
        tests = site.data.test_rows
        count = max(most, math.ceil(len(tests) * most / len(site.partition)))
        if len(tests) <= count:
            return None
        share = count / len(tests)
        site = replace(site, data=site.data.rearranged(some(tests, count), train_count=0))
    score = scorer_for(experiment, site)
    return lambda weights: score(weights) | {"scored_share": share}


def _scored_clients(experiment: Experiment, site: Site) -> Indices:
    population = experiment.population
    if isinstance(site.data, KnownRegression):
        return np.arange(len(site.partition))
    return np.setdiff1d(population.personal_tests.owners, population.held_out_clients)


def _sample_of(experiment: Experiment, site: Site, clients: Indices) -> _Sample:
    population, partition = experiment.population, site.partition
    own = [partition.rows_of(client) for client in clients]
    offsets = np.cumsum([0, *map(len, own)])
    tests, trained = population.personal_tests, int(offsets[-1])
    kept = np.isin(tests.owners, clients)
    rows = site.data.rearranged(np.concatenate([*own, tests.rows[kept]]), train_count=trained)
    if isinstance(rows, KnownRegression):
        rows = replace(rows, true_weights=rows.true_weights[clients])
    return _Sample(
        population.source,
        population.randomness,
        rows,
        Partition(rows.train_rows, offsets),
        PersonalTests(
            rows.test_rows, np.searchsorted(clients, tests.owners[kept]), tests.labels[kept]
        ),
        may_relabel=True,
    )
