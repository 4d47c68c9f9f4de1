"""How good a run's weights are for its clients. Only a simulator can score their own models."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv.arrays import Doubles, Floats
from fedpriv.data.subspaces import KnownRegression
from fedpriv.engine.client_half import Site
from fedpriv.experiment.schema import Experiment
from fedpriv.models.network import outputs_of
from fedpriv.models.scoring import balanced_accuracy, mean_auc, regression_utility, utility
from fedpriv.runs.own_models import own_heads, own_outputs, shared_body

Utility = dict[str, float | None]
_FRESH_ROWS = 10_000


def scorer_for(experiment: Experiment, site: Site) -> Callable[[Floats], Utility]:
    score = {"classification": _accuracy, "regression": _mse, "ratings": _rmse}
    return partial(_finite, partial(score[experiment.task], experiment, site))


def _finite(score: Callable[[Floats], Utility], weights: Floats) -> Utility:
    with np.errstate(all="ignore"):
        found = score(weights).items()
    return {name: value if value is None or math.isfinite(value) else None for name, value in found}


def _accuracy(experiment: Experiment, site: Site, weights: Floats) -> Utility:
    data, population = site.data, experiment.population
    if not experiment.is_personal:
        if not population.relabels:
            logits = site.network.logits(weights, data.inputs, data.test_rows)
            return utility(logits, data.labels[data.test_rows])
        return _global_utility(experiment, site, weights)
    scores, labels = _personal_outputs(experiment, site, weights)
    right = scores.argmax(axis=1) == labels
    found: Utility = {
        "accuracy": float(right.sum() / max(len(right), 1)),
        "balanced_accuracy": balanced_accuracy(right, labels),
        "auc": mean_auc(scores, labels),
    }
    if experiment.client_half.shares == "model":
        found["global_accuracy"] = _global_utility(experiment, site, weights)["accuracy"]
    return found


def _global_utility(experiment: Experiment, site: Site, weights: Floats) -> Utility:
    """Scores the one shared model on the clients' own test rows and labels."""
    data, tests = site.data, experiment.population.personal_tests
    logits = site.network.logits(weights, data.inputs, data.test_rows)
    return utility(logits[tests.rows - data.train_count], tests.labels)


def _personal_outputs(
    experiment: Experiment, site: Site, weights: Floats
) -> tuple[Doubles, NDArray[Any]]:
    """Returns what the clients' own models make of their test rows, and those rows' labels."""
    population = experiment.population
    tests = population.personal_tests
    # A client that is held out has no rows to fit its model on.
    kept = ~np.isin(tests.owners, population.held_out_clients)
    outputs = own_outputs(experiment, site, weights, tests.rows[kept], tests.owners[kept])
    return outputs, tests.labels[kept]


def _mse(experiment: Experiment, site: Site, weights: Floats) -> Utility:
    data = site.data
    if isinstance(data, KnownRegression):
        return _known_mse(experiment, site, data, weights)
    if experiment.is_personal:
        return regression_utility(*_personal_outputs(experiment, site, weights), data.label_scale)
    shared = site.network.logits(weights, data.inputs, data.test_rows)
    return regression_utility(shared, data.labels[data.test_rows], data.label_scale)


def _known_mse(
    experiment: Experiment, site: Site, data: KnownRegression, weights: Floats
) -> Utility:
    """The inputs' covariance is the identity, so the error is the distance between two rules."""
    if not experiment.is_personal:
        return {"mse": _shared_mse(site, data, weights)}
    body = shared_body(experiment, site, weights)
    axes = np.eye(data.input_shape[0], dtype=np.float32)
    basis = outputs_of(body, axes, np.arange(len(axes)))
    rules = own_heads(experiment, site, data.inputs @ basis)[..., 0] @ basis.T
    errors = np.square(rules - data.true_weights).sum(axis=1)
    found: Utility = {"mse": float(errors.mean() + data.label_noise**2)}
    if experiment.client_half.shares == "body":
        outside = basis - data.true_basis @ (data.true_basis.T @ basis)
        found["subspace_distance"] = float(np.linalg.norm(outside, 2))
    return found


def _shared_mse(site: Site, data: KnownRegression, weights: Floats) -> float:
    """One model, which need not be linear, is scored on new inputs against every user's rule."""
    generator = site.randomness.public("synthetic tests").numpy_generator()
    inputs = generator.standard_normal((_FRESH_ROWS, *data.input_shape), dtype=np.float32)
    rules = data.true_weights[generator.integers(len(data.true_weights), size=_FRESH_ROWS)]
    outputs = site.network.logits(weights, inputs, np.arange(_FRESH_ROWS))[:, 0]
    return float(np.square(outputs - np.sum(inputs * rules, axis=1)).mean() + data.label_noise**2)


def _rmse(experiment: Experiment, site: Site, weights: Floats) -> Utility:
    outputs, labels = _personal_outputs(experiment, site, weights)
    return {"rmse": float(np.sqrt(np.mean(np.square(outputs[:, 0] - labels))))}
