"""What each client's own model predicts: its head, or its vector, fitted on top of the weights."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from fedpriv.arrays import Doubles, Floats, Indices
from fedpriv.data.partitions import Partition
from fedpriv.engine.client_half import Site
from fedpriv.experiment.schema import Experiment
from fedpriv.models.heads import as_targets, under_the_head
from fedpriv.models.network import outputs_of
from fedpriv.models.recommenders import fit_user

_NUMBERS_AT_ONCE = 2**22


def own_outputs(
    experiment: Experiment, site: Site, weights: Floats, rows: Indices, owners: Indices
) -> Doubles:
    """Returns [len(rows), classes]. Each owner's model is fitted on its rows in the partition."""
    data = site.data
    asked = Partition.by_owner(np.arange(len(rows)), owners, len(site.partition))
    if experiment.task == "ratings":
        return _ratings(experiment, site, weights, rows, asked)[:, None]
    body = shared_body(experiment, site, weights)
    features = outputs_of(body, data.inputs, np.arange(len(data.labels)))
    heads, outputs = own_heads(experiment, site, features), np.zeros((len(rows), data.classes))
    for clients, places in asked.groups(range(len(heads)), _rows_at_once(features)):
        outputs[places] = features[rows[places]] @ heads[clients]
    return outputs


def shared_body(experiment: Experiment, site: Site, weights: Floats) -> nn.Module:
    body = under_the_head(site.network.module(weights), experiment.client_half.shares)
    assert body is not None
    return body


def own_heads(experiment: Experiment, site: Site, features: NDArray[Any]) -> Doubles:
    """Returns the head that each client would fit at the end. One with no rows gets zeros."""
    half, data, clients = experiment.client_half, site.data, len(site.partition)
    heads = np.zeros((clients, features.shape[1], data.classes))
    for group, own in site.partition.groups(range(clients), _rows_at_once(features)):
        rows = half.final_rows(own)
        targets = as_targets(data.labels[rows], data.classes)
        heads[group] = half.final_heads(features[rows].astype(np.float64), targets, site.ridge)
    return heads


def _ratings(
    experiment: Experiment, site: Site, weights: Floats, rows: Indices, asked: Partition
) -> Doubles:
    data, items = site.data, np.arange(site.data.input_shape[0])
    vectors = outputs_of(site.network.module(weights), items, items).astype(np.float64)
    if experiment.client_half.shares == "nothing":
        vectors[:] = 0
    # A user with no rating to train on gets everyone's mean.
    predicted = np.full(len(rows), data.labels[: data.train_count].mean(), dtype=np.float64)
    for user in np.flatnonzero((asked.sizes > 0) & (site.partition.sizes > 0)).tolist():
        known, places = site.partition.rows_of(user), asked.rows_of(user)
        own, offset = fit_user(vectors[data.inputs[known]], data.labels[known], site.ridge)
        predicted[places] = vectors[data.inputs[rows[places]]] @ own + offset
    return predicted


def _rows_at_once(features: NDArray[Any]) -> int:
    return _NUMBERS_AT_ONCE // features.shape[1]
