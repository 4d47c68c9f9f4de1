"""Privacy as data: what one round released. `fedpriv.privacy.accountant` prices it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

Adjacency = Literal["add-remove", "zero-out", "replace"]
Scheme = Literal["all", "poisson", "fixed"]
NoiseLaw = Literal["gaussian", "discrete-gaussian", "laplace", "gumbel", "pure"]


@dataclass(frozen=True, kw_only=True)
class DpEvent:
    """One noisy sum of bounded contributions, from a cohort that the observer cannot see.

    `noise_multiplier` is the noise's standard deviation over the bound, for every law.
    Gaussian noise goes with a bound on the L2 norm, and Laplace noise with one on the L1 norm.
    Gumbel noise goes with a bound on each coordinate, and only the largest one's place is released.
    "pure" is any mechanism whose epsilon is 1 / `noise_multiplier`, whatever the adjacency.
    A cohort that the observer can see is priced as `sampling="all"`. Under record-level DP the
    cohort is a batch, and a round draws `steps` of them.
    """

    law: NoiseLaw
    noise_multiplier: float
    sampling: Scheme = "all"
    rate: float = 1.0
    steps: int = 1

    def __post_init__(self) -> None:
        # dp-accounting checks nothing, and answers epsilon 0 for noise that is NaN.
        valid = (
            self.law in get_args(NoiseLaw)
            and self.sampling in get_args(Scheme)
            and 0 <= self.noise_multiplier < math.inf
            and self.steps >= 1
            and 0 < self.rate <= 1
            and (self.sampling != "all" or self.rate == 1)
        )
        if not valid:
            raise ValueError(f"No analysis covers {self}.")


def costliest(events: Iterable[DpEvent]) -> list[DpEvent]:
    """Leaves out each release whose rate and steps another one with the same noise exceeds."""
    kept: list[DpEvent] = []
    for event in sorted(events, key=lambda event: (-event.rate, -event.steps)):
        peers = (other for other in kept if other.noise_multiplier == event.noise_multiplier)
        if all(other.steps < event.steps for other in peers):
            kept.append(event)
    return kept


def stacking_factor(law: NoiseLaw, queries: int) -> float:
    """Returns the sensitivity of several queries on one cohort, in units of one query's.

    They share one draw of the cohort, so they must be priced as one release.
    """
    return math.sqrt(queries) if law.endswith("gaussian") else float(queries)
