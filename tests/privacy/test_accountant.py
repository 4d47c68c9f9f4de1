import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import fedpriv
from fedpriv.privacy.accountant import Accountant, Ceiling, advantage_bound
from fedpriv.privacy.events import DpEvent
from support import ROOT

VECTORS = json.loads((ROOT / "tests/vectors/epsilons.json").read_text())
USUAL = {"sampling": "poisson", "rate": 0.1, "noise_multiplier": 2, "rounds": 100, "delta": 1e-5}


def epsilon(**changes):
    return fedpriv.epsilon(**USUAL | changes)


@pytest.mark.parametrize("row", VECTORS, ids=lambda row: f"{row['sampling']}-{row['epsilon']}")
def test_reference_epsilons(row):
    found = fedpriv.epsilon(**{key: row[key] for key in USUAL})
    assert row["epsilon"] - 0.001 <= found <= 1.01 * row["epsilon"] + 0.001


def test_poisson_sampling_agrees_with_opacus():
    from opacus.accountants import PRVAccountant

    oracle = PRVAccountant()
    oracle.history = [(1.3, 0.17, 55)]
    upper_end = oracle.get_epsilon(delta=1e-6, eps_error=0.005)
    found = epsilon(rate=0.17, noise_multiplier=1.3, rounds=55, delta=1e-6)
    assert upper_end - 0.011 <= found <= upper_end + 0.002


@pytest.mark.parametrize(
    ("sampling", "adjacency", "expected"),
    [
        ("poisson", "add-remove", 2.337),
        ("poisson", "zero-out", 2.337),
        ("poisson", "replace", 4.368),
        ("fixed", "add-remove", 7.047),
        ("fixed", "zero-out", 7.805),
        ("fixed", "replace", 7.805),
    ],
)
def test_each_sampler_and_adjacency_has_its_own_analysis(sampling, adjacency, expected):
    assert epsilon(sampling=sampling, adjacency=adjacency) == pytest.approx(expected, abs=0.002)


def test_a_fixed_cohort_never_gets_the_poisson_figure():
    assert epsilon(noise_multiplier=1) == pytest.approx(7.05, abs=0.005)
    assert epsilon(noise_multiplier=1, sampling="fixed") > 20


@pytest.mark.parametrize("law", ["gaussian", "laplace"])
@pytest.mark.parametrize("adjacency", ["add-remove", "zero-out", "replace"])
@pytest.mark.parametrize("sampling", ["poisson", "fixed"])
def test_one_round_covers_the_worst_pair_by_integration(law, adjacency, sampling):
    """Integrates the densities of two neighbouring sums, with no accounting library."""
    rate, multiplier, points = 0.3, 1.5, np.linspace(-40, 40, 400_001)
    noise = stats.norm(0, multiplier)
    if law == "laplace":
        noise = stats.laplace(0, multiplier / math.sqrt(2))

    def mixture(shift):
        return (1 - rate) * noise.pdf(points) + rate * noise.pdf(points - shift)

    # In a fixed cohort everyone else sends -1, so a client that sends u moves the sum by u + 1.
    offset = 1 if sampling == "fixed" else 0
    other = {"add-remove": 0, "zero-out": offset, "replace": offset - 1}[adjacency]
    first, second = mixture(1 + offset), mixture(other)
    event = DpEvent(law=law, noise_multiplier=multiplier, sampling=sampling, rate=rate)
    epsilons = np.array([0.0, 0.1, 0.3])
    stated = Accountant({event: 1}, adjacency).deltas(epsilons)
    exact = [np.trapezoid(np.maximum(first - math.exp(e) * second, 0), points) for e in epsilons]
    assert np.all(stated >= np.array(exact) - 1e-7)
    is_loose = (sampling, adjacency) == ("fixed", "zero-out") or (
        (law, sampling, adjacency) == ("laplace", "poisson", "replace")
    )
    assert is_loose or stated == pytest.approx(exact, abs=1e-3)


def test_laplace_noise_is_priced_by_its_scale_and_not_its_deviation():
    event = DpEvent(law="laplace", noise_multiplier=2, sampling="poisson", rate=0.1)
    accountant = Accountant({event: 100}, "add-remove")
    assert accountant.epsilon(1e-5) == pytest.approx(2.78, abs=0.01)
    pure = 100 * math.log(1 + 0.1 * (math.exp(math.sqrt(2) / 2) - 1))
    assert accountant.epsilon(0) == pytest.approx(pure)


def test_unlike_releases_compose():
    sampled = DpEvent(law="gaussian", noise_multiplier=2, sampling="poisson", rate=0.1)
    twin = DpEvent(law="gaussian", noise_multiplier=2 + 1e-9, sampling="poisson", rate=0.1)
    assert Accountant({sampled: 60, twin: 40}, "add-remove").epsilon(1e-5) == pytest.approx(
        2.337, abs=0.002
    )


class TestLibraryTraps:
    def test_the_count_of_a_pure_mechanism_is_not_ignored(self):
        pure_one = DpEvent(law="laplace", noise_multiplier=math.sqrt(2))
        assert 9.9 < Accountant({pure_one: 10}, "zero-out").epsilon(1e-5) <= 10
        with pytest.raises(ValueError, match="No analysis"):
            DpEvent(law="randomized-response", noise_multiplier=1)

    def test_replace_doubles_the_sensitivity_exactly_once(self):
        once = {"sampling": "all", "rate": 1, "rounds": 1}
        assert epsilon(**once) == pytest.approx(1.993, abs=1e-3)
        assert epsilon(**once, adjacency="replace") == pytest.approx(4.377, abs=1e-3)
        for sampling in ("poisson", "fixed"):
            nearly_all = epsilon(sampling=sampling, rate=0.999999, rounds=1, adjacency="replace")
            assert nearly_all == pytest.approx(4.377, abs=3e-3)

    @pytest.mark.parametrize("key", ["rate", "noise_multiplier", "rounds", "delta"])
    @pytest.mark.parametrize("value", [math.nan, math.inf, -1, True, "2"])
    def test_nonsense_is_refused_and_never_priced_as_zero(self, key, value):
        with pytest.raises(fedpriv.InputError, match=key):
            epsilon(**{key: value})

    def test_an_event_cannot_hold_nan(self):
        with pytest.raises(ValueError, match="No analysis"):
            DpEvent(law="gaussian", noise_multiplier=math.nan)

    def test_no_noise_is_infinite_and_no_round_is_free(self):
        assert epsilon(noise_multiplier=0) == math.inf
        assert epsilon(rounds=0) == 0

    def test_a_delta_too_small_to_price_is_refused(self):
        with pytest.raises(fedpriv.InputError, match=r"delta = 1e-18 .* at least 1e-12"):
            epsilon(delta=1e-18)
        assert 2.337 < epsilon(delta=1e-12) < 5

    def test_rounds_are_composed_with_one_count(self, monkeypatch):
        from dp_accounting.pld.privacy_loss_distribution import PrivacyLossDistribution

        # Composing round by round takes a hundred times longer, and would need this method.
        monkeypatch.setattr(PrivacyLossDistribution, "compose", None)
        assert epsilon() == pytest.approx(2.337, abs=1e-3)

    def test_epsilon_is_never_negative(self):
        assert epsilon(noise_multiplier=50, rate=0.01, rounds=1, delta=0.5) == 0

    @pytest.mark.parametrize("multiplier", [0.125, 0.01, 1e-9])
    def test_tiny_noise_gets_a_finite_bound(self, multiplier):
        unsampled = epsilon(sampling="all", rate=1, noise_multiplier=multiplier)
        assert 700 < epsilon(noise_multiplier=multiplier) <= unsampled < math.inf


def test_a_rate_that_contradicts_the_sampler_is_refused():
    with pytest.raises(fedpriv.InputError, match="contradicts"):
        epsilon(sampling="all")


@given(
    sampling=st.sampled_from(["poisson", "fixed"]),
    adjacency=st.sampled_from(["add-remove", "zero-out", "replace"]),
    rate=st.floats(0.05, 0.9),
    multiplier=st.floats(0.8, 20),
    rounds=st.integers(1, 200),
)
def test_more_rounds_cost_more_and_more_noise_costs_less(
    sampling, adjacency, rate, multiplier, rounds
):
    common = {"sampling": sampling, "adjacency": adjacency, "rate": rate}
    base = epsilon(**common, noise_multiplier=multiplier, rounds=rounds)
    assert epsilon(**common, noise_multiplier=multiplier, rounds=2 * rounds) > base
    assert epsilon(**common, noise_multiplier=1.2 * multiplier, rounds=rounds) < base


@pytest.mark.parametrize(
    ("multiplier", "advantage", "auc", "at_one_percent"),
    [(3.7306, 0.107, 0.575, 0.020), (1.0812, 0.356, 0.743, 0.081), (0.6002, 0.595, 0.881, 0.255)],
)
def test_the_ceiling_of_gaussian_noise_is_its_known_roc(multiplier, advantage, auc, at_one_percent):
    event = DpEvent(law="gaussian", noise_multiplier=multiplier)
    ceiling = Ceiling.of(Accountant({event: 1}, "add-remove"))
    rates = np.array([0.001, 0.01, 0.5, 0.9])
    exact = stats.norm.cdf(stats.norm.ppf(rates) + 1 / multiplier)
    assert ceiling.advantage == pytest.approx(advantage, abs=1e-3)
    assert ceiling.auc == pytest.approx(auc, abs=1e-3)
    assert ceiling.true_positive_rates(rates)[1] == pytest.approx(at_one_percent, abs=1e-3)
    assert np.all(ceiling.true_positive_rates(rates) >= exact - 1e-12)


def test_the_advantage_that_one_epsilon_allows():
    assert advantage_bound(1, 0.01) == pytest.approx((math.e - 1 + 0.02) / (math.e + 1))
    assert advantage_bound(1e6, 1e-5) == 1
