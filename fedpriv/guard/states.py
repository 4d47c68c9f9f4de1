"""The states of a run, and the only ways between them."""

from enum import StrEnum


class State(StrEnum):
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


FINAL = (State.FINALIZED, State.ABORTED)
_LIVE = (State.READY, State.COLLECT, State.MERGE)

TRANSITIONS: dict[tuple[State, Event], State] = {
    (State.NEW, Event.ADMIT): State.READY,
    (State.READY, Event.SEND): State.COLLECT,
    (State.COLLECT, Event.REPLIES): State.MERGE,
    (State.COLLECT, Event.LOSE): State.READY,
    (State.MERGE, Event.RELEASE): State.READY,
    (State.READY, Event.FINISH): State.FINALIZED,
    **{(state, Event.SKIP): State.READY for state in _LIVE},
    **{(state, Event.STOP): State.FINALIZED for state in _LIVE},
    **{(state, Event.ABORT): State.ABORTED for state in _LIVE},
}


class IllegalEventError(Exception):
    """The message says why, as a clause."""


class Machine:
    """A round is begun once and in order, so the rounds that are left bound a run's length."""

    def __init__(self) -> None:
        self.state = State.NEW
        # The newest round that was sent or skipped.
        self.round = -1

    def take(self, event: Event, round: int) -> None:
        after = TRANSITIONS.get((self.state, event))
        if after is None:
            raise IllegalEventError(f'a run that is {self.state} allows no "{event}"')
        if self.state is State.READY and event in (Event.SEND, Event.SKIP):
            if round <= self.round:
                raise IllegalEventError(f"round {self.round} was over already")
            self.round = round
        elif self.state in (State.COLLECT, State.MERGE) and round != self.round:
            raise IllegalEventError(f"round {self.round} was under way")
        self.state = after

    def lose_open_round(self) -> None:
        if self.state is State.COLLECT:
            self.take(Event.LOSE, self.round)
