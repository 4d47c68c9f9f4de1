"""Gaussian noise in whole numbers, whose lowest bits say nothing of what it was added to.

It is rejection sampling. A proposal is made of random bits alone: a sign, a step of the staircase
with chance 2^-step, and a place on that step. Its coin is settled in floating point unless it
lands too near the chance of acceptance, and then with as many digits and further bits as it takes.

A discrete Gaussian of scale hypot(s, 4) is, within a factor of 1 + 1e-136 on each outcome's
chance, a continuous one of deviation s that is then rounded at random; see
docs/concepts/privacy.md.
Rounding is post-processing, so it earns every claim of the continuous one, with sampling too.
"""

import math
from decimal import Decimal, localcontext

import numpy as np

from fedpriv.arrays import LARGEST_FLOAT, Doubles, Floats, Indices
from fedpriv.randomness import Stream

_COIN_BITS = 32
# In units of a coin's last bit. Floating point errs by under a ten-thousandth of one.
_TOO_NEAR = 2.0
# At least 48% of the proposals are accepted.
_PROPOSALS_PER_DRAW = 2.1
_PROPOSALS_AT_ONCE = 2**14

# With more noise than this over the bound, the sampler's 64 bits would overflow.
MOST_MULTIPLIER = 1e9
ROUNDING_SCALE = 4.0
# A bound has 2^25 to 2^26 steps. A step is a power of two, so sums of steps are exact in float64.
_BOUND_BITS = 26
_LARGEST_WHOLE = 2.0**62


def discrete_gaussian(scale: float, count: int, stream: Stream) -> Indices:
    """`scale` must lie between 1 and 2^56. From 1 up, it equals the deviation to six digits."""
    width = 2 ** math.floor(math.log2(1.1 * scale))
    # The highest ratio of the target to the staircase, rounded up.
    log_ceiling = 1e-9 + max(k * math.log(2) - (k * width / scale) ** 2 / 2 for k in range(8))
    draws, found = [], 0
    while found < count:
        size = min(math.ceil((count - found) * _PROPOSALS_PER_DRAW) + 32, _PROPOSALS_AT_ONCE)
        bits = stream.words(size).view(np.int64)
        steps = _geometric(size, stream)
        coins = np.frombuffer(stream.read(4 * size), dtype="<u4")
        magnitudes = (bits & (width - 1)) + steps * width
        exponents = np.square(magnitudes / scale)
        exponents *= -0.5
        exponents += (steps + _COIN_BITS) * math.log(2) - log_ceiling
        margins = np.exp(exponents, out=exponents) - coins
        accepted = margins > 0
        for place in np.flatnonzero(np.abs(margins) < _TOO_NEAR):
            proposal = int(magnitudes[place]), int(steps[place]), int(coins[place])
            accepted[place] = _accepts(*proposal, scale, log_ceiling, stream)
        signs = bits >> 63
        # Zero would otherwise come up under both signs.
        accepted &= (magnitudes > 0) | (signs == 0)
        draws.append(((magnitudes ^ signs) - signs).compress(accepted))
        found += len(draws[-1])
    return np.concatenate(draws)[:count]


def _geometric(count: int, stream: Stream) -> Indices:
    """Returns k with a chance of 2^-(k + 1)."""
    words = np.frombuffer(stream.read(4 * count), dtype="<u4")
    zeros = np.bitwise_count(~words & (words - np.uint32(1))).astype(np.int64)
    if len(unfinished := np.flatnonzero(words == 0)):
        zeros[unfinished] += _geometric(len(unfinished), stream)
    return zeros


def _accepts(
    magnitude: int, step: int, coin: int, scale: float, log_ceiling: float, stream: Stream
) -> bool:
    bits = _COIN_BITS
    while True:
        with localcontext(prec=bits):
            exponent = -((magnitude / Decimal(scale)) ** 2) / 2 - Decimal(log_ceiling)
            chance = exponent.exp() * 2 ** (step + bits)
        if not coin - 1 <= chance <= coin + 2:
            return coin < chance
        coin, bits = coin << 64 | int(stream.words(1)[0]), bits + 64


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
