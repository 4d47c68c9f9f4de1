"""Private set union, against the published chances and thresholds."""

import math

import numpy as np
import pytest
from scipy import stats

from fedpriv import InputError
from fedpriv.data.dataset import Dataset
from fedpriv.privacy.facts import RunFacts
from fedpriv.privacy.settings import PrivacySettings
from fedpriv.randomness import Stream
from fedpriv.statistics.query import Noise
from fedpriv.statistics.set_union import (
    FrequentValues,
    frequent_values,
    gaussian_threshold,
    release_chances,
)

FACTS = RunFacts(law="gaussian", sampling="all", rate=1.0, rounds=1)


def noise_of(multiplier, delta):
    return Noise(multiplier, delta, Stream(bytes(32)))


def query_of(**options):
    return FrequentValues(**{"name": "q", "share": 1, "column": "x", "at_server": True} | options)


def data_of(cells):
    empty, columns = np.zeros(len(cells)), {"x": np.array(cells, dtype=object)}
    return Dataset(inputs=empty, labels=empty, train_count=0, classes=1, sha256="", columns=columns)


def test_the_chances_for_one_value_are_the_published_ones():
    chances = release_chances(1, 1e-5, 1000)

    assert chances[[10, 12]] == pytest.approx([0.128183, 0.760311], abs=1e-6)
    assert (len(chances) - 1, chances[-1]) == (23, 1)


def test_the_threshold_is_the_published_one():
    assert gaussian_threshold(1.43807, 5e-6, 100) == pytest.approx(7.76020, abs=1e-4)


@pytest.mark.parametrize(
    ("options", "holders", "chance"),
    [
        ({"law": "pure"}, 1, 0.1),
        ({"law": "pure"}, 2, 0.1 * math.exp(0.5) + 0.1),
        ({"law": "pure", "steps": 2}, 2, 0.05 * math.exp(0.25) + 0.05),
        ({}, 1, 0.1),
        ({}, 4, stats.norm.sf(stats.norm.isf(0.1) - 3 / 2)),
    ],
)
def test_a_value_is_released_as_often_as_is_charged(options, holders, chance):
    """A correct rule fails once in 10,000 seeds."""
    counts = dict.fromkeys((f"v{n}" for n in range(5000)), float(holders))

    released = query_of(**options).released(counts, noise_of(2.0, 0.1))

    assert set(released) <= set(counts)
    assert stats.binomtest(len(released), len(counts), chance).pvalue > 1e-4


def test_a_unit_moves_the_counts_by_one_whatever_it_holds():
    data = data_of([*"aaabcdefg", ""])

    counts = query_of(most_values=4).report(data, [np.arange(10)], {}, noise_of(1.0, 1e-6))

    assert list(counts.values()) == [0.5] * 4
    assert set(counts) < set("abcdefg")


@pytest.mark.parametrize("at_server", [True, False])
def test_only_a_trusted_server_is_sent_a_rare_value(at_server):
    query, noise = query_of(at_server=at_server), noise_of(1.0, 1e-6)
    data = data_of(["10"] * 30 + ["9"] * 30 + ["rare"])
    report = query.report(data, list(np.arange(61)[:, None]), {}, noise)
    reports = {0: report, 1: 7, 2: [None, 3], 3: {"odd": "many"}}

    assert ("rare" in report) == at_server
    assert query.collect(lambda _: reports, 4, {}, noise) == ["9", "10"]


def test_clients_values_need_a_trusted_server():
    privacy = PrivacySettings(mode="local", unit="client", epsilon=1.0)

    with pytest.raises(InputError, match=r"trusted server.*Declare"):
        frequent_values("q", "x", privacy, FACTS, share=1)
