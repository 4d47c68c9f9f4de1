"""The simulated transport: it hosts the clients and their state, and runs them in chunks."""

import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedpriv.engine import wire
from fedpriv.engine.aggregator import PartialSum, SumSpec
from fedpriv.engine.client import Answers, BatchedClientApp
from fedpriv.engine.state import StateStore, by_hosted_client
from fedpriv.engine.transport import Transport
from fedpriv.privacy.samplers import Sampler
from fedpriv.randomness import Randomness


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
    """Runs chunks one after another, in the caller's thread."""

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


_CHANCE_AT_EACH_QUERY = 1 / 3


@dataclass(frozen=True)
class Dropouts:
    """Who fails depends on the seed, the client and the round: not on the protocol or the data."""

    rate: float
    randomness: Randomness
    straggler_rate: float = 0.0

    @classmethod
    def of(cls, sampler: Sampler, randomness: Randomness) -> "Dropouts":
        return cls(sampler.dropout_rate or 0.0, randomness, sampler.straggler_rate or 0.0)

    def silences(self, message: Message) -> bool:
        """A client that drops out may answer a protocol's first steps, but never uploads."""
        return self._happens("dropout", self.rate, message) and (
            not wire.is_query(message)
            or self._happens(f"dropout at {wire.phase_of(message)}", _CHANCE_AT_EACH_QUERY, message)
        )

    def delays(self, message: Message) -> bool:
        """A straggler answers a protocol's small steps in time, and its training takes too long."""
        return not wire.is_query(message) and self._happens("late", self.straggler_rate, message)

    def _happens(self, event: str, chance: float, message: Message) -> bool:
        round = wire.config_of(message).get(wire.ROUND)
        if not (chance and isinstance(round, int)):
            return False
        client = wire.client_of(message.metadata.dst_node_id)
        return self.randomness.public(event, client=client, round=round).uniform(1)[0] <= chance


class SimulatedTransport(Transport):
    """Runs any ClientApp one message at a time, and ours in chunks."""

    def __init__(
        self,
        app: ClientApp,
        clients: int,
        backend: Backend,
        *,
        helper: ClientApp | None = None,
        dropouts: Dropouts | None = None,
        state_megabytes: float | None = None,
    ) -> None:
        """`helper` runs on one more node, after the clients'."""
        super().__init__()
        self.states = StateStore(state_megabytes)
        self._app = app
        self.sums_in_chunks = False
        if isinstance(app, BatchedClientApp):
            self.app, self.clients_per_node = app, app.clients_per_node
            # A late or encoded update must be a message of its own.
            self.sums_in_chunks = not (dropouts or app.policy.encoder)
        self._hosts = self.clients_per_node > 1
        self._clients = clients
        self._helper = helper
        self._dropouts = dropouts
        self._backend = backend

    def get_node_ids(self) -> Iterable[int]:
        return range(wire.node_of(0), wire.node_of(self._clients + bool(self._helper)))

    def exchange(self, messages: list[Message]) -> list[Message]:
        return in_order(self.deliver(messages))

    def deliver(
        self, messages: list[Message], spec: SumSpec | None = None
    ) -> Iterator[list[Message] | PartialSum]:
        """Yields replies as they are made, so that a sum never needs all of them in memory."""
        helper_node = wire.node_of(self._clients) if self._helper else None
        for message in (m for m in messages if m.metadata.dst_node_id == helper_node):
            yield self._helpers_reply(message)
        groups = self._groups([m for m in messages if self._reaches_client(m, helper_node)])
        if not groups:
            return
        make = partial(self._chunk, spec=spec if self.sums_in_chunks else None)
        results = self._backend.answer(self._app, _Chunks(groups, make))
        for group, result in zip(groups, results, strict=True):
            for message, state in zip(group, result.states, strict=True):
                self._keep(message.metadata.dst_node_id, state)
                # Clients that share a node here would each download the model.
                receivers = len(wire.hosted_in(message)) or 1
                self.traffic.bytes_down += receivers * wire.payload_bytes(message)
            self.traffic.bytes_up += sum(map(wire.payload_bytes, result.replies))
            self.traffic.client_updates += sum(map(wire.update_count, result.replies))
            self.update_norms += result.norms
            if result.failure:
                clients = [wire.client_of(asked.metadata.dst_node_id) for asked in group]
                self.failures.append(f"Training clients {clients} raised:\n{result.failure}")
            if summed := result.partial_sum:
                # Each would have sent its own update, in float32.
                senders = len(summed.added) + len(summed.rejected)
                self.traffic.client_updates += senders
                self.traffic.bytes_up += senders * 4 * summed.total.size
                yield summed
                continue
            late = self._late_nodes(group)
            for reply in result.replies:
                if reply.metadata.src_node_id in late:
                    self.traffic.late_updates += wire.update_count(reply)
            yield [reply for reply in result.replies if reply.metadata.src_node_id not in late]

    def _late_nodes(self, messages: list[Message]) -> set[int]:
        late = filter(self._dropouts.delays, messages) if self._dropouts else ()
        return {message.metadata.dst_node_id for message in late}

    def _reaches_client(self, message: Message, helper_node: int | None) -> bool:
        if message.metadata.dst_node_id == helper_node:
            return False
        is_silent = bool(self._dropouts and self._dropouts.silences(message))
        self.traffic.dropouts += is_silent
        return not is_silent

    def _helpers_reply(self, message: Message) -> list[Message]:
        assert self._helper is not None
        result = answer_chunk(self._helper, self._chunk([message]))
        self._keep(message.metadata.dst_node_id, result.states[0])
        # Like the clients' public keys it is not counted: a resumed run asks for it again.
        if wire.phase_of(message) != wire.HELPER_KEY:
            self.traffic.bytes_between_servers += sum(
                map(wire.payload_bytes, [message, *result.replies])
            )
        if result.failure:
            self.failures.append(f"The second server raised:\n{result.failure}")
        return result.replies

    def _groups(self, messages: list[Message]) -> list[list[Message]]:
        by_client = {wire.client_of(asked.metadata.dst_node_id): asked for asked in messages}
        if len(by_client) < len(messages):
            raise ValueError("One exchange can carry only one message to each node.")
        if strangers := [client for client in by_client if not 0 <= client < self._clients]:
            raise ValueError(
                f"There is no node {wire.node_of(strangers[0])} among {self._clients} nodes."
            )
        if not isinstance(self._app, BatchedClientApp):
            groups = [[client] for client in sorted(by_client)]
        else:
            groups = self._app.chunks(list(by_client)) if by_client else []
        return [[by_client[client] for client in group] for group in groups]

    def _chunk(self, messages: list[Message], spec: SumSpec | None = None) -> Chunk:
        return Chunk(messages, list(map(self._context, messages)), spec)

    def _context(self, message: Message) -> Context:
        node = message.metadata.dst_node_id
        return Context(
            run_id=self.run.run_id,
            node_id=node,
            node_config={"partition-id": wire.client_of(node), "num-partitions": self._clients},
            state=self._state_for(message),
            run_config={},
        )

    def _state_for(self, message: Message) -> RecordDict:
        """A shared node gets the state of the clients that the message names, and no other's."""
        if not self._hosts:
            return self.states.get(message.metadata.dst_node_id) or RecordDict()
        state = RecordDict()
        for client in wire.hosted_in(message) if self.states else ():
            state.update(self.states.get(wire.node_of(client), {}))
        return state

    def _keep(self, node: int, state: RecordDict) -> None:
        if self._hosts:
            self.states.update(by_hosted_client(state, node))
        elif state or node in self.states:
            self.states[node] = state


def in_order(chunks: Iterable[list[Message] | PartialSum]) -> list[Message]:
    """Returns all the replies of a delivery that was asked for no sum, by their nodes."""
    replies = (reply for chunk in chunks if isinstance(chunk, list) for reply in chunk)
    return sorted(replies, key=lambda reply: reply.metadata.src_node_id)


class _Chunks(Sequence[Chunk]):
    """Makes a chunk when it is asked for, so that a cohort's state is never all in memory."""

    def __init__(self, groups: list[list[Message]], make: Callable[[list[Message]], Chunk]) -> None:
        self._groups = groups
        self._make = make

    def __len__(self) -> int:
        return len(self._groups)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return _Chunks(self._groups[place], self._make)
        return self._make(self._groups[place])
