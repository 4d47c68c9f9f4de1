"""Centres and scales from noisy sums, against the columns' own means and deviations."""

import numpy as np
import pytest

from fedpriv.data.dataset import Dataset
from fedpriv.statistics.query import NoisySum
from fedpriv.statistics.scales import Scale, Scales

ROWS = 2000
NORMAL = np.random.default_rng(0).normal(size=ROWS)


def data_of(**columns):
    empty = np.zeros(ROWS)
    return Dataset(
        inputs=empty, labels=empty, train_count=ROWS, classes=1, sha256="", columns=columns
    )


def estimate(cells, *, std, steps=6, is_date=False, seed=0, lost=()):
    dates, data = frozenset(["x"] * is_date), data_of(x=cells)
    scales = Scales(prefix="s", columns=("x",), share=0.1, steps=steps, dates=dates)
    queries, generator = {q.name: q for q in scales.queries()}, np.random.default_rng(seed)

    def ask(name, /, **asked):
        total = queries[name].vectors(data, data.train_rows, asked).sum(axis=0)
        noisy = NoisySum(total + std * generator.normal(size=len(total)), std)
        return None if name in lost else noisy

    return scales.estimate(ask)["x"]


@pytest.mark.parametrize(
    ("mean", "std", "steps", "is_date"),
    [
        (50, 9, 6, False),
        (-3e7, 2e6, 6, False),
        (0, 0.3, 6, False),
        (2015, 3, 8, False),
        (2e-4, 1e-5, 10, False),
        (1.7e9, 1e5, 10, False),
        (19000, 30, 8, True),
        (-500, 6000, 6, True),
    ],
)
def test_it_finds_the_middle_and_about_one_and_a_half_deviations(mean, std, steps, is_date):
    found = estimate(mean + std * NORMAL, std=20, steps=steps, is_date=is_date).linear()

    assert found.centre == pytest.approx(mean, abs=0.3 * std)
    assert 1.1 * std < found.scale < 2.5 * std


def test_missing_cells_do_not_shrink_the_scale():
    found = estimate(np.where(np.arange(ROWS) % 4, np.nan, 50 + 9 * NORMAL), std=5).linear()

    assert found.centre == pytest.approx(50, abs=2)
    assert 10 < found.scale < 20


@pytest.mark.parametrize(("law", "order"), [("gaussian", 2), ("laplace", 1)])
def test_no_row_is_longer_than_the_clip_and_some_are_as_long(law, order):
    odd = np.resize([np.nan, 0, 1e308, -1e308, 0.4], ROWS)
    data = data_of(x=odd, y=odd * 0.5)
    (query,) = Scales(prefix="s", columns=("x", "y"), share=1, steps=1, law=law).queries()

    vectors = query.vectors(data, data.train_rows, {"centres": [0, 0], "scales": [1, 1]})

    assert np.linalg.norm(vectors, order, axis=1).max() == pytest.approx(1)


def test_answers_that_are_lost_or_swamped_leave_the_first_guess():
    assert estimate(NORMAL, std=1, steps=2, lost=("s 1", "s 2")) == Scale(0, 8)
    assert estimate(NORMAL, std=1e9, steps=1) == Scale(0, 8)
    assert estimate(np.full(ROWS, np.nan), std=0) == Scale(0, 8)


def test_a_constant_column_keeps_a_scale():
    found = estimate(np.full(ROWS, 7.0), std=0, steps=12)

    assert found.bounds() == pytest.approx((7, 7))
    assert found.bounds()[0] < found.bounds()[1]
