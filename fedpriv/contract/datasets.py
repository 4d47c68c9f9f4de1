"""The clause for data sets."""

import numpy as np

from fedpriv.contract.candidate import Candidate, require
from fedpriv.data.dataset import Dataset
from fedpriv.data.pooled import PooledSource
from fedpriv.randomness import Randomness


def rows(candidate: Candidate) -> None:
    source = candidate.make()
    data = source.load(Randomness(0))
    require(isinstance(data, Dataset), f"load returned a {type(data).__name__}, not a Dataset.")
    inputs, labels = data.inputs, data.labels
    require(
        isinstance(inputs, np.ndarray) and (source.task == "ratings" or inputs.dtype == np.float32),
        "The inputs must be a NumPy array of float32.",
    )
    require(np.shape(labels) == (len(inputs),), "There must be one label for each row of inputs.")
    require(np.isfinite(inputs).all() and np.isfinite(labels).all(), "Some values are not finite.")
    require(0 < data.train_count <= len(labels), "train_count must be from 1 to the rows' number.")
    if source.task == "classification":
        require(
            labels.dtype == np.int64 and labels.min() >= 0 and labels.max() < data.classes,
            f"The labels must be int64, from 0 to classes - 1 = {data.classes - 1}.",
        )
    require(
        isinstance(source, PooledSource)
        if data.owners is None
        else len(data.owners) == len(labels),
        "Give each row's client in `owners`, or subclass PooledSource, which deals the rows out.",
    )
    again = candidate.make().load(Randomness(0))
    require(
        _are_same(data, again) and data.sha256 == again.sha256,
        "One seed gives two sets. Draw from `randomness` alone.",
    )


def _are_same(first: Dataset, second: Dataset) -> bool:
    return np.array_equal(first.inputs, second.inputs) and np.array_equal(
        first.labels, second.labels
    )
