"""What a neighbour is: an experiment on data in which one unit is changed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv.experiment.schema import Experiment
from fedpriv.privacy.claims import Terms
from fedpriv.privacy.events import Adjacency

# `load_experiment`, with the user's source and overrides filled in.
Loader = Callable[..., Experiment]


@dataclass(frozen=True, kw_only=True)
class Neighbour:
    # Which unit, by its place. It quotes no cell.
    unit: str
    change: Adjacency
    # Raises InputError where the changed data is refused. Returns None if it is no neighbour.
    load: Callable[[], Experiment | None]


def changes_for(terms: Terms) -> list[Adjacency]:
    """Returns the changes that a claim bounds. Zeros are one replacement, and two make any."""
    changes: list[Adjacency] = ["replace", "zero-out"]
    return [*changes, terms.adjacency] if terms.adjacency == "add-remove" else changes


def distorted(values: NDArray[Any]) -> NDArray[Any]:
    """Returns inputs of the same type that are far from these."""
    if values.dtype.kind == "f":
        return -3 * values - 1
    return ~values if values.dtype.kind in "bu" else values[..., ::-1].copy()


def some_of(count: int, *first: int) -> list[int]:
    """Returns places among `count`, without repeats: the ends, those given, and some between."""
    between = np.linspace(0, count - 1, 7)[1:-1].astype(int).tolist()
    return list(dict.fromkeys([0, count - 1, *first, *between]))
