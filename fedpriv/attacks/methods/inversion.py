"""Gradient inversion: a client's inputs or labels from its update, and how a guess is scored."""

import base64
import copy
import math
from abc import ABC, abstractmethod
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import Field, model_validator
from scipy import special
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from torch import Tensor, nn

from fedpriv.arrays import Doubles, Flags, Floats, Indices
from fedpriv.attacks.findings import (
    TAIL,
    Finding,
    against_ceiling,
    mean_interval,
    median_interval,
    sign_test,
)
from fedpriv.attacks.interface import (
    Background,
    MessageAttack,
    MessageTruth,
    MessageView,
    NotApplicableError,
    Sighting,
    Unit,
)
from fedpriv.models.calling import by_row, logits_in
from fedpriv.models.network import load_weights, outputs_of, seeded_torch, trained_parameters
from fedpriv.settings.base import OnlyWith

MOST_PSNR = 100.0
_WINDOW = 7
# A cell is recovered if it is within this share of its column's standard deviation.
CELL_TOLERANCE = 0.1

# Unrelated images reach about 15 dB. From 20, a person can tell which image it is.
_NOTHING_BELOW_PSNR, _RECOVERED_PSNR = 15.0, 20.0
_RECOVERED_CELLS = 0.9
_CELLS_SHOWN = 12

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


def linear_inputs(at_weights: Doubles, at_bias: Doubles, count: int) -> Doubles:
    """Returns guesses at the inputs of a fully connected layer. Their scale cancels.

    For one input, row i of the weights' gradient is the bias's entry i times that input, and
    least squares finds it. For several, each of the strongest rows gives a blend of them.
    """
    if count == 1:
        return _quotients((at_bias @ at_weights)[None], np.array([at_bias @ at_bias]))
    strongest = np.argsort(-np.abs(at_bias), kind="stable")[:count]
    return _quotients(at_weights[strongest], at_bias[strongest])


def binned_inputs(at_weights: Doubles, at_bias: Doubles, count: int) -> Doubles:
    """Undoes an imprint layer. Neighbouring units differ by the inputs of one bin alone."""
    steps, sizes = (-np.diff(values, axis=0, append=0) for values in (at_weights, at_bias))
    fullest = np.argsort(-np.abs(sizes), kind="stable")[:count]
    return _quotients(steps[fullest], sizes[fullest])


def label_counts(at_last_bias: Doubles, mean_softmax: Doubles, count: int) -> Indices:
    """Returns how many of `count` rows have each label. Several rows need the gradient's scale."""
    if count == 1:
        return np.bincount([at_last_bias.argmin()], minlength=len(at_last_bias))
    return whole_shares(np.maximum(mean_softmax - at_last_bias, 0), count)


def whole_shares(weights: Doubles, count: int) -> Indices:
    """Splits `count` in proportion to the weights, by the largest remainders."""
    weights = weights if weights.sum() > 0 else np.ones_like(weights)
    exact = count * weights / weights.sum()
    shares = np.floor(exact).astype(np.int64)
    shares[np.argsort(shares - exact, kind="stable")[: count - shares.sum()]] += 1
    return shares


def _quotients(rows: Doubles, divisors: Doubles) -> Doubles:
    return np.divide(rows, divisors[:, None], out=np.zeros_like(rows), where=divisors[:, None] != 0)


def psnr(guesses: Doubles, originals: Doubles) -> Doubles:
    errors = (np.clip(guesses, 0, 1) - originals).reshape(len(originals), -1)
    return -10 * np.log10(np.maximum(np.mean(errors**2, axis=1), 10 ** (-MOST_PSNR / 10)))


def ssim(guess: Doubles, original: Doubles) -> float:
    """Returns the mean over all full 7 x 7 windows of each channel, with sample variances."""
    shape = tuple(min(_WINDOW, side) for side in original.shape[-2:])
    a, b = (
        sliding_window_view(image, shape, axis=(-2, -1)).reshape(-1, shape[0] * shape[1])
        for image in (np.clip(guess, 0, 1), original)
    )
    mean_a, mean_b, degrees = a.mean(axis=1), b.mean(axis=1), max(a.shape[1] - 1, 1)
    a, b = a - mean_a[:, None], b - mean_b[:, None]
    brightness = (2 * mean_a * mean_b + 1e-4) / (mean_a**2 + mean_b**2 + 1e-4)
    shared, separate = (np.sum(terms, axis=1) / degrees for terms in (2 * a * b, a * a + b * b))
    return float(np.mean(brightness * (shared + 9e-4) / (separate + 9e-4)))


def cells_recovered(guesses: Doubles, originals: Doubles, deviations: Doubles) -> Doubles:
    # A column that never varies has no deviation, and float32 leaves an error all the same.
    tolerance = CELL_TOLERANCE * deviations + 1e-6 * np.abs(originals) + 1e-12
    return (np.abs(guesses - originals) <= tolerance).astype(np.float64)


def matched(guesses: Doubles, originals: Doubles) -> tuple[Indices, Indices]:
    """Pairs them one to one by the Hungarian method, for the highest total PSNR."""
    flat = (values.reshape(len(values), -1) for values in (guesses, originals))
    squares = cdist(*flat, metric="sqeuclidean") / originals[0].size
    return linear_sum_assignment(np.log(np.maximum(squares, 10 ** (-MOST_PSNR / 10))))


def score_inputs(guesses: list[Doubles], truth: MessageTruth, examples: int) -> Finding:
    """`guesses` has some inputs for each sighting, in no order."""
    is_image = truth.inputs.ndim == 4 and truth.inputs.shape[1] in (1, 3)
    scale: _Scale = _Images(truth) if is_image else _Table(truth)
    public = np.arange(truth.train_count, len(truth.labels))
    pairs, own, decoys, blind = [], [], [], []
    for number, (guessed, source) in enumerate(zip(guesses, truth.sources, strict=True)):
        found, originals = scale.paired(guessed, np.concatenate(source.rows))
        pairs.append((found, originals))
        own.append(scale.likeness(found, originals))
        decoys.append(scale.likeness(*scale.paired(guessed, np.concatenate(source.decoys))))
        # Two guesses that need no update: the mean of the right class, and somebody else's input.
        strangers = truth.inputs[np.resize(np.roll(public, -number * len(found)), len(found))]
        means = np.stack([_class_mean(truth, public, row) for row in originals])
        blind.append(
            [scale.likeness(means, originals), scale.likeness(*scale.paired(strangers, originals))]
        )
    values = np.concatenate(own)
    rivals = max((np.concatenate(kind) for kind in zip(*blind, strict=True)), key=np.median)
    low, high = median_interval(values, 0, scale.best)
    baseline = float(np.median(rivals))
    hits, false_hits = (
        np.array([np.mean(some >= scale.recovered) for some in side]) for side in (own, decoys)
    )
    recovered, lucky = values >= scale.recovered, rivals >= scale.recovered
    ceiling, beats_ceiling = against_ceiling(hits, false_hits, truth.ceiling)
    found, originals = map(np.concatenate, zip(*pairs, strict=True))
    # Either of two tests may find the leak, so each gets half of the chance of a false alarm.
    above = values > max(baseline, scale.floor)
    p_value = min(2 * sign_test(above, ~above), 2 * sign_test(recovered, lucky), 1.0)
    return Finding(
        metric=scale.metric,
        value=float(np.median(values)),
        baseline=baseline,
        interval=(low, high),
        beats_baseline=p_value <= TAIL,
        p_value=p_value,
        ceiling=ceiling,
        beats_ceiling=beats_ceiling,
        details={
            "ceiling_on": "share_recovered",
            "share_recovered": float(recovered.mean()),
            "inputs": len(values),
            "messages": len(guesses),
            **scale.extras(found, originals),
            "examples": [
                scale.example(guess, row) | {"score": float(value)}
                for guess, row, value in zip(found[:examples], originals, values, strict=False)
            ],
        },
    )


def score_labels(guesses: list[Indices], truth: MessageTruth) -> Finding:
    """`guesses` has each class's count for each sighting."""
    prior = np.bincount(truth.labels[truth.train_count :], minlength=truth.classes)

    def overlap(counts: Indices, rows: list[Indices]) -> float:
        true = np.bincount(truth.labels[np.concatenate(rows)], minlength=truth.classes)
        return float(np.minimum(counts, true).sum() / max(counts.sum(), true.sum()))

    pairs = list(zip(guesses, truth.sources, strict=True))
    own = np.array([overlap(counts, source.rows) for counts, source in pairs])
    decoys = np.array([overlap(counts, source.decoys) for counts, source in pairs])
    blind = np.array(
        [overlap(whole_shares(prior / prior.sum(), c.sum()), s.rows) for c, s in pairs]
    )
    ceiling, beats_ceiling = against_ceiling(own, decoys, truth.ceiling)
    return Finding(
        metric="labels_recovered",
        value=float(own.mean()),
        baseline=float(blind.mean()),
        interval=mean_interval(own),
        beats_baseline=(p_value := sign_test(own, blind)) <= TAIL,
        p_value=p_value,
        ceiling=ceiling,
        beats_ceiling=beats_ceiling,
        details={"messages": len(guesses)},
    )


def _class_mean(truth: MessageTruth, public: Indices, row: int) -> Doubles:
    same: Flags = truth.labels[public] == truth.labels[row]
    return truth.inputs[public[same] if same.any() else public].mean(axis=0, dtype=np.float64)


class _Scale(ABC):
    metric: str
    # A perfect guess's score, the least that counts as recovered, and the most that means nothing.
    best: float
    recovered: float
    floor: float

    def __init__(self, truth: MessageTruth) -> None:
        self._inputs = truth.inputs

    def paired(self, guesses: Doubles, rows: Indices) -> tuple[Doubles, Indices]:
        ours, theirs = matched(self._comparable(guesses), self._comparable(self._inputs[rows]))
        return guesses[ours], rows[theirs]

    @abstractmethod
    def likeness(self, guesses: Doubles, rows: Indices) -> Doubles: ...

    @abstractmethod
    def example(self, guess: Doubles, row: int) -> dict[str, Any]: ...

    def extras(self, guesses: Doubles, rows: Indices) -> dict[str, float]:
        return {}

    @abstractmethod
    def _comparable(self, inputs: Doubles) -> Doubles: ...


class _Images(_Scale):
    metric, best = "psnr", MOST_PSNR
    recovered, floor = _RECOVERED_PSNR, _NOTHING_BELOW_PSNR

    def __init__(self, truth: MessageTruth) -> None:
        super().__init__(truth)
        self._range = float(truth.inputs.min()), float(truth.inputs.max())

    def likeness(self, guesses: Doubles, rows: Indices) -> Doubles:
        return psnr(*self._as_pixels(guesses, rows))

    def extras(self, guesses: Doubles, rows: Indices) -> dict[str, float]:
        return {"ssim": float(np.median(list(map(ssim, *self._as_pixels(guesses, rows)))))}

    def example(self, guess: Doubles, row: int) -> dict[str, Any]:
        recovered, original = (
            base64.b64encode(np.rint(255 * image.clip(0, 1)).astype(np.uint8).tobytes()).decode()
            for image in self._as_pixels(guess[None], np.array([row]))
        )
        return {"shape": list(guess.shape), "original": original, "recovered": recovered}

    def _comparable(self, inputs: Doubles) -> Doubles:
        return inputs.clip(*self._range)

    def _as_pixels(self, guesses: Doubles, rows: Indices) -> tuple[Doubles, Doubles]:
        """Features that were rescaled go back to 0 to 1, by the range of each original."""
        originals = self._inputs[rows].astype(np.float64)
        if self._range[0] >= 0 and self._range[1] <= 1:
            return guesses, originals
        least = originals.min(axis=(1, 2, 3), keepdims=True)
        span = originals.max(axis=(1, 2, 3), keepdims=True) - least
        span[span == 0] = 1
        return (guesses - least) / span, (originals - least) / span


class _Table(_Scale):
    metric, best = "cells_recovered", 1.0
    recovered, floor = _RECOVERED_CELLS, 0.0

    def __init__(self, truth: MessageTruth) -> None:
        super().__init__(truth)
        self._deviations = truth.inputs.std(axis=0, dtype=np.float64)

    def likeness(self, guesses: Doubles, rows: Indices) -> Doubles:
        return self._right(guesses, rows).reshape(len(rows), -1).mean(axis=1)

    def example(self, guess: Doubles, row: int) -> dict[str, Any]:
        cells = {
            "original": self._inputs[row],
            "recovered": guess,
            "right": self._right(guess[None], np.array([row])) > 0,
        }
        return {key: values.reshape(-1)[:_CELLS_SHOWN].tolist() for key, values in cells.items()}

    def _comparable(self, inputs: Doubles) -> Doubles:
        return inputs / np.where(self._deviations > 0, self._deviations, 1)

    def _right(self, guesses: Doubles, rows: Indices) -> Doubles:
        return cells_recovered(guesses, self._inputs[rows], self._deviations)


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
    loss = nn.functional.cross_entropy(by_row(logits_in(module(inputs)), len(labels)), labels)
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
        if background.inputs.dtype.kind != "f" and method != "labels":
            raise NotApplicableError("The inputs are whole numbers, which no gradient leads to.")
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
            return [_labels_behind(sighting, background) for sighting in view.sightings]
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
        solve = binned_inputs if self.is_active() else linear_inputs
        return solve(at_weights, at_bias, sighting.rows).reshape(-1, *background.inputs.shape[1:])

    def _searched(self, sighting: Sighting, background: Background) -> Doubles:
        if sighting.rows > _MOST_INPUTS_SEARCHED:
            raise NotApplicableError(
                f"An update of {sighting.rows:,} rows is past the {_MOST_INPUTS_SEARCHED} that a "
                'search takes on. Try the method "imprint".'
            )
        module, counts = _module_at(sighting, background), _labels_behind(sighting, background)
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


def _labels_behind(sighting: Sighting, background: Background) -> Indices:
    last = _gradients(sighting, background.module)[-1]
    # Without a bias, iDLG's sums of rows have the bias's signs if no feature is negative.
    at_bias = last.reshape(len(last), -1).sum(axis=1)
    rows = np.arange(
        min(len(background.inputs), _ROWS_FOR_MEAN_SOFTMAX if sighting.rows > 1 else 1)
    )
    logits = outputs_of(_module_at(sighting, background), background.inputs, rows)
    typical = special.softmax(np.nan_to_num(logits).astype(np.float64), axis=1).mean(axis=0)
    return label_counts(at_bias, typical, sighting.rows)
