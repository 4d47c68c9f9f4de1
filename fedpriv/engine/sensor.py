"""What the server notices in a round, gathered for the guard."""

from typing import Any

import numpy as np

from fedpriv.arrays import Floats
from fedpriv.engine.cohort import Cohort
from fedpriv.guard.admission import SMALL_COHORT
from fedpriv.guard.guard import Drift, Frame, Guard
from fedpriv.guard.rules import STRATEGY_PREFIX
from fedpriv.privacy.mechanisms import NoiseState


class Sensor:
    def __init__(self, guard: Guard, drift: Drift, noise: NoiseState) -> None:
        self._guard, self._noise = guard, noise
        self.drift = drift

    def drifted_settings(self) -> int:
        return self.drift.look(self._noise.clip_norm)

    def finds_too_few(self, round: int, peers: int, due: int) -> bool:
        """Shows the guard a draw, after which it `is_collecting` or not."""
        frame = {"cohort": peers, "drifted_settings": self.drifted_settings()}
        fired = self._guard.before(round, frame, has_failures=peers < due, note=self.drift.names)
        return SMALL_COHORT in fired

    def accepts(
        self, cohort: Cohort, before: Floats, after: Floats, metrics: dict[str, Any]
    ) -> bool:
        """Tells whether the guard lets out the model `after`."""
        replies = min(cohort.arrivals, default=0)
        frame: Frame = {
            "non_finite_weights": after.size - int(np.count_nonzero(np.isfinite(after))),
            "model_norm": lambda: float(np.linalg.norm(after.astype(np.float64))),
            "model_change": lambda: float(np.linalg.norm(after.astype(np.float64) - before)),
            **{STRATEGY_PREFIX + name: value for name, value in metrics.items()},
            "replies": replies,
            "without_quorum": cohort.lacks_quorum,
            "drifted_settings": self.drifted_settings(),
            "clip_norm": self._noise.clip_norm or 0,
        }
        # A secure sum can also be lost to clients that fall silent after their upload.
        failed = replies < cohort.due or bool(cohort.stage.plan.secure_sum)
        return self._guard.after(cohort.round, frame, has_failures=failed, note=self.drift.names)
