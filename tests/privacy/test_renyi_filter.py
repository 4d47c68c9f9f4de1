"""The filter for runs that are chosen on the way, against a library and an optimal adversary."""

import math
from functools import cache

import dp_accounting
import numpy as np
import pytest
from dp_accounting.rdp import RdpAccountant
from scipy import integrate, signal, stats

from fedpriv.privacy import curves
from fedpriv.privacy.accountant import Accountant
from fedpriv.privacy.events import DpEvent
from fedpriv.privacy.renyi_filter import budget_at, divergence, filtered_epsilon


def sampled(noise, rate, sampling="poisson", steps=1):
    return DpEvent(
        law="gaussian", noise_multiplier=noise, sampling=sampling, rate=rate, steps=steps
    )


@pytest.mark.parametrize(("noise", "rate"), [(0.7, 0.001), (1.0, 0.05), (4.0, 0.5), (30.0, 0.01)])
@pytest.mark.parametrize("order", [2, 7, 64])
def test_a_sampled_step_has_the_librarys_divergence(noise, rate, order):
    theirs = RdpAccountant([order])
    theirs.compose(dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise)))
    assert 1 <= divergence(sampled(noise, rate), "zero-out", order) / theirs.rdp[0] < 1.0002


@pytest.mark.parametrize(
    ("event", "adjacency"),
    [
        (sampled(2.0, 0.2), "replace"),
        (sampled(3.0, 0.2, "fixed"), "replace"),
        (sampled(3.0, 0.2, "fixed"), "zero-out"),
        (sampled(3.0, 0.2, "fixed"), "add-remove"),
        (DpEvent(law="gaussian", noise_multiplier=3.0), "replace"),
        (DpEvent(law="pure", noise_multiplier=2.0), "replace"),
    ],
)
@pytest.mark.parametrize("order", [1.5, 4.0])
def test_the_divergence_is_that_of_the_accountants_curve(event, adjacency, order):
    """The moment of order a is 1 + a (a - 1) times the integral of two weighted deltas."""
    epsilons = np.linspace(0, 6, 3001)
    signed = np.concatenate([-epsilons[:0:-1], epsilons])
    deltas = np.array(curves.one_round(event, adjacency, 0.002).get_delta_for_epsilon(signed))
    if adjacency == "add-remove":
        deltas = curves.one_round(event, adjacency, 0.002)._pmf_remove.get_delta_for_epsilon(signed)
    excess = np.exp((order - 1) * signed) * (deltas - np.maximum(-np.expm1(signed), 0))
    moment = 1 + order * (order - 1) * integrate.trapezoid(excess, signed)
    ours = divergence(event, adjacency, order)
    assert ours == pytest.approx(math.log(moment) / (order - 1), rel=3e-3)


def test_gaussian_runs_cost_what_the_best_order_gives():
    theirs = RdpAccountant(np.linspace(2, 30, 500))
    theirs.compose(dp_accounting.GaussianDpEvent(5.0), 14)
    event = DpEvent(law="gaussian", noise_multiplier=5.0)
    ours = filtered_epsilon([[{event: 4}, {event: 1}], [{event: 10}]], "zero-out", 1e-6)
    assert 0.9999 < ours / theirs.get_epsilon(1e-6) < 1.003


def test_rare_sampling_is_priced_at_the_order_that_suits_the_first_run():
    run, theirs = [{sampled(0.7, 0.002): 500}], RdpAccountant(np.linspace(3, 9, 61))
    step = dp_accounting.PoissonSampledDpEvent(0.002, dp_accounting.GaussianDpEvent(0.7))
    best = theirs.compose(step, 1000).get_epsilon(1e-6)
    assert 0.99 < filtered_epsilon([run, run], "zero-out", 1e-6, fixed=[run]) / best < 1.05
    assert filtered_epsilon([run, run], "zero-out", 1e-6) > 1.5 * best


def test_a_larger_budget_admits_all_that_a_smaller_one_does():
    budgets = np.array([budget_at(order, 1e-6) for order in np.geomspace(1.001, 1e5, 500)])
    assert (np.diff(budgets, axis=0) < 0).all()


def test_runs_with_an_epsilon_at_delta_zero_add_up():
    run = [{DpEvent(law="laplace", noise_multiplier=math.sqrt(2)): 1}]
    for delta in (0, 1e-6):
        assert filtered_epsilon([run, run], "zero-out", delta) == pytest.approx(2)
    assert filtered_epsilon([run, [{sampled(1, 0.1): 1}]], "zero-out", 0) == math.inf
    assert filtered_epsilon([[{sampled(0.0, 0.1): 1}]], "zero-out", 1e-6) == math.inf


def best_adversarys_delta(admits, menu, epsilon):
    """Works backwards over every choice that an analyst could make on seeing the loss so far.

    It knows only each event's two densities. `admits` takes how often each has been used.
    """
    grid, x = 0.005, np.linspace(-9, 9, 100_001)
    losses = np.arange(-4000, 4001) * grid

    def distribution(event):
        without = stats.norm.pdf(x)
        mixed = (1 - event.rate) * without + event.rate * stats.norm.pdf(
            x, 1 / event.noise_multiplier
        )
        cells = np.rint(np.log(mixed / without) / grid).astype(int) + 4000
        return np.bincount(cells, mixed / mixed.sum(), len(losses))

    steps = list(map(distribution, menu))

    @cache
    def value(counts):
        best = np.maximum(-np.expm1(epsilon - losses), 0)
        for place, step in enumerate(steps):
            more = tuple(n + (other == place) for other, n in enumerate(counts))
            if admits(dict(zip(menu, more, strict=True))):
                after = np.pad(value(more), 4000, mode="edge")
                best = np.maximum(best, signal.fftconvolve(after, step[::-1], "valid"))
        return best

    return value((0,) * len(menu))[4000]


def test_no_adaptive_analyst_beats_the_filter_though_one_beats_the_accountant():
    menu, delta = [sampled(1.0, 0.2), DpEvent(law="gaussian", noise_multiplier=3.0)], 0.01
    # It allows one of the first and three of the second, but the analyst may also swap.
    epsilon = Accountant({menu[0]: 1, menu[1]: 3}, "zero-out").epsilon(delta) + 1e-6

    def planned(counts):
        return Accountant(counts, "zero-out", rough=True).epsilon(delta) <= epsilon + 1e-3

    assert best_adversarys_delta(planned, menu, epsilon) > 1.05 * delta
    for budget in (epsilon, 2.5):

        def filtered(counts, budget=budget):
            return filtered_epsilon([[counts]], "zero-out", delta, [[{menu[0]: 2}]]) <= budget

        assert delta / 20 < best_adversarys_delta(filtered, menu, budget) < delta
