"""Our Flower Grid: it hosts the clients, and owns the one store of their state."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedpriv.engine import flower, row_table, wire
from fedpriv.engine.chunks import Backend, Chunk, answer_chunk
from fedpriv.engine.client_app import BatchedClientApp
from fedpriv.engine.dropouts import Dropouts


@dataclass
class Traffic:
    client_updates: int = 0
    bytes_up: int = 0
    bytes_down: int = 0
    bytes_between_servers: int = 0
    # Simulated failures: how often a client fell silent, and how many updates came too late.
    dropouts: int = 0
    late_updates: int = 0

    def count(self, *messages: Message, between_servers: bool) -> None:
        """Adds an instruction or a reply that crossed a real Grid."""
        for message in messages:
            size = 0
            # A node can name a type that does not exist. The engine then turns its reply down.
            with suppress(TypeError, ValueError):
                size = wire.payload_bytes(message)
            if between_servers:
                self.bytes_between_servers += size
            elif message.metadata.reply_to_message_id:
                self.bytes_up += size
                self.client_updates += wire.has_vector(message)
            else:
                self.bytes_down += size


class ClientGrid(flower.SynchronousGrid):
    """The Grid that reaches the clients, whether they are simulated or real."""

    def __init__(self) -> None:
        super().__init__()
        self.traffic = Traffic()
        # What only a simulator can see. The engine empties the lists after each round.
        self.states: dict[int, RecordDict] = {}
        self.update_norms: list[float] = []
        self.failures: list[str] = []


class SimulationGrid(ClientGrid):
    """Runs any ClientApp one message at a time, and ours in chunks."""

    def __init__(
        self,
        app: ClientApp,
        clients: int,
        backend: Backend,
        *,
        helper: ClientApp | None = None,
        dropouts: Dropouts | None = None,
    ) -> None:
        """`helper` runs on one more node, after the clients'."""
        super().__init__()
        self._app = app
        self._clients = clients
        self._helper = helper
        self._dropouts = dropouts
        self._backend = backend

    def get_node_ids(self) -> Iterable[int]:
        return range(flower.node_of(0), flower.node_of(self._clients + bool(self._helper)))

    def exchange(self, messages: list[Message], timeout: float | None) -> list[Message]:
        replies = [reply for chunk in self.replies_by_chunk(messages) for reply in chunk]
        return sorted(replies, key=lambda reply: reply.metadata.src_node_id)

    def replies_by_chunk(self, messages: list[Message]) -> Iterator[list[Message]]:
        """Yields replies as they are made, so that a sum never needs all of them in memory."""
        helper_node = flower.node_of(self._clients) if self._helper else None
        for message in (m for m in messages if m.metadata.dst_node_id == helper_node):
            yield self._helpers_reply(message)
        chunks = self._chunks([m for m in messages if self._reaches_client(m, helper_node)])
        if not chunks:
            return
        for chunk, result in zip(chunks, self._backend.answer(self._app, chunks), strict=True):
            for context, state in zip(chunk.contexts, result.states, strict=True):
                if state or context.node_id in self.states:
                    self.states[context.node_id] = state
            for message in chunk.messages:
                # Clients that share a node here would each download the model.
                receivers = len(wire.hosted_in(message)) or 1
                self.traffic.bytes_down += receivers * wire.payload_bytes(message)
            self.traffic.bytes_up += sum(map(wire.payload_bytes, result.replies))
            self.traffic.client_updates += sum(map(wire.update_count, result.replies))
            self.update_norms += result.norms
            if result.failure:
                clients = [flower.client_of(context.node_id) for context in chunk.contexts]
                self.failures.append(f"Training clients {clients} raised:\n{result.failure}")
            late = self._late_nodes(chunk.messages)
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
        context = self._context(self._clients)
        result = answer_chunk(self._helper, Chunk([message], [context]))
        self.states[context.node_id] = result.states[0]
        # Like the clients' public keys it is not counted: a resumed run asks for it again.
        if wire.phase_of(message) != row_table.HELPER_KEY:
            self.traffic.bytes_between_servers += sum(
                map(wire.payload_bytes, [message, *result.replies])
            )
        if result.failure:
            self.failures.append(f"The second server raised:\n{result.failure}")
        return result.replies

    def _chunks(self, messages: list[Message]) -> list[Chunk]:
        by_client = {flower.client_of(asked.metadata.dst_node_id): asked for asked in messages}
        if len(by_client) < len(messages):
            raise ValueError("One exchange can carry only one message to each node.")
        if strangers := [client for client in by_client if not 0 <= client < self._clients]:
            raise ValueError(
                f"There is no node {flower.node_of(strangers[0])} among {self._clients} nodes."
            )
        if not isinstance(self._app, BatchedClientApp):
            groups = [[client] for client in sorted(by_client)]
        else:
            groups = self._app.chunks(list(by_client)) if by_client else []
        return [
            Chunk([by_client[client] for client in group], list(map(self._context, group)))
            for group in groups
        ]

    def _context(self, client: int) -> Context:
        node = flower.node_of(client)
        return Context(
            run_id=self.run.run_id,
            node_id=node,
            node_config={"partition-id": client, "num-partitions": self._clients},
            state=self.states.get(node) or RecordDict(),
            run_config={},
        )
