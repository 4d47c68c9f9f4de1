"""The `[guard]` table: rules, which are data and never code, and the metrics that they read."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from fedpriv.errors import InputError
from fedpriv.privacy.plan import PrivacyPlan
from fedpriv.settings.base import Count, Positive, Settings, show, validate

# Where several rules fire at once, the first of these decides.
Action = Literal["ABORT", "STOP", "SKIP", "ISOLATE", "RETIRE", "WARN"]

OPERATORS: dict[str, Callable[[float, float], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}

Moment = Literal["before", "after"]

STRATEGY_PREFIX = "strategy."
# Functions of the clients' data that get no noise. No run offers them.
PRIVATE_VALUES = ("accuracy", "loss", "mse", "rmse", "rows", "update_norm", "clipped_share")


class GuardRule(Settings):
    """One of `[[guard.rules]]`. It fires when `metric op threshold` is true."""

    id: Annotated[str, Field(min_length=1, max_length=60)]
    """The rule's name in the ledger and the report."""
    metric: str
    """What it reads, such as `epsilon`, `replies` or `model_change`."""
    op: Literal["<", "<=", "==", "!=", ">=", ">"]
    """How the metric is compared with the threshold."""
    threshold: float
    """The number that the metric is compared with."""
    on: Literal["current", "next"] = "current"
    """With `next` it reads, before a round, the value that the round would lead to."""
    action: Action
    """What happens when it fires."""

    @field_validator("id")
    @classmethod
    def _id_is_one_line(cls, id: str) -> str:
        if not id.isprintable():
            raise ValueError("holds a line break or another control character. Remove it.")
        return id


class GuardSettings(Settings):
    """Limits and rules beyond those that every run has."""

    max_epsilon: Positive | None = None
    """Stops the run before the round that would take its epsilon past this, and keeps the model."""
    abort_after_skips: Count | None = None
    """Aborts the run when failing clients have cost this many rounds in a row their quorum. It is 3
    by default, or more where simulated dropouts would reach that by chance."""
    isolate_after: Count | None = None
    """A client is asked no more once it has sent this many bad messages, by default 2."""
    rules: list[GuardRule] | None = None
    """Further rules, each with `id`, `metric`, `op`, `threshold`, `action` and perhaps `on`."""

    @field_validator("rules", mode="before")
    @classmethod
    def _each_is_a_rule(cls, tables: Any) -> list[GuardRule] | None:
        if not isinstance(tables, list) or not all(isinstance(t, dict | GuardRule) for t in tables):
            raise InputError(
                f"guard.rules = {show(tables)} is not a list of tables. Start each rule with "
                "[[guard.rules]]."
            )
        rules = [
            table
            if isinstance(table, GuardRule)
            else validate(GuardRule, table, f"guard.rules.{place}")
            for place, table in enumerate(tables)
        ]
        return rules or None


@dataclass(frozen=True)
class Metric:
    # When its current value is read. A forecast is always read before the round.
    moments: tuple[Moment, ...]
    has_forecast: bool = False
    of_each_client: bool = False
    # It tells something about who was drawn or what they sent, without noise.
    shows_cohort: bool = False
    # It is computed from the round's result, and so covered by the round's charge.
    follows_result: bool = False


_RESULT = Metric(("after",), follows_result=True)
METRICS = {
    "round": Metric(("before",), has_forecast=True),
    "epsilon": Metric(("before", "after"), has_forecast=True),
    "participations": Metric(("before",), has_forecast=True, of_each_client=True),
    "drifted_settings": Metric(("before", "after")),
    "cohort": Metric(("before",), shows_cohort=True),
    "replies": Metric(("after",), shows_cohort=True),
    "bad_messages": Metric(("after",), of_each_client=True, shows_cohort=True),
    "without_quorum": Metric(("after",), shows_cohort=True),
    "skips_in_a_row": Metric(("before", "after"), shows_cohort=True),
    "non_finite_weights": Metric(("after",)),
    "model_norm": _RESULT,
    "model_change": _RESULT,
    "clip_norm": _RESULT,
}


def metric_named(name: str) -> Metric:
    return _RESULT if name.startswith(STRATEGY_PREFIX) else METRICS[name]


def cohort_is_secret(plan: PrivacyPlan) -> bool:
    """Where the server adds the noise, the claim is against those who see the models alone."""
    return plan.guarantee.trusts_server


def why_lacking(name: str, plan: PrivacyPlan) -> str | None:
    """Returns why a run has no value for one of `METRICS`, as a clause."""
    guarantee = plan.guarantee
    if name == "epsilon" and not guarantee.is_charged and not guarantee.sends_nothing:
        return 'privacy.mode = "none" has no epsilon'
    if name == "participations" and not guarantee.holds_against_server:
        return "they are counted only where clients add the noise"
    if name == "clip_norm" and plan.clip_norm is None:
        return "nothing is clipped"
    return None


def names_in(plan: PrivacyPlan, declared: Iterable[str]) -> list[str]:
    """Returns the metrics of a run whose strategy has declared some of its own."""
    own = [name for name in METRICS if not why_lacking(name, plan)]
    return [*own, *(STRATEGY_PREFIX + name for name in declared)]
