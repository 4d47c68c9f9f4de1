"""What a node keeps on its volume for one run: heads, momentum, and the turns that it has taken."""

import json
from pathlib import Path

import safetensors
from flwr.app import RecordDict
from safetensors import numpy as safetensors_numpy

from fedpriv.deploy import layout
from fedpriv.deploy.refusals import Refusal, RefusedError
from fedpriv.engine import wire
from fedpriv.errors import InputError


class SiteStore:
    """A protocol's passing secrets are in `state` too, but stay in memory, and die with it."""

    def __init__(self, party: Path, run_id: str) -> None:
        self._path = party / layout.STATE / f"{run_id}.safetensors"
        self.state = RecordDict()
        self._round, self._steps = -1, list[str]()
        if self._path.exists():
            self._read()

    def take_turn(self, round: int, step: str) -> None:
        """Returns once the turn is on the disk, so that not even a crash lets it come again."""
        if round < self._round or (round == self._round and step in self._steps):
            raise RefusedError(Refusal.REPEATED, f"It was {step} in round {round}.")
        self._steps = [*self._steps, step] if round == self._round else [step]
        self._round = round
        self.save()

    def save(self) -> None:
        arrays = {
            f"{name}/{key}": values
            for name, record in self.state.array_records.items()
            for key, values in wire.unpack_state(record).items()
        }
        notes = {"format": str(layout.FORMAT), "turn": json.dumps([self._round, self._steps])}
        layout.write_privately(self._path, safetensors_numpy.save(arrays, metadata=notes))

    def _read(self) -> None:
        try:
            with safetensors.safe_open(self._path, "numpy") as file:
                notes, arrays = file.metadata(), {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            if notes["format"] != str(layout.FORMAT):
                raise ValueError(f"it has format {notes['format']}, not {layout.FORMAT}")
            self._round, self._steps = json.loads(notes["turn"])
        except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
            raise InputError(
                f"{self._path} cannot be read: {error}. Restore it from a copy: without it the "
                "site could answer a round twice."
            ) from None
        for name in {path.partition("/")[0] for path in arrays}:
            own = (path for path in arrays if path.startswith(f"{name}/"))
            self.state[name] = wire.pack_state({p.partition("/")[2]: arrays[p] for p in own})
