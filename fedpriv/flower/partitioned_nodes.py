"""The nodes of any Grid, known by their `partition-id`, as the engine's clients."""

from collections.abc import Iterable

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedpriv.engine import flower, wire
from fedpriv.engine.simulation_grid import ClientGrid
from fedpriv.errors import InputError, RunError
from fedpriv.flower.stock_nodes import await_nodes

PARTITION = "partition-id"
WHO = wire.query_type("partition")
# Flower's own default for a strategy
_TIMEOUT = 3600.0


class PartitionedNodes(ClientGrid):
    """As in a simulation, a node that fails ends the run, so no claim has to allow for that."""

    def __init__(self, grid: Grid, count: int, *, has_helper: bool) -> None:
        super().__init__()
        self._grid = grid
        self._helper = flower.node_of(count - 1) if has_helper else None
        asked = [Message(RecordDict(), node, WHO) for node in await_nodes(grid, count, _TIMEOUT)]
        replies = grid.send_and_receive(asked, timeout=_TIMEOUT)
        self._nodes = {
            wire.config_of(reply).get(PARTITION): reply.metadata.src_node_id
            for reply in replies
            if reply.has_content()
        }
        if self._nodes.keys() != set(range(count)):
            raise InputError(
                f"The nodes must run this experiment's ClientApp, each with a {PARTITION} of its "
                f"own from 0 to {count - 1} in its node config."
            )

    def get_node_ids(self) -> Iterable[int]:
        return map(flower.node_of, range(len(self._nodes)))

    def exchange(self, messages: list[Message], timeout: float | None) -> list[Message]:
        asked = {self._nodes[flower.client_of(m.metadata.dst_node_id)]: m for m in messages}
        sent = [Message(m.content, node, m.metadata.message_type) for node, m in asked.items()]
        replies = []
        for reply in self._grid.send_and_receive(sent, timeout=_TIMEOUT):
            if reply.has_content():
                instruction = asked.pop(reply.metadata.src_node_id)
                replies.append(Message(reply.content, reply_to=instruction))
                is_helper = instruction.metadata.dst_node_id == self._helper
                self.traffic.count(instruction, replies[-1], between_servers=is_helper)
            elif reply.error.code == flower.CLIENT_DECLINED:
                del asked[reply.metadata.src_node_id]
        if asked:
            silent = sorted(flower.client_of(m.metadata.dst_node_id) for m in asked.values())
            raise RunError(f"The nodes of partitions {silent} failed. Their logs have the cause.")
        return sorted(replies, key=flower.sender_of)
