"""Which claim each combination of settings earns, and the noise that a target gets."""

import math
from collections import Counter

import pytest

import fedpriv
from fedpriv.privacy.claims import Spending, state_claims
from fedpriv.privacy.facts import RunFacts
from fedpriv.privacy.planning import plan_privacy, plan_warnings
from fedpriv.privacy.settings import PrivacySettings

POISSON = {"law": "gaussian", "sampling": "poisson", "rate": 0.1, "rounds": 100, "population": 1000}
EVERYONE = {"sampling": "all", "rate": 1.0}


def plan_for(mode, facts=None, **privacy):
    return plan_privacy(PrivacySettings(mode=mode, **privacy), RunFacts(**POISSON | (facts or {})))


def claims_for(mode, facts=None, **privacy):
    plan = plan_for(mode, facts, **privacy)
    return state_claims(plan.guarantee, plan.forecast())


@pytest.mark.parametrize(
    ("mode", "privacy"),
    [
        ("none", {}),
        ("none", {"clip_norm": 1.0}),
        ("central", {"noise_multiplier": 0}),
        ("local", {"noise_multiplier": 0}),
        ("central", {"noise_multiplier": 0, "clipping": "adaptive"}),
    ],
)
def test_without_noise_nobody_has_a_guarantee(mode, privacy):
    found = [(c.observer, c.epsilon, c.delta) for c in claims_for(mode, **privacy)]
    assert found == [("public", None, None), ("server", None, None)]


def test_central_noise_is_amplified_and_leaves_the_server_trusted():
    public, server = claims_for("central", noise_multiplier=2)
    assert (public.unit, public.adjacency, public.delta) == ("client", "add-remove", 1e-5)
    assert public.epsilon == pytest.approx(2.337, abs=1e-3)
    assert (server.observer, server.epsilon, server.delta) == ("server", None, None)


@pytest.mark.parametrize("sampling", ["poisson", "fixed"])
def test_local_noise_is_not_amplified_and_holds_against_both(sampling):
    facts = {"sampling": sampling}
    public, server = claims_for("local", facts, noise_multiplier=2, max_participations=100)
    assert public.adjacency == server.adjacency == "replace"
    assert public.epsilon == server.epsilon == pytest.approx(91.817, abs=1e-3)


@pytest.mark.parametrize(
    ("adjacency", "rounds", "expected"),
    [("zero-out", 10, 2.594), ("replace", 10, 5.76), ("zero-out", 20, 3.849)],
)
def test_one_clients_messages_compose(adjacency, rounds, expected):
    facts = EVERYONE | {"rounds": rounds, "population": 1}
    _, server = claims_for("local", facts, noise_multiplier=5, adjacency=adjacency)
    assert server.epsilon == pytest.approx(expected, abs=1e-3)


def test_add_remove_is_refused_where_clients_add_the_noise():
    with pytest.raises(fedpriv.InputError, match=r'adjacency = "add-remove".*variance.*"replace"'):
        plan_for("local", noise_multiplier=1, adjacency="add-remove")


@pytest.mark.parametrize(
    ("rate", "rounds", "cap"), [(0.1, 100, 16), (0.25, 40, 16), (0.9, 5, 5), (1e-12, 3, 1)]
)
def test_the_default_cap_is_two_deviations_above_the_mean(rate, rounds, cap):
    plan = plan_for("local", {"rate": rate, "rounds": rounds}, epsilon=8)
    assert plan.guarantee.max_participations == cap


def test_a_local_target_is_met_at_the_cap_and_not_at_the_mean():
    plan = plan_for("local", epsilon=8)
    at_cap = fedpriv.epsilon(
        **EVERYONE,
        noise_multiplier=plan.noise_multiplier,
        rounds=16,
        delta=1e-5,
        adjacency="replace",
    )
    assert 7.92 <= at_cap <= 8


def test_the_local_claim_is_the_promise_at_the_cap_or_any_higher_count():
    plan = plan_for("local", noise_multiplier=2, max_participations=10)

    def headline(rounds, busiest):
        spending = Spending(Counter({plan.events[0]: rounds}), Counter({0: 1, 1: busiest}))
        return state_claims(plan.guarantee, spending)[1].epsilon

    assert headline(100, 5) == pytest.approx(17.857, abs=1e-3)
    assert headline(1, 1) == pytest.approx(4.377, abs=1e-3)
    assert headline(100, 20) == pytest.approx(28.373, abs=1e-3)


def test_a_client_budget_caps_the_rounds_that_fit_in_it():
    assert (
        plan_for("local", noise_multiplier=2, client_budget=17.86).guarantee.max_participations
        == 10
    )
    assert (
        plan_for("local", noise_multiplier=2, client_budget=17.85).guarantee.max_participations == 9
    )
    with pytest.raises(fedpriv.InputError, match=r"client_budget = 4.0 .* 4.377"):
        plan_for("local", noise_multiplier=2, client_budget=4.0)


@pytest.mark.parametrize("target", [0.1, 1, 8, 50])
@pytest.mark.parametrize("law", ["gaussian", "laplace"])
@pytest.mark.parametrize(
    ("mode", "facts"),
    [("central", {}), ("central", {"sampling": "fixed"}), ("central", EVERYONE), ("local", {})],
)
def test_a_calibrated_run_promises_99_to_100_percent_of_its_target(mode, facts, law, target):
    claims = claims_for(mode, facts | {"law": law, "rounds": 30}, epsilon=target)
    stated = [claim.epsilon for claim in claims if claim.epsilon is not None]
    assert len(stated) == (2 if mode == "local" else 1)
    assert all(0.99 * target <= epsilon <= target for epsilon in stated)


def test_calibration_finds_the_known_multiplier():
    assert plan_for("central", epsilon=4).noise_multiplier == pytest.approx(1.386, abs=2e-3)


def test_a_target_out_of_reach_is_refused():
    with pytest.raises(fedpriv.InputError, match=r"privacy.epsilon = 1e\+30"):
        plan_for("central", epsilon=1e30)


def test_only_a_pure_mechanism_may_have_delta_zero():
    facts = EVERYONE | {"law": "laplace", "rounds": 3}
    _, server = claims_for("local", facts, noise_multiplier=math.sqrt(2), delta=0)
    assert (server.epsilon, server.delta) == (pytest.approx(2 * 3), 0)
    with pytest.raises(fedpriv.InputError, match=r"privacy\.delta = 0 .*laplace"):
        plan_for("central", noise_multiplier=1, delta=0)


class TestAdaptiveClipping:
    def test_the_count_is_charged_with_the_updates(self):
        adaptive = {"clipping": "adaptive", "clip_count_std": 5}
        split, _ = claims_for("central", noise_multiplier=2.04124, **adaptive)
        assert split.epsilon == pytest.approx(2.337, abs=1e-3)
        unsplit, _ = claims_for("central", noise_multiplier=2, **adaptive)
        assert unsplit.epsilon == pytest.approx(2.401, abs=1e-3)

    @pytest.mark.parametrize("population", [20, 1000])
    def test_a_target_covers_the_count_also_in_a_small_cohort(self, population):
        public, _ = claims_for(
            "central", {"population": population}, epsilon=2, clipping="adaptive"
        )
        assert 1.98 <= public.epsilon <= 2

    def test_a_count_that_takes_the_whole_budget_is_refused(self):
        with pytest.raises(fedpriv.InputError, match=r"clip_count_std = 0\.5"):
            plan_for("central", epsilon=2, clipping="adaptive", clip_count_std=0.5)

    @pytest.mark.parametrize(
        ("mode", "law", "reason"),
        [("local", "gaussian", "without noise"), ("central", "laplace", "Gaussian noise only")],
    )
    def test_it_is_for_central_gaussian_noise_alone(self, mode, law, reason):
        with pytest.raises(fedpriv.InputError, match=reason):
            plan_for(mode, {"law": law}, noise_multiplier=1, clipping="adaptive")


class TestClientsThatKeepState:
    def test_a_fixed_cohort_earns_no_amplification(self):
        facts = {"sampling": "fixed", "clients_keep_state": True}
        public, _ = claims_for("central", facts, noise_multiplier=2)
        assert (public.adjacency, public.epsilon) == ("zero-out", pytest.approx(33.104, abs=1e-3))
        with pytest.raises(fedpriv.InputError, match="displaces"):
            plan_for("central", facts, noise_multiplier=2, adjacency="add-remove")

    def test_poisson_sampling_still_amplifies(self):
        public, _ = claims_for("central", {"clients_keep_state": True}, noise_multiplier=2)
        assert public.epsilon == pytest.approx(2.337, abs=1e-3)


def test_two_exchanges_with_one_cohort_are_one_sampled_release():
    public, _ = claims_for("central", {"exchanges_per_round": 2}, noise_multiplier=2 * math.sqrt(2))
    # Sampling them apart would give 2.154.
    assert public.epsilon == pytest.approx(2.337, abs=1e-3)


def test_a_strategy_that_reads_each_update_gets_no_central_claim():
    with pytest.raises(fedpriv.InputError, match="reads each update"):
        plan_for("central", {"reads_each_update": True}, noise_multiplier=1)


def test_delta_defaults_below_one_over_the_population_and_warns_above_it():
    usual = plan_for("central", {"population": 10**6}, noise_multiplier=1)
    assert usual.guarantee.delta == 1e-7
    assert plan_warnings(usual) == []
    (warning,) = plan_warnings(plan_for("central", noise_multiplier=1, delta=0.001))
    assert "privacy.delta = 0.001" in warning


def test_a_cap_below_the_mean_count_gets_a_warning():
    assert plan_warnings(plan_for("local", noise_multiplier=1, max_participations=10)) == []
    (warning,) = plan_warnings(plan_for("local", noise_multiplier=1, max_participations=9))
    assert "privacy.max_participations" in warning
