"""The run folder: its files' names, and how each is written."""

import itertools
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import tomli_w
from safetensors import numpy as safetensors_numpy

from fedpriv.arrays import State
from fedpriv.errors import InputError
from fedpriv.paths import user_path
from fedpriv.settings.validation import show

# The version of the folder as a whole, recorded in the summary. The checkpoint repeats it.
FORMAT = 1

EXPERIMENT = "experiment.toml"
SUMMARY = "summary.json"
METRICS = "metrics.jsonl"
LEDGER = "ledger.jsonl"
MODEL = "model.safetensors"
REPORT = "report.html"
CHECKPOINT = "checkpoint.safetensors"
VIEWS = "views.safetensors"
_FILES = (EXPERIMENT, SUMMARY, METRICS, LEDGER, MODEL, REPORT, CHECKPOINT, VIEWS)


def unused_path(parent: Path, title: str) -> Path:
    names = itertools.chain([title], (f"{title}-{number}" for number in itertools.count(2)))
    return next(parent / name for name in names if not os.path.lexists(parent / name))


class _NewFolder:
    """Nothing is written before `create`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"out = {show(path)} is not a path. Give a folder's path, or None.")
        self.path = user_path(path)
        for name in _FILES:
            if os.path.lexists(self.path / name):
                raise InputError(
                    f"{self.path} already holds {name}, and a run never overwrites a file. "
                    "Choose another folder with --out, or with `out` in Python."
                )

    def write(self, name: str, content: bytes) -> None:
        """Replaces a file in one step, so that a kill leaves the old one or the new one."""
        partial = self.path / f"{name}.partial"
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self.path / name)

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        self.write(SUMMARY, f"{json.dumps(summary, indent=2, allow_nan=False)}\n".encode())

    @contextmanager
    def _made(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            yield
        except OSError as error:
            raise InputError(
                f"{self.path} cannot be used as the run's folder: {error.strerror}. "
                "Choose another with --out, or with `out` in Python."
            ) from error


class AttackFolder(_NewFolder):
    """For the summary and the report of attacks on a run that has ended."""

    def create(self) -> None:
        with self._made():
            (self.path / REPORT).touch(exist_ok=False)


class RunFolder(_NewFolder):
    def create(self) -> BinaryIO:
        """Returns the open ledger. Of two runs that want one folder, only one can create it."""
        with self._made():
            ledger = (self.path / LEDGER).open("xb")
            (self.path / METRICS).touch()
        return ledger

    def write_experiment(self, content: Mapping[str, Any]) -> None:
        self.write(EXPERIMENT, tomli_w.dumps(content).encode())

    def write_checkpoint(self, state: State) -> None:
        arrays = {name: np.asarray(values, order="C") for name, values in state.items()}
        self.write(CHECKPOINT, safetensors_numpy.save(arrays, metadata={"format": str(FORMAT)}))

    def append_metrics(self, line: Mapping[str, Any]) -> None:
        with (self.path / METRICS).open("ab") as file:
            file.write(f"{json.dumps(line, allow_nan=False)}\n".encode())
