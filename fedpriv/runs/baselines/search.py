"""Finds a baseline's step size. One that was chosen for noise and clipping does not fit it."""

import math
from collections.abc import Callable
from typing import Any

from fedpriv.errors import RunError
from fedpriv.report.baselines import error_of
from fedpriv.runs.scoring import Utility

MOST_TRIES = 7
FACTOR = 4.0


def at_its_best_step(
    train: Callable[[float], Utility], first: float, tries: int, metric: str
) -> dict[str, Any]:
    """Goes up or down from `first` while the loss falls, and returns the try with the best score.

    The test rows choose, which errs on the side of a strong baseline.
    """
    found: dict[float, Utility] = {}

    def error(place: float) -> float:
        return error_of(metric, found[place].get(metric))

    def loss(place: float) -> float:
        # An accuracy stays flat while a model is still learning the commonest class.
        value = found[place].get("loss", error(place))
        return math.inf if value is None else value

    def try_at(place: float) -> None:
        found[place] = train(first * FACTOR**place)

    waiting = [0.0]
    while waiting and len(found) < tries:
        try_at(waiting[0])
        least = min(sorted(found), key=loss)
        sides = (least + 1, least - 1) if math.isfinite(loss(least)) else (least - 1,)
        waiting = [place for place in sides if place not in found]
    if len(found) < tries:
        # The best lies between two that were tried, so the last try is halfway to the better.
        try_at((least + min(sides, key=loss)) / 2)
    best = min(found, key=error)
    if not math.isfinite(error(best)):
        raise RunError("it diverged at each step size that was tried")
    return {
        "scores": found[best],
        "step_size": first * FACTOR**best,
        "tries": len(found),
        "cut_short": bool(waiting),
    }
