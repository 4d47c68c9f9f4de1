"""Clients that fall silent or answer too late."""

from collections import Counter

import numpy as np
import pytest
from scipy import stats

import fedpriv
from fedpriv.engine import wire
from support import (
    CENTRAL,
    FALSE_ALARM,
    LOCAL,
    charges_in,
    has_normal_spread,
    played,
    uploads_in,
    weights_of,
)

FAILURES = ("sampling.dropout_rate", "sampling.straggler_rate")
COUNTING = {"strategy.name": "counting", "privacy.clip_norm": 100.0}


def test_clients_fail_at_their_rates_and_only_a_late_upload_costs_bytes(tiny):
    changes = {"sampling.dropout_rate": 0.2, "sampling.straggler_rate": 0.5, "data.clients": 50}
    cost = fedpriv.run(tiny, overrides=changes | {"rounds": 8}).summary["cost"]
    assert cost["client_updates"] + cost["dropouts"] == 400
    assert cost["bytes_up"] == cost["client_updates"] * 7850 * 4
    assert stats.binomtest(cost["dropouts"], 400, 0.2).pvalue > FALSE_ALARM / 2
    late = stats.binomtest(cost["late_updates"], cost["client_updates"], 0.5)
    assert late.pvalue > FALSE_ALARM / 2


@pytest.mark.parametrize("failure", FAILURES)
def test_the_model_misses_both_but_a_straggler_has_trained(tiny, sample_plugins, failure):
    federation, seen = played(tiny, COUNTING | {failure: 0.5, "rounds": 8}, rounds=8)
    arrived = Counter(wire.sender_of(reply) for _, reply in seen)
    state = federation.snapshot()
    turns = [int(state[f"client/{client}/half/turns"]) for client in range(5)]
    assert 0 < arrived.total() < 40
    assert turns == ([8] * 5 if "straggler" in failure else [arrived[c] for c in range(5)])
    # The divisor stays the expected cohort.
    total = sum(uploads_in([pair])[wire.sender_of(pair[1])] for pair in seen)
    assert federation.weights == pytest.approx(total / 5)


@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize(
    "changes",
    [CENTRAL, LOCAL, LOCAL | {"privacy.unit": "record"}, LOCAL | {"privacy.mode": "correlated"}],
    ids=["central", "local", "record", "correlated"],
)
def test_a_client_that_was_asked_is_charged_whatever_it_does(tiny, tmp_path, changes, failure):
    reliable = fedpriv.run(tiny, overrides=changes, out="reliable").summary
    failing = fedpriv.run(tiny, overrides=changes | {failure: 0.5}, out="failing").summary
    assert failing["utility"] != reliable["utility"]
    assert failing["privacy"] == reliable["privacy"]
    assert charges_in(tmp_path / "failing") == charges_in(tmp_path / "reliable")


def test_late_uploads_use_up_a_clients_cap(tiny):
    changes = LOCAL | {"privacy.max_participations": 2, "sampling.straggler_rate": 0.9}
    cost = fedpriv.run(tiny, overrides=changes | {"rounds": 10}).summary["cost"]
    assert cost["client_updates"] == 2 * 5


def test_central_noise_is_whole_however_few_arrive(tiny):
    changes = CENTRAL | {"sampling.straggler_rate": 0.8, "training.learning_rate": 0, "rounds": 1}
    assert has_normal_spread(weights_of(fedpriv.run(tiny, overrides=changes)), 0.5 / 5)


def test_a_secure_sum_leaves_stragglers_out_exactly_or_is_never_unmasked(tiny):
    changes = {"privacy.clip_norm": 0.5, "data.clients": 12, "sampling.straggler_rate": 0.25}
    clear, seen = played(tiny, changes)
    assert 7 <= len(seen) < 12
    masked = changes | {"privacy.secure_aggregation": True, "privacy.masks": "pairwise"}
    tolerant, _ = played(tiny, masked | {"privacy.dropout_share": 0.45})
    assert tolerant.weights == pytest.approx(clear.weights, abs=1e-5)
    assert np.abs(clear.weights).max() > 1e-3
    strict, _ = played(tiny, masked | {"privacy.dropout_share": 0})
    assert (strict.sums_lost, strict.weights.any()) == (1, False)


@pytest.mark.parametrize("failure", FAILURES)
def test_failures_that_can_lose_a_secure_sum_end_the_credit_for_sampling(tiny, failure):
    changes = CENTRAL | {"privacy.secure_aggregation": True, "sampling.rate": 0.8, failure: 0.1}
    mechanism = fedpriv.run(tiny, overrides=changes).summary["mechanism"]
    assert mechanism["accounted_as"]["sampling"] == "all"
