"""Walks a ledger's entries through the states of a run."""

from collections.abc import Iterable, Mapping
from typing import Any

from fedpriv.guard.states import FINAL, Event, IllegalEventError, Machine, State

_COMMANDS = (Event.SKIP, Event.STOP, Event.ABORT)
# A run can fail or be interrupted in any state, also during its attacks.
_BROKEN_OFF = ("failed", "interrupted")
_STATUSES = {State.FINALIZED: ("stopped",), State.ABORTED: ("aborted", "diverged")}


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
    elif machine.state is State.NEW:
        raise IllegalEventError("the run had not been admitted")
    elif kind == "final":
        _require_status(machine.state, body["status"])
    if round != machine.round:
        machine.lose_open_round()
    # A run without privacy has no charges, so its round may begin with the release.
    if kind in ("open", "charge", "release") and machine.state is not State.COLLECT:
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


def _require_status(state: State, status: str) -> None:
    if status not in (*_STATUSES.get(state, ("completed",)), *_BROKEN_OFF):
        ending = f"a rule had left it {state}" if state in FINAL else "no rule had ended the run"
        raise IllegalEventError(f'it says "{status}", and {ending}')
