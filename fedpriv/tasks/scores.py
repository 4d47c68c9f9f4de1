"""How well a model's outputs fit the labels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from fedpriv.arrays import Doubles, Flags, Floats, Indices

_ROWS_AT_ONCE = 65_536


def label_log_probabilities(logits: Floats, labels: Indices) -> Doubles:
    """Works in blocks, since the softmax makes several float64 copies of what it is given."""
    found = np.empty(len(labels))
    for first in range(0, len(labels), _ROWS_AT_ONCE):
        block = slice(first, first + _ROWS_AT_ONCE)
        logs = _log_probabilities(logits[block])
        found[block] = logs[np.arange(len(logs)), labels[block]]
    return found


def utility(logits: Floats, labels: Indices) -> dict[str, float | None]:
    """Returns the scores of a classifier. The mean cross-entropy is None if it overflowed."""
    logs, right = _log_probabilities(logits), logits.argmax(axis=1) == labels
    loss = -logs[np.arange(len(labels)), labels].mean()
    return {
        "accuracy": float(np.mean(right)),
        "balanced_accuracy": balanced_accuracy(right, labels),
        "auc": mean_auc(logs, labels),
        "loss": float(loss) if np.isfinite(loss) else None,
    }


def balanced_accuracy(right: Flags, labels: Indices) -> float | None:
    """Returns the mean recall of the classes that occur."""
    counts = np.bincount(labels)
    recalls = np.bincount(labels, weights=right)[counts > 0] / counts[counts > 0]
    return float(recalls.mean()) if len(recalls) else None


def mean_auc(scores: NDArray[Any], labels: Indices) -> float | None:
    """Returns the mean, over the classes that occur, of the AUC of each against the rest."""
    classes = np.unique(labels)
    if len(classes) < 2 or np.isnan(scores).any():
        return None
    sides = ((np.sort(scores[labels == c, c]), scores[labels != c, c]) for c in classes)
    return float(np.mean([_ranks(own, rest).mean() / (2 * len(rest)) for own, rest in sides]))


def labels_auc(scores: NDArray[Any], labels: Flags) -> float | None:
    """Returns the mean AUC of those of several labels that have rows on both sides."""
    sides = [(own[marks], own[~marks]) for own, marks in zip(scores.T, labels.T, strict=True)]
    areas = [share_below(yes, no).mean() for yes, no in sides if len(yes) and len(no)]
    return float(np.mean(areas)) if areas and not np.isnan(scores).any() else None


def share_below(scores: NDArray[Any], rivals: NDArray[Any]) -> Doubles:
    """Returns, for each score, the share of the rivals that it beats. A tie counts half."""
    return _ranks(scores, rivals) / (2 * len(rivals))


def _ranks(scores: NDArray[Any], rivals: NDArray[Any]) -> Indices:
    ordered = np.sort(rivals)
    return np.searchsorted(ordered, scores, "left") + np.searchsorted(ordered, scores, "right")


def regression_utility(
    outputs: NDArray[Any], labels: NDArray[Any], scale: float
) -> dict[str, float | None]:
    """Returns errors in the label's own unit, of which a difference of 1 here is `scale`."""
    truth = labels.astype(np.float64)
    error = float(np.mean(np.square(outputs.reshape(truth.shape) - truth)))
    variance = float(truth.var(axis=0).mean())
    return {
        "mse": error * scale * scale,
        "rmse": error**0.5 * scale,
        "r2": 1 - error / variance if variance else None,
    }


def _log_probabilities(logits: Floats) -> Doubles:
    with np.errstate(invalid="ignore"):
        return special.log_softmax(logits.astype(np.float64), axis=1)
