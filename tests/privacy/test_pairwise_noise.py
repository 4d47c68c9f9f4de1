"""Correlated noise: its masks, its accountant, and CafCor on top of them."""

import math
import statistics

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from scipy import stats

import fedpriv
from fedpriv.crypto import sealing
from fedpriv.engine import wire
from fedpriv.engine.strategy import received_updates
from fedpriv.experiment.schema import load_experiment
from fedpriv.ledger.entries import read_ledger
from fedpriv.privacy import pairwise_noise
from fedpriv.privacy.claims import state_claims
from fedpriv.randomness import Randomness
from support import (
    FALSE_ALARM,
    are_uncorrelated,
    charges_in,
    federation_of,
    has_normal_spread,
    next_grid,
    reference_cases,
    weights_of,
)

CORRELATED = {
    "privacy.mode": "correlated",
    "privacy.clip_norm": 0.5,
    "privacy.noise_multiplier": 1.0,
    "privacy.correlated_multiplier": 3.0,
}
ONLY_NOISE = CORRELATED | {"training.learning_rate": 0}
COHORT, SIZE = [2, 3, 5, 8, 13], 200_000
KEYS = {client: bytes([client]) * 32 for client in COHORT}
BOTH_FORMS = pytest.mark.parametrize("form", ["pairwise", "simulated"])


def cohort_masks(form, label="run 1 train"):
    if form == "simulated":
        return pairwise_noise.simulated_masks(COHORT, COHORT, Randomness(0), label=label, size=SIZE)
    public = {client: sealing.public_key(key) for client, key in KEYS.items()}
    return np.stack(
        [pairwise_noise.pairwise_mask(c, KEYS[c], public, label=label, size=SIZE) for c in COHORT]
    )


def planned(experiment, changes=None):
    plan = load_experiment(experiment, changes).plan
    return plan, {c.observer: c.epsilon for c in state_claims(plan.guarantee, plan.forecast())}


@pytest.mark.parametrize("case", reference_cases("secldp.json"), ids=lambda case: str(case["n"]))
def test_reference_epsilons(case):
    found = fedpriv.correlated_epsilon(
        clients=case["n"],
        malicious=case["f"],
        colluding=case["q"],
        correlated_std=case["sigma_cor"],
        independent_std=case["sigma_ind"],
        clip_norm=case["clip"],
        rounds=case["rounds"],
        delta=case["delta"],
    )
    assert found == pytest.approx(case["expected"]["epsilon"], rel=1e-6)


@pytest.mark.parametrize(
    "change",
    [{"independent_std": 0}, {"correlated_std": math.nan}, {"colluding": 3}, {"malicious": 5}],
    ids=str,
)
def test_the_accountant_refuses_what_it_cannot_price(change):
    usual = {"clients": 10, "malicious": 2, "colluding": 2, "correlated_std": 0}
    usual |= {"independent_std": 2, "clip_norm": 1, "rounds": 30, "delta": 1e-5}
    assert fedpriv.correlated_epsilon(**usual) == pytest.approx(37.6225, abs=1e-4)
    with pytest.raises(fedpriv.InputError, match=next(iter(change))):
        fedpriv.correlated_epsilon(**usual | change)


@BOTH_FORMS
def test_masks_cancel_and_have_the_covariance_of_one_mask_for_each_pair(form):
    drawn = cohort_masks(form).astype(np.float64)
    assert np.abs(drawn.sum(axis=0)).max() < 1e-5
    expected = 5 * np.eye(5) - 1
    deviations = np.sqrt((16 + expected**2) / SIZE)
    limit = stats.norm.isf(FALSE_ALARM / 2 / 15)
    assert np.abs((drawn @ drawn.T / SIZE - expected) / deviations).max() < limit
    assert np.abs((1.03 * drawn @ drawn.T / SIZE - expected) / deviations).max() > limit
    assert are_uncorrelated([drawn[0], cohort_masks(form, "run 2 train")[0]])


def test_a_chunk_gets_the_simulated_masks_that_the_whole_cohort_would():
    part = pairwise_noise.simulated_masks(
        [13, 3], COHORT, Randomness(0), label="run 1 train", size=SIZE
    )
    assert np.array_equal(part, cohort_masks("simulated")[[4, 1]])


def first_uploads(experiment, changes):
    federation = federation_of(experiment, ONLY_NOISE | {"strategy.rule": "median"} | changes)
    arrays, grid = wire.pack(federation.weights), next_grid(federation)
    asked = federation.strategy.configure_train(1, arrays, ConfigRecord(), grid)
    return received_updates(grid.send_and_receive(asked))[1]


@pytest.mark.parametrize(
    "form", [{}, {"privacy.masks": "pairwise"}, {"privacy.randomness": "secure"}], ids=str
)
def test_each_upload_is_masked_and_the_sum_has_the_independent_noise_alone(tiny, form):
    uploads = first_uploads(tiny, form | {"data.clients": 70, "data.partition": "dirichlet"})
    assert has_normal_spread(uploads[7], 0.5 * math.sqrt(1 + 69 * 3**2))
    assert has_normal_spread(uploads.sum(axis=0), 0.5 * math.sqrt(70))
    # Whoever drops out leaves its masks with the others in the sum.
    assert has_normal_spread(uploads[2:].sum(axis=0), 0.5 * math.sqrt(68 * (1 + 2 * 3**2)))


def test_private_keys_are_in_no_checkpoint_and_secure_ones_do_not_follow_the_seed(tiny):
    keys = []
    for _ in range(2):
        federation = federation_of(tiny, CORRELATED | {"privacy.randomness": "secure"})
        federation.run_round()
        keys.append(federation.transport.states[wire.node_of(0)]["secrets"]["key"])
        assert keys[-1] not in b"".join(value.tobytes() for value in federation.snapshot().values())
    assert keys[0] != keys[1]


@pytest.mark.parametrize("cohort", [[0, 1, 2], [0, 0, 0, 1, 1], [1, 2, 3, 4, 5], None], ids=str)
def test_a_client_declines_a_cohort_that_would_not_hide_it(tiny, cohort):
    federation = federation_of(tiny, CORRELATED)

    def reply(cohort):
        config = ConfigRecord({wire.ROUND: 1} | ({wire.COHORT: cohort} if cohort else {}))
        content = RecordDict({"arrays": wire.pack(federation.weights), "config": config})
        return federation.transport.send_and_receive([Message(content, wire.node_of(0), "train")])[
            0
        ]

    assert reply(cohort).has_error()
    assert reply([0, 1, 2, 3, 4]).has_content()


def test_both_scales_are_calibrated_with_every_malicious_client_colluding():
    plan, epsilons = planned("cafcor")
    assert (plan.correlated_multiplier, plan.noise_multiplier) == pytest.approx(
        (0.8022, 1.1995), rel=1e-3
    )
    assert 7.92 <= epsilons["server"] == epsilons["public"] <= 8
    assert epsilons["server, had it every pair's secret"] == pytest.approx(79.8, abs=0.1)


def test_fewer_colluders_are_only_a_labelled_extra(tiny, tmp_path):
    noise = CORRELATED | {"privacy": {"clip_norm": 1, "correlated_multiplier": 1, "colluding": 0}}
    _, epsilons = planned("cafcor", noise)
    assert epsilons["server"] == pytest.approx(7.5113, abs=1e-4)
    assert epsilons["server, were 0 to collude and 5 to stay silent"] == pytest.approx(
        5.2938, abs=1e-4
    )
    summary = fedpriv.run(tiny, overrides=noise | {"strategy.malicious": 1}, out="run").summary
    stored = read_ledger(tmp_path / "run/ledger.jsonl")
    assert [vars(claim) for claim in state_claims(stored.guarantee, stored.spending)] == summary[
        "privacy"
    ]


def test_the_claim_counts_the_real_poisoners_even_if_the_rule_allows_for_fewer():
    assert planned("cafcor", {"strategy.malicious": 1})[0] == planned("cafcor")[0]
    assert "fewer than the 5" in load_experiment("cafcor", {"strategy.malicious": 1}).warnings[0]


def test_a_sampled_cohort_is_priced_at_the_cap_and_the_least_cohort(tiny, tmp_path):
    changes = ONLY_NOISE | {"data.clients": 40, "sampling.rate": 0.5, "rounds": 12}
    changes |= {"privacy.min_cohort": 19, "privacy.max_participations": 7, "strategy.malicious": 2}
    run = fedpriv.run(tiny, overrides=changes, out="run")
    sizes = [len(charge["clients"]) for charge in charges_in(tmp_path / "run")]
    assert min(sizes) >= 19
    assert any(f"{12 - len(sizes)} of the rounds" in text for text in run.summary["warnings"])
    assert has_normal_spread(weights_of(run), 0.5 * math.sqrt(sum(sizes)) / 20)
    promised = fedpriv.correlated_epsilon(
        clients=19,
        malicious=2,
        colluding=2,
        correlated_std=1.5,
        independent_std=0.5,
        clip_norm=0.5,
        rounds=min(7, len(sizes)),
        delta=1e-5,
    )
    assert run.summary["privacy"][1]["epsilon"] == pytest.approx(promised)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"privacy.noise_multiplier": 0}, "no independent noise"),
        ({"poisoning.clients": 50}, "2f < n"),
        ({"strategy": {"rule": "mean", "malicious": 50}}, "2f < n"),
        ({"privacy.colluding": 6}, "more than the 5"),
        ({"privacy.colluding": -1}, "colluding = -1"),
        ({"privacy.correlated_multiplier": math.inf}, "correlated_multiplier = inf"),
        ({"privacy.min_cohort": 10}, "between 11 and 100"),
        ({"privacy.adjacency": "add-remove"}, "variance"),
        ({"privacy.unit": "record"}, "no analysis"),
        ({"privacy.randomizer": "laplace"}, "Gaussian noise only"),
        ({"privacy": {"masks": "simulated", "randomness": "secure"}}, "cannot be secure"),
    ],
)
def test_unsound_settings_are_refused(changes, message):
    with pytest.raises(fedpriv.InputError, match=message):
        load_experiment("cafcor", changes)


class TestCafCor:
    def test_a_client_sends_its_momentum_of_the_clipped_negative_gradient(self, tiny):
        changes = {"data.clients": 1, "privacy.clip_norm": 0.01, "training.batch_size": 300}
        changes["training.learning_rate"] = 0.05
        step = weights_of(fedpriv.run(tiny, overrides=changes | {"rounds": 1}))
        assert np.linalg.norm(step) == pytest.approx(0.01, rel=1e-4)
        # At this rate the gradient stays the same, so the momenta are 0.1 and 0.19 of it.
        changes |= {"strategy.name": "cafcor", "training.learning_rate": 1e-4}
        assert weights_of(fedpriv.run(tiny, overrides=changes)) * 1e4 == pytest.approx(
            0.29 * step, abs=1e-7
        )

    @pytest.mark.parametrize(
        ("changes", "on_clients"),
        [
            (CORRELATED, True),
            (CORRELATED | {"sampling.clients_per_round": 4}, False),
            ({"privacy": {"mode": "central", "epsilon": 1}, "strategy.rule": "mean"}, False),
        ],
    )
    def test_momentum_stays_on_clients_only_if_all_take_part_and_add_noise(
        self, tiny, changes, on_clients
    ):
        federation = federation_of(tiny, changes | {"strategy.name": "cafcor"})
        federation.run_round()
        state = federation.snapshot()
        assert ("client/0/momentum/train" in state, "strategy/momentum" in state) == (
            on_clients,
            not on_clients,
        )

    @pytest.mark.long
    def test_under_alie_it_lies_between_local_and_central_dp(self):
        def accuracy(rate, changes):
            changes = changes | {"training.learning_rate": rate, "evaluation.every": 0}
            runs = (fedpriv.run("cafcor", overrides=changes | {"seed": seed}) for seed in range(3))
            return statistics.fmean(run.summary["utility"]["accuracy"] for run in runs)

        central = {"privacy": {"mode": "central", "adjacency": "replace"}, "strategy.rule": "mean"}
        correlated = accuracy(0.1, {})
        assert correlated >= 0.56
        assert correlated >= accuracy(0.03, {"privacy.mode": "local"}) + 0.10
        assert accuracy(0.1, central) >= 0.71

    @pytest.mark.slow
    def test_under_a_strong_foe_caf_learns_where_the_mean_collapses(self):
        attack = {"poisoning": {"name": "foe", "tau": 100}}
        with_caf, with_mean = (
            fedpriv.run("cafcor", overrides=attack | {"strategy.rule": rule}).summary["utility"]
            for rule in ("caf", "mean")
        )
        assert with_mean["accuracy"] < 0.1 < 0.5 < with_caf["accuracy"]

    @pytest.mark.slow
    @pytest.mark.parametrize(("noisy", "low", "high"), [(True, 0, 0.12), (False, 0.7, 1)])
    def test_hidden_ascent_wins_where_the_run_warns_of_it(self, noisy, low, high):
        changes = {"poisoning.name": "hidden-ascent"} | ({} if noisy else {"privacy.mode": "none"})
        summary = fedpriv.run("cafcor", overrides=changes).summary
        assert low <= summary["utility"]["accuracy"] <= high
        assert any("leaves room" in warning for warning in summary["warnings"]) is noisy
