"""Makes the nodes of any Grid, which run stock ClientApps, look like our own clients."""

import logging
import time
from collections.abc import Iterable

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid

from fedpriv.engine import flower, wire
from fedpriv.errors import InputError, RunError
from fedpriv.flower.layout import Layout
from fedpriv.privacy import adaptive
from fedpriv.privacy.plan import PrivacyPlan
from fedpriv.privacy.randomizer import Randomizer

_LOG = logging.getLogger("flwr")
_SECONDS_BETWEEN_LOOKS = 1.0


def await_nodes(grid: Grid, count: int, timeout: float) -> list[int]:
    """Returns the roster. A node that joins later is not on it, and so displaces nobody."""
    # On our Grids no node is still to come.
    deadline = time.monotonic() + (0 if isinstance(grid, flower.SynchronousGrid) else timeout)
    while len(nodes := sorted(grid.get_node_ids())) < count and time.monotonic() < deadline:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    if len(nodes) != count:
        raise (InputError if len(nodes) > count else RunError)(
            f"num_nodes = {count:,}, and the Grid has {len(nodes):,} nodes. The noise is sized for "
            "that number, so set it to the federation's size, and start every node."
        )
    return nodes


class StockNodes(flower.SynchronousGrid):
    """Sends named weights to arbitrary node ids, and turns the weights that return into updates."""

    def __init__(
        self,
        grid: Grid,
        roster: list[int],
        layout: Layout,
        *,
        plan: PrivacyPlan,
        randomizer: Randomizer,
        config: ConfigRecord,
        timeout: float,
    ) -> None:
        super().__init__()
        self._grid = grid
        self._roster = roster
        self._layout = layout
        self._plan = plan
        self._randomizer = randomizer
        self._config = config
        self._timeout = timeout

    def get_node_ids(self) -> Iterable[int]:
        return map(flower.node_of, range(len(self._roster)))

    def exchange(self, messages: list[Message], timeout: float | None) -> list[Message]:
        connected = set(self._grid.get_node_ids())
        by_node = {self._roster[flower.client_of(m.metadata.dst_node_id)]: m for m in messages}
        records: dict[int, ArrayRecord] = {}
        sent = []
        for node in filter(connected.__contains__, by_node):
            flat = by_node[node].content[wire.ARRAYS]
            if id(flat) not in records:
                records[id(flat)] = self._layout.record(wire.vector_of(by_node[node]))
            config = ConfigRecord({**wire.config_of(by_node[node]), **self._config})
            config[wire.ROUND] = wire.config_of(by_node[node])[wire.ROUND]
            content = RecordDict({wire.ARRAYS: records[id(flat)], wire.CONFIG: config})
            sent.append(Message(content, node, "train"))
        replies = []
        for reply in self._grid.send_and_receive(sent, timeout=self._timeout):
            asked = by_node.pop(reply.metadata.src_node_id, None)
            if asked is not None and (update := self._as_update(asked, reply)):
                replies.append(update)
        return replies

    def _as_update(self, asked: Message, reply: Message) -> Message | None:
        weights = self._layout.weights_in(reply)
        if weights is None:
            reason = reply.error.reason if reply.has_error() else "It holds other weights."
            _LOG.warning("The reply of node %d is left out. %s", reply.metadata.src_node_id, reason)
            # The Grid above holds a reply without an update against its sender.
            return None if reply.has_error() else Message(RecordDict(), reply_to=asked)
        with np.errstate(over="ignore", invalid="ignore"):
            update = weights - wire.vector_of(asked)
        counts = (record.get(wire.ROWS) for record in reply.content.metric_records.values())
        # The Grid above clips, and reads the count only in a run without a clip norm.
        metrics = MetricRecord({wire.ROWS: next((c for c in counts if c is not None), 1)})
        if self._plan.adaptive:
            norm = self._randomizer.norm(update.astype(np.float64))
            metrics[wire.FITTED] = adaptive.vote(norm, wire.config_of(asked)[wire.CLIP_NORM])
        content = RecordDict({wire.ARRAYS: wire.pack(update), wire.METRICS: metrics})
        return Message(content, reply_to=asked)
