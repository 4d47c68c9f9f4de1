"""The clients' part of a checkpoint: a file beside it, written and read one client at a time.

It is a sequence of MessagePack values: the format, and then a client's id and its packed arrays,
again and again. A later entry replaces an earlier one. The checkpoint says how much of which file
counts, so whatever a kill leaves half written is passed over.
"""

import itertools
import os
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgpack

from fedpriv.engine import flower
from fedpriv.engine.state_forms import unpacked
from fedpriv.engine.state_store import StateStore
from fedpriv.paths import PRIVATE_FILE, replace_file
from fedpriv.runs.checkpoint import ClientsPlace, UnusableCheckpointError, read_progress
from fedpriv.runs.folder import CLIENTS

_FORMAT = 1
_BYTES_AT_ONCE = 2**20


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
                self._states[flower.node_of(client)] = unpacked(arrays)

    def _path(self, round: int) -> Path:
        return self._checkpoint.with_name(CLIENTS.format(round))

    def _rewrite(self, round: int) -> ClientsPlace | None:
        entries = self._entries(only_changed=False)
        if (first := next(entries, None)) is None:
            return None
        tally = _Tally(0, 0)
        parts = itertools.chain([msgpack.packb(_FORMAT), first], entries)
        replace_file(self._path(round), tally.counting(parts), mode=PRIVATE_FILE)
        self._first_size, self._has_leftovers = tally.size, True
        return ClientsPlace(round, tally.size, tally.crc32)

    def _append(self, place: ClientsPlace) -> ClientsPlace:
        tally = _Tally(place.size, place.crc32)
        with self._path(place.round).open("ab") as file:
            file.writelines(tally.counting(self._entries(only_changed=True)))
            file.flush()
            os.fsync(file.fileno())
        return ClientsPlace(place.round, tally.size, tally.crc32)

    def _entries(self, *, only_changed: bool) -> Iterator[bytes]:
        for node, arrays in self._states.for_checkpoint(only_changed=only_changed):
            if arrays:
                yield msgpack.packb((flower.client_of(node), arrays))


@dataclass
class _Tally:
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
