"""Distributed noise: the noise on the sum, and its claim."""

import json
import math

import numpy as np
import pytest
from dp_accounting import ZCDpEvent
from dp_accounting.rdp import RdpAccountant

import fedpriv
from fedpriv.engine import wire
from fedpriv.privacy.accountant import Accountant
from fedpriv.privacy.events import DpEvent
from support import (
    CENTRAL,
    are_uncorrelated,
    charges_in,
    has_normal_spread,
    played,
    uploads_in,
)

DISTRIBUTED = CENTRAL | {"data.clients": 20, "privacy.mode": "distributed"}
ONLY_NOISE = DISTRIBUTED | {"training.learning_rate": 0, "strategy.server_learning_rate": 20}


def test_the_price_is_that_of_concentrated_dp():
    event = DpEvent(law="discrete-gaussian", noise_multiplier=(2 * 0.020071) ** -0.5)
    assert Accountant({event: 10}, "zero-out").epsilon(1e-5) == pytest.approx(2.819, abs=1e-3)


@pytest.mark.parametrize(("adjacency", "shift"), [("zero-out", 1), ("replace", 2)])
def test_both_observers_get_the_price_at_the_cap_without_amplification(tiny, adjacency, shift):
    changes = {"rounds": 10, "sampling.rate": 0.5, "privacy.max_participations": 7}
    changes |= {"privacy.noise_multiplier": 4.0, "privacy.adjacency": adjacency}
    public, server = fedpriv.run(tiny, overrides=DISTRIBUTED | changes).summary["privacy"]
    oracle = RdpAccountant(np.linspace(1.05, 40, 2000))
    expected = oracle.compose(ZCDpEvent((shift / 4) ** 2 / 2), 7).get_epsilon(1e-5)
    assert server == public | {"observer": "server"}
    assert server["epsilon"] == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize(
    ("changes", "counted"),
    [
        ({}, 17),
        ({"privacy.dropout_share": 0.3, "privacy.colluding_share": 0.2}, 10),
        ({"poisoning": {"name": "label-flip", "clients": 6}}, 12),
    ],
    ids=["default", "tolerant", "poisoners collude"],
)
def test_the_clients_that_are_counted_on_supply_all_the_noise(tiny, changes, counted):
    federation, seen = played(tiny, ONLY_NOISE | changes)
    shares = list(map(federation.transport.app.policy.encoding.decode, uploads_in(seen).values()))
    assert are_uncorrelated(shares)
    assert has_normal_spread(np.sum(shares[-counted:], axis=0), 1.0 * 0.5)
    assert has_normal_spread(federation.weights, 0.5 * math.sqrt(20 / counted))


@pytest.mark.parametrize("masks", ["pairwise", "simulated"])
@pytest.mark.parametrize(("gone", "released"), [(2, True), (3, False)])
def test_a_sum_with_too_little_noise_is_never_released(tiny, masks, gone, released):
    def to_nodes(message):
        return wire.is_query(message) or wire.client_of(message.metadata.dst_node_id) >= gone

    federation, _ = played(tiny, ONLY_NOISE | {"privacy.masks": masks}, to_nodes=to_nodes)
    assert federation.weights.any() == released


def test_a_client_declines_a_cohort_that_is_too_small_to_hide_it(tiny):
    def shrink(message):
        message.content[wire.CONFIG][wire.COHORT] = [0, 1, 2]

    changes = DISTRIBUTED | {"privacy.min_cohort": 10}
    assert len(uploads_in(played(tiny, changes)[1])) == 20
    assert uploads_in(played(tiny, changes, to_nodes=shrink)[1]) == {}


def test_a_lost_sum_stays_charged_and_the_user_is_told(tiny, tmp_path):
    run = fedpriv.run(tiny, overrides=DISTRIBUTED | {"sampling.dropout_rate": 0.6}, out="run")
    assert len(charges_in(tmp_path / "run")) == 2
    assert any("2 of the sums were never unmasked" in told for told in run.summary["warnings"])
    assert fedpriv.load("run").summary == run.summary


def test_poisoners_that_read_honest_updates_void_the_claim(tiny):
    changes = DISTRIBUTED | {"poisoning": {"name": "mimic", "clients": 2}}
    public, server, without = fedpriv.run(tiny, overrides=changes).summary["privacy"]
    assert (public["epsilon"], server["epsilon"]) == (None, None)
    assert without["epsilon"] > 0


def test_the_budget_command_prices_it(command):
    flags = ["--mode", "distributed", "--noise-multiplier", 4.99114, "--rounds", 10, "--json"]
    priced = json.loads(command("budget", *flags).out)
    assert [claim["epsilon"] for claim in priced["privacy"]] == pytest.approx([2.819] * 2, abs=2e-3)


@pytest.mark.slow
def test_it_is_within_two_points_of_central_noise_of_the_same_size():
    def accuracy(mode, seed):
        changes = {"privacy.mode": mode, "privacy.noise_multiplier": 1.984, "seed": seed}
        quiet = {"attacks": [], "evaluation.every": 0, "engine.backend": "local"}
        return fedpriv.run("quickstart", overrides=changes | quiet).summary["utility"]["accuracy"]

    gaps = [accuracy("central", seed) - accuracy("distributed", seed) for seed in range(3)]
    assert abs(np.mean(gaps)) < 0.02
