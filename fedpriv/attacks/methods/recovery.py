"""What a gradient gives away without a search, and how recovered inputs and labels are scored."""

import base64
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from fedpriv.arrays import Doubles, Flags, Indices
from fedpriv.attacks.findings import (
    Finding,
    against_ceiling,
    is_higher,
    mean_interval,
    median_interval,
)
from fedpriv.attacks.interface import MessageTruth

MOST_PSNR = 100.0
_WINDOW = 7
# A cell is recovered if it is within this share of its column's standard deviation.
CELL_TOLERANCE = 0.1

# Unrelated images reach about 15 dB. From 20, a person can tell which image it is.
_NOTHING_BELOW_PSNR, _RECOVERED_PSNR = 15.0, 20.0
_RECOVERED_CELLS = 0.9
_CELLS_SHOWN = 12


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
    shared, separate = (
        np.sum(guarantee, axis=1) / degrees for guarantee in (2 * a * b, a * a + b * b)
    )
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
    return Finding(
        metric=scale.metric,
        value=float(np.median(values)),
        baseline=baseline,
        interval=(low, high),
        beats_baseline=low > max(baseline, scale.floor) or is_higher(recovered, lucky),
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
        beats_baseline=is_higher(own, blind),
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
