"""The data on which a study tunes: a share of each client's training rows, and no test row."""

import numpy as np

from fedpriv.data.dataset import Dataset, DataSource
from fedpriv.data.partitions import Partition
from fedpriv.data.population import GivenPopulation, Population
from fedpriv.data.splits import Holders
from fedpriv.errors import InputError
from fedpriv.experiment.remaining import remaining
from fedpriv.randomness import Randomness


def validating_population(
    source: DataSource, randomness: Randomness, *, share: float, preloaded: Dataset | None = None
) -> Population:
    """The rows that are set aside stand where the test rows stood, so every scorer reads them."""
    whole = remaining(Population(source, randomness, preloaded=preloaded))
    data, dealt, _ = whole.arranged
    rows, owners = dealt.rows, dealt.owners
    persons = None if data.persons is None else data.persons[rows]
    holders, named = Holders(owners, persons), whole.named_randomness
    aside = source.splitter.set_aside(holders, share, named, "validation rows")
    if aside.all() or not aside.any():
        raise InputError(
            f"validation_share = {share} leaves no rows to train on, or none to tune on."
        )
    kept = int(np.sum(~aside))
    data = data.rearranged(np.concatenate([rows[~aside], rows[aside]]), train_count=kept)
    training = Partition.by_owner(np.arange(kept), owners[~aside], len(dealt))
    return GivenPopulation(source, whole.randomness, data, training, may_relabel=True)
