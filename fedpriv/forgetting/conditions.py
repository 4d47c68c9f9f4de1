"""What each mode needs. Each function returns the first need that is not met, as a clause."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
from torch import nn

from fedpriv.arrays import Floats
from fedpriv.engine.client_half import Site
from fedpriv.forgetting.request import Mode, Request
from fedpriv.models.frozen import has_hooks
from fedpriv.report.numbers import claim_text
from fedpriv.runs.folder import BAD_ENDINGS
from fedpriv.runs.migrations import may_understate_epsilon

_FITTED = "its preprocessing was fitted on rows that include the client's"
_WRAPPERS = (nn.Sequential, nn.Flatten, nn.Identity)


def why_not(mode: Mode, request: Request) -> str | None:
    if mode != "retrain" and (status := request.origin.summary["status"]) in BAD_ENDINGS:
        return f"the run {status}"
    if mode == "covered":
        return _why_not_covered(request)
    if request.origin.is_deployed:
        return "the run was deployed, so its clients' rows are not at hand"
    if mode == "retrain":
        return None
    if request.options.mode == "auto" and has_a_claim(request):
        return "it would end the run's DP guarantee, so it is taken only on request"
    if mode == "estimate" and request.options.client_gone:
        return "it needs the leaving client's gradient, and that client has gone"
    return _why_not_convex(request) or (_why_not_verified(request) if mode == "verified" else None)


def has_a_claim(request: Request) -> bool:
    return any(claim.epsilon is not None for claim in request.origin.claims)


def linear_part(site: Site) -> tuple[nn.Linear, Floats] | None:
    """Returns the one trained layer and each row's inputs to it, if the model is linear in it."""
    network, inputs = site.network, site.data.inputs
    network, inputs = network.behind_front(inputs, np.arange(len(inputs))) or (network, inputs)
    layers, features = list(network.module().modules()), inputs.reshape(len(inputs), -1)
    others = [layer for layer in layers if type(layer) not in _WRAPPERS]
    if len(others) != 1 or type(head := others[0]) is not nn.Linear or any(map(has_hooks, layers)):
        return None
    # A layer that is listed twice is applied twice.
    is_once = len(layers) == len(list(network.module().named_modules(remove_duplicate=False)))
    is_whole = all(parameter.requires_grad for parameter in head.parameters())
    fits = head.weight.shape == (site.data.classes, features.shape[1])
    return (head, features) if is_once and is_whole and fits else None


def encodes_as_stored(request: Request, site: Site) -> bool:
    stored = request.origin.run._preprocessing
    return stored is None or json.loads(json.dumps(site.data.preprocessing)) == stored


def keeps_a_class(request: Request) -> bool:
    """Tells whether a class that was read from the data is the forgotten clients' alone."""
    stored: Mapping[str, Any] = request.origin.run._preprocessing or {}
    data = request.site.data
    is_read = stored.get("label", {}).get("fitted") and data.classes > 1
    return bool(is_read) and len(np.unique(data.labels)) < data.classes


def _why_not_covered(request: Request) -> str | None:
    origin, options, claim = request.origin, request.options, request.origin.claims[0]
    if claim.epsilon is None or claim.delta is None:
        return "the run has no DP guarantee"
    if claim.unit != "client":
        return f"the run's claim is for one {claim.unit}, not for a whole client"
    if may_understate_epsilon(request.origin.run._experiment, request.origin.summary):
        return "the run's claim is from an earlier version, and may not hold (see CHANGELOG.md)"
    if claim.adjacency not in ("add-remove", "zero-out"):
        return f"the run's claim is under {claim.adjacency}, not add-remove or zero-out"
    if claim.epsilon > (options.epsilon or np.inf) or claim.delta > (options.delta or 1):
        return f"the run's {claim_text(asdict(claim))} is more than was asked for"
    if request.client in request.poisoners:
        return "the run's claim is for honest clients, and this one is a poisoner"
    stored = origin.run._preprocessing or {}
    # A catalogue of items counts as public, and no mode changes it.
    if stored.get("fitted") and "items" not in stored:
        return _FITTED if origin.is_deployed or _depends_on_the_client(request) else None
    return None


def _why_not_convex(request: Request) -> str | None:
    experiment, site = request.origin.experiment, request.origin.site
    half = experiment.client_half
    if experiment.task == "ratings" or half.shares != "model" or linear_part(site) is None:
        return "the model is not one shared linear layer, so its loss is not known to be convex"
    if experiment.training.loss is not None:
        return "training.loss is not known to be convex"
    if not experiment.training.weight_decay or "weight_decay" in half.ignores:
        return "without training.weight_decay the loss is not strongly convex"
    if not len(site.data.test_rows):
        return "there are no test rows to serve as the surrogate set"
    if not encodes_as_stored(request, site):
        return "its preprocessing is no longer what the remaining rows give"
    return None


def _why_not_verified(request: Request) -> str | None:
    if _depends_on_the_client(request):
        return _FITTED
    if request.experiment.poisoners:
        return "poisoners remain, whose gradients prove nothing"
    if request.experiment.sampling.plugin.loses_updates:
        return "every remaining client must answer in every round, and in this run some fail"
    return None


def _depends_on_the_client(request: Request) -> bool:
    return not encodes_as_stored(request, request.site) or keeps_a_class(request)
