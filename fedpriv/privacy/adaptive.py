"""Adaptive clipping: the clip norm follows a quantile of the updates' norms.

From Andrew, Thakkar, McMahan and Ramaswamy, arXiv 1905.03871. Each client says whether its
update fitted, and the server counts those answers with noise.
"""

import math
from dataclasses import dataclass

from fedpriv.privacy.settings import SMALLEST_CLIP_NORM

ABSTENTION = 0.5
_LARGEST_CLIP_NORM = 1e30


@dataclass(frozen=True, kw_only=True)
class AdaptiveClipping:
    quantile: float
    learning_rate: float
    count_std: float

    def next_clip_norm(self, clip_norm: float, centred_count: float, cohort_size: float) -> float:
        """Takes the noisy sum of the clients' `centred` votes."""
        # A share lies between 0 and 1, so clamping only removes noise.
        share = min(max(centred_count / cohort_size + 0.5, 0.0), 1.0)
        moved = clip_norm * math.exp(-self.learning_rate * (share - self.quantile))
        return min(max(moved, SMALLEST_CLIP_NORM), _LARGEST_CLIP_NORM)


def vote(norm: float, clip_norm: float) -> float:
    """Returns a client's answer: 1 if its update fitted, and 0 if it did not.

    A zero update abstains with 1/2. If it answered 1, zeroing a client could move the count by 1,
    which is twice what is charged.
    """
    return ABSTENTION if norm == 0 else float(norm <= clip_norm)


def centred(answer: float | None) -> float:
    """Returns what an answer adds to the count. One that is no vote is taken for a 0."""
    return 0.5 if answer == 1 else 0.0 if answer == ABSTENTION else -0.5


def joint_multiplier(update_multiplier: float, count_std: float) -> float:
    """Returns the multiplier of the one Gaussian release that sum and count make together."""
    if update_multiplier == 0:
        return 0.0
    # The centred count has sensitivity 1/2.
    return 1 / math.hypot(1 / update_multiplier, 1 / (2 * count_std))


def update_multiplier(joint: float, count_std: float) -> float:
    """Inverts `joint_multiplier`. It needs 2 `count_std` > `joint`."""
    return joint / math.sqrt(1 - (joint / (2 * count_std)) ** 2)
