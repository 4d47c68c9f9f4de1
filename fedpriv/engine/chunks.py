"""The unit of work that a backend runs: some clients' messages, with those clients' state."""

import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedpriv.engine import flower
from fedpriv.engine.client_app import Answers, BatchedClientApp


@dataclass
class Chunk:
    messages: list[Message]
    contexts: list[Context]


@dataclass
class ChunkResult:
    """Only `replies` is for the server. The rest is the simulator's own."""

    replies: list[Message]
    states: list[RecordDict]
    norms: list[float] = field(default_factory=list)
    failure: str | None = None


class Backend(Protocol):
    name: str

    def answer(self, app: ClientApp, chunks: list[Chunk]) -> Iterator[ChunkResult]:
        """Yields each chunk's result, in the order given."""

    def close(self) -> None: ...


class LocalBackend:
    """Runs chunks in this process."""

    name = "local"

    def answer(self, app: ClientApp, chunks: list[Chunk]) -> Iterator[ChunkResult]:
        return (answer_chunk(app, chunk) for chunk in chunks)

    def close(self) -> None:
        pass


def answer_chunk(app: ClientApp, chunk: Chunk) -> ChunkResult:
    failure = None
    try:
        if isinstance(app, BatchedClientApp):
            answers = app.answer(chunk.messages, chunk.contexts)
        else:
            pairs = zip(map(flower.private_copy, chunk.messages), chunk.contexts, strict=True)
            answers = Answers([app(message, context) for message, context in pairs])
    except Exception:
        # An exception's text can hold private data, so the replies leave it out.
        failure = traceback.format_exc()
        reason = "The client raised an exception."
        answers = Answers(
            [flower.error_reply(asked, flower.CLIENT_RAISED, reason) for asked in chunk.messages]
        )
    states = [context.state for context in chunk.contexts]
    return ChunkResult(answers.replies, states, answers.norms, failure)
