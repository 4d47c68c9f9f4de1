"""The guard: the states of a run, and the rules that it applies before and after each round.

It ticks with the rounds and not with the clock, so that a seeded run makes the same entries again.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from typing import Any, get_args

import numpy as np

from fedpriv.arrays import State
from fedpriv.guard import admission
from fedpriv.guard.admission import Forecast, Rulebook, is_foreseeable_ending
from fedpriv.guard.rules import OPERATORS, Action, GuardRule, Moment, cohort_is_secret, metric_named
from fedpriv.ledger.entries import Ledger
from fedpriv.privacy.clipping import Randomizer
from fedpriv.privacy.plan import PrivacyPlan
from fedpriv.privacy.samplers import Sampler

# A run can fail or be interrupted in any state, also during its attacks.
_BROKEN_OFF = ("failed", "interrupted")

FORMAT = 1
_ROLLS = ("isolated", "retired")

# A run's metrics at one moment. One that is costly is a function, and is called if a rule reads it.
Frame = Mapping[str, float | Callable[[], float]]

_RANKS: dict[str, int] = {action: rank for rank, action in enumerate(get_args(Action))}
_ON_THE_RUN = ("ABORT", "STOP", "SKIP")
_QUORUM_RULES = (admission.SMALL_COHORT, admission.QUORUM)


class RunState(StrEnum):
    NEW = "new"
    READY = "between rounds"
    COLLECT = "collecting replies"
    MERGE = "merging replies"
    FINALIZED = "finished"
    ABORTED = "aborted"


class Event(StrEnum):
    ADMIT = "admit"
    SEND = "send"
    REPLIES = "replies"
    RELEASE = "release"
    # A kill or an exception cut the round short. It stays charged.
    LOSE = "lose"
    FINISH = "finish"
    SKIP = "SKIP"
    STOP = "STOP"
    ABORT = "ABORT"


FINAL = (RunState.FINALIZED, RunState.ABORTED)
_LIVE = (RunState.READY, RunState.COLLECT, RunState.MERGE)

TRANSITIONS: dict[tuple[RunState, Event], RunState] = {
    (RunState.NEW, Event.ADMIT): RunState.READY,
    (RunState.READY, Event.SEND): RunState.COLLECT,
    (RunState.COLLECT, Event.REPLIES): RunState.MERGE,
    (RunState.COLLECT, Event.LOSE): RunState.READY,
    (RunState.MERGE, Event.RELEASE): RunState.READY,
    (RunState.READY, Event.FINISH): RunState.FINALIZED,
    **{(state, Event.SKIP): RunState.READY for state in _LIVE},
    **{(state, Event.STOP): RunState.FINALIZED for state in _LIVE},
    **{(state, Event.ABORT): RunState.ABORTED for state in _LIVE},
}


class IllegalEventError(Exception):
    """The message says why, as a clause."""


class Machine:
    """A round is begun once and in order, so the rounds that are left bound a run's length."""

    def __init__(self) -> None:
        self.state = RunState.NEW
        # The newest round that was sent or skipped.
        self.round = -1

    def take(self, event: Event, round: int) -> None:
        after = TRANSITIONS.get((self.state, event))
        if after is None:
            raise IllegalEventError(f'a run that is {self.state} allows no "{event}"')
        if self.state is RunState.READY and event in (Event.SEND, Event.SKIP):
            if round <= self.round:
                raise IllegalEventError(f"round {self.round} was over already")
            self.round = round
        elif self.state in (RunState.COLLECT, RunState.MERGE) and round != self.round:
            raise IllegalEventError(f"round {self.round} was under way")
        self.state = after

    def lose_open_round(self) -> None:
        if self.state is RunState.COLLECT:
            self.take(Event.LOSE, self.round)


_COMMANDS = (Event.SKIP, Event.STOP, Event.ABORT)
_STATUSES = {RunState.FINALIZED: ("stopped",), RunState.ABORTED: ("aborted", "diverged")}


def first_illegal(entries: Iterable[Mapping[str, Any]]) -> str | None:
    """Returns a sentence about the first entry that no guarded run could have made."""
    machine, rules = Machine(), dict[str, str]()
    for line, entry in enumerate(entries, start=1):
        try:
            _walk(machine, entry["type"], entry["round"], entry["body"], rules)
        except IllegalEventError as reason:
            return (
                f"Line {line} has a {entry['type']} entry for round {entry['round']}, but {reason}."
            )
        if entry["type"] == "admit":
            rules = {rule["id"]: rule["action"] for rule in entry["body"]["rules"]}
    return None


def _walk(
    machine: Machine, kind: str, round: int, body: Mapping[str, Any], rules: dict[str, str]
) -> None:
    if kind == "admit":
        machine.take(Event.ADMIT, round)
    elif machine.state is RunState.NEW:
        raise IllegalEventError("the run had not been admitted")
    elif kind == "final":
        _require_status(machine.state, body["status"])
    if round != machine.round:
        machine.lose_open_round()
    # A run without privacy has no charges, so its round may begin with the release.
    if kind in ("open", "charge", "release") and machine.state is not RunState.COLLECT:
        machine.take(Event.SEND, round)
    if kind == "release":
        machine.take(Event.REPLIES, round)
        machine.take(Event.RELEASE, round)
    elif kind == "command":
        # A rule that cannot be evaluated aborts, whatever its own action.
        if body.get("rule") not in rules or body["action"] not in (rules[body["rule"]], "ABORT"):
            raise IllegalEventError("the run was admitted with no such rule")
        if body["action"] in _COMMANDS:
            machine.take(Event(body["action"]), round)


def _require_status(state: RunState, status: str) -> None:
    if status not in (*_STATUSES.get(state, ("completed",)), *_BROKEN_OFF):
        ending = f"a rule had left it {state}" if state in FINAL else "no rule had ended the run"
        raise IllegalEventError(f'it says "{status}", and {ending}')


@dataclass(frozen=True, kw_only=True)
class Ending:
    rule: str
    action: str
    round: int
    # What the rule saw, or why it could not be evaluated.
    detail: str


@dataclass
class Memory:
    """It names only clients that a rule has met, so it does not grow with the population."""

    strikes: dict[int, int] = field(default_factory=dict)
    isolated: set[int] = field(default_factory=set)
    retired: set[int] = field(default_factory=set)
    skips_in_a_row: int = 0
    # For each rule that has fired: its action, its first round, and in how many it did.
    fired: dict[str, dict[str, Any]] = field(default_factory=dict)
    ending: Ending | None = None

    def note(self, rule: str, action: str, round: int) -> None:
        first = {"action": action, "first_round": round, "last_round": None, "rounds": 0}
        record = self.fired.setdefault(rule, first)
        record["rounds"] += record["last_round"] != round
        record["last_round"] = round

    def as_state(self) -> State:
        """Returns nothing for a guard that has had nothing to do."""
        if self == Memory():
            return {}
        notes = {
            "format": FORMAT,
            "strikes": sorted(self.strikes.items()),
            "skips_in_a_row": self.skips_in_a_row,
            "fired": self.fired,
            "ending": self.ending and asdict(self.ending),
        }
        rolls = {name: np.array(sorted(getattr(self, name)), dtype=np.int64) for name in _ROLLS}
        return rolls | {"notes": np.frombuffer(json.dumps(notes).encode(), dtype=np.uint8)}

    @classmethod
    def of(cls, state: State) -> "Memory":
        if not state:
            return cls()
        notes = json.loads(state["notes"].tobytes())
        isolated, retired = (set(state[name].tolist()) for name in _ROLLS)
        return cls(
            strikes=dict(notes["strikes"]),
            isolated=isolated,
            retired=retired,
            skips_in_a_row=notes["skips_in_a_row"],
            fired=notes["fired"],
            ending=notes["ending"] and Ending(**notes["ending"]),
        )


@dataclass(frozen=True, kw_only=True)
class Alarm:
    rule: GuardRule
    action: Action
    detail: str = ""
    clients: list[int] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Observation:
    round: int
    frame: Frame
    # For each metric that clients have, its value at the clients that are in question.
    by_client: Mapping[str, Mapping[int, int]]
    ledger: Ledger
    forecast: Forecast


def alarms(rules: Iterable[GuardRule], scene: Observation) -> Iterator[Alarm]:
    for rule in rules:
        try:
            if alarm := _alarm(rule, scene):
                yield alarm
        except Exception as error:
            # Its text could hold a private value. A rule that cannot be kept ends the run.
            detail = f"{rule.metric} could not be read ({type(error).__name__})"
            yield Alarm(rule=rule, action="ABORT", detail=detail)


def _alarm(rule: GuardRule, scene: Observation) -> Alarm | None:
    holds, step = OPERATORS[rule.op], rule.on == "next"
    if rule.metric in scene.by_client:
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


class Drift:
    """Plugins hold the very objects that the server acts on, so it compares their values."""

    def __init__(self, plan: PrivacyPlan, sampler: Sampler, randomizer: Randomizer) -> None:
        self._parts = plan, sampler, randomizer
        self._sampler = sampler
        self._admitted = _settings(*self._parts, plan.clip_norm)
        # A setting that was put back in time has still been used.
        self._seen: set[str] = set()

    @property
    def names(self) -> str:
        return ", ".join(sorted(self._seen))

    def look(self, clip_norm: float | None) -> int:
        """Returns how many settings have drifted so far. `clip_norm` is the one in force."""
        now = _settings(*self._parts, clip_norm)
        self._seen.update(name for name, value in now.items() if value != self._admitted[name])
        return len(self._seen)

    def look_at_draw(self, population: int, drawn: int) -> None:
        """Only a sampler that promises a size is held to one, so this tells nothing of a secret."""
        is_sized = self._sampler.scheme in ("all", "fixed")
        if is_sized and drawn != round(self._sampler.inclusion_rate(population) * population):
            self._seen.add("sampling")


def _settings(
    plan: PrivacyPlan, sampler: Sampler, randomizer: Randomizer, clip_norm: float | None
) -> dict[str, Any]:
    count_std = plan.adaptive and plan.adaptive.count_std
    stages = [
        (s.noise_multiplier, s.noise_by_size, s.correlated_multiplier) for s in plan.stages.values()
    ]
    return {
        "noise": (stages, count_std),
        "randomizer": (randomizer.law, vars(randomizer).copy()),
        # An adaptive clip norm moves by a noisy count, which is charged.
        "clip_norm": (
            [stage.clip_norm for stage in plan.stages.values()],
            clip_norm is None if plan.adaptive else clip_norm,
        ),
        "sampling": (
            sampler.scheme,
            vars(sampler).copy(),
            plan.facts.rate,
            plan.facts.population,
        ),
    }


class Guard:
    def __init__(self, book: Rulebook, ledger: Ledger) -> None:
        self.book = book
        self.memory = Memory()
        self._ledger = ledger
        self._is_secret = cohort_is_secret(book.plan)
        self._machine = Machine()
        self._machine.take(Event.ADMIT, 0)
        self._struck: set[int] = set()
        # Whether the newest round's model was let out.
        self.has_released = False
        before = self._read_at("before")
        self._endings = list(filter(is_foreseeable_ending, before))
        self._on_draws = [rule for rule in before if metric_named(rule.metric).of_each_client]
        self._before = [rule for rule in before if rule not in (*self._endings, *self._on_draws)]
        self._after = self._read_at("after")

    @property
    def is_collecting(self) -> bool:
        return self._machine.state is RunState.COLLECT

    @property
    def status(self) -> str:
        """The status of a run that has no rounds left to play."""
        if (ending := self.memory.ending) is None:
            return "completed"
        if ending.action == "STOP":
            return "stopped"
        return "diverged" if ending.rule == admission.DIVERGENCE else "aborted"

    @property
    def is_aborted(self) -> bool:
        return self._machine.state is RunState.ABORTED

    def allows(self, round: int) -> bool:
        """Ends the run if the round is past its last, or would cost more than it may spend."""
        self._machine.lose_open_round()
        if round > self.book.plan.facts.rounds and self._machine.state not in FINAL:
            self._machine.take(Event.FINISH, round)
        if self._machine.state not in FINAL:
            self._tick(self._endings, round, {})
        return self._machine.state not in FINAL

    def without_retired(self, round: int, drawn: Sequence[int]) -> list[int]:
        """Retires those who have spent their own budget. Clients enforce that limit as well."""
        retired, taken = self.memory.retired, self._ledger.spending.participations
        if self._on_draws:
            counts = {client: taken[client] for client in drawn if client not in retired}
            self._tick(self._on_draws, round, {}, {"participations": counts})
        return [client for client in drawn if client not in retired]

    def before(self, round: int, frame: Frame, *, has_failures: bool, note: str = "") -> list[str]:
        """Returns the rules that fired. The round may be sent if the guard `is_collecting` then.

        `has_failures` tells whether a client that was drawn is missing through its own fault.
        """
        self._struck, self.has_released = set(), False
        fired = self._tick(self._before, round, frame, has_failures=has_failures, note=note)
        if self._machine.state is RunState.READY and self._machine.round < round:
            self._machine.take(Event.SEND, round)
        return fired

    def reopen(self, round: int) -> None:
        """Takes up a round that it had allowed before the run stopped."""
        self._machine.take(Event.SEND, round)

    def strike(self, clients: Iterable[int]) -> None:
        """Notes a bad message from each of them, which has been dropped."""
        for client in clients:
            self.memory.strikes[client] = self.memory.strikes.get(client, 0) + 1
            self._struck.add(client)

    def after(self, round: int, frame: Frame, *, has_failures: bool, note: str = "") -> bool:
        """Tells whether the round's model may be released."""
        self._machine.take(Event.REPLIES, round)
        rules = self._after
        if frame["without_quorum"] or frame["non_finite_weights"]:
            rules = [rule for rule in rules if not metric_named(rule.metric).follows_result]
        strikes = {"bad_messages": {c: self.memory.strikes[c] for c in self._struck}}
        self._tick(rules, round, frame, strikes, has_failures=has_failures, note=note)
        return self._machine.state is RunState.MERGE

    def release(self, round: int, weights_sha256: str) -> None:
        """The only way for a model into the ledger. It raises unless `after` allowed it."""
        self._machine.take(Event.RELEASE, round)
        self.memory.skips_in_a_row, self.has_released = 0, True
        self._ledger.release(round, weights_sha256)

    def restore(self, memory: Memory) -> None:
        self.memory = memory
        if memory.ending:
            self._machine.take(Event(memory.ending.action), memory.ending.round)

    def catch_up(self, after: int) -> int:
        """Obeys the commands that a killed run gave past its checkpoint, in the round `after`.

        Returns the last round that they skipped or cut short, which must not be played again.
        """
        last = -1
        for entry in self._ledger.guard_entries:
            round, body = entry["round"], entry["body"]
            if entry["type"] == "command" and round > after and not self.memory.ending:
                self.memory.note(body["rule"], body["action"], round)
                if body["action"] == "SKIP":
                    last = round
                else:
                    self._obey(round, body["rule"], body["action"], body)
        return last

    def describe(self) -> dict[str, Any]:
        """Returns the summary's `guard`."""
        memory = self.memory
        private = {rule.id for rule in self.book.rules if self._is_private(rule)}
        names = {"isolated": sorted(memory.isolated), "retired": len(memory.retired)}
        return {
            "rules": [rule.table() for rule in self.book.rules],
            "fired": [{"rule": rule, **record} for rule, record in memory.fired.items()],
            "ending": memory.ending and asdict(memory.ending),
            "fired_on_private_data": not private.isdisjoint(memory.fired),
            **({"not_private": names} if self._is_secret else names),
        }

    def _read_at(self, moment: Moment) -> list[GuardRule]:
        return [
            rule
            for rule in self.book.rules
            if moment in (("before",) if rule.on == "next" else metric_named(rule.metric).moments)
        ]

    def _tick(
        self,
        rules: Sequence[GuardRule],
        round: int,
        frame: Frame,
        by_client: Mapping[str, Mapping[int, int]] | None = None,
        *,
        has_failures: bool = False,
        note: str = "",
    ) -> list[str]:
        scene = Observation(
            round=round,
            frame=frame,
            by_client=by_client or {},
            ledger=self._ledger,
            forecast=self.book.forecast,
        )
        on_skips = [rule for rule in rules if rule.metric == "skips_in_a_row"]
        raised = list(alarms((rule for rule in rules if rule.metric != "skips_in_a_row"), scene))
        # A draw that is too small by chance is nobody's failure.
        if has_failures and any(alarm.rule.id in _QUORUM_RULES for alarm in raised):
            self.memory.skips_in_a_row += 1
            skips = {"skips_in_a_row": self.memory.skips_in_a_row}
            raised += alarms(on_skips, replace(scene, frame=skips))
        for place, alarm in enumerate(sorted(raised, key=lambda alarm: _RANKS[alarm.action])):
            self._act(round, alarm, note, decides=not place)
        return [alarm.rule.id for alarm in raised]

    def _act(self, round: int, alarm: Alarm, note: str, *, decides: bool) -> None:
        rule, action = alarm.rule, alarm.action
        evidence: dict[str, Any] = {"clients": alarm.clients}
        if not alarm.clients:
            named = f" ({note})" if note and rule.metric == "drifted_settings" else ""
            evidence = {"detail": alarm.detail + named}
        # Whoever learns who was drawn, or how many, gets no protection from sampling.
        shown = {"private": True} if self._is_private(rule) else evidence
        self.memory.note(rule.id, action, round)
        self._ledger.alert(round, {"rule": rule.id, **shown})
        is_overruled = not decides if action in _ON_THE_RUN else bool(self.memory.ending)
        if action != "WARN" and not is_overruled:
            command = self._ledger.command(round, {"rule": rule.id, "action": action, **shown})
            self._obey(round, rule.id, action, evidence)
            self._ledger.ack(round, command)

    def _obey(self, round: int, rule: str, action: str, evidence: Mapping[str, Any]) -> None:
        if action in _ON_THE_RUN:
            self._machine.take(Event(action), round)
        if action in ("ABORT", "STOP"):
            detail = evidence.get("detail", "")
            self.memory.ending = Ending(rule=rule, action=action, round=round, detail=detail)
        elif action != "SKIP":
            roll = self.memory.isolated if action == "ISOLATE" else self.memory.retired
            roll.update(evidence.get("clients", ()))

    def _is_private(self, rule: GuardRule) -> bool:
        return self._is_secret and metric_named(rule.metric).shows_cohort
