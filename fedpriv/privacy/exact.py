"""Gaussian noise in whole numbers, whose lowest bits say nothing of what it was added to.

A discrete Gaussian of scale hypot(s, 4) is, within a factor of 1 + 1e-136 on each outcome's
chance, a continuous one of deviation s that is then rounded at random; see docs/privacy.md.
Rounding is post-processing, so it earns every claim of the continuous one, with sampling too.
"""

import math

import numpy as np

from fedpriv.arrays import LARGEST_FLOAT, Doubles, Floats, Indices
from fedpriv.privacy.discrete_gaussian import discrete_gaussian
from fedpriv.randomness import Stream

# With more noise than this over the bound, the sampler's 64 bits would overflow.
MOST_MULTIPLIER = 1e9
ROUNDING_SCALE = 4.0
# A bound has 2^25 to 2^26 steps. A step is a power of two, so sums of steps are exact in float64.
_BOUND_BITS = 26
_LARGEST_WHOLE = 2.0**62


def whole_noise(std: float, count: int, stream: Stream) -> Indices:
    """Returns noise for whole numbers that hides as much as Gaussian noise of deviation `std`."""
    return discrete_gaussian(math.hypot(std, ROUNDING_SCALE), count, stream)


def on_grid(update: Floats | Doubles, bound: float) -> Doubles:
    """Returns the update in whole steps, with an L2 norm that is within `bound` exactly."""
    values, shift = update.astype(np.float64), _shift(bound)
    norm = math.sqrt(np.einsum("i,i->", values, values))
    if not math.isfinite(norm):
        return np.zeros_like(values)
    radius = math.floor(math.ldexp(bound, shift))
    # The cast rounds towards zero, which never lengthens a vector.
    steps = (values * (radius / max(norm, bound))).astype(np.int64)
    while steps @ steps > radius**2:
        steps -= np.sign(steps)
    return np.ldexp(steps, -shift)


def with_noise(
    total: Floats | Doubles, *, bound: float, multiplier: float, stream: Stream
) -> Doubles:
    """Adds noise in whole steps to a sum that one unit moves by at most `bound` in L2."""
    shift = _shift(bound)
    scaled = np.nan_to_num(np.ldexp(total, shift, dtype=np.float64))
    steps = np.rint(scaled.clip(-_LARGEST_WHOLE, _LARGEST_WHOLE)).astype(np.int64)
    # Rounding moves two sums apart by at most one step in each coordinate.
    sensitivity = math.ldexp(bound, shift) + math.sqrt(total.size) + 1
    steps += whole_noise(multiplier * sensitivity, total.size, stream)
    return np.ldexp(steps, -shift)


def as_sent(noisy: Doubles) -> Floats:
    """The server would discard an infinite message, and so hide that the run diverged."""
    return noisy.clip(-LARGEST_FLOAT, LARGEST_FLOAT).astype(np.float32)


def _shift(bound: float) -> int:
    return _BOUND_BITS - math.frexp(bound)[1]
