"""How good a run's weights are for its clients. Only a simulator can score their own models."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from fedpriv.arrays import Doubles, Floats
from fedpriv.data.partitions import Partition
from fedpriv.data.subspaces import KnownRegression
from fedpriv.engine.client_half import Site
from fedpriv.experiment.schema import Experiment
from fedpriv.models.heads import as_targets, under_the_head
from fedpriv.models.network import outputs_of
from fedpriv.models.recommenders import fit_user
from fedpriv.models.scoring import utility

Utility = dict[str, float | None]
_NUMBERS_AT_ONCE = 2**22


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
    features = outputs_of(
        _body(experiment, site, weights), data.inputs, np.arange(len(data.labels))
    )
    tests, heads = population.personal_tests, _heads(experiment, site, features)
    by_owner = Partition.by_owner(np.arange(len(tests.rows)), tests.owners, len(heads))
    right = 0
    for clients, places in by_owner.groups(range(len(heads)), _rows_at_once(features)):
        scores = features[tests.rows[places]] @ heads[clients]
        right += np.sum(scores.argmax(axis=2) == tests.labels[places])
    found: Utility = {"accuracy": float(right / max(len(tests.rows), 1))}
    if experiment.client_half.shares == "model":
        found["global_accuracy"] = _global_utility(experiment, site, weights)["accuracy"]
    return found


def _global_utility(experiment: Experiment, site: Site, weights: Floats) -> Utility:
    """Scores the one shared model on the clients' own test rows and labels."""
    data, tests = site.data, experiment.population.personal_tests
    logits = site.network.logits(weights, data.inputs, data.test_rows)
    return utility(logits[tests.rows - data.train_count], tests.labels)


def _mse(experiment: Experiment, site: Site, weights: Floats) -> Utility:
    """The inputs' covariance is the identity, so the error is the distance between two rules."""
    data, body = site.data, _body(experiment, site, weights)
    assert isinstance(data, KnownRegression)
    axes = np.eye(data.input_shape[0], dtype=np.float32)
    basis = outputs_of(body, axes, np.arange(len(axes)))
    rules = _heads(experiment, site, data.inputs @ basis)[..., 0] @ basis.T
    errors = np.square(rules - data.true_weights).sum(axis=1)
    found: Utility = {"mse": float(errors.mean() + data.label_noise**2)}
    if experiment.client_half.shares == "body":
        outside = basis - data.true_basis @ (data.true_basis.T @ basis)
        found["subspace_distance"] = float(np.linalg.norm(outside, 2))
    return found


def _rmse(experiment: Experiment, site: Site, weights: Floats) -> Utility:
    data, tests = site.data, experiment.population.personal_tests
    items = np.arange(data.input_shape[0])
    vectors = outputs_of(site.network.module(weights), items, items).astype(np.float64)
    if experiment.client_half.shares == "nothing":
        vectors[:] = 0
    # A user with no rating to train on gets everyone's mean.
    predicted = np.full(len(data.labels), data.labels[: data.train_count].mean())
    by_owner = Partition.by_owner(tests.rows, tests.owners, len(site.partition))
    for user in np.flatnonzero((by_owner.sizes > 0) & (site.partition.sizes > 0)).tolist():
        known, asked = site.partition.rows_of(user), by_owner.rows_of(user)
        own, offset = fit_user(vectors[data.inputs[known]], data.labels[known], site.ridge)
        predicted[asked] = vectors[data.inputs[asked]] @ own + offset
    return {"rmse": float(np.sqrt(np.mean(np.square(predicted[tests.rows] - tests.labels))))}


def _body(experiment: Experiment, site: Site, weights: Floats) -> nn.Module:
    body = under_the_head(site.network.module(weights), experiment.client_half.shares)
    assert body is not None
    return body


def _heads(experiment: Experiment, site: Site, features: NDArray[Any]) -> Doubles:
    """Returns the head that each client would fit at the end. One with no rows gets zeros."""
    half, data, clients = experiment.client_half, site.data, len(site.partition)
    heads = np.zeros((clients, features.shape[1], data.classes))
    for group, own in site.partition.groups(range(clients), _rows_at_once(features)):
        rows = half.final_rows(own)
        targets = as_targets(data.labels[rows], data.classes)
        heads[group] = half.final_heads(features[rows].astype(np.float64), targets, site.ridge)
    return heads


def _rows_at_once(features: NDArray[Any]) -> int:
    return _NUMBERS_AT_ONCE // features.shape[1]
