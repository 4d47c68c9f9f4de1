"""Queries: single questions about the clients' rows, each answered once and with noise.

Which queries a run has, and their shares of its budget, follow from its settings alone, so every
party plans the same ones. What the server says when it asks one may follow from earlier answers.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import sparse, special

from fedpriv.arrays import Doubles, Indices
from fedpriv.data.dataset import Dataset
from fedpriv.privacy.facts import Demand
from fedpriv.randomness import Stream

# What the server says with a query: NumPy arrays, and whatever JSON can hold.
Asked = Mapping[str, Any]

CONFIDENCE = 0.95
# An interval reaches so many standard deviations to each side.
DEVIATIONS = float(special.ndtri((1 + CONFIDENCE) / 2))


class NoisySum(NamedTuple):
    """A sum over the units, and the standard deviation of the noise on each of its numbers."""

    total: Doubles
    std: float

    @property
    def margin(self) -> float:
        """Half the width of each number's interval, under Gaussian noise."""
        return DEVIATIONS * self.std


@dataclass(frozen=True, kw_only=True)
class SumQuery(Demand, ABC):
    """A sum of one vector for each unit, which an ordinary round takes under the run's mode.

    The engine clips each row's vector to norm 1: L2, or L1 for Laplace noise. A person or a client
    counts with the mean of its rows' vectors. In a run without a claim, each row is a unit.
    """

    @abstractmethod
    def size(self, asked: Asked) -> int:
        """Returns the length of a vector. It may not depend on the data."""

    @abstractmethod
    def vectors(self, data: Dataset, rows: Indices, asked: Asked) -> Doubles | sparse.csr_array:
        """Returns [len(rows), size]. A row's vector may depend on no other row."""


class Noise(NamedTuple):
    """What a `ReportQuery` is charged for, and so must keep to, for one unit at one client.

    Under the law "pure" it must be (1 / `multiplier`)-DP for any change of a unit. Otherwise it
    must add noise of that deviation to sums that a unit moves by at most 1. It may fail in that
    with the chance `delta`.
    """

    multiplier: float
    delta: float
    stream: Stream


@dataclass(frozen=True, kw_only=True)
class ReportQuery(Demand, ABC):
    """A query that is no sum. It adds its own noise, at the clients or at a trusted server.

    The engine lets each client report once. It cannot check the noise, so no plugin may bring one.
    """

    is_sum: bool = False

    @abstractmethod
    def report(self, data: Dataset, units: list[Indices], asked: Asked, noise: Noise) -> Any:
        """Returns a client's reply, as JSON. `units` has the rows of each of its units."""

    @abstractmethod
    def collect(
        self,
        reports_of: Callable[[Mapping[int, Asked]], dict[int, Any]],
        clients: int,
        asked: Asked,
        noise: Noise,
    ) -> Any:
        """Returns the answer, as JSON. A report is another party's, and may be malformed."""


Query = SumQuery | ReportQuery


class Ask(Protocol):
    def __call__(self, name: str, /, **asked: Any) -> Any:
        """Returns a `NoisySum`, or what a `ReportQuery` collected. None means that it was lost."""


def one_hot(places: Indices, size: int) -> sparse.csr_array:
    """Returns a row with a 1 at each place. A negative place gives a row of zeros."""
    rows = np.flatnonzero(places >= 0)
    return sparse.csr_array((np.ones(len(rows)), (rows, places[rows])), shape=(len(places), size))
