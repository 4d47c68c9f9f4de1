"""Gradient inversion: a client's inputs or labels, from its update."""

import copy
import math
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from scipy import special
from torch import nn

from fedpriv.arrays import Doubles, Indices
from fedpriv.attacks import closed_forms, gradient_matching
from fedpriv.attacks.findings import Finding
from fedpriv.attacks.imprint import Imprinted
from fedpriv.attacks.interface import MessageAttack, NotApplicableError
from fedpriv.attacks.recovery import score_inputs, score_labels
from fedpriv.attacks.truths import MessageTruth
from fedpriv.attacks.views import Background, MessageView, Sighting, Unit
from fedpriv.models.network import load_weights, outputs_of, trained_parameters
from fedpriv.models.repeatable import seeded_torch
from fedpriv.settings.base import OnlyWith

_SEARCHES = ("idlg", "inverting-gradients")
_SEARCHING = OnlyWith("method", "auto", *_SEARCHES)
_MOST_INPUTS_SEARCHED = 256
_ROWS_FOR_MEAN_SOFTMAX = 500
_LARGEST_GUESS = 1e30
_USUAL_EXAMPLES = 6
_METHODS = {
    "auto": "It solves for the inputs if the first layer is fully connected, or else searches.",
    "analytic": "It solves for the first layer's inputs.",
    "idlg": "It searches for inputs with the same gradient (iDLG).",
    "inverting-gradients": "It searches for inputs whose gradient points the same way.",
    "imprint": "It has put a layer of its own before the model, which keeps the inputs apart.",
    "labels": "It reads how many rows have each label from the last layer.",
}


class Inversion(MessageAttack):
    """Recovers inputs or labels from an update: analytic, iDLG, Inverting Gradients or imprint."""

    method: Literal["auto", "analytic", "idlg", "inverting-gradients", "imprint", "labels"] = "auto"
    """`auto` is `analytic` where that fits, and else `inverting-gradients`."""
    view: Literal["client_update", "aggregate"] = "client_update"
    clients: Annotated[int, Field(ge=1, le=10**5)] = 12
    """How many clients to attack. With the method `labels`, the default is 200."""
    steps: Annotated[int, Field(ge=1, le=10**6), _SEARCHING] = 300
    """The steps of one search."""
    restarts: Annotated[int, Field(ge=1, le=100), _SEARCHING] = 1
    """Random starts. The search with the lowest loss of its own is kept."""
    bins: Annotated[int, Field(ge=2, le=2**14), OnlyWith("method", "imprint")] = 256
    """The units of the layer that the server puts before the model."""
    examples: Annotated[int, Field(ge=0, le=32)] | None = None
    """Originals to show beside what was recovered. They are training data, so by default there are
    6 of public data and none of your own."""

    @model_validator(mode="before")
    @classmethod
    def _usual_clients(cls, given: dict[str, Any]) -> dict[str, Any]:
        """A label is cheap to guess and often guessed right, and a search takes seconds."""
        return {"clients": 200, **given} if given.get("method") == "labels" else given

    @model_validator(mode="after")
    def _traps_at_once(self) -> Self:
        if self.method == "imprint" and self.first_round > 1:
            raise ValueError(
                'attacks.method = "imprint" sends a model of its own, which is the same in any '
                "round. Remove attacks.first_round."
            )
        return self

    def description(self) -> str:
        seen = "one client's update" if self.view == "client_update" else "a cohort's sum"
        return f"The server tries to recover training data from {seen}. {_METHODS[self.method]}"

    def secret_unit(self) -> Unit:
        return "client" if self.method == "labels" else "record"

    def is_active(self) -> bool:
        return self.method == "imprint"

    def check(self, background: Background) -> None:
        method, shapes = self._method(background), _shapes(background.module)
        if background.inputs.ndim < 2:
            raise NotApplicableError('Ratings have no inputs to recover. Use "rated-items".')
        if method == "analytic":
            if not _starts_fully_connected(background):
                raise NotApplicableError("The first layer is not fully connected, with a bias.")
        elif not background.is_classifier:
            raise NotApplicableError("Clients do not train one shared classifier.")
        elif method != "imprint" and shapes[-1][0] != background.classes:
            raise NotApplicableError("The model's last weights are not those of its outputs.")

    def trap(self, background: Background) -> nn.Module:
        with seeded_torch(background.randomness.public("imprint")):
            return Imprinted(background.module, background.inputs, self.bins)

    def guess(self, view: MessageView) -> list[Any]:
        background, method = view.background, self._method(view.background)
        if method == "labels":
            return [_label_counts(sighting, background) for sighting in view.sightings]
        recover = self._searched if method in _SEARCHES else self._solved
        guesses = (recover(sighting, background) for sighting in view.sightings)
        return [np.nan_to_num(some).clip(-_LARGEST_GUESS, _LARGEST_GUESS) for some in guesses]

    def score(self, guesses: list[Any], truth: MessageTruth) -> Finding:
        if self.method == "labels":
            return score_labels(guesses, truth)
        usual = _USUAL_EXAMPLES if truth.is_public else 0
        return score_inputs(guesses, truth, usual if self.examples is None else self.examples)

    def _method(self, background: Background) -> str:
        if self.method != "auto":
            return self.method
        return "analytic" if _starts_fully_connected(background) else "inverting-gradients"

    def _solved(self, sighting: Sighting, background: Background) -> Doubles:
        at_weights, at_bias, *_ = _gradients(sighting, background.module)
        solve = closed_forms.binned_inputs if self.is_active() else closed_forms.linear_inputs
        return solve(at_weights, at_bias, sighting.rows).reshape(-1, *background.inputs.shape[1:])

    def _searched(self, sighting: Sighting, background: Background) -> Doubles:
        if sighting.rows > _MOST_INPUTS_SEARCHED:
            raise NotApplicableError(
                f"An update of {sighting.rows:,} rows is past the {_MOST_INPUTS_SEARCHED} that a "
                'search takes on. Try the method "imprint".'
            )
        module, counts = _module_at(sighting, background), _label_counts(sighting, background)
        labels = torch.from_numpy(np.repeat(np.arange(len(counts)), counts))
        gradient = torch.from_numpy(_flat_gradient(sighting)).float()
        low, high = float(background.inputs.min()), float(background.inputs.max())
        shape = (sighting.rows, *background.inputs.shape[1:])
        stream = background.randomness.public("start", client=sighting.clients[0])
        tries = []
        for _ in range(self.restarts):
            start = torch.from_numpy(low + (high - low) * stream.uniform(math.prod(shape)))
            given = (module, gradient, labels, start.float().view(shape), self.steps)
            if self.method == "idlg":
                tries.append(gradient_matching.idlg(*given))
            else:
                tries.append(gradient_matching.inverting_gradients(*given, (low, high)))
        # The attacker's own loss picks the best try. The originals have no say.
        return min(tries, key=lambda tried: tried[1])[0].double().numpy()


def _shapes(module: nn.Module) -> list[tuple[int, ...]]:
    return [tuple(parameter.shape) for parameter in trained_parameters(module)]


def _starts_fully_connected(background: Background) -> bool:
    first, *later = _shapes(background.module)
    return first[1:] == (background.inputs[0].size,) and later[:1] == [first[:1]]


def _flat_gradient(sighting: Sighting) -> Doubles:
    # A strategy may have its clients send more after the model's change.
    change = sighting.update[: sighting.model.size]
    return change.astype(np.float64) / -((sighting.step or 1) * len(sighting.clients))


def _gradients(sighting: Sighting, module: nn.Module) -> list[Doubles]:
    shapes = _shapes(module)
    parts = np.split(_flat_gradient(sighting), np.cumsum(list(map(math.prod, shapes)))[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def _module_at(sighting: Sighting, background: Background) -> nn.Module:
    module = copy.deepcopy(background.module)
    load_weights(module, torch.tensor(sighting.model))
    return module


def _label_counts(sighting: Sighting, background: Background) -> Indices:
    last = _gradients(sighting, background.module)[-1]
    # Without a bias, iDLG's sums of rows have the bias's signs if no feature is negative.
    at_bias = last.reshape(len(last), -1).sum(axis=1)
    rows = np.arange(
        min(len(background.inputs), _ROWS_FOR_MEAN_SOFTMAX if sighting.rows > 1 else 1)
    )
    logits = outputs_of(_module_at(sighting, background), background.inputs, rows)
    typical = special.softmax(np.nan_to_num(logits).astype(np.float64), axis=1).mean(axis=0)
    return closed_forms.label_counts(at_bias, typical, sighting.rows)
