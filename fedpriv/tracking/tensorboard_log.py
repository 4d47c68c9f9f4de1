"""Writes a run as one of TensorBoard's event files."""

import re
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedpriv.errors import InputError
from fedpriv.settings.base import show
from fedpriv.tracking.settings import Heading, library

_LONGEST_NAME = 60


class TensorBoardLog:
    """Writes in the caller's thread: the usual writer's own would hang the run on a full disk."""

    def __init__(self, folder: str) -> None:
        self.setting = f"tracking.tensorboard = {show(folder)}"
        self._folder = Path(folder)
        self._board = library("tensorboardX", extra="tensorboard")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise InputError(
                f"{self.setting} cannot be written to: {error.strerror}. Choose another folder."
            ) from None

    def begin(self, heading: Heading) -> None:
        *parents, name = (
            re.sub(r"[^\w=,.+ -]|^\.", "_", name)[:_LONGEST_NAME] for name in heading.names
        )
        folder = self._folder.joinpath(*parents, f"{name}-{heading.key[:8]}")
        folder.mkdir(parents=True, exist_ok=True)
        self._settings = heading.settings
        # Files are read in the order of their names, which count whole seconds.
        suffix = f".{time.time_ns()}"
        self._file = self._board.event_file_writer.EventsWriter(str(folder / "events"), suffix)
        # This makes TensorBoard forget what the run had written before it resumed.
        self._write(0, session_log={"status": "START"})
        self._write(0, summary=self._board.summary.text("privacy", heading.note))
        # Indented lines are not read as Markdown.
        listed = "\n".join(f"    {key} = {show(value)}" for key, value in heading.settings.items())
        self._write(0, summary=self._board.summary.text("settings", listed))

    def add(self, round: int, numbers: Mapping[str, float]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in numbers.items()]
        self._write(round, summary={"value": values})

    def end(self, round: int, numbers: Mapping[str, float], *, status: str, note: str) -> None:
        self.add(round, numbers)
        self._write(round, summary=self._board.summary.text("privacy", note))
        settings = {
            key: value if isinstance(value, str | int | float) else show(value)
            for key, value in self._settings.items()
        }
        for summary in self._board.summary.hparams(settings | {"status": status}, dict(numbers)):
            self._write(round, summary=summary)
        self._file.close()

    def _write(self, step: int, **content: Any) -> None:
        event = self._board.proto.event_pb2.Event(wall_time=time.time(), step=step, **content)
        self._file.write_event(event)
        self._file.flush()
