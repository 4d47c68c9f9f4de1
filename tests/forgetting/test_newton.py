"""The mathematics of forgetting, against closed forms and autograd."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize

from fedpriv.forgetting import newton
from fedpriv.forgetting.newton import ConvexLoss
from fedpriv.tasks.supervised import Loss


def problem(seed=0, *, outputs=3, ridge=0.01, **more):
    generator = np.random.default_rng(seed)
    features = generator.normal(size=(120, 4))
    scores = features @ generator.normal(size=(4, outputs)) + generator.normal(size=(120, outputs))
    labels = scores[:, 0] + 1 if outputs == 1 else scores.argmax(axis=1)
    return ConvexLoss(
        features=features, labels=labels, rows=np.arange(120), outputs=outputs, ridge=ridge, **more
    )


def by_torch(loss):
    """The loss as the clients' own code has it."""
    inputs, labels = (torch.tensor(values[loss.rows]) for values in (loss.features, loss.labels))

    def value(weights):
        outputs = inputs @ weights[: 4 * loss.outputs].view(-1, 4).T
        outputs = outputs + weights[4 * loss.outputs :] if loss.has_bias else outputs
        if loss.outputs == 1:
            return (outputs[:, 0] - labels).square().mean() / 2 + loss.ridge / 2 * weights @ weights
        mean = Loss(class_weights=loss.class_weights).mean(outputs, labels)
        return mean + loss.ridge / 2 * weights @ weights

    return value


def optimum(loss):
    gradient = torch.func.grad(by_torch(loss))
    start = np.zeros(5 * loss.outputs)
    found = optimize.root(lambda w: gradient(torch.tensor(w)).numpy(), start, tol=1e-13)
    assert np.abs(found.fun).max() < 1e-12
    return found.x


def ridge_solution(loss):
    inputs = np.column_stack([loss.features[loss.rows], np.ones(len(loss.rows))])
    gram = inputs.T @ inputs + len(inputs) * loss.ridge * np.eye(5)
    return np.linalg.solve(gram, inputs.T @ loss.labels[loss.rows])


@pytest.mark.parametrize(
    "options", [{}, {"outputs": 1}, {"has_bias": False}, {"class_weights": (0.5, 1.0, 4.0)}]
)
def test_the_derivatives_are_autograds(options):
    loss = problem(**options).on(np.arange(10, 90))
    weights, vector = np.random.default_rng(1).normal(size=(2, loss.outputs * (4 + loss.has_bias)))
    value, at = by_torch(loss), torch.tensor(weights)
    hessian = torch.autograd.functional.hessian(value, at).numpy()
    assert loss.gradient(weights) == pytest.approx(torch.func.grad(value)(at).numpy(), abs=1e-12)
    assert loss.hessian(weights) == pytest.approx(hessian, abs=1e-12)
    assert loss.hessian_times(weights, vector) == pytest.approx(hessian @ vector, abs=1e-12)
    assert np.linalg.eigvalsh(hessian).min() > loss.ridge - 1e-12


def test_on_ridge_regression_the_training_set_as_surrogate_reproduces_retraining():
    everyone = problem(outputs=1)
    leaving, before = everyone.on(np.arange(30)), ridge_solution(everyone)
    retrained = ridge_solution(everyone.on(np.arange(30, 120)))
    found = newton.estimate(before, leaving=leaving, surrogate=everyone, rows=120)
    assert np.linalg.norm(found - retrained) < 1e-10 < 0.01 < np.linalg.norm(before - retrained)


def test_a_surrogate_that_makes_the_hessian_indefinite_gives_a_bounded_step():
    everyone = problem(outputs=1)
    leaving, before = everyone.on(np.arange(90)), ridge_solution(everyone)
    found = newton.estimate(before, leaving=leaving, surrogate=everyone.on(np.arange(1)), rows=120)
    push = 3 * leaving.gradient(before)
    assert (found - before) @ push > 0
    assert np.linalg.norm(found - before) <= np.linalg.norm(push) / everyone.ridge


@settings(max_examples=12)
@given(
    seed=st.integers(0, 1000),
    outputs=st.sampled_from([1, 2, 3]),
    ridge=st.sampled_from([0.003, 0.1]),
    surrogate_rows=st.sampled_from([1, 5, 40]),
    most_dense=st.sampled_from([0, 1000]),
)
def test_every_round_bounds_the_distance_and_any_surrogate_gets_there(
    seed, outputs, ridge, surrogate_rows, most_dense
):
    everyone = problem(seed, outputs=outputs, ridge=ridge)
    remaining, surrogate = everyone.on(np.arange(40, 120)), everyone.on(np.arange(surrogate_rows))
    retrained = optimum(remaining)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(newton, "MOST_DENSE", most_dense)
        rounds = newton.descent(np.ones(5 * outputs), remaining.gradient, surrogate)
        for weights, bound in itertools.islice(rounds, 200):
            assert np.linalg.norm(weights - retrained) <= bound + 1e-9
            if bound <= 1e-3:
                return
    pytest.fail(f"The bound is still {bound}.")
