"""A round's clients, and the checked way to them: only a reply that was asked for comes back."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from numpy.typing import DTypeLike, NDArray

from fedpriv.arrays import Doubles
from fedpriv.engine import wire
from fedpriv.engine.sums import PartialSum, SumSpec
from fedpriv.engine.transport import Transport
from fedpriv.guard.guard import Guard
from fedpriv.privacy.mechanisms import Mechanism, NoiseState
from fedpriv.privacy.plan import PrivacyPlan

# Is shown each instruction that was answered, with its reply, to record what a server sees.
Listener = Callable[[Message, Message], None]


@dataclass(frozen=True, kw_only=True)
class Stage:
    """Rounds that are alike: in their mechanism, their exchanges and the size of an update."""

    plan: PrivacyPlan
    phases: tuple[str, ...]
    update_size: int
    # The strategy's method that plays such a round.
    method: str = "play_round"


@dataclass
class Cohort:
    round: int
    stage: Stage
    transport: Transport
    guard: Guard
    noise: NoiseState
    # The run's clip norm as the round began.
    first_clip_norm: float | None
    clients: list[int] = field(default_factory=list)
    # Those who were drawn, but are isolated. Nothing is sent to them.
    barred: list[int] = field(default_factory=list)
    # How many were drawn and have budget left.
    due: int = 0
    # What the aggregator adds to each instruction's config.
    announced: Mapping[str, Any] = field(default_factory=dict)
    listener: Listener | None = None
    # The sound updates of each exchange.
    arrivals: list[int] = field(default_factory=list)
    lacks_quorum: bool = False
    # The newest sum and count of votes that the server learnt, before any noise of its own.
    revealed_sum: Doubles = field(default_factory=lambda: np.zeros(0))
    revealed_count: float = 0.0

    @property
    def mechanism(self) -> Mechanism:
        return self.stage.plan.mechanism

    @property
    def clip_norm(self) -> float | None:
        return self.mechanism.clip_norm(self.noise)

    def stamped(self, content: RecordDict) -> RecordDict:
        """Returns a strategy's content, with what the server itself tells the clients."""
        config = ConfigRecord(dict(content.config_records.get(wire.CONFIG, {})))
        config.update({wire.ROUND: self.round, **self.announced})
        if self.stage.plan.adaptive and self.clip_norm is not None:
            config[wire.CLIP_NORM] = self.clip_norm
        return RecordDict({**content, wire.CONFIG: config})

    def instructions(self, content: RecordDict, phase: str) -> list[Message]:
        """Returns the same content for each node that hosts one of the clients."""
        per_node, kind = self.transport.clients_per_node, wire.message_type(phase)
        if per_node == 1:
            return [Message(content, wire.node_of(client), kind) for client in self.clients]
        return [
            Message(
                RecordDict({**content, wire.HOSTED: ConfigRecord({wire.CLIENTS: list(clients)})}),
                wire.node_of(node),
                kind,
            )
            for node, clients in groupby(self.clients, lambda client: client // per_node)
        ]

    def replies(self, messages: list[Message]) -> Iterator[tuple[Message, Message]]:
        """Yields each instruction with its one reply, in a fixed order, but for errors."""
        for chunk in self.reduce(messages, None):
            assert not isinstance(chunk, PartialSum)
            yield from chunk

    def reduce(
        self, messages: list[Message], spec: SumSpec | None
    ) -> Iterator[PartialSum | Iterator[tuple[Message, Message]]]:
        """Yields each chunk's replies, or their sum where the transport can take it by `spec`."""
        sent = {m.metadata.dst_node_id: m for m in self.transport.number(messages)}
        answered: set[int] = set()
        for chunk in self.transport.deliver(messages, None if self.listener else spec):
            if isinstance(chunk, PartialSum):
                self.arrivals[-1] += len(chunk.added) + len(chunk.rejected)
                yield chunk
            else:
                yield self._accepted(chunk, sent, answered)

    def rows_in(
        self, asked: Message, reply: Message, dtype: DTypeLike
    ) -> tuple[list[int], NDArray[Any]] | None:
        """Returns the clients that a well-formed reply speaks for, and a row for each."""
        size = self.stage.update_size
        if self.transport.clients_per_node == 1:
            hosted = clients = [wire.sender_of(reply)]
            shape = [size]
        else:
            hosted = wire.hosted_in(asked)
            clients = sorted(set(wire.hosted_in(reply)).intersection(hosted))
            shape = [len(clients), size]
        if (rows := wire.checked_vector(reply, dtype, *shape)) is None:
            self.reject(hosted)
            return None
        return clients, rows.reshape(len(clients), size)

    def reject(self, clients: list[int]) -> None:
        """Tells the guard of clients whose update had arrived, and was dropped as malformed."""
        self.guard.strike(clients)
        self.arrivals[-1] -= len(clients)

    @contextmanager
    def reading(self, answer: Message) -> Iterator[None]:
        """Drops an answer to one of a protocol's questions, if it turns out to be malformed."""
        try:
            yield
        except wire.MalformedError:
            self.guard.strike([wire.sender_of(answer)])

    def _accepted(
        self, chunk: Iterable[Message], sent: dict[int, Message], answered: set[int]
    ) -> Iterator[tuple[Message, Message]]:
        for reply in sorted(chunk, key=lambda reply: reply.metadata.src_node_id):
            node = reply.metadata.src_node_id
            # A message in the name of a node that was not asked is held against nobody.
            if node not in sent or not reply.has_content():
                continue
            asked = sent[node]
            if node in answered or reply.metadata.reply_to_message_id != asked.metadata.message_id:
                senders = wire.hosted_in(asked) or [wire.client_of(node)]
                # A second server is no client.
                self.guard.strike(set(senders).intersection(self.clients))
                continue
            answered.add(node)
            if not wire.is_query(asked):
                shares_nodes = self.transport.clients_per_node > 1
                self.arrivals[-1] += max(shares_nodes * wire.update_count(reply), 1)
                if encoder := self.stage.plan.encoder:
                    updates = wire.updates_in(reply, encoder, self.stage.update_size)
                    reply.content[wire.ARRAYS] = wire.pack(updates)
            if self.listener:
                self.listener(asked, reply)
            yield asked, reply


def addressed(
    content: RecordDict, parts: Mapping[int, ArrayRecord], message_type: str
) -> list[Message]:
    """Returns a message for each client in `parts`, with its own part beside the content."""
    return [
        Message(RecordDict({**content, wire.PROTOCOL: part}), wire.node_of(client), message_type)
        for client, part in parts.items()
    ]
