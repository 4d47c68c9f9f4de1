"""An arm's results over the seeds, and intervals on them."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from scipy import stats

from fedpriv.report.numbers import SIMULATED, headline_score, scores_training_rows
from fedpriv.studies.arms import Arm
from fedpriv.studies.measures import Summary

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Estimate:
    """A mean, and half the width of its t interval. One value has no interval."""

    mean: float
    margin: float | None

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate | None":
        if len(values) < 2:
            return cls(values[0], None) if values else None
        factor = float(stats.t.ppf((1 + CONFIDENCE) / 2, len(values) - 1))
        spread = statistics.stdev(values) / math.sqrt(len(values))
        return cls(statistics.fmean(values), factor * spread)


@dataclass(frozen=True, kw_only=True)
class ArmResult:
    arm: Arm
    # By seed
    summaries: dict[int, Summary]
    errors: dict[int, str]
    # The candidate that tuning picked most often, and its settings with every default filled in
    tuned: dict[str, Any]
    settings: dict[str, Any]

    def estimate(self, read: Callable[[Summary], float | None]) -> Estimate | None:
        values = map(read, self.summaries.values())
        return Estimate.of([value for value in values if value is not None])

    def epsilon(self, observer: str) -> float | None:
        """The largest over the seeds. One seed without a guarantee leaves none."""
        claims = (c for s in self.summaries.values() for c in s["privacy"])
        found = [claim["epsilon"] for claim in claims if claim["observer"] == observer]
        return None if None in found or not found else max(found)

    @property
    def is_simulated(self) -> bool:
        """Tells whether it has an epsilon that describes only the mechanism."""
        claims = (c for s in self.summaries.values() for c in s["privacy"])
        return any(claim["epsilon"] and claim["simulated"] for claim in claims)

    @property
    def mark(self) -> str:
        """What follows its epsilon wherever that is shown."""
        return SIMULATED if self.is_simulated else ""

    @property
    def scores_training_rows(self) -> bool:
        return any(map(scores_training_rows, self.summaries.values()))

    def is_at_an_end(self, key: str) -> bool:
        """Tells whether tuning picked the least or the largest of three or more numbers."""
        tried = [candidate.tuned.get(key) for candidate in self.arm.candidates]
        numbers = {value for value in tried if isinstance(value, int | float)}
        return len(numbers) > 2 and self.tuned.get(key) in (min(numbers), max(numbers))

    def lead_over(self, other: "ArmResult") -> Estimate | None:
        """Pairs the seeds, which share their partitions. It is in the score's own direction."""
        shared = (seed for seed in self.summaries if seed in other.summaries)
        pairs = [(score(self.summaries[seed]), score(other.summaries[seed])) for seed in shared]
        return Estimate.of([a - b for a, b in pairs if a is not None and b is not None])


def score(summary: Summary) -> float | None:
    """The score of the model that clients would use: their own, where they have one."""
    name = headline_score(summary["utility"])
    return summary["utility"][name] if name else None


def global_score(summary: Summary) -> float | None:
    is_personal = summary["model"]["personal"]
    return summary["utility"].get("global_accuracy") if is_personal else score(summary)


def personal_score(summary: Summary) -> float | None:
    return score(summary) if summary["model"]["personal"] else None


def score_name(task: str) -> str:
    return {"classification": "accuracy", "regression": "mse"}.get(task, "rmse")


def merit(value: float | None, task: str) -> float:
    """Higher is better, and no score is worst."""
    if value is None:
        return -math.inf
    return value if task == "classification" else -value


def score_title(title: str, results: Sequence[ArmResult]) -> str:
    is_training = any(result.scores_training_rows for result in results)
    return f"{title} (training score)" if is_training else title
