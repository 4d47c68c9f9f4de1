"""The guard: before and after each round it senses, predicts, acts, and enters that in the ledger.

It ticks with the rounds and not with the clock, so that a seeded run makes the same entries again.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, get_args

from fedpriv.guard import admission
from fedpriv.guard.admission import Rulebook, is_foreseeable_ending
from fedpriv.guard.memory import Ending, Memory
from fedpriv.guard.metrics import Moment, cohort_is_secret, metric_named
from fedpriv.guard.predicates import Alarm, Frame, Scene, alarms
from fedpriv.guard.settings import Action, Rule
from fedpriv.guard.states import FINAL, Event, Machine, State
from fedpriv.privacy.ledger import Ledger

_RANKS: dict[str, int] = {action: rank for rank, action in enumerate(get_args(Action))}
_ON_THE_RUN = ("ABORT", "STOP", "SKIP")
_QUORUM_RULES = (admission.SMALL_COHORT, admission.QUORUM)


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
        return self._machine.state is State.COLLECT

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
        return self._machine.state is State.ABORTED

    def allows(self, round: int) -> bool:
        """Ends the run if the round is past its last, or would cost more than it may spend."""
        self._machine.lose_open_round()
        if round > self.book.plan.protocol.rounds and self._machine.state not in FINAL:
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
        if self._machine.state is State.READY and self._machine.round < round:
            self._machine.take(Event.SEND, round)
        return fired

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
        return self._machine.state is State.MERGE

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

    def _read_at(self, moment: Moment) -> list[Rule]:
        return [
            rule
            for rule in self.book.rules
            if moment in (("before",) if rule.on == "next" else metric_named(rule.metric).moments)
        ]

    def _tick(
        self,
        rules: Sequence[Rule],
        round: int,
        frame: Frame,
        by_client: Mapping[str, Mapping[int, int]] | None = None,
        *,
        has_failures: bool = False,
        note: str = "",
    ) -> list[str]:
        scene = Scene(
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

    def _is_private(self, rule: Rule) -> bool:
        return self._is_secret and metric_named(rule.metric).shows_cohort
