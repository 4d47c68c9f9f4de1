"""An exact sampler of the discrete Gaussian, by rejection from a table.

The whole numbers are cut into blocks of one width, and the curve over each block is covered by a
stack of cells of height 1. A proposal is one random word: 16 bits pick a cell, and the next pick a
number in its block. About 97% of the cells lie wholly under the curve, and accept at once. In the
others a coin picks a height. Floating point compares it with the curve unless the two are too
near, and then decimals do, with as many digits and further bits as it takes.

The last cell stands for both tails, and reaches every number past the blocks. So each number is
accepted with a chance in exact proportion to exp(-x^2 / 2 scale^2).
"""

import math
from dataclasses import dataclass
from decimal import Decimal, localcontext
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from fedpriv.arrays import Doubles, Indices
from fedpriv.randomness import Stream

# So many draws stay in the processor's cache.
AT_ONCE = 2**16

_CELLS = 2**16
_MOST_WIDTH_BITS = 48
# A scale spans 32 to 64 blocks. With fewer or more, more cells would cross the curve.
_BLOCK_BITS_IN_A_SCALE = 5
# In scales. From 4.81 on, the tails fit into one cell.
_TAILS_BEGIN = 5
# It is far more than floating point errs by in a height.
_MARGIN = 1e-9
_COIN_BITS = 32
# In units of a coin's last bit. Floating point errs by less than one.
_TOO_NEAR = 64.0


@dataclass(frozen=True, kw_only=True)
class _Table:
    scale: float
    # The curve's height at 0.
    peak: int
    width_bits: int
    # The blocks hold the numbers from -edge to edge - 1.
    edge: int
    # Each cell's block. The first `sure` cells lie wholly under the curve.
    blocks: NDArray[np.int16]
    sure: int
    # The height at which each of the other cells begins, in units of a coin's last bit.
    floors: Doubles

    @property
    def acceptance(self) -> float:
        return self.peak * self.scale * math.sqrt(2 * math.pi) / (_CELLS << self.width_bits)


def discrete_gaussian(scale: float, count: int, stream: Stream) -> Indices:
    """`scale` must lie between 1 and 2^56. From 1 up, it equals the deviation to six digits."""
    table = _table_for(float(scale))
    if count <= AT_ONCE:
        return _draws(table, count, stream)
    draws = np.empty(count, dtype=np.int64)
    for first in range(0, count, AT_ONCE):
        draws[first : first + AT_ONCE] = _draws(table, min(count - first, AT_ONCE), stream)
    return draws


@lru_cache(maxsize=64)
def _table_for(scale: float) -> _Table:
    width_bits = min(max(_octave(scale) - _BLOCK_BITS_IN_A_SCALE, 0), _MOST_WIDTH_BITS)
    width = 1 << width_bits
    reach = math.ceil(_TAILS_BEGIN * scale / width)
    blocks = np.arange(-reach, reach)
    # The curve has its peak at the end of a block, so within each it only rises or only falls.
    ends = _curve(np.array([blocks * width, (blocks + 1) * width - 1]), scale)
    lowest, highest = ends.min(axis=0) * (1 - _MARGIN), ends.max(axis=0) * (1 + _MARGIN)
    peak = math.floor((_CELLS - 1 - len(blocks)) / highest.sum())
    under = np.floor(peak * lowest).astype(np.int64)
    crossing = np.ceil(peak * highest).astype(np.int64) - under
    floors = np.arange(crossing.sum()) + (under + crossing - crossing.cumsum()).repeat(crossing)
    cells = np.concatenate([blocks.repeat(under), blocks.repeat(crossing)])
    # The cells that are left over lie above the peak.
    spare = (0, _CELLS - len(cells))
    return _Table(
        scale=scale,
        peak=peak,
        width_bits=width_bits,
        edge=reach * width,
        blocks=np.pad(cells, spare).astype(np.int16),
        sure=int(under.sum()),
        floors=np.pad(floors, spare, constant_values=peak + 1) * 2.0**_COIN_BITS,
    )


def _draws(table: _Table, count: int, stream: Stream) -> Indices:
    """Further proposals fill the places of those that were rejected, so the others stay put."""
    expected = count * (1 / table.acceptance - 1)
    further = math.ceil(expected + 5 * math.sqrt(expected)) + 2
    draws, rejected = _proposals(table, count + further, stream)
    gaps = rejected[: rejected.searchsorted(count)]
    if len(gaps):
        spare = np.delete(draws[count:], rejected[len(gaps) :] - count)
        if len(spare) < len(gaps):
            spare = np.concatenate([spare, _draws(table, len(gaps) - len(spare), stream)])
        draws[gaps] = spare[: len(gaps)]
    return draws[:count]


def _proposals(table: _Table, count: int, stream: Stream) -> tuple[Indices, Indices]:
    """Returns numbers, and in ascending order the places of those that are rejected."""
    numbers = np.empty(count, dtype="<i8")
    stream.fill(numbers)
    cells = numbers.view("<u2")[3::4].astype(np.intp)
    # With its block in place of its cell, a word's first bits are the number. No cell is out of
    # range, and `wrap` is the mode that checks least.
    numbers.view("<i2")[3::4] = table.blocks.take(cells, mode="wrap")
    numbers >>= _MOST_WIDTH_BITS - table.width_bits

    unsure = np.flatnonzero(cells >= table.sure)
    cells, peak = cells[unsure], table.peak
    coins = np.frombuffer(stream.read(4 * len(unsure)), dtype="<u4")
    heights = table.floors[cells - table.sure] + coins
    room = _curve(numbers[unsure], table.scale) * (peak * 2.0**_COIN_BITS) - heights
    rejects = room <= 0
    for one in np.flatnonzero((np.abs(room) < _TOO_NEAR) | (cells == _CELLS - 1)):
        if cells[one] < _CELLS - 1:
            number, height = int(numbers[unsure[one]]), int(heights[one])
            rejects[one] = not _is_under(number, height, peak, table.scale, stream)
        elif (far := _from_the_tails(table, int(coins[one]), stream)) is not None:
            numbers[unsure[one]], rejects[one] = far, False
    return numbers, unsure[rejects]


def _from_the_tails(table: _Table, coin: int, stream: Stream) -> int | None:
    """Proposes a sign, and a number on the k-th stride past the edge with a chance of 2^-(k + 1).

    A stride is over half a scale long, so along each the curve falls to far less than half.
    """
    stride_bits, strides = _octave(table.scale), 0
    while stream.read(1)[0] & 1:
        strides += 1
    place, is_negative = divmod(stream.below(2 << stride_bits), 2)
    number = table.edge + (strides << stride_bits) + place
    number = ~number if is_negative else number
    # It comes up that much less often than a number in a cell of its own.
    peak = table.peak << (strides + 2 + stride_bits - table.width_bits)
    return number if _is_under(number, coin, peak, table.scale, stream) else None


def _is_under(number: int, height: int, peak: int, scale: float, stream: Stream) -> bool:
    """Tells whether a real height is under the curve. `height` holds its first bits."""
    bits = _COIN_BITS
    while True:
        with localcontext(prec=bits):
            curve = (-((number / Decimal(scale)) ** 2) / 2).exp() * (peak << bits)
        if not height - 1 <= curve <= height + 2:
            return height < curve
        height, bits = height << 64 | int(stream.words(1)[0]), bits + 64


def _curve(numbers: Indices, scale: float) -> Doubles:
    return np.exp(-0.5 * np.square(numbers / scale))


def _octave(scale: float) -> int:
    """Returns the exponent of the highest power of two that is within the scale."""
    return math.frexp(scale)[1] - 1
