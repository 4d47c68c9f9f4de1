"""Sends a run to the MLflow server or database that the user named, and to nowhere else."""

import os
import time
from collections.abc import Mapping
from typing import Any

from fedpriv.errors import InputError
from fedpriv.settings.base import show
from fedpriv.tracking.settings import Heading, library

# By default it tries for minutes to reach a server, and the run would stand still meanwhile.
_IMPATIENCE = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2", "MLFLOW_HTTP_REQUEST_TIMEOUT": "10"}
_SECONDS_BETWEEN_BATCHES = 2.0
_KEY_TAG = "fedpriv.key"
_NOTE_TAG = "mlflow.note.content"
_ROUND = "round"
_ENDINGS = {"interrupted": "KILLED", **dict.fromkeys(("failed", "diverged", "aborted"), "FAILED")}


class MlflowLog:
    """Has a client of its own, so the caller's active MLflow run and tracking URI stay as set."""

    def __init__(self, place: str, experiment: str) -> None:
        self.setting = f"tracking.mlflow = {show(place)}"
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
        for name, value in _IMPATIENCE.items():
            os.environ.setdefault(name, value)
        self._mlflow = library("mlflow", extra="mlflow")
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
