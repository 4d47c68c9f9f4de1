"""Scores recovered inputs and labels, beside what could be guessed without the update."""

import base64
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from fedpriv.arrays import Doubles, Flags, Indices
from fedpriv.attacks import likeness
from fedpriv.attacks.closed_forms import whole_shares
from fedpriv.attacks.findings import (
    Finding,
    against_ceiling,
    is_higher,
    mean_interval,
    median_interval,
)
from fedpriv.attacks.truths import MessageTruth

# Unrelated images reach about 15 dB. From 20, a person can tell which image it is.
_NOTHING_BELOW_PSNR, _RECOVERED_PSNR = 15.0, 20.0
_RECOVERED_CELLS = 0.9
_CELLS_SHOWN = 12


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
        ours, theirs = likeness.matched(
            self._comparable(guesses), self._comparable(self._inputs[rows])
        )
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
    metric, best = "psnr", likeness.MOST_PSNR
    recovered, floor = _RECOVERED_PSNR, _NOTHING_BELOW_PSNR

    def __init__(self, truth: MessageTruth) -> None:
        super().__init__(truth)
        self._range = float(truth.inputs.min()), float(truth.inputs.max())

    def likeness(self, guesses: Doubles, rows: Indices) -> Doubles:
        return likeness.psnr(*self._as_pixels(guesses, rows))

    def extras(self, guesses: Doubles, rows: Indices) -> dict[str, float]:
        return {"ssim": float(np.median(list(map(likeness.ssim, *self._as_pixels(guesses, rows)))))}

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
        return likeness.cells_recovered(guesses, self._inputs[rows], self._deviations)
