"""One client's update of a table of rows, as the servers that got it can write it out."""

import numpy as np
from flwr.app import Message

from fedpriv.arrays import Doubles, Floats, Octets, Words
from fedpriv.crypto.table_shares import ServerKeys
from fedpriv.engine import flower, row_table, wire
from fedpriv.engine.helper_app import seeds_in
from fedpriv.engine.row_table import RowTable
from fedpriv.engine.simulation_grid import ClientGrid
from fedpriv.privacy.plan import PrivacyPlan

_SERVERS = {"first_server": (0,), "second_server": (1,), "both_servers": (0, 1)}


def whole_update(reply: Message, table: RowTable) -> Floats:
    """Returns a plain upload with its rows in their places."""
    named, values = wire.part(reply, "rows", np.int32, None), wire.vector_of(reply)
    rows = np.zeros((table.rows, table.width), dtype=np.float32)
    rows[named] = values[: len(named) * table.width].reshape(-1, table.width)
    return np.concatenate([rows.reshape(-1), values[len(named) * table.width :]])


class ShareReader:
    """Follows one round of the two-server protocol, with the seeds that each server holds."""

    def __init__(self, table: RowTable, plan: PrivacyPlan, nodes: ClientGrid) -> None:
        encoding = plan.encoding(table.update_size)
        assert encoding is not None
        self._table, self._encoding, self._nodes = table, encoding, nodes
        self._common: dict[int, Octets] = {}
        self._seeds: tuple[dict[int, bytes], dict[int, bytes]] = ({}, {})

    def hear(self, asked: Message, reply: Message) -> None:
        if wire.phase_of(asked) == row_table.ASK:
            client = flower.sender_of(reply)
            self._common[client] = wire.part(reply, "common", np.uint8, *self._table.common_shape)
            self._seeds[0][client] = wire.part(reply, "seed", np.uint8, None).tobytes()
        elif wire.phase_of(asked) == row_table.RETRIEVE:
            # The second server's seeds came sealed, so they are taken from its own memory.
            self._seeds[1].update(seeds_in(self._nodes.states[reply.metadata.src_node_id]))

    def update(self, view: str, reply: Message) -> Doubles:
        shares = [self._share(server, reply) for server in _SERVERS[view]]
        return self._encoding.decode(np.sum(shares, axis=0, dtype=np.uint32))

    def _share(self, server: int, reply: Message) -> Words:
        table, client = self._table, flower.sender_of(reply)
        final, dense = np.split(wire.vector_of(reply).view(np.uint32), [table.answer_words])
        seed = self._seeds[server][client]
        keys = ServerKeys(table.bins, server, self._common[client][None], [seed])
        rows = keys.share_of_sum(final.reshape(1, table.bins.keys, table.width))
        return np.concatenate([rows.reshape(-1), table.dense_share(seed) if server else dense])
