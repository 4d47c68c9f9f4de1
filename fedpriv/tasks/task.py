"""What a run computes, as far as the server needs to know it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedpriv.arrays import Floats


class Task(ABC):
    """The named arrays that clients update and the server aggregates, as one flat vector.

    They need not be a model's weights. `SupervisedTask` adds a model, a loss and scores.
    """

    @abstractmethod
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns each array's shape, in the order of the flat vector."""

    @abstractmethod
    def first_weights(self) -> Floats:
        """Returns a new copy of the flat vector that the first round starts from."""

    @cached_property
    def size(self) -> int:
        """The length of the flat vector."""
        return sum(map(math.prod, self.shapes().values()))


@dataclass(frozen=True)
class ModelFreeTask(Task):
    """Arrays that start at zero. Clients compute their updates without a model or a loss."""

    arrays: Mapping[str, tuple[int, ...]]

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return dict(self.arrays)

    def first_weights(self) -> Floats:
        return np.zeros(self.size, dtype=np.float32)
