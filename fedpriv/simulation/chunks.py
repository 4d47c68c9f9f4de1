"""The unit of work that a backend runs: some clients' messages, with those clients' state."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedpriv.engine import wire
from fedpriv.engine.client import Answers, BatchedClientApp
from fedpriv.engine.sums import PartialSum, SumSpec


@dataclass
class Chunk:
    messages: list[Message]
    contexts: list[Context]
    # How to sum the updates where they are made, if the server needs only that.
    spec: SumSpec | None = None


@dataclass
class ChunkResult:
    """Only `replies` or `partial_sum` is for the server. The rest is the simulator's own."""

    replies: list[Message]
    states: list[RecordDict]
    norms: list[float] = field(default_factory=list)
    failure: str | None = None
    partial_sum: PartialSum | None = None

    @property
    def carried_bytes(self) -> int:
        """The size of the numbers that a worker sends back."""
        summed = self.partial_sum.total.nbytes if self.partial_sum else 0
        return summed + sum(map(wire.payload_bytes, self.replies))


class Backend(Protocol):
    name: str

    def answer(self, app: ClientApp, chunks: Sequence[Chunk]) -> Iterator[ChunkResult]:
        """Yields each chunk's result, in the order given."""

    def close(self) -> None: ...


class LocalBackend:
    """Runs chunks in this process."""

    name = "local"

    def answer(self, app: ClientApp, chunks: Sequence[Chunk]) -> Iterator[ChunkResult]:
        return (answer_chunk(app, chunk) for chunk in chunks)

    def close(self) -> None:
        pass


def answer_chunk(app: ClientApp, chunk: Chunk) -> ChunkResult:
    failures: list[str] = []

    def guarded(answer: Callable[[], Answers], messages: list[Message]) -> Answers:
        try:
            return answer()
        except Exception:
            # An exception's text can hold private data, so the replies leave it out.
            failures.append(traceback.format_exc())
            reason = "The client raised an exception."
            return Answers([wire.error_reply(m, wire.CLIENT_RAISED, reason) for m in messages])

    if isinstance(app, BatchedClientApp):
        answers = guarded(
            partial(app.answer, chunk.messages, chunk.contexts, chunk.spec), chunk.messages
        )
    else:
        answers = Answers([])
        for message, context in zip(chunk.messages, chunk.contexts, strict=True):
            alone = guarded(partial(_answer_one, app, message, context), [message])
            answers.replies += alone.replies
    states = [context.state for context in chunk.contexts]
    failure = next(iter(failures), None)
    return ChunkResult(answers.replies, states, answers.norms, failure, answers.partial_sum)


def _answer_one(app: ClientApp, message: Message, context: Context) -> Answers:
    reply = app(wire.private_copy(message), context)
    if not isinstance(reply, Message):
        raise TypeError(f"The ClientApp returned a {type(reply).__name__}, not a Message.")
    return Answers([reply])
