"""The exact sampler, against the discrete Gaussian's own probabilities."""

import math
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal, localcontext

import numpy as np
import pytest
from scipy import special, stats

from fedpriv.privacy import discrete_gaussian as sampler
from fedpriv.privacy.discrete_gaussian import AT_ONCE, discrete_gaussian
from fedpriv.randomness import Stream
from support import FALSE_ALARM, are_uncorrelated

# From blocks of one number to the widest. 0.3 * 2^27 is the usual scale of a run.
SCALES = [1, 1.9, 40.5, 64, 255.9, 0.3 * 2**27, 2.0**56]
KEY = bytes(32)


def chance_from(edges, scale):
    """Returns the chance of a draw that is at least each of those whole numbers."""
    if scale > 1000:
        # The integral then differs from the sum by less than one part in 10^12.
        return special.ndtr((0.5 - edges) / scale)
    reach = math.ceil(12 * scale)
    weights = np.exp(-(np.arange(reach, -reach - 1, -1) ** 2) / (2 * scale**2))
    return (weights.cumsum() / weights.sum())[reach - edges]


def fits(draws, edges, chances):
    """`chances` is in proportion to those of the bins that begin at `edges`. Few are pooled."""
    found = np.bincount(edges.searchsorted(draws, "right") - 1, minlength=len(edges))
    expected = len(draws) * chances / chances.sum()
    if (few := expected < 20).any():
        found, expected = (np.append(one[~few], one[few].sum()) for one in (found, expected))
    return stats.chisquare(found, expected).pvalue > FALSE_ALARM


def follows_the_law(draws, scale, bins=200):
    edges = np.unique(np.linspace(-4.2 * scale, 4.2 * scale, bins).astype(np.int64))
    above = np.concatenate([[1], chance_from(edges, scale), [0]])
    return fits(draws, np.append(-(2**63), edges), -np.diff(above))


class Rigged(Stream):
    """Its words pick only among those cells."""

    def __init__(self, cells):
        super().__init__(KEY)
        self._cells = np.asarray(cells)

    def fill(self, array):
        super().fill(array)
        array.view("<u2")[3::4] = self._cells[self.words(len(array)) % len(self._cells)]


@pytest.mark.parametrize("scale", SCALES)
def test_the_draws_have_the_exact_chances(scale):
    draws = discrete_gaussian(scale, 2_000_000, Stream(KEY))
    assert draws.dtype == np.int64 and follows_the_law(draws, scale)
    assert not follows_the_law(draws, 1.01 * scale)


@pytest.mark.parametrize("scale", SCALES)
def test_the_cells_cover_the_curve_once_and_the_sure_ones_lie_under_it(scale):
    """With exact coins that gives each number its exact chance, which no sample could show."""
    table = sampler._table_for(float(scale))
    width, unsure = 2**table.width_bits, table.blocks[table.sure : -1]

    def curve(number):
        with localcontext(prec=50):
            return table.peak * (-((number / Decimal(scale)) ** 2) / 2).exp()

    assert len(table.blocks) == 2**16 and table.edge % width == 0
    assert -table.edge <= int(table.blocks.min()) * width
    assert int(table.blocks.max()) * width < table.edge
    for block in range(-table.edge // width, table.edge // width):
        low, high = sorted([curve(block * width), curve((block + 1) * width - 1)])
        sure = np.count_nonzero(table.blocks[: table.sure] == block)
        floors = (table.floors[:-1][unsure == block] / 2**32).tolist()
        assert sure <= low
        assert [floor for floor in floors if floor < high] == [*range(sure, math.ceil(high))]
    stride = 2 ** math.floor(math.log2(scale))
    assert all(curve(table.edge + k * stride) * 2 ** (k + 2) * stride < width for k in range(99))


@pytest.mark.parametrize("scale", [1.9, 0.3 * 2**27, 2.0**56])
def test_the_far_tails_have_the_exact_chances_and_their_exact_share(scale):
    """Only the cells from 4.6 scales on are proposed, as if after 10^9 plain draws."""
    table, proposals = sampler._table_for(float(scale)), 300_000
    width = 2**table.width_bits
    first = math.floor(4.6 * scale / width)
    cells = [*np.flatnonzero((table.blocks >= first) | (table.blocks < -first)), 2**16 - 1]
    draws = np.delete(*sampler._proposals(table, proposals, Rigged(cells)))
    edges = first * width + np.unique((np.linspace(0, 1.5, 16) * scale).astype(np.int64))
    # Negative numbers are turned over, so that -1 falls on 0.
    for side, shift in ((draws[draws >= 0], 0), (~draws[draws < 0], 1)):
        above = chance_from(edges + shift, scale)
        assert side.max() >= table.edge
        assert fits(side, edges, -np.diff(above, append=0))
        share = above[0] * table.acceptance * 2**16 / len(cells)
        assert stats.binomtest(len(side), proposals, share).pvalue > FALSE_ALARM


def test_the_tails_cell_goes_on_past_its_first_stride():
    class Lucky(Stream):
        """Its first bytes ask for nine strides, and its coins are all but zero."""

        script = iter([b"\1"] * 9 + [b"\0"])

        def read(self, count):
            return next(self.script) if count == 1 else bytes(count)

    assert sampler._from_the_tails(sampler._table_for(1024.0), 0, Lucky(KEY)) == 14 * 1024


@pytest.mark.parametrize("scale", [3, 0.3 * 2**27])
def test_floating_point_and_decimals_settle_the_coins_alike(scale, monkeypatch):
    table = sampler._table_for(float(scale))
    unsure = range(table.sure, 2**16 - 1)
    _, rejected = sampler._proposals(table, 5000, Rigged(unsure))
    monkeypatch.setattr(sampler, "_TOO_NEAR", math.inf)
    assert 1000 < len(rejected) < 4500
    assert np.array_equal(sampler._proposals(table, 5000, Rigged(unsure))[1], rejected)


def test_a_coin_that_ties_with_the_curve_is_settled_by_further_bits():
    height, rest = divmod(math.exp(-1 / 8) * 2**32, 1)
    stream = Stream(KEY)
    under = sum(sampler._is_under(1, int(height), 1, 2.0, stream) for _ in range(2000))
    assert 0.1 < rest < 0.9 and stats.binomtest(under, 2000, rest).pvalue > FALSE_ALARM


def test_gaps_are_filled_rightly_when_the_further_proposals_run_out(monkeypatch):
    monkeypatch.setattr(sampler._Table, "acceptance", 1.0)
    draws = discrete_gaussian(2.0**56, 1_000_000, Stream(KEY))
    assert follows_the_law(draws, 2.0**56) and len(np.unique(draws)) == len(draws)


@pytest.mark.parametrize("scale", [0.3 * 2**27, 2.0**56])
def test_low_bits_are_even_and_draws_are_unrelated(scale):
    draws = discrete_gaussian(scale, 3 * AT_ONCE, Stream(KEY))
    for shift in (0, 8, 14):
        assert stats.chisquare(np.bincount(draws >> shift & 255)).pvalue > FALSE_ALARM
    assert are_uncorrelated([*draws.reshape(3, -1) / scale])
    assert are_uncorrelated([*draws.reshape(-1, 3).T / scale])


def test_any_count_is_drawn_and_threads_give_the_same_draws():
    def draw(count):
        return discrete_gaussian(1000 + count % 2, count, Stream(KEY))

    counts = [0, 1, 2, 999, AT_ONCE - 1, AT_ONCE, AT_ONCE + 1] * 3
    with ThreadPoolExecutor(4) as pool:
        for count, draws in zip(counts, pool.map(draw, counts), strict=True):
            assert len(draws) == count and np.array_equal(draws, draw(count))


def test_a_stream_fills_an_array_with_what_it_would_read():
    array, stream = np.empty(300_001, dtype="<i8"), Stream(KEY)
    stream.fill(array)
    assert array.tobytes() + stream.read(5) == Stream(KEY).read(array.nbytes + 5)
