"""The checkpoint's files: the server's arrays, how far the run had come, and the clients' state."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors import numpy as safetensors_numpy

from fedpriv.arrays import Octets, State
from fedpriv.engine.state import Extent, StateStore
from fedpriv.runs.folder import CLIENTS

FORMAT = 2
_PROGRESS = "progress"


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
    """Chooses the file beside the checkpoint that the clients' state is saved in."""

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
        place, self._place, after = self._place, None, None
        # Beginning anew at twice the size keeps the file small, at a constant cost for each entry.
        if self._appends and place and place.size < 2 * self._first_size:
            round, after = place.round, Extent(place.size, place.crc32)
        if extent := self._states.save(self._path(round), after=after):
            self._place = ClientsPlace(round, *extent)
            if not after:
                self._first_size, self._has_leftovers = extent.size, True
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
        if place:
            with _reading(path := self._path(place.round)):
                self._states.load(path, Extent(place.size, place.crc32))

    def _path(self, round: int) -> Path:
        return self._checkpoint.with_name(CLIENTS.format(round))
