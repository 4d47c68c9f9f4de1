"""Admits a run: it writes the built-in rules for its plan, and checks the user's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fedpriv.errors import InputError
from fedpriv.guard import metrics
from fedpriv.guard.forecast import Forecast
from fedpriv.guard.metrics import cohort_is_secret, metric_named
from fedpriv.guard.quorum import skips_to_abort
from fedpriv.guard.settings import OPERATORS, GuardSettings, Rule
from fedpriv.privacy.plan import PrivacyPlan
from fedpriv.privacy.samplers import Sampler
from fedpriv.settings.validation import did_you_mean, one_of, show

BUDGET, OVERSPENT, CLIENT_BUDGET = "budget", "overspent", "client-budget"
DRIFT, DIVERGENCE = "drift", "divergence"
BAD_MESSAGE, BAD_CLIENT = "bad-message", "bad-client"
SMALL_COHORT, QUORUM, NO_PROGRESS = "small-cohort", "quorum", "no-progress"
BUILT_IN = (
    *(BUDGET, OVERSPENT, CLIENT_BUDGET, DRIFT, DIVERGENCE),
    *(BAD_MESSAGE, BAD_CLIENT, SMALL_COHORT, QUORUM, NO_PROGRESS),
)
_USUAL_STRIKES = 2
_ON_CLIENTS = ("ISOLATE", "RETIRE")


@dataclass(frozen=True, kw_only=True)
class Rulebook:
    """The built-in rules come first, so that one of them is named where several end a run."""

    rules: tuple[Rule, ...]
    forecast: Forecast
    plan: PrivacyPlan

    def tables(self) -> list[dict[str, Any]]:
        return [rule.table() for rule in self.rules]

    @property
    def may_withhold_a_model(self) -> bool:
        """Tells whether a strategy can finish a round whose model is then skipped or stopped."""
        own = (rule for rule in self.rules if rule.id not in BUILT_IN)
        return self.plan.hides_updates or any(rule.action in ("SKIP", "STOP") for rule in own)

    def last_round(self) -> int:
        """Returns the round after which the rules end the run, if every round is charged."""
        ends = [rule for rule in self.rules if is_foreseeable_ending(rule)]
        for played in range(self.plan.protocol.rounds):
            if any(self._holds(rule, played + (rule.on == "next")) for rule in ends):
                return played
        return self.plan.protocol.rounds

    def _holds(self, rule: Rule, rounds: int) -> bool:
        if rule.metric == "round":
            return OPERATORS[rule.op](rounds, rule.threshold)
        return OPERATORS[rule.op](self.forecast.side(rounds, rule.threshold), 0)


def is_foreseeable_ending(rule: Rule) -> bool:
    return rule.action in ("STOP", "ABORT") and rule.metric in ("round", "epsilon")


def admit(
    settings: GuardSettings,
    plan: PrivacyPlan,
    sampler: Sampler,
    *,
    target: float | None,
    declared: Sequence[str] = (),
) -> Rulebook:
    """Raises InputError for a rule that this run cannot keep, or that would weaken its claim.

    `target` is privacy.epsilon, and `declared` names the strategy's own metrics.
    """
    if settings.max_epsilon and (reason := metrics.why_lacking("epsilon", plan)):
        raise InputError(f"guard.max_epsilon has nothing to limit: {reason}. Remove it.")
    own, taken = settings.rules or [], set(BUILT_IN)
    for rule in own:
        if rule.id in taken:
            holder = "a built-in rule, which stays" if rule.id in BUILT_IN else "two rules"
            raise InputError(f"guard.rules: {show(rule.id)} is the id of {holder}. Choose another.")
        taken.add(rule.id)
        if objection := _objection(rule, plan, declared):
            raise InputError(f"guard.rules: the rule {show(rule.id)} {objection}")
    rules = (*_built_in(settings, plan, sampler, target), *own)
    book = Rulebook(rules=rules, forecast=Forecast(plan, target), plan=plan)
    if settings.max_epsilon and book.forecast.side(1, settings.max_epsilon) > 0:
        raise InputError(
            f"guard.max_epsilon = {settings.max_epsilon} does not cover one round, which costs "
            f"epsilon {book.forecast.after(1):.4g}. Raise it, or add more noise."
        )
    if own and not book.last_round():
        raise InputError("guard.rules end the run before its first round. Loosen their thresholds.")
    return book


def _built_in(
    settings: GuardSettings, plan: PrivacyPlan, sampler: Sampler, target: float | None
) -> Iterator[Rule]:
    def rule(id: str, metric: str, op: Any, limit: float, action: Any, on: Any = "current") -> Rule:
        return Rule(id=id, metric=metric, op=op, threshold=limit, on=on, action=action)

    terms, is_secret = plan.terms, cohort_is_secret(plan)
    yield rule(DIVERGENCE, "non_finite_weights", ">", 0, "ABORT")
    yield rule(DRIFT, "drifted_settings", ">", 0, "ABORT")
    if terms.mode != "none" and (caps := list(filter(None, (settings.max_epsilon, target)))):
        yield rule(BUDGET, "epsilon", ">", min(caps), "STOP", "next")
        yield rule(OVERSPENT, "epsilon", ">", min(caps), "ABORT")
    if terms.max_participations is not None:
        yield rule(CLIENT_BUDGET, "participations", ">", terms.max_participations, "RETIRE", "next")
    yield rule(BAD_MESSAGE, "bad_messages", ">", 0, "WARN")
    if not _displaces(plan):
        strikes = settings.isolate_after or _USUAL_STRIKES
        yield rule(BAD_CLIENT, "bad_messages", ">=", strikes, "ISOLATE")
    elif settings.isolate_after:
        raise InputError(f"guard.isolate_after cannot be used: {_DISPLACES}")
    if terms.min_cohort:
        yield rule(SMALL_COHORT, "cohort", "<", terms.min_cohort, "SKIP")
    # A model that is withheld would show the public, without noise, that few had replied.
    yield rule(QUORUM, "without_quorum", ">", 0, "WARN" if is_secret else "SKIP")
    if not is_secret:
        skips = settings.abort_after_skips or skips_to_abort(plan, sampler)
        yield rule(NO_PROGRESS, "skips_in_a_row", ">=", skips, "ABORT")


_DISPLACES = (
    "in a secret cohort of fixed size, who is isolated would depend on whom a client displaced, "
    'which the credit for sampling does not cover. Remove it, or set sampling.name to "poisson".'
)


def _displaces(plan: PrivacyPlan) -> bool:
    """Strikes are state that is kept for each client, and fixed sampling amplifies none."""
    return (
        cohort_is_secret(plan) and plan.releases[0].sampling == "fixed" and plan.protocol.rate < 1
    )


def _objection(rule: Rule, plan: PrivacyPlan, declared: Sequence[str]) -> str | None:
    name, known = rule.metric, metrics.names_in(plan, declared)
    reads = f"reads {show(name)}"
    if name in metrics.PRIVATE_VALUES:
        return (
            f"{reads}, which comes from the data without noise, so no rule may act on it. Use "
            '"model_change", which follows from the released models.'
        )
    if name in metrics.METRICS and name not in known:
        return f"{reads}, which this run lacks: {metrics.why_lacking(name, plan)}. Remove the rule."
    if name not in known:
        return f"{reads}, which this run lacks. {did_you_mean(name, known)}Use {one_of(known)}."
    metric = metric_named(name)
    if rule.on == "next" and not metric.has_forecast:
        return f'{reads} on "next", but it has no forecast. Set on to "current".'
    if metric.of_each_client and rule.action not in (*_ON_CLIENTS, "WARN"):
        return (
            f"{reads}, which each client has. Set its action to {one_of((*_ON_CLIENTS, 'WARN'))}."
        )
    if rule.action in _ON_CLIENTS and not metric.of_each_client:
        return f"{reads}, which names no client to {rule.action}. Choose another action."
    return _harm_to_the_claim(rule, plan) if plan.terms.mode != "none" else None


def _harm_to_the_claim(rule: Rule, plan: PrivacyPlan) -> str | None:
    metric, reads = metric_named(rule.metric), f"reads {show(rule.metric)}"
    if cohort_is_secret(plan) and metric.shows_cohort and not metric.of_each_client:
        return (
            f"{reads}, which is private where the server adds the noise: the claim needs the "
            "cohort and its size to stay secret. Remove the rule."
        )
    if rule.action in _ON_CLIENTS and _displaces(plan):
        return f"cannot {rule.action}: {_DISPLACES}"
    if metric.follows_result and rule.action in ("STOP", "ABORT"):
        return (
            f"{reads}, so the run's length would depend on the data, and the epsilon of the rounds "
            'that were played would understate its cost. Set its action to "SKIP" or "WARN".'
        )
    if rule.action == "SKIP" and plan.protocol.correlation:
        return (
            "would skip rounds whose privacy.server_noise later rounds take back. Choose another "
            "action."
        )
    return None
