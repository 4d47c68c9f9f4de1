"""The built-in input randomizers, for a record's bits or for a record as one symbol."""

import math
from functools import lru_cache
from typing import Annotated, Self, cast

import numpy as np
from pydantic import Field, model_validator
from scipy import special

from fedpriv.arrays import Doubles, Flags, Indices
from fedpriv.privacy.input_randomizer import (
    BITS_PER_FEATURE,
    BitRandomizer,
    Memory,
    SymbolRandomizer,
)
from fedpriv.randomness import Randomness, Stream

_POSITIONS = np.arange(BITS_PER_FEATURE)
_OME_ALPHA = 100.0

_Chance = Annotated[float, Field(ge=0, le=1)]


class BitFlip(BitRandomizer):
    """Flips every bit alike, with the record's epsilon spread evenly over them."""

    def chances(self, features: int) -> tuple[Doubles, Doubles]:
        keep = special.expit(np.full(BITS_PER_FEATURE, self.epsilon / features / BITS_PER_FEATURE))
        return keep, 1 - keep

    def true_epsilon(self, features: int) -> float:
        return self.epsilon


class BitRand(BitRandomizer):
    """A negative example, not for use: BitRand's true epsilon is in the thousands."""

    def chances(self, features: int) -> tuple[Doubles, Doubles]:
        exponents = _POSITIONS * self.epsilon / BITS_PER_FEATURE
        spread = np.log((self.epsilon + features * BITS_PER_FEATURE) / (2 * features))
        log_odds = (spread - special.logsumexp(2 * exponents)) / 2 + exponents
        return special.expit(-log_odds), special.expit(log_odds)


class Ome(BitRandomizer):
    """A negative example, not for use: OME's true epsilon hardly depends on the one it is given."""

    def chances(self, features: int) -> tuple[Doubles, Doubles]:
        keep = np.where(_POSITIONS % 2, 1 / (1 + _OME_ALPHA**3), _OME_ALPHA / (1 + _OME_ALPHA))
        log_odds = np.log(_OME_ALPHA) + self.epsilon / (features * BITS_PER_FEATURE)
        return keep, np.full(BITS_PER_FEATURE, special.expit(-log_odds))


class Grr(SymbolRandomizer):
    """Generalised randomized response: keeps the symbol, or sends any other."""

    def true_epsilon(self, features: int) -> float:
        return self.epsilon

    def channel(self, alphabet: int) -> tuple[float, float]:
        ratio = math.exp(-self.epsilon)
        keep = 1 / (1 + (alphabet - 1) * ratio)
        return keep, keep * ratio

    def randomize(self, symbols: Indices, alphabet: int, stream: Stream, memory: Memory) -> Indices:
        kept = stream.uniform(len(symbols)) <= self.channel(alphabet)[0]
        shifts = np.ceil(stream.uniform(len(symbols)) * (alphabet - 1)).astype(np.int64)
        answers = np.where(kept, symbols, (symbols + shifts) % alphabet)
        pairs = zip(symbols.tolist(), answers.tolist(), strict=True)
        return np.array([memory.setdefault(*pair) for pair in pairs])


class Rappor(SymbolRandomizer):
    """RAPPOR: a Bloom filter, flipped once for good and, if asked, again for each report."""

    hashes: Annotated[int, Field(ge=1, le=8)] = 2
    """How many bits a symbol sets."""
    bits: Annotated[int, Field(ge=8, le=2**14)] = 128
    """The size of the filter."""
    p: _Chance = 0.0
    """The chance that a report has a 1 where the stored bit is 0."""
    q: _Chance = 1.0
    """The chance that a report has a 1 where the stored bit is 1."""

    @model_validator(mode="after")
    def _reports_something(self) -> Self:
        if self.p >= self.q:
            raise ValueError(f"RAPPOR's p = {self.p} is not below its q = {self.q}. Lower p.")
        return self

    @property
    def flip_chance(self) -> float:
        """Half of the paper's f."""
        return float(special.expit(-self.epsilon / (2 * self.hashes)))

    def true_epsilon(self, features: int) -> float:
        return self.epsilon

    def report_epsilon(self) -> float:
        """Returns what a single report costs."""
        shift = self.flip_chance * (self.q - self.p)
        return self.hashes * float(special.logit(self.q - shift) - special.logit(self.p + shift))

    def reports(self, symbols: Indices, alphabet: int, stream: Stream, memory: Memory) -> Flags:
        filters = _filters(alphabet, self.bits, self.hashes)[symbols]
        fresh = filters ^ (stream.uniform(filters.size).reshape(filters.shape) <= self.flip_chance)
        stored = np.array(list(map(memory.setdefault, symbols.tolist(), fresh)))
        return stream.uniform(stored.size).reshape(stored.shape) <= np.where(stored, self.q, self.p)

    def randomize(self, symbols: Indices, alphabet: int, stream: Stream, memory: Memory) -> Indices:
        reports = self.reports(symbols, alphabet, stream, memory).astype(np.float64)
        return _best(reports @ _filters(alphabet, self.bits, self.hashes).T, stream)


class DBitFlipPm(SymbolRandomizer):
    """dBitFlipPM: for some buckets picked at random, a noisy bit that says if it is that one."""

    buckets: Annotated[int, Field(ge=1, le=2**14)] | None = None
    """How many symbols get a bit. By default all."""

    def true_epsilon(self, features: int) -> float:
        return self.epsilon / 2 if self.buckets == 1 else self.epsilon

    def reports(self, symbols: Indices, alphabet: int, stream: Stream, memory: Memory) -> Doubles:
        """Returns 1 or -1 for each bucket that was picked, and 0 for the others."""
        shape, count = (len(symbols), alphabet), len(symbols) * alphabet
        picked = stream.uniform(count).reshape(shape).argsort(axis=1) < (self.buckets or alphabet)
        flipped = stream.uniform(count).reshape(shape) <= special.expit(-self.epsilon / 2)
        bits = (np.arange(alphabet) == symbols[:, None]) ^ flipped
        fresh = picked * np.where(bits, 1.0, -1.0)
        return cast(Doubles, np.array(list(map(memory.setdefault, symbols.tolist(), fresh))))

    def randomize(self, symbols: Indices, alphabet: int, stream: Stream, memory: Memory) -> Indices:
        return _best(self.reports(symbols, alphabet, stream, memory), stream)


@lru_cache(maxsize=4)
def _filters(alphabet: int, bits: int, hashes: int) -> Flags:
    """Each symbol's bits. They are public, and the same in every run."""
    draws = Randomness(0).public("bloom filters").uniform(alphabet * bits).reshape(alphabet, bits)
    return draws.argsort(axis=1) < hashes


def _best(fits: Doubles, stream: Stream) -> Indices:
    """Breaks ties at random. The first of the best would favour the low symbols."""
    return (fits + stream.uniform(fits.size).reshape(fits.shape) / 2).argmax(axis=1)
