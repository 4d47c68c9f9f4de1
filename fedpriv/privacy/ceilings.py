"""What a guarantee means: the best that any attack can do at telling two neighbours apart."""

import math
from dataclasses import dataclass

import numpy as np

from fedpriv.arrays import Doubles
from fedpriv.privacy.accountant import PrivacyCurve
from fedpriv.privacy.curves import pure_delta

_EPSILONS = np.concatenate([np.arange(0, 4, 0.02), np.arange(4, 30, 0.1)])


def advantage_bound(epsilon: float, delta: float) -> float:
    """Returns the largest TPR - FPR under any mechanism with this one (epsilon, delta)."""
    inverse = math.exp(-epsilon)
    return (1 - inverse + 2 * delta * inverse) / (1 + inverse)


@dataclass(frozen=True)
class Ceiling:
    """The best ROC curve that a whole privacy curve allows; lower than one epsilon suggests."""

    deltas: Doubles

    @classmethod
    def of(cls, curve: PrivacyCurve) -> "Ceiling":
        return cls(curve.deltas(_EPSILONS))

    @classmethod
    def pure(cls, epsilon: float) -> "Ceiling":
        """Returns the ceiling of any mechanism with this epsilon at delta 0."""
        return cls(pure_delta(_EPSILONS, epsilon))

    @property
    def advantage(self) -> float:
        """The largest TPR - FPR, which is delta at epsilon 0."""
        return float(self.deltas[0])

    def true_positive_rates(self, false_positive_rates: Doubles) -> Doubles:
        rates, growth = false_positive_rates[:, None], np.exp(_EPSILONS)
        # Each point of the curve bounds a test, and also the test with its answers swapped.
        direct = growth * rates + self.deltas
        swapped = 1 - (1 - self.deltas - rates) / growth
        return np.minimum(np.minimum(direct, swapped).min(axis=1), 1.0)

    @property
    def auc(self) -> float:
        # The curve rises, so a sum over right endpoints errs upwards.
        return float(self.true_positive_rates(np.linspace(0, 1, 4001)[1:]).mean())
