"""Evaluates rules on what was sensed. It changes nothing."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from fedpriv.guard.forecast import Forecast
from fedpriv.guard.metrics import metric_named
from fedpriv.guard.settings import OPERATORS, Action, Rule
from fedpriv.privacy.ledger import Ledger

# A run's metrics at one moment. One that is costly is a function, and is called if a rule reads it.
Frame = Mapping[str, float | Callable[[], float]]


@dataclass(frozen=True, kw_only=True)
class Alarm:
    rule: Rule
    action: Action
    detail: str = ""
    clients: list[int] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Scene:
    round: int
    frame: Frame
    # For each metric that clients have, its value at the clients that are in question.
    by_client: Mapping[str, Mapping[int, int]]
    ledger: Ledger
    forecast: Forecast


def alarms(rules: Iterable[Rule], scene: Scene) -> Iterator[Alarm]:
    for rule in rules:
        try:
            if alarm := _alarm(rule, scene):
                yield alarm
        except Exception as error:
            # Its text could hold a private value. A rule that cannot be kept ends the run.
            detail = f"{rule.metric} could not be read ({type(error).__name__})"
            yield Alarm(rule=rule, action="ABORT", detail=detail)


def _alarm(rule: Rule, scene: Scene) -> Alarm | None:
    holds, step = OPERATORS[rule.op], rule.on == "next"
    if metric_named(rule.metric).of_each_client:
        counts = scene.by_client[rule.metric].items()
        clients = sorted(c for c, count in counts if holds(count + step, rule.threshold))
        return Alarm(rule=rule, action=rule.action, clients=clients) if clients else None
    if rule.metric == "epsilon":
        charges = scene.ledger.spending, scene.ledger.last_round, scene.round if step else None
        rounds = scene.forecast.planned_rounds(*charges)
        if rounds is not None and not holds(scene.forecast.side(rounds, rule.threshold), 0):
            return None
        value = scene.forecast.priced(*charges)
    elif rule.metric == "round":
        value = max(scene.round - 1 + step, 0)
    else:
        sensed = scene.frame[rule.metric]
        value = float(sensed() if callable(sensed) else sensed)
    if math.isnan(value):
        raise ValueError("No comparison with NaN is true, so the rule would never fire.")
    if not holds(value, rule.threshold):
        return None
    detail = f"{rule.metric} {'would have been' if step else 'was'} {value:.6g}"
    return Alarm(rule=rule, action=rule.action, detail=detail)
