"""Neighbours of any data, made from its rows once they are loaded and dealt out."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from fedpriv.arrays import Flags
from fedpriv.auditing.neighbours.neighbour import Loader, Neighbour, changes_for, distorted, some_of
from fedpriv.data.dataset import Dataset
from fedpriv.data.partitions import Partition
from fedpriv.data.population import Population
from fedpriv.experiment.schema import Experiment
from fedpriv.privacy.events import Adjacency


def of_loaded_rows(experiment: Experiment, load: Loader) -> Iterator[list[Neighbour]]:
    """A unit that is taken out leaves an empty place here, as one that is zeroed does."""
    data, dealt = experiment.population.loaded, experiment.population.dealt
    terms = experiment.plan.terms
    units = dealt.rows if terms.unit == "record" else dealt.owners
    if terms.unit == "person" and data.persons is not None:
        units = data.persons[dealt.rows]

    def changed(unit: int, change: Adjacency) -> Experiment:
        grows = change == "replace" and terms.unit != "record" and experiment.task != "ratings"
        rows, division = _changed(data, dealt, units == unit, change, grows=grows)
        return load(populate=partial(Population, preloaded=rows, predealt=division))

    for unit, place in {int(units[p]): p for p in some_of(len(units))}.items():
        name = f"client {dealt.owners[place]}"
        if terms.unit != "client":
            name = f"the {terms.unit} in loaded row {dealt.rows[place] + 1:,}"
        yield [
            Neighbour(unit=name, change=change, load=partial(changed, unit, change))
            for change in changes_for(terms)
            if change != "add-remove"
        ]


def _changed(
    data: Dataset, dealt: Partition, marked: Flags, change: Adjacency, *, grows: bool
) -> tuple[Dataset, Partition]:
    """`marked` is for the rows of `dealt`. With `grows`, the first of them is there twice."""
    theirs = dealt.rows[marked]
    if change == "zero-out":
        left_out = np.isin(np.arange(len(data.labels)), theirs)
        left_out |= False if data.left_out is None else data.left_out
        return replace(data, left_out=left_out), dealt
    more, count = theirs[: int(grows)], data.train_count
    rows = np.insert(np.arange(len(data.labels)), count, more)
    data = data.rearranged(rows, train_count=count + len(more))
    added = count + np.arange(len(more))
    owners = np.concatenate([dealt.owners, dealt.owners[marked][: len(more)]])
    theirs = np.concatenate([theirs, added])
    labels = data.labels[theirs]
    data.labels[theirs] = (labels + 1) % data.classes if data.classes > 1 else -labels
    if data.inputs.ndim > 1:
        data.inputs[theirs] = distorted(data.inputs[theirs])
    return data, Partition.by_owner(np.concatenate([dealt.rows, added]), owners, len(dealt))
