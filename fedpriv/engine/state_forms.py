"""A client's state in other forms: as bytes, as named arrays, and as part of a shared node's."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import msgpack
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict

from fedpriv.arrays import State
from fedpriv.engine import flower, wire

_PREFIX = "client/"


def packed_arrays(state: RecordDict) -> bytes:
    """Returns what a checkpoint may hold, or no bytes if there is nothing of the kind."""
    records = {
        name: {key: (a.dtype, a.shape, a.stype, a.data) for key, a in record.items()}
        for name, record in state.items()
        if isinstance(record, ArrayRecord)
    }
    return msgpack.packb(records) if records else b""


def packed_secrets(state: RecordDict) -> bytes:
    """Returns all the other records, in which protocols keep their keys, or no bytes."""
    records = {
        name: (isinstance(record, MetricRecord), dict(record))
        for name, record in state.items()
        if not isinstance(record, ArrayRecord)
    }
    return msgpack.packb(records) if records else b""


def unpacked(arrays: bytes, secrets: bytes = b"") -> RecordDict:
    state = RecordDict()
    for name, record in _records_in(arrays).items():
        state[name] = held = ArrayRecord()
        for key, (dtype, shape, stype, data) in record.items():
            held[key] = Array(dtype, tuple(shape), stype, data)
    for name, (is_metric, record) in _records_in(secrets).items():
        state[name] = MetricRecord(record) if is_metric else ConfigRecord(record)
    return state


def named_arrays(states: Mapping[int, RecordDict]) -> State:
    """Returns every client's arrays at once, so it is for few clients."""
    return {
        f"{_PREFIX}{flower.client_of(node)}/{name}/{key}": values
        for node, state in states.items()
        for name, record in state.array_records.items()
        for key, values in wire.unpack_state(record).items()
    }


def states_among(arrays: State) -> dict[int, RecordDict]:
    """Undoes `named_arrays`."""
    found: defaultdict[int, defaultdict[str, State]] = defaultdict(lambda: defaultdict(dict))
    for path, values in arrays.items():
        if path.startswith(_PREFIX):
            _, client, name, key = path.split("/", 3)
            found[flower.node_of(int(client))][name][key] = values
    return {
        node: RecordDict({name: wire.pack_state(record) for name, record in records.items()})
        for node, records in found.items()
    }


def by_hosted_client(state: RecordDict, node: int) -> dict[int, RecordDict]:
    """Splits a shared node's state. Each part is keyed by the node that its client would have."""
    parts: defaultdict[int, RecordDict] = defaultdict(RecordDict)
    for name, record in state.items():
        parts[_owner_of(name, node)][name] = record
    return parts


def _owner_of(name: str, node: int) -> int:
    """A seat on a shared node ends the names of its records with its client's id."""
    suffix = name.rpartition(" ")[2]
    return flower.node_of(int(suffix)) if suffix.isdigit() else node


def _records_in(packed: bytes) -> dict[str, Any]:
    return msgpack.unpackb(packed) if packed else {}
