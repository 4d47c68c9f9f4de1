"""Nodes that run stock ClientApps: their weights as one vector, and their replies as updates."""

import logging
import math
import time
from collections.abc import Iterable

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid

from fedpriv.arrays import Floats
from fedpriv.engine import wire
from fedpriv.engine.transport import Transport
from fedpriv.errors import InputError, RunError
from fedpriv.privacy import clipping
from fedpriv.privacy.clipping import Randomizer
from fedpriv.privacy.plan import PrivacyPlan
from fedpriv.tasks.task import Task

_LOG = logging.getLogger("flwr")
_SECONDS_BETWEEN_LOOKS = 1.0


class WeightLayout(Task):
    """A stock app's arrays. Only real numbers are in the vector: counters and such never change."""

    def __init__(self, record: ArrayRecord) -> None:
        self._first = {name: array.numpy() for name, array in record.items()}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self._first.items() if array.dtype.kind == "f"}

    def first_weights(self) -> Floats:
        return _flat([self._first[name] for name in self.shapes()])

    def record(self, vector: Floats) -> ArrayRecord:
        arrays, start = dict(self._first), 0
        for name, shape in self.shapes().items():
            part = vector[start : start + math.prod(shape)]
            if name.endswith("running_var"):
                # Noise can take BatchNorm's variance below zero, where every output is NaN.
                part = np.maximum(part, 0)
            arrays[name] = part.reshape(shape).astype(self._first[name].dtype)
            start += len(part)
        return ArrayRecord({name: Array(values) for name, values in arrays.items()})

    def weights_in(self, reply: Message) -> Floats | None:
        """Returns None unless the reply has one record of arrays, with these names and shapes."""
        try:
            (record,) = reply.content.array_records.values()
            parts = {name: record[name].numpy() for name in self.shapes()}
            fits = {name: part.shape for name, part in parts.items()} == self.shapes()
            return _flat(list(parts.values())) if fits else None
        except (ValueError, KeyError, TypeError, EOFError):
            return None


def _flat(parts: list[Floats]) -> Floats:
    with np.errstate(over="ignore"):
        return np.concatenate([part.ravel() for part in parts], dtype=np.float32)


def await_nodes(grid: Grid, count: int, timeout: float) -> list[int]:
    """Returns the roster. A node that joins later is not on it, and so displaces nobody."""
    # On our Grids no node is still to come.
    deadline = time.monotonic() + (0 if isinstance(grid, wire.SynchronousGrid) else timeout)
    while len(nodes := sorted(grid.get_node_ids())) < count and time.monotonic() < deadline:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    if len(nodes) != count:
        raise (InputError if len(nodes) > count else RunError)(
            f"num_nodes = {count:,}, and the Grid has {len(nodes):,} nodes. The noise is sized for "
            "that number, so set it to the federation's size, and start every node."
        )
    return nodes


class StockNodes(Transport):
    """Sends named weights to arbitrary node ids, and turns the weights that return into updates."""

    def __init__(
        self,
        grid: Grid,
        roster: list[int],
        layout: WeightLayout,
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
        return map(wire.node_of, range(len(self._roster)))

    def exchange(self, messages: list[Message]) -> list[Message]:
        connected = set(self._grid.get_node_ids())
        by_node = {self._roster[wire.client_of(m.metadata.dst_node_id)]: m for m in messages}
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
            metrics[wire.FITTED] = clipping.vote(norm, wire.config_of(asked)[wire.CLIP_NORM])
        content = RecordDict({wire.ARRAYS: wire.pack(update), wire.METRICS: metrics})
        return Message(content, reply_to=asked)
