"""Central noise that is correlated across rounds, against dense linear algebra."""

import itertools
import json
import math
from collections import defaultdict

import numpy as np
import pytest
from dp_accounting import GaussianDpEvent
from dp_accounting.pld import PLDAccountant
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, special

import fedpriv
from fedpriv.engine import wire
from fedpriv.experiment.schema import load_experiment
from fedpriv.ledger.entries import Ledger, read_ledger
from fedpriv.privacy.claims import state_claims
from fedpriv.privacy.noise_across_rounds import (
    CorrelatedNoise,
    Correlation,
    ServerNoise,
    SquareRoot,
)
from fedpriv.privacy.planning import plan_warnings
from fedpriv.randomness import Randomness
from support import (
    CENTRAL,
    FALSE_ALARM,
    are_uncorrelated,
    federation_of,
    has_normal_spread,
    played,
    weights_of,
)

SAMPLED = CENTRAL | {"rounds": 12, "data.clients": 12, "sampling.rate": 0.25}
ROOT = SAMPLED | {"privacy.server_noise": "square-root"}
TARGET = {key: ROOT[key] for key in ROOT if "multiplier" not in key} | {"privacy.epsilon": 3.0}
STILL = {"training.learning_rate": 0.0}
SECURE = {"privacy.randomness": "secure"}


class Listed(ServerNoise):
    values: list[float]

    def weights(self, *, rounds, separation):
        return np.array(self.values)


def listed(*values):
    return {"privacy.server_noise": Listed, "privacy.server_noise_options": {"values": values}}


def toeplitz(column, size):
    return np.tril(linalg.toeplitz(np.pad(column, (0, size))[:size]))


def correlation_of(weights, rounds, separation):
    noise = Listed(values=list(map(float, weights)))
    return Correlation.of(noise, "listed", rounds=rounds, separation=separation)


def noise_of_rounds(federation, rounds):
    """Returns each round's noise in units of the declared deviation. The updates must be zero."""
    models = [federation.weights]
    for _ in range(rounds):
        federation.run_round()
        models.append(federation.weights)
    return np.diff(np.array(models, dtype=np.float64), axis=0) * 3 / 0.5


def is_white(noise):
    return are_uncorrelated(noise) and has_normal_spread(noise, 1.0)


def test_the_whole_window_is_the_square_root_of_the_running_sum():
    weights = SquareRoot(window=50).weights(rounds=50, separation=1)
    assert weights == pytest.approx(special.binom(0.5, range(50)) * (-1.0) ** np.arange(50))
    strategy = np.linalg.inv(toeplitz(weights, 50))
    assert strategy[:4, 0] == pytest.approx([1, 0.5, 0.375, 0.3125])
    assert strategy @ strategy == pytest.approx(np.tri(50))


@pytest.mark.parametrize(
    ("rounds", "separation", "squared"), [(20, 5, 8.814812), (100, 10, 20.338)]
)
def test_the_sensitivity_matches_the_vectors_of_a_buffered_toeplitz_matrix(
    rounds, separation, squared
):
    lags = np.arange(rounds - 1)
    strategy = toeplitz([1, *(0.2 * 0.9**lags + 0.3 * 0.5**lags)], rounds)
    weights = [1.0, *np.linalg.inv(strategy)[1:, 0]]
    sensitivity = correlation_of(weights, rounds, separation).sensitivity()
    assert sensitivity**2 == pytest.approx(squared, rel=3e-5)


@given(st.lists(st.floats(-1.5, 1.5), min_size=1, max_size=4), st.integers(1, 4), st.integers(2, 9))
def test_no_client_moves_any_first_rounds_by_more_than_is_charged(later, separation, rounds):
    weights = [1.0, 0.1, *later]
    correlation = correlation_of(weights, rounds, separation)
    strategy = np.linalg.inv(toeplitz(weights, rounds))
    for group in range(min(separation, rounds)):
        columns = strategy[:, group::separation]
        signs = np.array(list(itertools.product([-1, 0, 1], repeat=min(columns.shape[1], 6))))
        moved = np.cumsum((signs @ columns[:, :6].T) ** 2, axis=1).max(axis=0)
        charged = [correlation.sensitivity(0, until) ** 2 for until in range(1, rounds + 1)]
        assert (moved <= np.array(charged) * (1 + 1e-9)).all()


@pytest.mark.parametrize(("adjacency", "radii"), [("zero-out", 1), ("replace", 2)])
def test_the_claim_is_one_gaussian_release_with_no_credit_for_sampling(tiny, adjacency, radii):
    changes = ROOT | {"privacy.noise_multiplier": 4.0, "privacy.adjacency": adjacency}
    summary = fedpriv.run(tiny, overrides=changes, out="run").summary
    noise = toeplitz([1, -0.5, -0.125, -0.0625], 12)
    turns = np.arange(12) % 4 == 0
    sensitivity = math.sqrt(turns @ np.linalg.solve(noise @ noise.T, turns))
    oracle = PLDAccountant().compose(GaussianDpEvent(4.0 / (radii * sensitivity)))
    public, server = summary["privacy"]
    assert public["epsilon"] == pytest.approx(oracle.get_epsilon(1e-5), abs=1e-4)
    assert (public["adjacency"], server["epsilon"]) == (adjacency, None)
    assert summary["mechanism"]["server_noise"] == {
        "name": "square-root",
        "window": 4,
        "groups": 4,
        "max_participations": 3,
        "sensitivity": pytest.approx(sensitivity),
    }


def test_a_target_is_met_by_budget_ledger_and_a_second_run_alike(tiny, command, tmp_path):
    run = fedpriv.run(tiny, overrides=TARGET, out="run")
    spent = run.summary["privacy"][0]["epsilon"]
    assert 2.97 < spent <= 3.0
    stored = read_ledger(tmp_path / "run/ledger.jsonl")
    assert state_claims(stored.guarantee, stored.spending)[0].epsilon == spent
    answer = json.loads(command("budget", "run/experiment.toml", "--json").out)
    assert answer["privacy"][0]["epsilon"] == pytest.approx(spent)
    assert answer["max_participations"] == 3
    again = fedpriv.run("run/experiment.toml")
    assert np.array_equal(weights_of(again), weights_of(run))
    assert not [warning for warning in again.summary["warnings"] if "effect" in warning]


@pytest.mark.parametrize("more", [{}, SECURE, {"privacy.secure_aggregation": True}])
def test_the_released_models_hold_noise_with_the_declared_correlation(tiny, more):
    noise = noise_of_rounds(federation_of(tiny, ROOT | STILL | more), 7)
    assert is_white(np.linalg.solve(toeplitz([1, -0.5, -0.125, -0.0625], 7), noise))
    assert not is_white(noise)


@pytest.mark.parametrize(("cap", "gap", "size"), [(None, 4, 3), (2, 6, 2)])
def test_clients_keep_the_cap_and_the_separation(tiny, cap, gap, size):
    changes = ROOT | ({"privacy.max_participations": cap} if cap else {})
    _, seen = played(tiny, changes, rounds=12)
    rounds = defaultdict(list)
    for asked, reply in seen:
        rounds[wire.sender_of(reply)].append(asked.content["config"]["server-round"])
    assert len(seen) == 12 * size
    assert {step for turns in rounds.values() for step in np.diff(turns)} == {gap}
    warned = any("too few" in w for w in plan_warnings(load_experiment(tiny, changes).plan))
    assert warned == bool(cap)


def test_the_rounds_charges_add_up_to_the_forecast(tiny):
    ledger = Ledger("test")
    federation = federation_of(tiny, ROOT, ledger)
    federation.run()
    plan = federation.strategy.facts.plan
    spent, promised = (
        state_claims(plan.guarantee, s)[0] for s in (ledger.spending, plan.forecast())
    )
    assert spent.epsilon == pytest.approx(promised.epsilon)


def test_a_seeded_run_goes_on_from_a_snapshot_with_the_same_noise(tiny):
    whole, _ = played(tiny, ROOT, rounds=3)
    resumed = federation_of(tiny, ROOT)
    resumed.restore(whole.snapshot())
    for federation in (whole, resumed):
        federation.run_round()
    assert np.array_equal(whole.weights, resumed.weights)


def test_a_secure_run_stores_no_noise_and_goes_on_with_fresh_draws(tiny):
    changes = ROOT | STILL | SECURE
    first = federation_of(tiny, changes)
    before = noise_of_rounds(first, 3)
    snapshot = first.snapshot()
    assert [key for key, value in snapshot.items() if value.size > 1] == ["weights"]
    resumed = federation_of(tiny, changes)
    resumed.restore(snapshot)
    block = toeplitz([1, -0.5, -0.125], 3)
    noise = linalg.block_diag(block, block)
    assert is_white(np.linalg.solve(noise, np.vstack([before, noise_of_rounds(resumed, 3)])))
    # The charges were for an unbroken run, and cover this one too.
    unbroken = np.linalg.inv(toeplitz([1, -0.5, -0.125, -0.0625], 6))
    assert (np.abs(np.linalg.inv(noise)) <= np.abs(unbroken) + 1e-12).all()


@pytest.mark.parametrize("changes", [{"privacy.server_noise": "independent"}, listed(1.0, 0.0)])
def test_independent_noise_is_the_default(tiny, changes):
    usual, named = (fedpriv.run(tiny, overrides=SAMPLED | more) for more in ({}, changes))
    assert np.array_equal(weights_of(usual), weights_of(named))
    assert usual.summary["privacy"] == named.summary["privacy"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"privacy.adjacency": "add-remove"}, "take turns"),
        ({"privacy.clipping": "adaptive"}, "adaptive"),
        ({"privacy.randomizer": "laplace"}, "laplace"),
        ({"privacy.unit": "record", "training.steps": 1}, "record"),
        ({"strategy": {"name": "fedceo", "personalize": True}}, "clients add the central noise"),
        ({"privacy.server_noise_options": {"window": 1}}, "server_noise_options.window = 1"),
        ({"privacy.server_noise": "square_root"}, 'Did you mean "square-root"'),
        (listed(0.5, -0.2), "starts with 1"),
        (listed(), "starts with 1"),
        (listed(1.0, -1e40), "takes back so much"),
    ],
)
def test_what_has_no_analysis_is_refused(tiny, changes, words):
    with pytest.raises(fedpriv.InputError, match=words):
        load_experiment(tiny, ROOT | changes)


def test_it_is_refused_where_the_server_adds_no_noise(tiny):
    privacy = {"mode": "local", "epsilon": 1.0, "server_noise": "square-root"}
    with pytest.raises(fedpriv.InputError, match=r'unless privacy\.mode is "central"'):
        load_experiment(tiny | {"privacy": privacy})


@pytest.mark.slow
def test_the_audit_comes_near_the_claim_and_refutes_a_sensitivity_that_is_too_low(
    tiny, monkeypatch
):
    def ratio():
        result = fedpriv.audit(tiny, overrides=TARGET, trials=3000, confidence=1 - FALSE_ALARM)
        checks = [c for c in result["checks"] if c["subject"] == "the noise of all rounds"]
        return max(check["lower_bound"] / check["claim"] for check in checks)

    assert 0.6 < ratio() <= 1
    # That of a client who takes part once.
    monkeypatch.setattr(Correlation, "sensitivity", lambda *_: 1.2)
    assert ratio() > 1


def test_each_phase_has_draws_of_its_own():
    noise = CorrelatedNoise(correlation_of([1, -0.5], 4, 2), Randomness(0))
    assert is_white(np.array([noise.unit_noise(5000, round=1, phase=p) for p in ("a", "b")]))
