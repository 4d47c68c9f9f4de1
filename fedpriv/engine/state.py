"""What clients keep between rounds: where it is held, and how it is stored.

A simulation's checkpoint and a deployed site write the same file. Only a state's arrays are ever
saved. Its other records hold the passing secrets of protocols, which end with the process.
"""

import heapq
import itertools
import os
import secrets
import sqlite3
import sys
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgpack
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict

from fedpriv import resources
from fedpriv.arrays import State
from fedpriv.crypto import sealing
from fedpriv.engine import wire
from fedpriv.errors import RunError
from fedpriv.paths import PRIVATE_FILE, replace_file

_CLIENT = "client"
_FORMAT = 1
_BYTES_AT_ONCE = 2**20

# The usual budget is an eighth of the free memory, within these. More would gain little: the
# operating system keeps what was spilled in its cache for as long as it has room.
_LEAST_USUAL_BYTES = 20 * 10**6
_MOST_USUAL_BYTES = 400 * 10**6
# What Python needs around the values, for each state, record or array.
_BYTES_AN_OBJECT = 450


def named_arrays(states: Mapping[int, RecordDict]) -> State:
    """Returns every client's arrays at once, so it is for few clients."""
    return {
        f"{_CLIENT}/{wire.client_of(node)}/{name}/{key}": values
        for node, state in states.items()
        for name, record in state.array_records.items()
        for key, values in wire.unpack_state(record).items()
    }


def states_among(arrays: State) -> dict[int, RecordDict]:
    """Undoes `named_arrays`, and passes over any other arrays."""
    states: defaultdict[int, RecordDict] = defaultdict(RecordDict)
    for path, values in arrays.items():
        if path.startswith(f"{_CLIENT}/"):
            _, client, name, key = path.split("/", 3)
            record: Any = states[wire.node_of(int(client))].setdefault(name, ArrayRecord())
            record.update(wire.pack_state({key: values}))
    return dict(states)


def by_hosted_client(state: RecordDict, node: int) -> dict[int, RecordDict]:
    """Splits a shared node's state. Each part is keyed by the node that its client would have."""
    parts: defaultdict[int, RecordDict] = defaultdict(RecordDict)
    for name, record in state.items():
        # On a shared node, the name of each record ends with its client's id.
        suffix = name.rpartition(" ")[2]
        parts[wire.node_of(int(suffix)) if suffix.isdigit() else node][name] = record
    return parts


class Extent(NamedTuple):
    """How much of a saved file counts. Whatever a kill left half written lies beyond it."""

    size: int
    crc32: int


class Packed(NamedTuple):
    """A state as it travels. Whoever only passes it on, or saves it, need not open it."""

    arrays: bytes
    secrets: bytes

    @classmethod
    def of(cls, state: "RecordDict | Packed") -> "Packed":
        if isinstance(state, Packed):
            return state
        return cls(_packed_arrays(state), _packed_secrets(state))

    @property
    def size(self) -> int:
        return _BYTES_AN_OBJECT + len(self.arrays) + len(self.secrets)


class StateStore(MutableMapping[int, RecordDict]):
    """Maps a node to its state. A state that was changed must be set again to be kept.

    What is in memory stays there, and what does not fit is spilled. Pushing out the oldest would
    push out just those that a cohort of all clients needs next.
    """

    def __init__(self, megabytes: float | None = None) -> None:
        self.megabytes = megabytes
        self._held: dict[int, tuple[RecordDict | Packed, int]] = {}
        self._held_bytes = 0
        self._spilled: _Spilled | None = None
        # The nodes that were set since the last `save`, or None before the first
        self._changed: set[int] | None = None
        # While newer states are on a cluster's workers, this fetches them before any use.
        self.recall: Callable[[], None] | None = None

    def __getitem__(self, node: int) -> RecordDict:
        self._settle()
        if (state := self._found(node)) is None:
            raise KeyError(node)
        return _unpacked(*state) if isinstance(state, Packed) else state

    def __setitem__(self, node: int, state: RecordDict | Packed) -> None:
        self._settle()
        self._forget(node)
        size = state.size if isinstance(state, Packed) else _bytes_of(state)
        if self._has_room_for(self._held_bytes + size):
            self._held[node] = state, size
            self._held_bytes += size
        else:
            self._spilled = self._spilled or _Spilled()
            self._spilled.write(node, Packed.of(state))
        if self._changed is not None:
            self._changed.add(node)

    def __delitem__(self, node: int) -> None:
        if node not in self:
            raise KeyError(node)
        self._forget(node)
        if self._changed:
            self._changed.discard(node)

    def __iter__(self) -> Iterator[int]:
        self._settle()
        return heapq.merge(sorted(self._held), self._spilled.nodes() if self._spilled else ())

    def __len__(self) -> int:
        self._settle()
        return len(self._held) + self.spilled

    def packed(self, node: int) -> Packed | None:
        """Returns the state as it is here, and recalls nothing."""
        state = self._found(node)
        return None if state is None else Packed.of(state)

    @property
    def spilled(self) -> int:
        """How many states are on the disk."""
        return self._spilled.count if self._spilled else 0

    def clear(self) -> None:
        """Also gives the disk's space back."""
        if self._spilled:
            self._spilled.close()
        self._held, self._held_bytes, self._spilled, self._changed = {}, 0, None, None
        self.recall = None

    def save(self, path: Path, *, after: Extent | None = None) -> Extent | None:
        """Writes the arrays, one client at a time. Without any it writes nothing, and returns None.

        The file is a sequence of MessagePack values: the format, and then pairs of a client's id
        and its arrays. `after` is what the last call returned. With it only the states that were
        set since are appended, and replace their earlier entries.
        """
        self._settle()
        changed, self._changed = self._changed, set()
        size, crc32 = after or (0, 0)

        def counted(parts: Iterable[bytes]) -> Iterator[bytes]:
            nonlocal size, crc32
            for part in parts:
                size, crc32 = size + len(part), zlib.crc32(part, crc32)
                yield part

        entries = self._entries(sorted(changed) if after and changed is not None else self)
        if after:
            with path.open("ab") as file:
                file.writelines(counted(entries))
                file.flush()
                os.fsync(file.fileno())
        elif first := next(entries, None):
            parts = itertools.chain([msgpack.packb(_FORMAT), first], entries)
            replace_file(path, counted(parts), mode=PRIVATE_FILE)
        return Extent(size, crc32) if size else None

    def load(self, path: Path, extent: Extent | None = None) -> None:
        """Sets the states that `save` wrote. A damaged file raises ValueError.

        With `extent` it is checked before any state is set. Without, all of it counts.
        """
        with path.open("rb") as file:
            if extent and _crc32_of(file, extent.size) != extent.crc32:
                raise ValueError("it is not as it was written")
            size = extent.size if extent else path.stat().st_size
            file.seek(0)
            entries = msgpack.Unpacker(file, max_buffer_size=0)
            try:
                if (version := entries.unpack()) != _FORMAT:
                    raise ValueError(f"it has format {version}, not {_FORMAT}")
                while entries.tell() < size:
                    client, arrays = entries.unpack()
                    self[wire.node_of(client)] = _unpacked(arrays)
            except (msgpack.UnpackException, TypeError, AttributeError) as error:
                raise ValueError("it is cut short or damaged") from error

    def _entries(self, nodes: Iterable[int]) -> Iterator[bytes]:
        for node in nodes:
            if (state := self.packed(node)) and state.arrays:
                yield msgpack.packb((wire.client_of(node), state.arrays))

    def _settle(self) -> None:
        if self.recall:
            self.recall()

    def _found(self, node: int) -> RecordDict | Packed | None:
        if node in self._held:
            return self._held[node][0]
        return self._spilled.read(node) if self._spilled else None

    def _forget(self, node: int) -> None:
        if node in self._held:
            self._held_bytes -= self._held.pop(node)[1]
        elif self._spilled:
            self._spilled.remove(node)

    def _has_room_for(self, size: int) -> bool:
        if self.megabytes is not None:
            return size <= self.megabytes * 1e6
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

    def read(self, node: int) -> Packed | None:
        found = self._run("SELECT arrays, secrets FROM states WHERE node = ?", node).fetchone()
        if found is None:
            return None
        arrays, hidden = found
        return Packed(arrays, hidden and sealing.decrypt(hidden, self._key, b""))

    def write(self, node: int, state: Packed) -> None:
        hidden = state.secrets and sealing.encrypt(state.secrets, self._key, b"")
        self._run("INSERT INTO states VALUES (?, ?, ?)", node, state.arrays, hidden)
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


def _crc32_of(file: BinaryIO, size: int) -> int:
    crc32 = 0
    while part := file.read(min(size - file.tell(), _BYTES_AT_ONCE)):
        crc32 = zlib.crc32(part, crc32)
    return crc32


def _packed_arrays(state: RecordDict) -> bytes:
    """Returns what a checkpoint may hold, or no bytes if there is nothing of the kind."""
    records = {
        name: {key: (a.dtype, a.shape, a.stype, a.data) for key, a in record.items()}
        for name, record in state.items()
        if isinstance(record, ArrayRecord)
    }
    return msgpack.packb(records) if records else b""


def _packed_secrets(state: RecordDict) -> bytes:
    """Returns all the other records, in which protocols keep their keys, or no bytes."""
    records = {
        name: (isinstance(record, MetricRecord), dict(record))
        for name, record in state.items()
        if not isinstance(record, ArrayRecord)
    }
    return msgpack.packb(records) if records else b""


def _unpacked(arrays: bytes, secrets: bytes = b"") -> RecordDict:
    state = RecordDict()
    for name, record in msgpack.unpackb(arrays).items() if arrays else ():
        state[name] = held = ArrayRecord()
        for key, (dtype, shape, stype, data) in record.items():
            held[key] = Array(dtype, tuple(shape), stype, data)
    for name, (is_metric, record) in msgpack.unpackb(secrets).items() if secrets else ():
        state[name] = MetricRecord(record) if is_metric else ConfigRecord(record)
    return state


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
