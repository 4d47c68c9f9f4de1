"""The simulated transport: it cuts a cohort into chunks, and has a backend play them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby

from flwr.app import Message
from flwr.clientapp import ClientApp

from fedpriv.engine import wire
from fedpriv.engine.aggregator import SumOrder, SumTree
from fedpriv.engine.client import BatchedClientApp
from fedpriv.engine.state import StateStore
from fedpriv.engine.transport import Transport
from fedpriv.simulation.clients import (
    Chunk,
    ChunkResult,
    Dropouts,
    SimulatedClients,
    Tally,
    answer_chunk,
)


class Backend(ABC):
    """Where chunks of clients are played."""

    name: str

    @abstractmethod
    def answer(self, app: ClientApp, chunks: Sequence[Chunk]) -> Iterator[ChunkResult]:
        """Yields each chunk's result, in the order given."""

    def summed(self, clients: SimulatedClients, order: SumOrder, groups: list[list[int]]) -> Tally:
        """Plays each group of clients as a chunk, and adds them all up."""
        return clients.summed(order, groups, self.answer)

    @abstractmethod
    def close(self) -> None: ...


class LocalBackend(Backend):
    """Runs chunks one after another, in the caller's thread."""

    name = "local"

    def answer(self, app: ClientApp, chunks: Sequence[Chunk]) -> Iterator[ChunkResult]:
        return (answer_chunk(app, chunk) for chunk in chunks)

    def close(self) -> None:
        pass


class SimulatedTransport(Transport):
    """Runs any ClientApp one message at a time, and ours in chunks."""

    sums_in_chunks = True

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
        if isinstance(app, BatchedClientApp):
            self.app, self.clients_per_node = app, app.clients_per_node
        else:
            self.sums_in_chunks = False
        self._clients = SimulatedClients(app, clients, self.run.run_id, dropouts, self.states)
        self._helper = helper
        self._backend = backend

    def get_node_ids(self) -> Iterable[int]:
        return range(wire.node_of(0), wire.node_of(self._clients.nodes + bool(self._helper)))

    def exchange(self, messages: list[Message]) -> list[Message]:
        return in_order(self.deliver(messages))

    def deliver(self, messages: list[Message]) -> Iterator[list[Message]]:
        helper_node = wire.node_of(self._clients.nodes) if self._helper else None
        for message in (m for m in messages if m.metadata.dst_node_id == helper_node):
            yield self._helpers_reply(message)
        groups = self._groups([m for m in messages if m.metadata.dst_node_id != helper_node])
        tally = Tally(self.traffic, self.update_norms, self.failures)
        for replies in self._clients.play(groups, self._backend.answer, tally):
            assert isinstance(replies, list)
            yield replies

    def summed(self, clients: list[int], order: SumOrder) -> SumTree:
        tally, per_node = (
            Tally(self.traffic, self.update_norms, self.failures),
            self.clients_per_node,
        )
        if clients:
            by_node = (list(hosted) for _, hosted in groupby(clients, lambda c: c // per_node))
            groups = self.app.chunks(clients) if per_node == 1 else list(by_node)
            tally.add(self._backend.summed(self._clients, order, groups))
        return tally.tree

    def _helpers_reply(self, message: Message) -> list[Message]:
        assert self._helper is not None
        result = answer_chunk(self._helper, self._clients.chunk([message]))
        self._clients.keep(message.metadata.dst_node_id, result.states[0])
        # Like the clients' public keys it is not counted: a resumed run asks for it again.
        if wire.phase_of(message) != wire.HELPER_KEY:
            self.traffic.bytes_between_servers += sum(
                map(wire.payload_bytes, [message, *result.replies])
            )
        if result.failure:
            self.failures.append(f"The second server raised:\n{result.failure}")
        return result.replies

    def _groups(self, messages: list[Message]) -> list[list[Message]]:
        app, nodes = self._clients.app, self._clients.nodes
        by_client = {wire.client_of(asked.metadata.dst_node_id): asked for asked in messages}
        if len(by_client) < len(messages):
            raise ValueError("One exchange can carry only one message to each node.")
        if strangers := [client for client in by_client if not 0 <= client < nodes]:
            raise ValueError(f"There is no node {wire.node_of(strangers[0])} among {nodes} nodes.")
        if not isinstance(app, BatchedClientApp):
            groups = [[client] for client in sorted(by_client)]
        else:
            groups = app.chunks(list(by_client)) if by_client else []
        return [[by_client[client] for client in group] for group in groups]


def in_order(chunks: Iterable[list[Message]]) -> list[Message]:
    """Returns all the replies of a delivery, by their nodes."""
    return sorted(chain.from_iterable(chunks), key=lambda reply: reply.metadata.src_node_id)
