"""Lets a partitioner of Flower Datasets deal the rows."""

import copy
import importlib
import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv.arrays import Indices
from fedpriv.data.dataset import Dealing, value_of
from fedpriv.data.partitions import Partition
from fedpriv.errors import InputError
from fedpriv.settings import plugins
from fedpriv.settings.base import show

_PLACE = "place of the row"


def dealt_by_partitioner(
    rows: Indices,
    columns: Mapping[str, NDArray[Any]],
    settings: Dealing,
    generator: np.random.Generator,
) -> Partition:
    """It sees `columns`, which have a cell for each of `rows`. It may leave rows out."""
    given = f"data.partition = {show(settings.partition)}"
    try:
        import datasets

        partitioner = _made(settings, int(generator.integers(2**32)))
        # Some partitioners take the rows in their order, which a file may have sorted.
        order = generator.permutation(len(rows))
        cells = {name: own[order] for name, own in columns.items()}
        partitioner.dataset = datasets.Dataset.from_dict(cells | {_PLACE: order})
        with warnings.catch_warnings(action="ignore"):
            count = partitioner.num_partitions
            parts = map(partitioner.load_partition, range(count * (count == settings.clients)))
            places = [np.array(part.with_format("numpy")[:][_PLACE], np.int64) for part in parts]
    except InputError:
        raise
    except ImportError as error:
        raise InputError(
            f"{given} needs Flower Datasets ({error}). Run: pip install flwr-datasets"
        ) from None
    # The library has many errors of its own, and a partitioner may be the user's code.
    except Exception as error:
        raise InputError(
            f"{given} does not work: {error!r}. Check its options. The columns that it can "
            f"divide by are {show(list(columns))}."
        ) from error
    if count != settings.clients:
        raise InputError(
            f"{given} makes {count:,} partitions, and the run has {settings.clients:,} clients. "
            f"Set data.clients = {count}."
        )
    dealt = np.concatenate(places)
    if len(np.unique(dealt)) < len(dealt) or not len(dealt):
        raise InputError(
            f"{given} deals {'a row twice, so it would count twice' if len(dealt) else 'no row'}. "
            "Choose another partitioner."
        )
    return Partition(rows[dealt], np.cumsum([0, *map(len, places)]))


def _made(settings: Dealing, seed: int) -> Any:
    """A partitioner takes its rows only once, so each use has a new one."""
    if (held := value_of(settings.partition)) is not None:
        if settings.partition_options:
            raise InputError("data.partition is made already. Remove data.partition_options.")
        return copy.deepcopy(held)
    if ":" in settings.partition:
        make = plugins.lookup("dataset", settings.partition, key="data.partition")
    else:
        make = getattr(importlib.import_module("flwr_datasets.partitioner"), settings.partition)
    offered = {"num_partitions": settings.clients, "partition_by": "label", "seed": seed}
    wanted = inspect.signature(make).parameters
    usual = {name: value for name, value in offered.items() if name in wanted}
    return make(**usual | (settings.partition_options or {}))
