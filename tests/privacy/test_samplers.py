from collections import Counter
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fedpriv.privacy.samplers import Everyone, FixedSize, Poisson
from fedpriv.randomness import Randomness
from support import FALSE_ALARM


def draw_many(sampler, population, rounds):
    source = Randomness(0)
    return [sampler.draw(population, source.secret("cohort", round=n)) for n in range(rounds)]


def test_poisson_gives_each_subset_the_chance_of_independent_coins():
    seen = Counter(map(tuple, draw_many(Poisson(rate=0.3), 4, 20_000)))
    subsets = [subset for size in range(5) for subset in combinations(range(4), size)]

    def fit(rate):
        expected = [20_000 * rate ** len(s) * (1 - rate) ** (4 - len(s)) for s in subsets]
        return stats.chisquare([seen[subset] for subset in subsets], expected).pvalue

    assert fit(0.3) > FALSE_ALARM > fit(0.32)


def test_poisson_reaches_the_last_clients_of_a_large_population():
    # Half of these cohorts need more than the first batch of gaps.
    cohorts = draw_many(Poisson(rate=0.5), 100_000, 40)
    in_last_hundred = sum(int(np.sum(np.array(cohort) >= 99_900)) for cohort in cohorts)
    assert stats.binomtest(in_last_hundred, 4000, 0.5).pvalue > FALSE_ALARM


def test_fixed_makes_every_subset_equally_likely():
    seen = Counter(map(tuple, draw_many(FixedSize(clients_per_round=2), 5, 10_000)))
    assert set(seen) == set(combinations(range(5), 2))
    assert stats.chisquare(list(seen.values())).pvalue > FALSE_ALARM


@given(population=st.integers(1, 300), rate=st.floats(5e-324, 1), size=st.integers(1, 300))
def test_cohorts_are_ascending_ids_of_the_population(population, rate, size):
    size = min(size, population)
    samplers = (Poisson(rate=rate), FixedSize(clients_per_round=size), Everyone())
    cohorts = [draw_many(sampler, population, 1)[0] for sampler in samplers]
    assert all(cohort == sorted(set(cohort) & set(range(population))) for cohort in cohorts)
    assert [len(cohort) for cohort in cohorts[1:]] == [size, population]


def test_a_fixed_cohort_reports_its_share():
    assert FixedSize(clients_per_round=29).inclusion_rate(100) == pytest.approx(0.29)
