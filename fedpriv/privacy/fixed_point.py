"""Updates as whole numbers, for sums that are taken modulo a power of two.

An overflow cannot be seen afterwards, so the range is derived from the clip norm and the noise.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv.arrays import Doubles, Indices, Words
from fedpriv.errors import InputError

MOST_VALUE_BITS = 32
# The sum's noise passes this many deviations once in 10^23 coordinates.
NOISE_TAIL = 10
# The noise's sampler multiplies in 64 bits, so a sum may not fill them.
_MOST_SUM_BITS = 56
_USUAL_LEAST_VALUE_BITS = 12


@dataclass(frozen=True, kw_only=True)
class Encoding:
    """`sensitivity` is how far one unit can move a client's whole numbers, rounding included."""

    modulus_bits: int
    limit: int
    sensitivity: float
    step: float

    @property
    def word(self) -> np.dtype[Any]:
        return np.dtype(f"<u{self.modulus_bits // 8}")

    def encode(self, values: NDArray[np.floating[Any]]) -> Indices:
        """Clamping brings two inputs no further apart, and comes before any share of noise."""
        steps = np.rint(values / np.float64(self.step))
        return np.clip(steps, -self.limit, self.limit, out=steps).astype(np.int64)

    def wrap(self, whole_numbers: Indices) -> Words:
        return whole_numbers.astype(self.word)

    def decode(self, words: Words) -> Doubles:
        return words.view(f"<i{words.itemsize}") * self.step


@dataclass(frozen=True, kw_only=True)
class WordSize:
    """`reach` is the largest value that a client can send, over what one unit can add to it."""

    modulus_bits: int
    value_bits: int
    reach: float
    # The setting that chooses `value_bits`, and what else would make room.
    key: str
    remedy: str

    @property
    def sensitivity(self) -> float:
        return _limit(self.value_bits) / self.reach

    def encoding(self, bound: float, size: int) -> Encoding:
        """Returns the encoding of `size` numbers that one unit moves by at most `bound`."""
        if self.rounding_share(size) >= 0.5:
            raise InputError(
                f"Values of {self.value_bits} bits are too coarse for an update of {size:,} "
                f"numbers: rounding would outweigh it. Raise {self.key}, or {self.remedy}."
            )
        steps = self.sensitivity * (1 - self.rounding_share(size))
        return Encoding(
            modulus_bits=self.modulus_bits,
            limit=_limit(self.value_bits),
            sensitivity=self.sensitivity,
            step=bound / steps,
        )

    def rounding_share(self, size: int) -> float:
        """Rounding moves two inputs apart by at most one step in each coordinate."""
        return (math.sqrt(size) + 1) / self.sensitivity


def fit_words(
    *,
    modulus_bits: int,
    value_bits: int | None,
    clients: int,
    reach: float,
    noise_multiplier: float,
    key: str,
    remedy: str,
) -> WordSize:
    """Takes the widest values that cannot overflow, or raises InputError with the bits needed.

    `noise_multiplier` is that of the noise which is added after encoding, on the whole sum.
    """
    room = min(modulus_bits, _MOST_SUM_BITS)
    span = clients + NOISE_TAIL * noise_multiplier / reach

    def needed(bits: int) -> int:
        return math.ceil(_limit(bits) * span).bit_length() + 1

    fitting = [bits for bits in range(2, MOST_VALUE_BITS + 1) if needed(bits) <= room]
    chosen = value_bits or max([*fitting, _USUAL_LEAST_VALUE_BITS])
    if chosen not in fitting:
        narrower = f"Set {key} to at most {fitting[-1]}, or {remedy}." if fitting else None
        raise InputError(
            f"The sum could overflow: {clients:,} clients' values of {chosen} bits"
            f"{', with room for the noise,' if noise_multiplier else ''} need {needed(chosen)} "
            f"bits, and a sum has {room}. {narrower or 'Lower the noise, or sample fewer clients.'}"
        )
    return WordSize(
        modulus_bits=modulus_bits, value_bits=chosen, reach=reach, key=key, remedy=remedy
    )


def _limit(value_bits: int) -> int:
    return 2 ** (value_bits - 1) - 1
