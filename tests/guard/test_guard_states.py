"""The guard's states, and the walk over a ledger that `fedpriv verify` makes with them."""

import copy
import itertools

import pytest

from fedpriv.guard.guard import (
    FINAL,
    TRANSITIONS,
    Event,
    IllegalEventError,
    Machine,
    RunState,
    first_illegal,
)

WITHHOLDING = {Event.SKIP, Event.STOP, Event.ABORT}
ROUNDS = 3


def all_histories():
    """Tries every event, for every round, in every state that a run of three rounds can reach."""
    paths = [(Machine(), ())]
    while paths:
        machine, path = paths.pop()
        yield machine, path
        for event, round in itertools.product(Event, range(1, ROUNDS + 1)):
            moved = copy.copy(machine)
            try:
                moved.take(event, round)
            except IllegalEventError:
                continue
            assert len(path) < 3 * ROUNDS + 2, "a run can go on for ever"
            paths.append((moved, (*path, (event, round))))


def test_no_walk_releases_a_model_in_a_round_that_was_skipped_stopped_or_aborted():
    reached = set()
    for machine, path in all_histories():
        reached.add(machine.state)
        withheld = set()
        for event, round in path:
            assert not (event is Event.RELEASE and round in withheld), path
            if event in WITHHOLDING:
                withheld.add(round)
        events = [round for event, round in path if event is Event.RELEASE]
        assert events == sorted(set(events))
        assert all((Event.SEND, round) in path for round in events)
    assert reached == set(RunState)


@pytest.mark.parametrize("state", RunState)
def test_only_a_final_state_has_no_way_out_and_every_live_one_can_abort(state):
    ways = {event: TRANSITIONS[state, event] for event in Event if (state, event) in TRANSITIONS}
    assert (not ways) == (state in FINAL)
    assert (ways.get(Event.ABORT) is RunState.ABORTED) == (state not in (RunState.NEW, *FINAL))
    assert (Event.RELEASE in ways) == (state is RunState.MERGE)


def entries(text):
    """Reads words such as "charge:1", "SKIP:2" and "completed:2"."""
    admitted = {"rules": [{"id": action, "action": action} for action in ("SKIP", "STOP", "ABORT")]}
    yield {"type": "admit", "round": 0, "body": admitted}
    for word, _, round in (part.partition(":") for part in text.split()):
        entry = {"type": "final", "body": {"status": word}}
        if word.isupper():
            entry = {"type": "command", "body": {"rule": word, "action": word}}
        elif word in ("admit", "open", "charge", "release", "forget"):
            entry = {"type": word, "body": {}}
        yield entry | {"round": int(round)}


@pytest.mark.parametrize(
    "text",
    [
        "release:1 release:2 completed:2",
        "charge:0 release:0 charge:1 SKIP:1 SKIP:2 charge:3 release:3 STOP:4 stopped:3",
        "charge:1 charge:2 release:2 completed:2",
        "open:1 release:1 open:2 ABORT:2 diverged:2",
        "charge:1 interrupted:0",
        "charge:1 release:1 STOP:2 failed:1",
        "forget:0 completed:0",
    ],
)
def test_a_history_that_a_run_can_make_is_legal(text):
    assert first_illegal(entries(text)) is None


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("charge:1 SKIP:1 release:1", 4),
        ("SKIP:1 charge:1", 3),
        ("charge:1 release:1 SKIP:1", 4),
        ("STOP:1 charge:1", 3),
        ("charge:1 ABORT:1 release:1", 4),
        ("release:1 release:1", 3),
        ("release:2 release:1", 3),
        ("charge:1 charge:2 release:1", 4),
        ("charge:1 ABORT:1 completed:1", 4),
        ("release:1 stopped:1", 3),
        ("release:1 ISOLATE:1", 3),
        ("admit:0", 2),
    ],
)
def test_any_other_history_is_named_by_its_first_wrong_line(text, line):
    assert first_illegal(entries(text)).startswith(f"Line {line} ")


def test_no_run_diverges_without_a_command():
    assert "no rule had ended" in first_illegal(entries("charge:1 diverged:1"))
