"""The built-in randomizers."""

import math

import numpy as np

from fedpriv.arrays import Doubles, Floats
from fedpriv.privacy.clipping import Randomizer
from fedpriv.randomness import Stream

# BLAS would split a longer sum among threads, and the last bits would depend on their number.
_BLOCK = 4096


class Gaussian(Randomizer):
    """Clips the L2 norm and adds Gaussian noise."""

    law = "gaussian"

    def norm(self, update: Doubles) -> float:
        if update.size <= _BLOCK:
            return math.sqrt(update.dot(update))
        whole = update.size - update.size % _BLOCK
        blocks, rest = update[:whole].reshape(-1, _BLOCK), update[whole:]
        return math.sqrt(np.vecdot(blocks, blocks).sum() + rest.dot(rest))

    def unit_noise(self, size: int, stream: Stream) -> Floats:
        return stream.normal(size)


class Laplace(Randomizer):
    """Clips the L1 norm and adds Laplace noise, which allows a delta of 0."""

    law = "laplace"

    def norm(self, update: Doubles) -> float:
        return float(np.abs(update).sum())

    def unit_noise(self, size: int, stream: Stream) -> Floats:
        return stream.laplace(size) * np.float32(1 / math.sqrt(2))


class Exponential(Randomizer):
    """Clips each score, adds Gumbel noise to the sums, and tells only which one is largest."""

    law = "gumbel"

    def norm(self, update: Doubles) -> float:
        return float(np.abs(update).max())

    def unit_noise(self, size: int, stream: Stream) -> Floats:
        exponential = np.maximum(-np.log(stream.uniform(size)), 2.0**-64)
        return (-np.log(exponential) * math.sqrt(6) / math.pi).astype(np.float32)

    def released(self, noisy_sum: Doubles) -> Doubles:
        return (np.arange(len(noisy_sum)) == noisy_sum.argmax()).astype(np.float64)
