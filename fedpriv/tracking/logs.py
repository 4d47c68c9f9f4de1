"""The logs that a run can be sent to: TensorBoard's event files, and MLflow."""

import os
import re
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

from fedpriv.errors import InputError
from fedpriv.settings.base import show

_LONGEST_NAME = 60

# By default MLflow tries for minutes to reach a server, and the run would stand still meanwhile.
_IMPATIENCE = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2", "MLFLOW_HTTP_REQUEST_TIMEOUT": "10"}
_SECONDS_BETWEEN_BATCHES = 2.0
_KEY_TAG = "fedpriv.key"
_NOTE_TAG = "mlflow.note.content"
_ROUND = "round"
_ENDINGS = {"interrupted": "KILLED", **dict.fromkeys(("failed", "diverged", "aborted"), "FAILED")}


@dataclass(frozen=True, kw_only=True)
class Heading:
    # From the widest to the run's own, such as a study, a variant and a repeat
    names: tuple[str, ...]
    # The same each time that the run resumes. It tells nothing of the seed or the data.
    key: str
    is_resumed: bool
    settings: dict[str, Any]
    note: str


class Log(Protocol):
    """It checks its place when it is made, and then takes one run after another."""

    setting: str

    def begin(self, heading: Heading) -> None: ...

    def add(self, round: int, numbers: Mapping[str, float]) -> None:
        """A run that resumes adds its earlier rounds again."""

    def end(self, round: int, numbers: Mapping[str, float], *, status: str, note: str) -> None: ...


def _library(module: str, *, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError:
        raise InputError(
            f"tracking.{extra} needs the package {module}. Install the project with its extra, as "
            f'in pip install "PATH[{extra}]", where PATH is the project\'s folder.'
        ) from None


class TensorBoardLog:
    """Writes in the caller's thread: the usual writer's own would hang the run on a full disk."""

    def __init__(self, folder: str) -> None:
        self.setting = f"tracking.tensorboard = {show(folder)}"
        self._folder = Path(folder)
        self._board = _library("tensorboardX", extra="tensorboard")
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


class MlflowLog:
    """The server or database that the user named, and no other.

    It has a client of its own, so the caller's active MLflow run and tracking URI stay as set.
    """

    def __init__(self, place: str, experiment: str) -> None:
        self.setting = f"tracking.mlflow = {show(place)}"
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
        for name, value in _IMPATIENCE.items():
            os.environ.setdefault(name, value)
        self._mlflow = _library("mlflow", extra="mlflow")
        # If it was imported earlier, this makes it read the switch again.
        self._mlflow.telemetry.set_telemetry_client()
        try:
            self._client = self._mlflow.MlflowClient(tracking_uri=place, registry_uri=place)
            found = self._client.get_experiment_by_name(experiment)
            self._experiment_id = (
                found.experiment_id if found else self._client.create_experiment(experiment)
            )
        except Exception as error:
            raise InputError(
                f"{self.setting} cannot be used: {error}\nCorrect it, or remove it."
            ) from error
        if found and found.lifecycle_stage != "active":
            raise InputError(
                f"tracking.mlflow_experiment = {show(experiment)} has been deleted in MLflow. "
                "Restore it there, or choose another name."
            )

    def begin(self, heading: Heading) -> None:
        client, earlier = self._client, []
        self._waiting: list[Any] = []
        self._sent_at = time.monotonic()
        if heading.is_resumed:
            condition = f"tags.`{_KEY_TAG}` = '{heading.key}'"
            earlier = client.search_runs([self._experiment_id], condition, max_results=1)
        tags = {_KEY_TAG: heading.key, _NOTE_TAG: heading.note}
        name = "/".join(heading.names)
        run = earlier[0] if earlier else client.create_run(self._experiment_id, None, tags, name)
        self._run_id = run.info.run_id
        self._last_round = run.data.metrics.get(_ROUND, 0)
        if earlier:
            client.update_run(self._run_id, "RUNNING")
        # MLflow never changes a parameter, so a resumed run keeps those that it began with.
        params = [
            self._mlflow.entities.Param(key, value if isinstance(value, str) else show(value))
            for key, value in heading.settings.items()
            if key not in run.data.params
        ]
        client.log_batch(self._run_id, params=params, synchronous=True)

    def add(self, round: int, numbers: Mapping[str, float]) -> None:
        if round > self._last_round:
            self._keep(round, {**numbers, _ROUND: round})
        if time.monotonic() - self._sent_at > _SECONDS_BETWEEN_BATCHES:
            self._send()

    def end(self, round: int, numbers: Mapping[str, float], *, status: str, note: str) -> None:
        self._keep(round, numbers)
        self._send({"fedpriv.status": status, _NOTE_TAG: note})
        self._client.set_terminated(self._run_id, _ENDINGS.get(status, "FINISHED"))

    def _keep(self, round: int, numbers: Mapping[str, float]) -> None:
        now, metric = int(time.time() * 1000), self._mlflow.entities.Metric
        self._waiting += [metric(name, value, now, round) for name, value in numbers.items()]

    def _send(self, tags: Mapping[str, str] = {}) -> None:
        tagged = [self._mlflow.entities.RunTag(key, value) for key, value in tags.items()]
        self._client.log_batch(self._run_id, self._waiting, tags=tagged, synchronous=True)
        self._waiting, self._sent_at = [], time.monotonic()
