"""What the server notices in a round, gathered for the guard."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from flwr.app import Message

from fedpriv.engine import wire
from fedpriv.guard.guard import Drift, Frame, Guard


class Sensor:
    """Serves one round. `due` counts those who were drawn and have budget left."""

    def __init__(
        self, guard: Guard, drift: Drift, clip_norm: Callable[[], float | None], due: int = 0
    ) -> None:
        self._guard = guard
        self._drift = drift
        self._clip_norm = clip_norm
        self._due = due
        # The sound updates of each exchange.
        self._arrivals: list[int] = []
        self.lacks_quorum = False

    def before(self, round: int, cohort: int) -> list[str]:
        """Returns the rules that fired."""
        frame = {"cohort": cohort, "drifted_settings": self._drift.look(self._clip_norm())}
        failed = cohort < self._due
        return self._guard.before(round, frame, has_failures=failed, note=self._drift.names)

    def exchange_begins(self) -> None:
        self._arrivals.append(0)
        self._drift.look(self._clip_norm())

    def arrived(self, updates: int) -> None:
        self._arrivals[-1] += updates

    def reject(self, clients: Iterable[int]) -> None:
        """Notes clients whose update had arrived, and was dropped as malformed."""
        senders = list(clients)
        self._guard.strike(senders)
        self._arrivals[-1] -= len(senders)

    @contextmanager
    def reading(self, answer: Message) -> Iterator[None]:
        """Drops an answer to one of a protocol's questions, if it turns out to be malformed."""
        try:
            yield
        except wire.MalformedError:
            self._guard.strike([wire.sender_of(answer)])

    def after(self, round: int, result: Frame) -> bool:
        """Tells whether the guard lets out the model that `result` describes."""
        replies, clip_norm = min(self._arrivals, default=0), self._clip_norm()
        frame = {
            **result,
            "replies": replies,
            "without_quorum": self.lacks_quorum,
            "drifted_settings": self._drift.look(clip_norm),
            "clip_norm": clip_norm or 0,
        }
        # A secure sum can also be lost to clients that fall silent after their upload.
        failed = replies < self._due or bool(self._guard.book.plan.secure_sum)
        return self._guard.after(round, frame, has_failures=failed, note=self._drift.names)
