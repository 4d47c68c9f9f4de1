"""What a run's rules can read, when, and what they may do about it without harm to its claim."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from fedpriv.privacy.plan import PrivacyPlan

Moment = Literal["before", "after"]

STRATEGY_PREFIX = "strategy."
# Functions of the clients' data that get no noise. No run offers them.
PRIVATE_VALUES = ("accuracy", "loss", "mse", "rmse", "rows", "update_norm", "clipped_share")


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
    return plan.terms.mode != "none" and not plan.terms.holds_against_server


def why_lacking(name: str, plan: PrivacyPlan) -> str | None:
    """Returns why a run has no value for one of `METRICS`, as a clause."""
    terms = plan.terms
    if name == "epsilon" and terms.mode == "none" and not terms.sends_nothing:
        return 'privacy.mode = "none" has no epsilon'
    if name == "participations" and not terms.holds_against_server:
        return "they are counted only where clients add the noise"
    if name == "clip_norm" and plan.clip_norm is None:
        return "nothing is clipped"
    return None


def names_in(plan: PrivacyPlan, declared: Iterable[str]) -> list[str]:
    """Returns the metrics of a run whose strategy has declared some of its own."""
    own = [name for name in METRICS if not why_lacking(name, plan)]
    return [*own, *(STRATEGY_PREFIX + name for name in declared)]
