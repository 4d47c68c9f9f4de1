"""The checkpoint: a run's named arrays, and beside them how far its other records had come."""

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
