"""Noise in whole numbers under secure randomness, and why it earns the continuous claims."""

import json
import math
from collections import Counter
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from dp_accounting.pld import privacy_loss_distribution
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

import fedpriv
from fedpriv.arrays import LARGEST_FLOAT
from fedpriv.experiment.schema import load_experiment
from fedpriv.privacy import exact_noise
from fedpriv.privacy.accountant import Accountant
from fedpriv.privacy.claims import state_claims
from fedpriv.privacy.discrete_gaussian import AT_ONCE
from fedpriv.privacy.events import DpEvent
from fedpriv.randomness import Randomness, Stream
from support import (
    CENTRAL,
    FALSE_ALARM,
    LOCAL,
    are_uncorrelated,
    federation_of,
    has_normal_spread,
    played,
    uploads_in,
)

SECURE = {"privacy.randomness": "secure"}
STILL = {"training.learning_rate": 0.0}
RECORD = {"privacy.unit": "record", "training.steps": 1}
RATINGS = {
    "data": {"name": "ratings", "clients": 20, "items": 50},
    "strategy": {"name": "secemb"},
}
EXACT = {
    "local": LOCAL,
    "local, summed securely": LOCAL | {"privacy.secure_aggregation": True},
    "central": CENTRAL | {"sampling.rate": 0.5},
    "central, summed securely": CENTRAL | {"privacy.secure_aggregation": True},
    "adaptive": CENTRAL | {"privacy.clipping": "adaptive"},
    "shares in the clear": CENTRAL | {"strategy": {"name": "fedceo", "personalize": True}},
    "records": LOCAL | RECORD,
    "records, central": CENTRAL | RECORD,
    "distributed": CENTRAL | {"privacy.mode": "distributed"},
    "two servers": CENTRAL | {"privacy.mode": "distributed"},
}
FLOATING = {
    "laplace": LOCAL | {"privacy.randomizer": "laplace"},
    "correlated": LOCAL | {"privacy.mode": "correlated"},
    "across rounds": CENTRAL | {"privacy.server_noise": "square-root", "sampling.rate": 0.5},
}


def stream(name="noise"):
    return Randomness(0).public(name)


def on_grid(update, bound):
    bounded = np.full(update.size, np.nan)
    assert exact_noise.put_on_grid(update, bound, bounded) == np.isfinite(update).all()
    return bounded


def test_discrete_noise_is_continuous_noise_that_was_rounded_at_random():
    """The step on which the accounting rests. With a narrow rounding it is false."""

    def gap(rounding_scale):
        std, whole, real = 0.7, np.arange(-80, 81), np.linspace(-12, 12, 4801)
        rounding = np.exp(-((whole - real[:, None]) ** 2) / (2 * rounding_scale**2))
        rounding /= rounding.sum(axis=1, keepdims=True)
        rounded = stats.norm.pdf(real, scale=std) @ rounding * (real[1] - real[0])
        discrete = np.exp(-(whole**2) / (2 * (std**2 + rounding_scale**2)))
        near = np.abs(whole) <= 5 * math.hypot(std, rounding_scale)
        return np.abs(rounded[near] / discrete[near] * discrete.sum() - 1).max()

    assert gap(exact_noise.ROUNDING_SCALE) < 1e-11
    assert gap(0.3) > 1e-3
    # Poisson's summation formula bounds the gap where floating point cannot show it.
    assert 5 * math.exp(-2 * math.pi**2 * exact_noise.ROUNDING_SCALE**2) < 1e-136


@pytest.mark.parametrize("rate", [1.0, 0.1])
def test_the_librarys_analysis_of_the_discrete_law_is_within_our_claim(rate):
    steps, multiplier, rounds = 20, 2.0, 30
    theirs = privacy_loss_distribution.from_discrete_gaussian_mechanism(
        math.hypot(multiplier * steps, exact_noise.ROUNDING_SCALE),
        sensitivity=steps,
        sampling_prob=rate,
        use_connect_dots=True,
    )
    event = DpEvent(law="gaussian", noise_multiplier=multiplier, sampling="poisson", rate=rate)
    ours = Accountant({event: rounds}, "add-remove").epsilon(1e-5)
    assert 0.99 * ours < theirs.self_compose(rounds).get_epsilon_for_delta(1e-5) <= ours


def test_the_noise_has_the_scale_that_the_rounding_needs():
    noise = exact_noise.whole_noise(3.0, 100_000, stream())
    assert noise.dtype == np.int64
    assert has_normal_spread(noise, 5.0)


@given(
    arrays(np.float32, st.integers(1, 30), elements=st.floats(width=32)),
    st.floats(1e-20, 1e20),
)
def test_a_bounded_update_is_within_the_bound_in_exact_arithmetic(update, bound):
    bounded = on_grid(update, bound)
    assert sum(Fraction(value) ** 2 for value in bounded) <= Fraction(bound) ** 2
    if np.isfinite(update).all():
        clipped = update * (bound / np.float64(max(math.hypot(*update), bound)))
        assert bounded == pytest.approx(clipped, abs=1e-7 * bound)


def test_integers_catch_a_norm_that_floating_point_takes_for_the_bound(monkeypatch):
    # As if the sum of squares had been rounded down.
    monkeypatch.setattr(np, "einsum", lambda *arguments: 1.0)
    bounded = on_grid(np.array([1.0, 1e-3]), 1.0)
    assert sum(Fraction(value) ** 2 for value in bounded) <= 1


def test_a_long_update_one_square_step_past_the_bound_is_shortened():
    update = np.zeros(10_000, dtype=np.float32)
    update[5000] = 1
    assert (on_grid(update, 1.0) == update).all()
    update[-1] = 2.0**-25
    assert sum(Fraction(value) ** 2 for value in on_grid(update, 1.0)) <= 1


@pytest.mark.parametrize("bound", [1e-20, 0.3, 1e20, 1e30])
def test_noise_in_place_is_the_sum_of_whole_numbers_whatever_the_values(bound):
    """The vector is longer than what is drawn at once, and its last part is wild."""
    total = stream("x").normal(AT_ONCE + 9) * np.float32(bound)
    total[-5:] = np.nan, np.inf, -np.inf, 3e38, 1e-44
    how, step = {"bound": bound, "multiplier": 1e9}, 2.0 ** (math.frexp(bound)[1] - 26)
    noise = exact_noise.with_noise(np.zeros(total.size), **how, stream=stream())
    steps = np.nan_to_num(np.rint(total.astype(float) / step)).clip(-(2**62), 2**62)
    expected = (noise + steps * step).clip(-LARGEST_FLOAT, LARGEST_FLOAT)
    assert has_normal_spread(noise, 1e9 * bound)
    assert are_uncorrelated([noise[: AT_ONCE // 2], noise[AT_ONCE // 2 : AT_ONCE]])
    assert not np.isin(noise[AT_ONCE:], noise[:AT_ONCE]).any()
    exact_noise.with_noise(total, **how, stream=stream(), out=total)
    np.testing.assert_allclose(total, expected, rtol=1e-7)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_without_its_noise_a_sum_is_only_rounded(dtype, monkeypatch):
    monkeypatch.setattr(exact_noise, "whole_noise", lambda _, count, __: np.zeros(count, np.int64))
    total = (stream("x").normal(AT_ONCE + 9) / 100).astype(dtype)
    rounded = exact_noise.with_noise(total, bound=1.0, multiplier=1.0, stream=stream())
    assert (rounded == np.rint(total.astype(float) * 2**25) / 2**25).all()


def test_two_inputs_give_outputs_on_the_same_points():
    """In floating point the lowest bits tell 0 from 1, at any epsilon."""

    def fine_share(value, add):
        noisy = add(np.full(20_000, value, dtype=np.float32)).astype(np.float64)
        return np.mean(np.ldexp(noisy, 24) % 1 != 0)

    def floating(values):
        return values + stream().normal(values.size)

    def whole(values):
        how = {"bound": 1.0, "multiplier": 1.0, "stream": stream()}
        return exact_noise.with_noise(values, **how, out=values)

    assert fine_share(0, floating) > 0.2 and fine_share(1, floating) == 0
    assert fine_share(0, whole) > 0.1 and fine_share(1, whole) > 0.1
    noisy = exact_noise.with_noise(
        stream("x").normal(999), bound=1.0, multiplier=1.0, stream=stream()
    )
    assert not (np.ldexp(noisy, 25) % 1).any()


def test_the_noise_allows_for_rounding_in_every_coordinate(monkeypatch):
    asked = []

    def no_noise(std, count, _):
        asked.append(std)
        return np.zeros(count, dtype=np.int64)

    monkeypatch.setattr(exact_noise, "whole_noise", no_noise)
    # The second sum is one bound from the first, and each coordinate rounds away from it.
    step, size = 2.0**-25, 10_000
    first = np.full(size, 0.49 * step)
    steps = [
        exact_noise.with_noise(total, bound=1.0, multiplier=1.0, stream=stream()) / step
        for total in (first, first + 1 / math.sqrt(size))
    ]
    assert 2**25 < np.linalg.norm(steps[1] - steps[0]) <= asked[0]


@pytest.mark.parametrize("name", EXACT)
def test_secure_gaussian_noise_is_exact_and_costs_what_seeded_noise_does(tiny, name, monkeypatch):
    experiment = tiny | (RATINGS if name == "two servers" else {})
    plans = [load_experiment(experiment, EXACT[name] | more).plan for more in ({}, SECURE)]
    assert [plan.mechanism.noise_is_exact for plan in plans] == [name == "distributed", True]
    seeded, secure = (state_claims(plan.guarantee, plan.forecast()) for plan in plans)
    assert secure == [replace(claim, simulated=False) for claim in seeded]

    federation = federation_of(experiment, EXACT[name] | SECURE)
    before = federation.weights
    for floating in ("normal", "fine_normal"):
        monkeypatch.delattr(Stream, floating)
    assert not federation.run_round().diverged
    assert (federation.weights != before).mean() > 0.99


@pytest.mark.parametrize("name", FLOATING)
def test_noise_without_a_discrete_analysis_is_recorded_as_floating_point(tiny, name):
    summary = fedpriv.run(tiny, overrides=FLOATING[name] | SECURE).summary
    assert summary["mechanism"]["exact_noise"] is False


def test_two_clients_in_two_rounds_send_four_independent_vectors_that_no_seed_gives(tiny):
    changes = LOCAL | SECURE | STILL | {"data.clients": 2}
    noises = []
    for _ in range(2):
        _, seen = played(tiny, changes, rounds=2)
        noises += [*uploads_in(seen[:2]).values(), *uploads_in(seen[2:]).values()]
    assert len(noises) == 8 and are_uncorrelated(noises)
    assert has_normal_spread(np.concatenate(noises), 0.5)


def test_a_trusted_server_adds_whole_steps_to_a_sum_of_whole_steps(tiny, monkeypatch):
    sums, add = [], exact_noise.with_noise

    def record(total, **how):
        sums.append((total, add(total, **how)))
        return sums[-1][1]

    monkeypatch.setattr(exact_noise, "with_noise", record)
    played(tiny, CENTRAL | SECURE)
    ((total, noisy),) = sums
    assert total.any() and not (np.ldexp([total, noisy], 26) % 1).any()
    assert has_normal_spread(noisy - total, 0.5)


def test_each_of_two_servers_adds_its_full_noise(tiny):
    federation = federation_of(tiny | RATINGS, EXACT["two servers"] | SECURE)
    rules = federation.aggregator._row_rules
    encoding = federation.transport.app.policy.encoding
    noise = rules.with_noise(np.zeros(20_000, dtype=np.uint32), server=0, round=1)
    assert has_normal_spread(noise.view(np.int32), encoding.sensitivity)


def test_the_budget_and_the_summary_say_so_and_agree(tiny, command):
    changes = LOCAL | SECURE
    run = fedpriv.run(tiny, overrides=changes, out="run")
    answer = json.loads(command("budget", "run/experiment.toml", "--json").out)
    assert answer["exact_noise"] is run.summary["mechanism"]["exact_noise"] is True
    assert answer["privacy"] == run.summary["privacy"]
    assert "discrete-gaussian" in command("budget", "run/experiment.toml").out


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["local", "central"])
def test_the_audit_tests_the_exact_noise(tiny, mode, monkeypatch):
    changes = SECURE | {"rounds": 1, "privacy.mode": mode, "privacy.epsilon": 4.0}
    options = {"overrides": changes, "trials": 1000, "confidence": 1 - FALSE_ALARM}
    result = fedpriv.audit(tiny, **options)
    assert result["exact_noise"] and not result["refuted"]
    draw = exact_noise.whole_noise
    monkeypatch.setattr(exact_noise, "whole_noise", lambda std, *more: draw(std / 2, *more))
    assert fedpriv.audit(tiny, **options)["refuted"]


def test_noise_past_64_bits_is_refused_and_the_most_that_fits_is_right(tiny):
    with pytest.raises(fedpriv.InputError, match=r"Lower privacy\.noise_multiplier"):
        load_experiment(tiny, LOCAL | SECURE | {"privacy.noise_multiplier": 2e9})
    most = {"bound": 1.999, "multiplier": exact_noise.MOST_MULTIPLIER, "stream": stream()}
    assert has_normal_spread(exact_noise.with_noise(np.zeros(20_000), **most), 1.999e9)


def test_discrete_and_continuous_releases_together_spend_delta_once():
    def epsilon(*laws):
        counts = Counter(DpEvent(law=law, noise_multiplier=2.0) for law in laws)
        return Accountant(counts, "zero-out").epsilon(1e-5)

    both = epsilon("gaussian", "discrete-gaussian")
    assert both == pytest.approx(epsilon("discrete-gaussian", "discrete-gaussian"))
    assert epsilon("gaussian", "gaussian") < both
