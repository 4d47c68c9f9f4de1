"""The `[guard]` table. A rule is data, and no part of it is ever run as code."""

import operator
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from fedpriv.errors import InputError
from fedpriv.settings.base import Count, Positive, Settings
from fedpriv.settings.validation import show, validate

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


class Rule(Settings):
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
    rules: list[Rule] | None = None
    """Further rules, each with `id`, `metric`, `op`, `threshold`, `action` and perhaps `on`."""

    @field_validator("rules", mode="before")
    @classmethod
    def _each_is_a_rule(cls, tables: Any) -> list[Rule] | None:
        if not isinstance(tables, list) or not all(isinstance(t, dict | Rule) for t in tables):
            raise InputError(
                f"guard.rules = {show(tables)} is not a list of tables. Start each rule with "
                "[[guard.rules]]."
            )
        rules = [
            table if isinstance(table, Rule) else validate(Rule, table, f"guard.rules.{place}")
            for place, table in enumerate(tables)
        ]
        return rules or None
