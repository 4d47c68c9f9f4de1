"""The interface of robust rules."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv.arrays import Doubles, State
from fedpriv.settings.base import Settings


@dataclass(frozen=True)
class Verdict:
    update: Doubles
    # Each row's share of the result. The report shows from it whom the rule kept.
    weights: Doubles | None = None
    # The top eigenvalue of the kept rows' covariance, if the rule has found it anyway.
    spread: float | None = None


class Rule(Settings):
    """A plugin that `strategy.rule` names. Its fields are the `strategy.rule_options`."""

    def check(self, cohort_size: int, malicious: int) -> None:
        """Raises InputError if the rule cannot serve such cohorts."""

    def working_bytes(self, count: int, size: int) -> int:
        """Returns the most memory that `aggregate` takes, beside [count, size] float32 updates."""
        return 0

    @abstractmethod
    def aggregate(self, updates: NDArray[Any], malicious: int, state: State) -> Verdict:
        """Takes [n, d] finite updates, of which `malicious` < n / 2 may be anything.

        It leaves them as they are, and may put arrays in `state` for the next round.
        """


def verdict_fault(verdict: Any, count: int, size: int) -> str | None:
    """Returns what is wrong with a rule's answer to `count` updates of `size` numbers."""
    if not isinstance(verdict, Verdict):
        return f"aggregate returned a {type(verdict).__name__}. Return Verdict(update)."
    given = {"update": (verdict.update, size), "weights": (verdict.weights, count)}
    for name, (array, length) in given.items():
        shape = array.shape if isinstance(array, np.ndarray) else type(array).__name__
        if shape != (length,) and (array is not None or name == "update"):
            return f"The verdict's {name} must be a NumPy array of shape {(length,)}, not {shape}."
    return None
