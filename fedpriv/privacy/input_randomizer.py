"""The interface of input randomizers, which a client applies to each record before it trains."""

from abc import abstractmethod
from collections.abc import MutableMapping

import numpy as np
from scipy.spatial.distance import cdist

from fedpriv.arrays import Doubles, Flags, Floats, Indices
from fedpriv.randomness import Stream
from fedpriv.settings.base import Positive, Settings

# A feature's sign, and then its size in sixteenths, with the highest bit first.
BITS_PER_FEATURE = 10
_STEPS_PER_UNIT = 16
_PLACES = 2 ** np.arange(BITS_PER_FEATURE - 1)[::-1]

# What one client remembers for each value that it has reported.
Memory = MutableMapping[int, object]


def nearest_symbols(records: Floats, alphabet: Floats) -> Indices:
    return cdist(records, alphabet, "sqeuclidean").argmin(axis=1)


class InputRandomizer(Settings):
    """A plugin whose fields are `input_options`. `epsilon` is the advertised one."""

    epsilon: Positive
    """The advertised epsilon. The attack sets it from `input_epsilon`."""

    @abstractmethod
    def true_epsilon(self, features: int) -> float:
        """Returns what one record costs, at delta 0, however often its value is reported."""


class SymbolRandomizer(InputRandomizer):
    """Takes a record as one symbol of a public alphabet, and reports another."""

    @abstractmethod
    def randomize(self, symbols: Indices, alphabet: int, stream: Stream, memory: Memory) -> Indices:
        """Returns the symbols that the reports decode to."""

    def channel(self, alphabet: int) -> tuple[float, float] | None:
        """Returns the chances of keeping a symbol and of each other one, if there is a formula."""
        return None


class BitRandomizer(InputRandomizer):
    """Takes a record as ten bits a feature, and flips each bit on its own."""

    @abstractmethod
    def chances(self, features: int) -> tuple[Doubles, Doubles]:
        """Returns, for each of a feature's bits, the chance that a 1 and that a 0 are sent as 1."""

    def true_epsilon(self, features: int) -> float:
        from_one, from_zero = self.chances(features)
        with np.errstate(divide="ignore"):
            ones = np.abs(np.log(from_one) - np.log(from_zero))
            zeros = np.abs(np.log1p(-from_one) - np.log1p(-from_zero))
        return float(features * np.maximum(ones, zeros).sum())

    def chances_of_one(self, bits: Flags) -> Doubles:
        return np.where(bits, *self.chances(bits.shape[-2]))

    def randomize(self, records: Floats, stream: Stream) -> Floats:
        chances = self.chances_of_one(to_bits(records))
        return from_bits(stream.uniform(chances.size).reshape(chances.shape) <= chances)


def to_bits(records: Floats) -> Flags:
    sizes = np.minimum(np.rint(_STEPS_PER_UNIT * np.abs(records)), _PLACES.sum()).astype(np.int64)
    return np.concatenate([np.signbit(records)[..., None], sizes[..., None] & _PLACES > 0], axis=-1)


def from_bits(bits: Flags) -> Floats:
    sizes = (bits[..., 1:] @ _PLACES / _STEPS_PER_UNIT).astype(np.float32)
    return np.where(bits[..., 0], -sizes, sizes)
