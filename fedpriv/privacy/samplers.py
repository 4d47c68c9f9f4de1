"""Samplers draw each round's cohort, and say which analysis their way of drawing earns."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fedpriv.arrays import Indices
from fedpriv.errors import InputError
from fedpriv.privacy.events import Scheme
from fedpriv.privacy.facts import RunFacts
from fedpriv.randomness import Randomness, Stream
from fedpriv.settings.base import Count, Decay, Rate, Settings


class Sampler(Settings):
    """A plugin whose fields are the options of the `[sampling]` table."""

    # None for any other way of drawing, which earns no credit for sampling.
    scheme: ClassVar[Scheme | None] = None

    dropout_rate: Decay | None = None
    """The chance that a drawn client falls silent before it has uploaded. Its state stays as it
    was."""
    straggler_rate: Decay | None = None
    """The chance that a drawn client uploads too late, so that the server discards the update. Its
    state moves on."""

    @property
    def loses_updates(self) -> bool:
        return bool(self.dropout_rate or self.straggler_rate)

    @abstractmethod
    def inclusion_rate(self, population: int) -> float:
        """Returns the chance that a client is in a cohort, or raises InputError."""

    @abstractmethod
    def draw(self, population: int, stream: Stream) -> list[int]:
        """Returns the ids of one cohort, ascending, in time that follows the cohort's size."""


class Everyone(Sampler):
    """Every client takes part in every round."""

    scheme = "all"

    def inclusion_rate(self, population: int) -> float:
        return 1.0

    def draw(self, population: int, stream: Stream) -> list[int]:
        return list(range(population))


class Poisson(Sampler):
    """Each client joins a round by its own coin, so the cohort's size varies."""

    scheme = "poisson"

    rate: Rate = 0.25
    """The chance of joining a round."""

    def inclusion_rate(self, population: int) -> float:
        return self.rate

    def draw(self, population: int, stream: Stream) -> list[int]:
        if self.rate == 1:
            return list(range(population))
        # The gaps between successes of independent coins are geometric.
        cohort: list[int] = []
        last = -1.0
        while last < population:
            logs = np.log(stream.uniform(math.ceil(self.rate * population) + 16))
            with np.errstate(over="ignore"):
                drawn = last + np.cumsum(np.floor(logs / math.log1p(-self.rate)) + 1)
            cohort += drawn[drawn < population].astype(np.int64).tolist()
            last = drawn[-1]
        return cohort


class FixedSize(Sampler):
    """The same number of clients in every round, drawn without replacement."""

    scheme = "fixed"

    clients_per_round: Count
    """The size of each cohort."""

    def inclusion_rate(self, population: int) -> float:
        if self.clients_per_round > population:
            raise InputError(
                f"sampling.clients_per_round = {self.clients_per_round} is more than the "
                f"{population} clients there are. Set it to at most {population}, or raise "
                "data.clients."
            )
        return self.clients_per_round / population

    def draw(self, population: int, stream: Stream) -> list[int]:
        # Floyd's algorithm makes every subset equally likely.
        cohort: set[int] = set()
        for highest in range(population - self.clients_per_round, population):
            client = stream.below(highest + 1)
            cohort.add(highest if client in cohort else client)
        return sorted(cohort)


@dataclass(frozen=True)
class CohortSampler:
    """Draws each round's cohort, by the run's sampler or by the rule that its noise needs."""

    plugin: Sampler
    facts: RunFacts
    randomness: Randomness
    # Each client's number of rows, or of persons. DP-SGD takes them as public; nothing else does.
    sizes: Indices

    def draw(self, round: int, check_size: Callable[[int, int], None]) -> list[int]:
        """`check_size` is shown the population, and how many of it the plugin drew."""
        facts, population = self.facts, len(self.sizes)
        stream = self.randomness.secret("cohort", round=round)
        if correlation := facts.correlation:
            group = correlation.group(round, population, self.randomness)
            return correlation.cohort(group, size=facts.cohort_size, stream=stream)
        if facts.hides_roster and self.plugin.scheme == "poisson":
            # With a coin for each name, one client more changes no other's turns.
            coins = stream.uniform_for(self.randomness.ids_of(np.arange(population)))
            return np.flatnonzero(coins <= facts.rate).tolist()
        drawn = self.plugin.draw(population, stream)
        check_size(population, len(drawn))
        return drawn
