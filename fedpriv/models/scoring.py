"""How well a classifier's logits fit the labels."""

import numpy as np
from scipy import special

from fedpriv.arrays import Doubles, Floats, Indices


def label_log_probabilities(logits: Floats, labels: Indices) -> Doubles:
    with np.errstate(invalid="ignore"):
        logs = special.log_softmax(logits.astype(np.float64), axis=1)
    return logs[np.arange(len(labels)), labels]


def utility(logits: Floats, labels: Indices) -> dict[str, float | None]:
    """Returns the accuracy, and the mean cross-entropy, which is None if it overflowed."""
    loss = -label_log_probabilities(logits, labels).mean()
    return {
        "accuracy": float(np.mean(logits.argmax(axis=1) == labels)),
        "loss": float(loss) if np.isfinite(loss) else None,
    }
