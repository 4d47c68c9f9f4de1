"""Gradient inversion: a client's inputs or labels, from its update."""

import copy
import math
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from scipy import special
from torch import Tensor, nn

from fedpriv.arrays import Doubles, Floats, Indices
from fedpriv.attacks.findings import Finding
from fedpriv.attacks.interface import (
    Background,
    MessageAttack,
    MessageTruth,
    MessageView,
    NotApplicableError,
    Sighting,
    Unit,
)
from fedpriv.attacks.methods import recovery
from fedpriv.attacks.methods.recovery import score_inputs, score_labels
from fedpriv.models.network import load_weights, outputs_of, seeded_torch, trained_parameters
from fedpriv.settings.base import OnlyWith

_SMOOTHING = 0.01
_FIRST_RATE = 0.1
_SLOWER_AFTER = (3 / 8, 5 / 8, 7 / 8)
_HISTORY = 20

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


def idlg(
    module: nn.Module, gradient: Tensor, labels: Tensor, start: Tensor, steps: int
) -> tuple[Tensor, float]:
    """Minimises the squared distance by L-BFGS. Returns the inputs and the loss that is left."""
    inputs = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS(
        [inputs], max_iter=steps, history_size=_HISTORY, line_search_fn="strong_wolfe"
    )

    def distance() -> Tensor:
        loss = (_gradient(module, inputs, labels) - gradient).square().sum()
        (inputs.grad,) = torch.autograd.grad(loss, [inputs], materialize_grads=True)
        return loss.detach()

    # Noise that overflows float32 leaves nothing to search for, and the line search would raise.
    if distance().isfinite():
        optimizer.step(distance)
    return inputs.detach(), float(distance())


def inverting_gradients(
    module: nn.Module,
    gradient: Tensor,
    labels: Tensor,
    start: Tensor,
    steps: int,
    bounds: tuple[float, float],
) -> tuple[Tensor, float]:
    """Minimises one minus the cosine, which a clip does not change, by Adam on the signs."""
    inputs = start.clone().requires_grad_()
    optimizer = torch.optim.Adam([inputs])
    direction = nn.functional.normalize(gradient.double(), dim=0).float()
    for step in range(steps):
        made = _gradient(module, inputs, labels)
        loss = 1 - nn.functional.normalize(made, dim=0) @ direction
        if inputs.dim() == 4:
            loss = loss + _SMOOTHING * sum(inputs.diff(dim=axis).abs().mean() for axis in (2, 3))
        inputs.grad = torch.autograd.grad(loss, [inputs], materialize_grads=True)[0].sign()
        slowdowns = sum(step >= share * steps for share in _SLOWER_AFTER)
        optimizer.param_groups[0]["lr"] = _FIRST_RATE * (bounds[1] - bounds[0]) * 0.1**slowdowns
        optimizer.step()
        inputs.data.clamp_(*bounds)
    return inputs.detach(), float(loss.detach())


def _gradient(module: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    loss = nn.functional.cross_entropy(module(inputs), labels)
    parameters = trained_parameters(module)
    parts = torch.autograd.grad(loss, parameters, create_graph=True, materialize_grads=True)
    return torch.cat([part.reshape(-1) for part in parts])


class Imprinted(nn.Module):
    """A model behind a layer whose unit i fires for each input past the i-th quantile."""

    def __init__(self, model: nn.Module, samples: Floats, bins: int) -> None:
        super().__init__()
        flat = samples.reshape(len(samples), -1)
        measure = _measure(flat)
        values = flat @ measure
        cuts = np.quantile(values, np.arange(bins) / bins)
        cuts[0] -= np.ptp(values)
        self.weight = nn.Parameter(torch.tensor(np.tile(measure, (bins, 1)), dtype=torch.float32))
        self.bias = nn.Parameter(torch.tensor(-cuts, dtype=torch.float32))
        self.model = copy.deepcopy(model)
        for parameter in trained_parameters(self.model):
            # A layer of zeros would pass no gradient back.
            if parameter.dim() > 1 and not parameter.any():
                nn.init.kaiming_uniform_(parameter)
            # So the whole clip norm goes to the imprint layer.
            parameter.requires_grad = False

    def forward(self, inputs: Tensor) -> Tensor:
        fired = nn.functional.linear(inputs.flatten(1), self.weight, self.bias).relu()
        # The mean gives every unit the same gradient from above.
        return self.model(inputs + fired.mean(dim=1).view(-1, *[1] * (inputs.dim() - 1)))


def _measure(flat: Floats) -> Floats:
    """Returns the mean brightness, or half of the inputs' mean where all are equally bright."""
    measure = np.full(flat.shape[1], 1 / flat.shape[1], dtype=np.float32)
    if np.std(flat @ measure) < 1e-3 * np.std(flat):
        measure[len(measure) // 2 :] = 0
    return measure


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
        solve = recovery.binned_inputs if self.is_active() else recovery.linear_inputs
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
                tries.append(idlg(*given))
            else:
                tries.append(inverting_gradients(*given, (low, high)))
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
    return recovery.label_counts(at_bias, typical, sighting.rows)
