"""Passes a run on to each tracker. One that fails is dropped, with a warning."""

import hashlib
import secrets
import socket
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from fedpriv.tracking import settings
from fedpriv.tracking.logs import Heading, Log, MlflowLog, TensorBoardLog
from fedpriv.tracking.settings import Table, TrackingSettings

# They tell a run from an earlier one in the same folder, and cannot change when it resumes.
_LASTING_TABLES = ("rounds", "training", "sampling", "privacy")


class Trackers:
    def __init__(self, settings: TrackingSettings | None, warn: Callable[[str], None]) -> None:
        """Raises InputError if a tracker is not installed, or its place cannot be used."""
        settings = settings or TrackingSettings()
        self.sends_not_private = settings.not_private
        self._warn = warn
        self._logs: list[Log] = []
        if settings.tensorboard:
            self._logs.append(TensorBoardLog(settings.tensorboard))
        if settings.mlflow:
            self._logs.append(MlflowLog(settings.mlflow, settings.mlflow_experiment))
        self._has_begun = False

    def __bool__(self) -> bool:
        return bool(self._logs)

    def begin(
        self,
        names: tuple[str, ...],
        content: Table,
        lines: Iterable[Table],
        *,
        folder: Path | None = None,
        is_resumed: bool = False,
    ) -> None:
        """`lines` are the rounds that have been played already."""
        self._content, self._has_begun = content, True
        heading = Heading(
            names=names,
            key=_key(folder, content),
            is_resumed=is_resumed,
            settings=self._allowed(settings.settings_of(content)),
            note=settings.note_on(content),
        )
        self._each(lambda log: log.begin(heading))
        for line in lines:
            self.add(line)

    def add(self, line: Table) -> None:
        self._each(
            lambda log: log.add(line["round"], self._allowed(settings.numbers_of_round(line)))
        )

    def end(self, summary: Table) -> None:
        def end(log: Log) -> None:
            numbers = self._allowed(settings.numbers_of_result(summary))
            note = settings.note_on(self._content, summary)
            log.end(summary["rounds"], numbers, status=summary["status"], note=note)

        if self._has_begun:
            self._each(end)

    def _allowed(self, named: dict[str, Any]) -> dict[str, Any]:
        return {
            name: value
            for name, value in named.items()
            if self.sends_not_private or not name.startswith(settings.NOT_PRIVATE)
        }

    def _each(self, step: Callable[[Log], None]) -> None:
        for log in list(self._logs):
            try:
                step(log)
            except Exception as error:
                self._logs.remove(log)
                self._warn(f"{log.setting} failed, and gets no more. The work goes on: {error}")


def _key(folder: Path | None, content: Table) -> str:
    """The run's id would serve, but it follows from the seed, and so would confirm a guess."""
    if folder is None:
        return secrets.token_hex(16)
    known_by = [socket.gethostname(), folder.resolve(), *map(content.get, _LASTING_TABLES)]
    return hashlib.sha256(repr(known_by).encode()).hexdigest()[:32]
