"""The checkpoint: a run's named arrays, and beside them how far its other records had come."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors import numpy as safetensors_numpy

from fedpriv.arrays import State

FORMAT = 1
_PROGRESS = "progress"


class UnusableCheckpointError(Exception):
    """The run cannot go on from the checkpoint. The message says why, as a clause."""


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

    def as_state(self) -> State:
        text = json.dumps({"format": FORMAT, **asdict(self)})
        return {_PROGRESS: np.frombuffer(text.encode(), dtype=np.uint8)}


def read_checkpoint(path: Path) -> tuple[State, Progress]:
    try:
        # From bytes, because Windows cannot replace a file that is mapped.
        state = safetensors_numpy.load(path.read_bytes())
        stored = json.loads(state.pop(_PROGRESS).tobytes())
        if (version := stored.pop("format")) != FORMAT:
            raise ValueError(f"it has format {version}, and this fedpriv reads {FORMAT}")
        return state, Progress(**stored)
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        raise UnusableCheckpointError(f"{path} cannot be read ({error!r})") from error
