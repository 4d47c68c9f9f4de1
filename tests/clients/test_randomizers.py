import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

from fedpriv.clients.randomizers import Gaussian, Laplace
from fedpriv.randomness import Randomness
from support import FALSE_ALARM

BOTH = pytest.mark.parametrize(("randomizer", "order"), [(Gaussian(), 2), (Laplace(), 1)])


@BOTH
@given(
    update=arrays(np.float32, st.integers(1, 50), elements=st.floats(width=32)),
    clip_norm=st.floats(1e-20, 1e20),
)
def test_any_update_ends_inside_the_ball(randomizer, order, update, clip_norm):
    randomizer.clip(update, clip_norm)
    assert np.linalg.norm(update.astype(np.float64), order) <= clip_norm


@BOTH
def test_rounding_never_leaves_a_long_update_outside_or_far_inside(randomizer, order):
    for update in np.random.default_rng(0).standard_normal((200, 5000), dtype=np.float32):
        direction = update / np.linalg.norm(update, order)
        randomizer.clip(update, 0.3)
        assert 0.3 * (1 - 1e-5) < np.linalg.norm(update.astype(np.float64), order) <= 0.3
        assert np.allclose(update, 0.3 * direction, atol=1e-6)


@BOTH
@pytest.mark.parametrize("update", [[0.1, -0.2], [0.0, 0.0]])
def test_a_short_update_is_left_alone(randomizer, order, update):
    clipped = np.array(update, dtype=np.float32)
    assert randomizer.clip(clipped, 1.0) == pytest.approx(np.linalg.norm(update, order))
    assert np.array_equal(clipped, np.float32(update))


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("clip_norm", [1.0, None])
def test_an_update_that_is_not_finite_becomes_zero(bad, clip_norm):
    update = np.array([bad, 1e6], dtype=np.float32)
    Gaussian().clip(update, clip_norm)
    assert update.tolist() == [0, 0]


@pytest.mark.parametrize(
    ("randomizer", "law"),
    [(Gaussian(), stats.norm(0, 3)), (Laplace(), stats.laplace(0, 3 / math.sqrt(2)))],
)
def test_noise_has_the_law_and_deviation_that_are_priced(randomizer, law):
    update = np.ones(400_000, dtype=np.float32)
    randomizer.add_noise(update, 3.0, Randomness(0).secret("noise"))
    assert stats.kstest(update - 1, law.cdf).pvalue > FALSE_ALARM
    assert stats.kstest((update - 1) * 0.97, law.cdf).pvalue < FALSE_ALARM
