"""The checkpoint's files: the server's arrays, how far the run had come, and the clients' state.

It is a sequence of MessagePack values: the format, and then a client's id and its packed arrays,
again and again. A later entry replaces an earlier one. The checkpoint says how much of which file
counts, so whatever a kill leaves half written is passed over.
"""

import itertools
import json
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgpack
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors import numpy as safetensors_numpy

from fedpriv.arrays import Octets, State
from fedpriv.engine import wire
from fedpriv.engine.state import StateStore, unpacked
from fedpriv.paths import PRIVATE_FILE, replace_file
from fedpriv.runs.folder import CLIENTS

FORMAT = 2
_PROGRESS = "progress"

_FORMAT = 1
_BYTES_AT_ONCE = 2**20


class UnusableCheckpointError(Exception):
    """The run cannot go on from the checkpoint. The message says why, as a clause."""


class ClientsPlace(NamedTuple):
    """The file of the clients' state, by the round in which it was begun, and how much counts."""

    round: int
    size: int
    crc32: int


@dataclass(frozen=True, kw_only=True)
class Progress:
    """It holds no time and nothing about the backend, so one seed gives one checkpoint."""

    # A digest of the seed, the division of the rows and the first model.
    start: str
    ledger_place: tuple[int, str]
    traffic: dict[str, int]
    rounds_skipped: int
    sums_lost: int
    standing: list[tuple[int, int, float]]
    warnings: list[str]
    # The watches whose recordings had reached their limit on size.
    cut_watches: list[dict[str, Any]]
    clients: ClientsPlace | None

    def as_state(self) -> State:
        text = json.dumps({"format": FORMAT, **vars(self)})
        return {_PROGRESS: np.frombuffer(text.encode(), dtype=np.uint8)}


def read_checkpoint(path: Path) -> tuple[State, Progress]:
    with _reading(path):
        # From bytes, because Windows cannot replace a file that is mapped.
        state = safetensors_numpy.load(path.read_bytes())
        return state, _progress_in(state.pop(_PROGRESS))


def read_progress(path: Path) -> Progress:
    with _reading(path), safe_open(path, "numpy") as file:
        return _progress_in(file.get_tensor(_PROGRESS))


def _progress_in(text: Octets) -> Progress:
    stored = json.loads(text.tobytes())
    if (version := stored.pop("format")) != FORMAT:
        raise ValueError(f"it has format {version}, and this fedpriv reads format {FORMAT}")
    clients = stored.pop("clients")
    return Progress(**stored, clients=clients and ClientsPlace(*clients))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        raise UnusableCheckpointError(f"{path} cannot be read ({error!r})") from error


class ClientLog:
    def __init__(self, checkpoint: Path, states: StateStore, *, appends: bool) -> None:
        """`appends` is for a checkpoint in every round, which must cost no more than the cohort.

        Without it the file follows from the state alone, so one seed gives one file.
        """
        self._checkpoint = checkpoint
        self._states = states
        self._appends = appends
        self._place: ClientsPlace | None = None
        self._first_size = 0
        self._has_leftovers = True

    def write(self, round: int) -> ClientsPlace | None:
        """Returns what the next checkpoint must name, or None if no client has anything to keep."""
        place, self._place = self._place, None
        # Beginning anew at twice the size keeps the file small, at a constant cost for each entry.
        if self._appends and place and place.size < 2 * self._first_size:
            self._place = self._append(place)
        else:
            self._place = self._rewrite(round)
        return self._place

    def drop_unused(self) -> None:
        """Removes the files that the checkpoint on the disk does not name."""
        if not self._has_leftovers:
            return
        self._has_leftovers = False
        if found := list(self._checkpoint.parent.glob(f"{CLIENTS.format('*')}*")):
            place = read_progress(self._checkpoint).clients
            for path in found:
                if place is None or path != self._path(place.round):
                    path.unlink()

    def read(self, place: ClientsPlace | None) -> None:
        """Fills the store. If it raises UnusableCheckpointError, it has changed nothing."""
        if place is None:
            return
        path = self._path(place.round)
        try:
            if _checksum(path, place.size) != place.crc32:
                raise ValueError("it is not as it was written")
        except (OSError, ValueError) as error:
            raise UnusableCheckpointError(f"{path} cannot be read ({error!r})") from error
        with path.open("rb") as file:
            entries = msgpack.Unpacker(file, max_buffer_size=0)
            if (version := entries.unpack()) != _FORMAT:
                raise UnusableCheckpointError(f"{path} has format {version}, not {_FORMAT}")
            while entries.tell() < place.size:
                client, arrays = entries.unpack()
                self._states[wire.node_of(client)] = unpacked(arrays)

    def _path(self, round: int) -> Path:
        return self._checkpoint.with_name(CLIENTS.format(round))

    def _rewrite(self, round: int) -> ClientsPlace | None:
        entries = self._entries(only_changed=False)
        if (first := next(entries, None)) is None:
            return None
        tally = _Checksum(0, 0)
        parts = itertools.chain([msgpack.packb(_FORMAT), first], entries)
        replace_file(self._path(round), tally.counting(parts), mode=PRIVATE_FILE)
        self._first_size, self._has_leftovers = tally.size, True
        return ClientsPlace(round, tally.size, tally.crc32)

    def _append(self, place: ClientsPlace) -> ClientsPlace:
        tally = _Checksum(place.size, place.crc32)
        with self._path(place.round).open("ab") as file:
            file.writelines(tally.counting(self._entries(only_changed=True)))
            file.flush()
            os.fsync(file.fileno())
        return ClientsPlace(place.round, tally.size, tally.crc32)

    def _entries(self, *, only_changed: bool) -> Iterator[bytes]:
        for node, arrays in self._states.for_checkpoint(only_changed=only_changed):
            if arrays:
                yield msgpack.packb((wire.client_of(node), arrays))


@dataclass
class _Checksum:
    size: int
    crc32: int

    def counting(self, parts: Iterable[bytes]) -> Iterator[bytes]:
        for part in parts:
            self.size, self.crc32 = self.size + len(part), zlib.crc32(part, self.crc32)
            yield part


def _checksum(path: Path, size: int) -> int:
    crc32 = 0
    with path.open("rb") as file:
        while part := file.read(min(size - file.tell(), _BYTES_AT_ONCE)):
            crc32 = zlib.crc32(part, crc32)
    return crc32
