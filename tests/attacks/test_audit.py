import json
import math

import numpy as np
import pytest
from scipy import stats

import fedpriv
from fedpriv.aggregation.two_server import RowServerRules
from fedpriv.attacks.audit import auditing
from fedpriv.clients.training import gradients
from fedpriv.privacy import pairwise_noise, policy
from support import FALSE_ALARM

DELTA = 1e-5
# Correct code is refuted with a chance of at most FALSE_ALARM.
SURE = {"confidence": 1 - FALSE_ALARM}
ONE_ROUND = {"rounds": 1, "privacy.mode": "local", "privacy.epsilon": 4.0}
RECORDS = {"privacy.unit": "record", "training.steps": 1, "training.batch_size": 1000}
RATINGS = {
    "data": {"name": "ratings", "clients": 20, "items": 50},
    "strategy": {"name": "secemb"},
    "privacy.mode": "distributed",
}
CORRELATED = {
    "privacy.mode": "correlated",
    "privacy.epsilon": 8.0,
    "data.clients": 7,
    "strategy": {"name": "cafcor", "malicious": 3},
}
MODES = {
    "local": {},
    "central": {"privacy.mode": "central"},
    "adaptive": {"privacy.mode": "central", "privacy.clipping": "adaptive", "data.clients": 300},
    "distributed": {"privacy.mode": "distributed", "data.clients": 40},
    "correlated": CORRELATED,
    "shares in the clear": {
        "privacy.mode": "central",
        "strategy": {"name": "fedceo", "personalize": True},
    },
    "records": RECORDS,
    "records, central": RECORDS | {"privacy.mode": "central"},
    "two servers": RATINGS,
}


def audited(tiny, changes=None, **options):
    changes = ONE_ROUND | (changes or {})
    if "name" in changes.get("data", {}):
        tiny = tiny | {"data": changes.pop("data")}
    return fedpriv.audit(tiny, overrides=changes, **{"trials": 1000} | options)


def best(result):
    check = max(result["checks"], key=lambda check: check["lower_bound"] / check["claim"])
    return check["lower_bound"] / check["claim"]


def test_the_bounds_from_repeated_trials_match_their_vector():
    inside, outside = (np.arange(1000.0) >= errors for errors in (300, 700))
    rates = auditing.error_rates(inside, outside, 0.5, 0.05)
    assert rates == pytest.approx((0.329462, 0.329462), abs=1e-6)
    assert auditing.gaussian_shift(*rates) == pytest.approx(0.882800, abs=1e-6)
    assert auditing.epsilon_of_shift(0.8828, DELTA) == pytest.approx(3.79119, abs=1e-5)
    assert auditing.plain_bound(*rates, DELTA) == pytest.approx(0.71061, abs=1e-5)


@pytest.mark.parametrize(
    ("tally", "any_mechanism", "gaussian"),
    [
        ((100, 100, 75), 0.70194, 1.57358),
        ((1000, 100, 90), 1.62614, 2.45640),
        ((10000, 1000, 900), 2.01519, 2.80260),
        ((1000, 1000, 1000), 5.78228, 12.33457),
        ((1000, 100, 50), 0, 0),
        ((1000, 100, 0), 0, 0),
    ],
)
def test_the_one_run_bounds_match_their_vectors(tally, any_mechanism, gaussian):
    assert auditing.one_run_bound(*tally, DELTA, 0.05) == pytest.approx(any_mechanism, abs=1e-5)
    mu = auditing.one_run_shift(*tally, 0.05)
    assert auditing.epsilon_of_shift(mu, DELTA) == pytest.approx(gaussian, abs=1e-4)


def test_two_samples_of_one_distribution_show_no_epsilon():
    for seed in range(20):
        rates = auditing.error_rates(*np.random.default_rng(seed).normal(size=(2, 1000)), 0.5, 0.05)
        assert auditing.epsilon_of_shift(auditing.gaussian_shift(*rates), DELTA) < 0.3


def test_a_thousand_trials_of_correct_code_come_near_the_claim(tiny):
    result = audited(tiny, confidence=0.75)
    assert not result["refuted"]
    assert 2.4 / 4 <= best(result) <= 1


@pytest.mark.slow
def test_by_default_it_reaches_90_percent_of_a_true_epsilon_of_4(tiny):
    result = audited(tiny, trials=None)
    assert {round(check["claim"], 1) for check in result["checks"]} == {4.0}
    assert 0.9 <= best(result) <= 1


@pytest.mark.parametrize("fault", ["halved-noise", "no-clip", "clips-each-coordinate"])
@pytest.mark.parametrize("mode", ["local", "central"])
def test_it_refutes_a_plugins_faulty_randomizer(tiny, sample_plugins, fault, mode):
    assert audited(tiny, {"privacy.randomizer": fault, "privacy.mode": mode})["refuted"]


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_in_every_mode_correct_code_comes_near_its_claim_and_stays_under(tiny, mode):
    assert 0.55 < best(audited(tiny, MODES[mode], trials=2500, **SURE)) <= 1


@pytest.mark.slow
def test_it_refutes_shares_of_noise_that_count_on_colluders(tiny, monkeypatch):
    real = policy.ClientPolicy.encode
    monkeypatch.setattr(
        policy.ClientPolicy, "encode", lambda self, u, **k: real(self, u, **k | {"honest": 40})
    )
    changes = MODES["distributed"] | {"privacy.colluding_share": 0.6}
    assert audited(tiny, changes)["refuted"]


@pytest.mark.slow
def test_it_refutes_masks_that_only_colluders_share(tiny, monkeypatch):
    real = pairwise_noise.pairwise_mask

    def leaky(client, key, others, **named):
        kept = {other: others[other] for other in others if max(client, other) >= 4}
        return real(client, key, kept, **named)

    changes = CORRELATED | {"privacy.correlated_multiplier": 10.0}
    assert not audited(tiny, changes, **SURE)["refuted"]
    monkeypatch.setattr(pairwise_noise, "pairwise_mask", leaky)
    assert audited(tiny, changes)["refuted"]


@pytest.mark.slow
def test_it_refutes_a_second_server_that_adds_no_noise(tiny, monkeypatch):
    real = RowServerRules.with_noise

    def lazy(self, share, *, server, round):
        return share if server else real(self, share, server=server, round=round)

    monkeypatch.setattr(RowServerRules, "with_noise", lazy)
    assert audited(tiny, RATINGS, trials=100)["refuted"]


def test_it_refutes_dp_sgd_that_does_not_clip(tiny, monkeypatch):
    real = gradients.clip_factors
    monkeypatch.setattr(gradients, "clip_factors", lambda norms, _: real(norms, 1e6))
    assert audited(tiny, RECORDS)["refuted"]


def test_laplace_noise_gets_only_the_bounds_that_hold_for_any_mechanism(tiny):
    laplace = {"privacy.randomizer": "laplace", "privacy.epsilon": 1.0, "privacy.delta": 0.0}
    result = audited(tiny, laplace, trials=3000, **SURE)
    assert not any("Gaussian" in check["method"] for check in result["checks"])
    assert 0.55 < best(result) <= 1


@pytest.mark.parametrize("mode", ["local", "central"])
def test_canary_clients_measure_a_whole_run(tiny, sample_plugins, mode):
    changes = {"rounds": 4, "data.clients": 200, "privacy.mode": mode, "training.learning_rate": 0}
    changes |= {"privacy.adjacency": "zero-out"}
    correct, faulty = (
        audited(tiny, changes | {"privacy.randomizer": name}, trials=100)["checks"][-1]
        for name in ("gaussian", "halved-noise")
    )
    assert (correct["subject"], correct["canaries"]) == ("the whole run", 100)
    assert 1.5 < correct["lower_bound"] < correct["claim"] < faulty["lower_bound"]


@pytest.mark.slow
def test_a_private_start_and_a_selection_are_audited_too():
    start = fedpriv.audit("private-fedrep", overrides={"data.clients": 100}, trials=200, **SURE)
    subjects = {"one exchange", "the private start", "the whole run"}
    assert {check["subject"] for check in start["checks"]} == subjects
    selection = {
        "rounds": 1,
        "data": {"name": "synthetic-margin"},
        "privacy": {"mode": "central", "epsilon": 3.0, "randomizer": "exponential"},
        "strategy": {"name": "jl-classifier"},
    }
    # Against an even chance without the canary, the rarer outcome falls to 1 / (1 + e^3).
    most = math.log((1 + math.exp(3)) / 2) / 3
    assert 0.3 < best(fedpriv.audit(selection, trials=1500, **SURE)) < most


def test_right_guesses_counts_both_ends():
    scores = stats.norm.ppf(np.linspace(0.01, 0.99, 10))
    assert auditing.right_guesses(scores, scores > 0, 4) == 4
    assert auditing.right_guesses(scores, scores > -9, 4) == 2


def test_the_command_exits_1_when_refuted_and_2_without_a_claim(command, sample_plugins):
    small = ("audit", "--trials", 300, "--set", "rounds=1", "--set", "sampling.rate=1.0")
    done = command(*small, "--json")
    assert (done.status, json.loads(done.out)["refuted"]) == (0, False)
    done = command(*small, "--set", "privacy.randomizer=no-clip")
    assert (done.status, "REFUTED" in done.out, "Do not rely on" in done.err) == (1, True, True)
    for bad, named in (("--set=privacy.mode=none", "no noise"), ("--confidence=1", "confidence")):
        done = command("audit", bad)
        assert (done.status, named in done.err) == (2, True)
