"""The store of the simulated clients' state, in memory and on disk."""

import heapq
import secrets
import sqlite3
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping, MutableMapping
from functools import cached_property
from typing import Any

import msgpack
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict

from fedpriv import resources
from fedpriv.arrays import State
from fedpriv.crypto import sealing
from fedpriv.engine import wire
from fedpriv.errors import RunError

_PREFIX = "client/"

# The usual budget is an eighth of the free memory, within these. More would gain little: the
# operating system keeps what was spilled in its cache for as long as it has room.
_LEAST_USUAL_BYTES = 20 * 10**6
_MOST_USUAL_BYTES = 400 * 10**6
# What Python needs around the values, for each state, record or array.
_BYTES_AN_OBJECT = 450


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
        f"{_PREFIX}{wire.client_of(node)}/{name}/{key}": values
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
            found[wire.node_of(int(client))][name][key] = values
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
    return wire.node_of(int(suffix)) if suffix.isdigit() else node


def _records_in(packed: bytes) -> dict[str, Any]:
    return msgpack.unpackb(packed) if packed else {}


class StateStore(MutableMapping[int, RecordDict]):
    """Maps a node to its state. A state that was changed must be set again to be kept.

    What is in memory stays there, and what does not fit is spilled. Pushing out the oldest would
    push out just those that a cohort of all clients needs next.
    """

    def __init__(self, megabytes: float | None = None) -> None:
        self._megabytes = megabytes
        self._held: dict[int, tuple[RecordDict, int]] = {}
        self._held_bytes = 0
        self._spilled: _Spilled | None = None
        self._changed: set[int] | None = None

    def __getitem__(self, node: int) -> RecordDict:
        if node in self._held:
            return self._held[node][0]
        if self._spilled is None:
            raise KeyError(node)
        return self._spilled.read(node)

    def __setitem__(self, node: int, state: RecordDict) -> None:
        self._forget(node)
        size = _bytes_of(state)
        if self._has_room_for(self._held_bytes + size):
            self._held[node] = state, size
            self._held_bytes += size
        else:
            self._spilled = self._spilled or _Spilled()
            self._spilled.write(node, state)
        if self._changed is not None:
            self._changed.add(node)

    def __delitem__(self, node: int) -> None:
        if node not in self:
            raise KeyError(node)
        self._forget(node)

    def __iter__(self) -> Iterator[int]:
        return heapq.merge(sorted(self._held), self._spilled.nodes() if self._spilled else ())

    def __len__(self) -> int:
        return len(self._held) + self.spilled

    @property
    def spilled(self) -> int:
        """How many states are on the disk."""
        return self._spilled.count if self._spilled else 0

    def clear(self) -> None:
        """Also gives the disk's space back."""
        if self._spilled:
            self._spilled.close()
        self._held, self._held_bytes, self._spilled, self._changed = {}, 0, None, None

    def for_checkpoint(self, *, only_changed: bool = False) -> Iterator[tuple[int, bytes]]:
        """Yields each node's packed arrays, one at a time and in order, and never a secret.

        `only_changed` leaves out the nodes that were not set since the last call.
        """
        changed, self._changed = self._changed, set()
        for node in sorted(changed) if only_changed and changed is not None else self:
            if node in self._held:
                yield node, packed_arrays(self._held[node][0])
            elif self._spilled:
                yield node, self._spilled.row(node)[0]

    def _forget(self, node: int) -> None:
        if node in self._held:
            self._held_bytes -= self._held.pop(node)[1]
        elif self._spilled:
            self._spilled.remove(node)

    def _has_room_for(self, size: int) -> bool:
        if self._megabytes is not None:
            return size <= self._megabytes * 1e6
        return size <= _LEAST_USUAL_BYTES or size <= self._usual_budget

    @cached_property
    def _usual_budget(self) -> int:
        return min(resources.free_bytes() // 8, _MOST_USUAL_BYTES)


class _Spilled:
    """States in a temporary SQLite file, which the system removes however the process ends.

    Secrets are encrypted under a key that is in this object alone.
    """

    def __init__(self) -> None:
        self.count = 0
        self._key = secrets.token_bytes(sealing.KEY_BYTES)
        self._database = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self.close = weakref.finalize(self, self._database.close)
        self._run("PRAGMA journal_mode = OFF")
        self._run("CREATE TABLE states (node INTEGER PRIMARY KEY, arrays BLOB, secrets BLOB)")
        # Nothing has to outlast the process, so the one transaction is never committed.
        self._run("BEGIN")

    def nodes(self) -> Iterator[int]:
        return (node for (node,) in self._run("SELECT node FROM states ORDER BY node"))

    def row(self, node: int) -> tuple[bytes, bytes]:
        found = self._run("SELECT arrays, secrets FROM states WHERE node = ?", node).fetchone()
        if found is None:
            raise KeyError(node)
        return found

    def read(self, node: int) -> RecordDict:
        arrays, hidden = self.row(node)
        return unpacked(arrays, hidden and sealing.decrypt(hidden, self._key, b""))

    def write(self, node: int, state: RecordDict) -> None:
        plain = packed_secrets(state)
        hidden = plain and sealing.encrypt(plain, self._key, b"")
        self._run("INSERT INTO states VALUES (?, ?, ?)", node, packed_arrays(state), hidden)
        self.count += 1

    def remove(self, node: int) -> None:
        self.count -= self._run("DELETE FROM states WHERE node = ?", node).rowcount

    def _run(self, statement: str, *values: Any) -> sqlite3.Cursor:
        try:
            return self._database.execute(statement, values)
        except sqlite3.Error as error:
            raise RunError(
                f"The clients' state could not be kept in a temporary file: {error}. Set TMPDIR "
                "to a folder with more room, or raise engine.state_megabytes, and go on with "
                "--resume, or resume=True."
            ) from error


def _bytes_of(state: RecordDict) -> int:
    size = _BYTES_AN_OBJECT
    for record in state.values():
        size += _BYTES_AN_OBJECT
        if isinstance(record, ArrayRecord):
            size += sum(_BYTES_AN_OBJECT + len(array.data) for array in record.values())
        else:
            size += sum(map(_bytes_of_value, record.values()))
    return size


def _bytes_of_value(value: object) -> int:
    if isinstance(value, list):
        return sys.getsizeof(value) + sum(map(sys.getsizeof, value))
    return sys.getsizeof(value)
