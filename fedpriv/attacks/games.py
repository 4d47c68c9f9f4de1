"""The game of active membership inference: does the client hold the target, or another record?"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from torch import nn

from fedpriv.arrays import Doubles, Flags, Floats, Indices
from fedpriv.privacy.inputs import (
    BitRandomizer,
    InputRandomizer,
    SymbolRandomizer,
    from_bits,
    nearest_symbols,
    to_bits,
)
from fedpriv.randomness import Randomness, Stream


@dataclass(frozen=True, kw_only=True)
class Rules:
    """A record is a row's public embedding: `features` numbers, or one of `symbols` as one-hot."""

    games: int
    records: int
    # Records that the model takes together, as the patterns of one input.
    per_input: int
    features: int
    symbols: int
    one_hot: bool
    # With one, the client applies it instead of the run's own clip and noise.
    randomizer: InputRandomizer | None


@dataclass(frozen=True, kw_only=True)
class Arena:
    """What is public in a game. `samples` are the attacker's own records, all different."""

    rules: Rules
    samples: Floats
    alphabet: Floats
    classes: int
    update_is_noisy: bool
    randomness: Randomness

    def unmoved(self, records: Floats) -> Floats:
        """Returns what the records become if the randomizer changes nothing."""
        if isinstance(self.rules.randomizer, SymbolRandomizer):
            return self.alphabet[nearest_symbols(records, self.alphabet)]
        if isinstance(self.rules.randomizer, BitRandomizer):
            return from_bits(to_bits(records))
        return records

    def randomized(self, records: Floats, stream: Stream) -> Floats:
        """Returns what a client that has reported nothing yet makes of its records."""
        randomizer = self.rules.randomizer
        if isinstance(randomizer, SymbolRandomizer):
            symbols = nearest_symbols(records, self.alphabet)
            return self.alphabet[randomizer.randomize(symbols, len(self.alphabet), stream, {})]
        if isinstance(randomizer, BitRandomizer):
            return randomizer.randomize(records, stream)
        return records


class Trap(ABC):
    """The server's side of each game."""

    # The architecture that the client is sent. Without one, the trap reads randomized records.
    module: nn.Module | None = None
    # Scores above it mean yes. Without one, it is fitted on further games that are not scored.
    threshold: float | None = None

    def weights(self, target: Floats) -> Floats:
        raise NotImplementedError

    @abstractmethod
    def read(self, reply: Floats, target: Floats) -> float:
        """Returns a score, from the client's update or from its randomized records."""


@dataclass(frozen=True, kw_only=True)
class Play:
    """The scores of `arena.rules.games` games, and then of any that are for the threshold."""

    arena: Arena
    scores: Doubles
    threshold: float | None


def deal(pool: int, records: int, games: int, stream: Stream) -> tuple[Indices, Indices, Flags]:
    """Returns each game's target, the client's records, and whether the target is among them.

    All are different members of the pool. The two worlds differ in one record, and each is half
    of the games.
    """
    generator = stream.numpy_generator()
    drawn = np.array([generator.choice(pool, records + 1, replace=False) for _ in range(games)])
    is_member = generator.permutation(games) % 2 == 0
    own = drawn[np.arange(games), generator.integers(records, size=games)]
    return np.where(is_member, own, drawn[:, -1]), drawn[:, :-1], is_member


def best_threshold(scores: Doubles, is_member: Flags) -> float:
    """Returns the threshold with the highest advantage, midway between two scores."""
    values, ranks = np.unique(scores, return_inverse=True)
    weights = np.where(is_member, -1 / is_member.sum(), 1 / np.sum(~is_member))
    best = int(np.cumsum(np.bincount(ranks, weights)).argmax())
    return float(values[best : best + 2].mean())
