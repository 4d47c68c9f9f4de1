"""Plays one round of a strategy under the guard. Every loop of rounds goes through here."""

import copy
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, MetricRecord
from flwr.serverapp import Grid

from fedpriv.arrays import Floats
from fedpriv.engine import wire
from fedpriv.engine.cohort_grid import CohortGrid
from fedpriv.engine.strategy import Strategy
from fedpriv.errors import RunError
from fedpriv.guard.guard import Frame
from fedpriv.guard.rules import STRATEGY_PREFIX

Play = Callable[[int, ArrayRecord, Grid], tuple[ArrayRecord | None, MetricRecord | None]]


@dataclass(frozen=True)
class Played:
    # None where a rule withheld the model.
    weights: Floats | None = None
    metrics: dict[str, Any] = field(default_factory=dict)


def play_guarded(
    round: int, play: Play, weights: Floats, strategy: Strategy, grid: CohortGrid
) -> Played:
    """A round that is withheld leaves the strategy's state as it was, too."""
    guard = grid.guard
    grid.open_round(round)
    if not guard.is_collecting:
        return Played()
    earlier = copy.deepcopy(strategy.state) if guard.book.may_withhold_a_model else None
    with np.errstate(over="ignore", invalid="ignore"):
        arrays, numbers = play(round, wire.pack(weights), grid)
        merged = weights if arrays is None else _checked(wire.unpack(arrays), weights)
    metrics = dict(numbers or {})
    grid.sensor.lacks_quorum |= strategy.take_lack_of_quorum()
    if not grid.sensor.after(round, _frame(weights, merged, metrics)):
        if earlier is not None:
            strategy.state.clear()
            strategy.state.update(earlier)
        return Played()
    guard.release(round, hashlib.sha256(merged.data).hexdigest())
    return Played(merged, metrics)


def _frame(before: Floats, after: Floats, metrics: dict[str, Any]) -> Frame:
    return {
        "non_finite_weights": after.size - np.count_nonzero(np.isfinite(after)),
        "model_norm": lambda: float(np.linalg.norm(after.astype(np.float64))),
        "model_change": lambda: float(np.linalg.norm(after.astype(np.float64) - before)),
        **{STRATEGY_PREFIX + name: value for name, value in metrics.items()},
    }


def _checked(model: Floats, sent: Floats) -> Floats:
    if model.shape != sent.shape:
        raise RunError(f"The strategy returned a model of shape {model.shape}, not {sent.shape}.")
    return model.astype(np.float32)
