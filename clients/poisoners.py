"""The built-in poisoners. M and s are the honest uploads' mean and deviation, by coordinate."""

import math
from abc import abstractmethod
from functools import cache
from typing import Literal

import numpy as np

from fedpriv.arrays import Floats, Indices
from fedpriv.robustness import Poisoner, Scene, gram_matrix, principal_spread
from fedpriv.settings.base import NonNegative, Positive

# The search tries strengths from far inside the honest spread to far outside it, in even steps
# of ratio, and then closes in around the best.
_COARSE = np.geomspace(0.1, 100, 12)
_FINE = np.geomspace(_COARSE[0] / _COARSE[1], _COARSE[1] / _COARSE[0], 10)[1:-1]


class SignFlip(Poisoner):
    """Sends -M, the opposite of the honest mean."""

    def forge(self, scene: Scene) -> Floats:
        return -scene.honest.mean(axis=0)


class _AlongALine(Poisoner):
    """Sends a point on a line. With tau = "tuned", it is the one that moves the rule most."""

    tau: NonNegative | Literal["tuned"]
    """The strength. `"tuned"` tries 20 each round, for the one that moves the rule in use furthest
    from the honest mean."""

    @abstractmethod
    def _line(self, honest: Floats) -> tuple[Floats, Floats]:
        """Returns the line's origin and direction."""

    def forge(self, scene: Scene) -> Floats:
        origin, direction = self._line(scene.honest)
        if self.tau != "tuned":
            return origin + np.float32(self.tau) * direction
        mean = scene.honest.mean(axis=0)

        @cache
        def damage(tau: float) -> float:
            return float(np.linalg.norm(scene.rule(origin + tau * direction) - mean))

        best = max(_COARSE.tolist(), key=damage)
        return origin + max([best, *(best * _FINE).tolist()], key=damage) * direction


class FallOfEmpires(_AlongALine):
    """Sends -tau M (FOE, also called inner-product manipulation)."""

    tau: NonNegative | Literal["tuned"] = 2.0

    def _line(self, honest: Floats) -> tuple[Floats, Floats]:
        return np.zeros_like(honest[0]), -honest.mean(axis=0)


class ALittleIsEnough(_AlongALine):
    """Sends M + tau s, which stays within the honest spread in each coordinate (ALIE)."""

    tau: NonNegative | Literal["tuned"] = 1.5

    def _line(self, honest: Floats) -> tuple[Floats, Floats]:
        return honest.mean(axis=0), honest.std(axis=0, ddof=min(len(honest) - 1, 1))


class LabelFlip(Poisoner):
    """Follows the protocol, noise included, with each label y turned into classes - 1 - y."""

    reads_honest_replies = False

    def labels(self, labels: Indices, classes: int) -> Indices:
        return classes - 1 - labels


class Mimic(Poisoner):
    """Copies the upload of the honest client with the lowest id."""

    def forge(self, scene: Scene) -> Floats:
        return scene.honest[0]


class NonFinite(Poisoner):
    """Sends NaN, or infinity, in every coordinate."""

    reads_honest_replies = False

    value: Literal["nan", "infinity"] = "nan"
    """What to send."""

    def forge(self, scene: Scene) -> Floats:
        return np.full(scene.size, float(self.value), dtype=np.float32)


class HiddenAscent(Poisoner):
    """Climbs the loss as far as it can while hiding in the honest uploads' spread."""

    margin: Positive = 0.9
    """The step's length over sqrt(L n / f), where L is the top eigenvalue of the honest uploads'
    covariance."""

    def forge(self, scene: Scene) -> Floats:
        honest = len(scene.honest)
        spread, _ = principal_spread(gram_matrix(scene.honest), np.full(honest, 1 / honest))
        # At this distance the attackers add no more variance than the honest clients have.
        reach = self.margin * math.sqrt(spread * (honest + scene.attackers) / scene.attackers)
        descent = scene.clean_descent()
        return scene.honest.mean(axis=0) - reach / (float(np.linalg.norm(descent)) or 1) * descent
