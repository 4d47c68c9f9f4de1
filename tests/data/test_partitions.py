from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from visits import population_of

from fedpriv.data.dataset import Dealing
from fedpriv.data.partitions import partition
from fedpriv.experiment.schema import load_experiment
from fedpriv.studies.cells import validating_population
from support import FALSE_ALARM

LABELS = np.arange(6000) % 10


def divide(rows, **settings):
    return partition(rows, LABELS, Dealing(**settings), np.random.default_rng(0))


def label_counts(divided):
    rows = (divided.rows_of(client) for client in range(len(divided)))
    return np.array([np.bincount(LABELS[held], minlength=10) for held in rows])


@given(
    kind=st.sampled_from(["iid", "dirichlet", "shards", "quantity", "feature"]),
    count=st.integers(0, 300),
    clients=st.integers(1, 1000),
    alpha=st.floats(5e-324, 1e100),
    shards=st.integers(1, 10**4),
)
def test_every_row_goes_to_exactly_one_client(kind, count, clients, alpha, shards):
    rows = np.arange(count) * 7
    divided = divide(rows, partition=kind, clients=clients, alpha=alpha, shards_per_client=shards)
    assert len(divided) == clients
    held = np.concatenate([divided.rows_of(client) for client in range(clients)])
    assert sorted(held) == rows.tolist()


def test_iid_clients_are_equal_in_size_and_alike_in_labels():
    divided = divide(np.arange(6000), clients=70)
    assert set(divided.sizes) == {85, 86}
    assert stats.chi2_contingency(label_counts(divided)).pvalue > FALSE_ALARM


@pytest.mark.parametrize("alpha", [0.3, 3.0])
def test_a_clients_share_of_a_class_follows_the_dirichlet_marginal(alpha):
    counts = label_counts(divide(np.arange(6000), clients=10, partition="dirichlet", alpha=alpha))
    # Shares are rounded to 600ths, so spread each one over its step.
    shares = (counts.ravel() + np.random.default_rng(0).uniform(-0.5, 0.5, 100)) / 600
    assert stats.kstest(shares, stats.beta(alpha, 9 * alpha).cdf).pvalue > FALSE_ALARM
    other = 0.1 if alpha > 1 else 10
    assert stats.kstest(shares, stats.beta(other, 9 * other).cdf).pvalue < FALSE_ALARM


def test_two_shards_give_a_client_at_most_two_labels():
    divided = divide(np.arange(6000), clients=50, partition="shards")
    assert set(divided.sizes) == {120}
    assert np.count_nonzero(label_counts(divided), axis=1).max() == 2


def test_quantity_skew_spreads_the_sizes_and_not_the_labels():
    """The chi-squared test of independence rejects correct code for 1 seed in 10^6."""
    divided = divide(np.arange(6000), clients=10, partition="quantity", alpha=1.0)
    counts = label_counts(divided)[divided.sizes > 100]
    assert divided.sizes.max() > 5 * divided.sizes.min()
    assert stats.chi2_contingency(counts).pvalue > FALSE_ALARM


def test_feature_skew_moves_the_clients_inputs_apart():
    """Under `iid` the analysis of variance rejects for 1 seed in 10^6."""
    inputs = np.random.default_rng(0).normal(size=(2000, 3)) * [1, 3, 1]
    chances = {}
    for kind in ("iid", "feature"):
        table = {"inputs": inputs, "labels": np.arange(2000) % 2, "clients": 5, "partition": kind}
        population = population_of(**table)
        own = [population.data.inputs[population.partition.rows_of(c), 1] for c in range(5)]
        chances[kind] = stats.f_oneway(*own).pvalue
    assert chances["feature"] < FALSE_ALARM < chances["iid"]


def test_a_study_tunes_on_no_row_of_a_forgotten_client():
    def tuned_on(forgotten):
        changes = {"data.clients": 4, "data.forgotten": forgotten, "privacy.mode": "none"}
        populate = partial(validating_population, share=0.25)
        return load_experiment("quickstart", changes, populate=populate)

    everyone, left = tuned_on([]).population, tuned_on([2]).population
    assert left.partition.sizes[2] == 0 < everyone.partition.sizes[2]
    assert len(left.data.labels) < 0.76 * len(everyone.data.labels)
