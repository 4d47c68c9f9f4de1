"""A finished run or a release as Python sees it, and reopening one from its folder."""

import json
import os
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedpriv.errors import InputError
from fedpriv.experiment.reading import read_toml
from fedpriv.paths import user_path
from fedpriv.runs import folder as files
from fedpriv.runs import migrations
from fedpriv.runs.certificate import CUSTOM, is_release, read_certificate, require_bound_files
from fedpriv.settings.base import show
from fedpriv.watcher import Warnings

if TYPE_CHECKING:
    import pandas as pd
    from numpy.typing import NDArray
    from torch import nn


class Run:
    """What `fedpriv.run` and `fedpriv.load` return; only they make one.

    `summary` is the content of summary.json, and `metrics` holds a dict for each round.
    """

    def __init__(
        self,
        summary: dict[str, Any],
        metrics: list[dict[str, Any]],
        experiment: dict[str, Any],
        make_model: "Callable[[], nn.Module] | None",
        preprocessing: Mapping[str, Any] | None = None,
    ) -> None:
        self.summary = summary
        self.metrics = metrics
        self._experiment = experiment
        self._make_model = make_model
        self._preprocessing = preprocessing

    @cached_property
    def model(self) -> "nn.Module":
        """The final model, in evaluation mode."""
        self._require_model()
        assert self._make_model
        return self._make_model()

    def _require_model(self) -> None:
        """Raises InputError for a run of statistics alone."""
        if self._experiment.get("rounds") == 0:
            raise InputError(
                "This run has rounds = 0, so it holds statistics and no model. To train one, set "
                "rounds and data.label, and run it again."
            )

    def predict(self, rows: Any) -> "pd.DataFrame":
        """Applies the run's preprocessing and model to a file, folder, DataFrame or array."""
        from fedpriv.runs.prediction import predict

        return predict(self, rows)

    def encode(self, rows: Any) -> "NDArray[Any]":
        """Takes rows as `predict` does, and returns the inputs for `model` and `personalize`."""
        from fedpriv.runs.prediction import encoded

        return encoded(self, rows)

    def personalize(self, inputs: Any, labels: Any) -> "nn.Module":
        """Returns one user's own model: the run's body, under a head fitted to that user's rows.

        The user need not have taken part. `inputs` are as the model takes them, which for ratings
        is the items' numbers. Bad input raises InputError.
        """
        from fedpriv.runs.prediction import personal_model

        return personal_model(self.model, self._experiment, self.summary["data"], inputs, labels)

    def __repr__(self) -> str:
        from fedpriv.report.figures import figure_rows

        return "\n".join(f"{row.label}: {row.text}" for row in figure_rows(self.summary))

    def _repr_html_(self) -> str:
        from fedpriv.report.page import render_body

        return render_body(self.summary, self.metrics, self._experiment)


class Release(Run):
    """A released folder. Its `summary` has what the certificate says, and it has no `metrics`."""

    @classmethod
    def open(cls, folder: Path, model: Any) -> "Release":
        """Raises InputError unless every file is as it was signed."""
        try:
            certificate, _ = read_certificate(folder)
            require_bound_files(folder, certificate)
            steps = folder / files.PREPROCESSING
            preprocessing = json.loads(steps.read_bytes()) if steps.exists() else None
        except (OSError, ValueError) as error:
            reason = str(error)
            if isinstance(error, OSError):
                reason = f"{error.filename} cannot be read: {error.strerror}"
            raise InputError(
                f"The release in {folder} cannot be used: {reason}. Get it again from its owner."
            ) from None
        summary = certificate.model_dump(mode="json")
        summary |= {"status": "released", "data": {}}
        experiment: dict[str, Any] = {}
        if facts := certificate.model:
            summary["data"] = facts.model_dump(
                include={"task", "input_shape", "classes", "row_format"}
            )
            experiment = {
                # Every weight is stored, so the first ones may be any.
                "seed": 0,
                "data": {"client_column": facts.client_column},
                "model": facts.architecture,
                "strategy": facts.strategy,
                "training": {"ridge": facts.ridge} if facts.ridge else {},
            }

        def make_model() -> "nn.Module":
            if model is None and experiment["model"]["name"] == CUSTOM:
                raise InputError(
                    f"The model in {folder} is built by its owner's code, and a release holds no "
                    'code. Get that code, and name it: fedpriv.load(DIR, model="file.py:function"),'
                    " or `fedpriv predict --model file.py:function`. Any model.onnx needs none."
                )
            return _stored_model(folder, experiment, summary, model)

        return cls(summary, [], experiment, make_model, preprocessing)

    def _require_model(self) -> None:
        if not self.summary["model"]:
            raise InputError(
                "This release holds statistics alone, and no model. Read them in its report.html, "
                'or in `summary["statistics"]`.'
            )

    def __repr__(self) -> str:
        from fedpriv.report.board import verdict_text

        return verdict_text(self.summary)

    def _repr_html_(self) -> str:
        from fedpriv.report.board import render_board

        return render_board(self.summary, as_document=False)


def load(run_dir: str | os.PathLike[str], *, model: Any = None) -> Run:
    """Reopens a run's folder or a release, or raises InputError.

    A run that was killed, or is still going, has the status "incomplete". Its privacy is priced
    from its ledger, and its model is the last checkpoint's. `model` is the code of a model of your
    own, as `model.name` takes it. No folder holds code, and a release does not even name any.
    """
    if isinstance(run_dir, str | os.PathLike) and is_release(user_path(run_dir)):
        return Release.open(user_path(run_dir).absolute(), model)
    return load_run(run_dir, model)


def load_run(run_dir: str | os.PathLike[str], model: Any = None) -> Run:
    """As `load`, for work that needs the whole record of a run, which a release lacks."""
    if not isinstance(run_dir, str | os.PathLike):
        raise InputError(f"run_dir = {show(run_dir)} is not a path. Give a run folder's path.")
    folder = user_path(run_dir).absolute()
    if is_release(folder):
        raise InputError(f"{folder} is a release. Give the folder of the run that it came from.")
    try:
        summary = json.loads((folder / files.SUMMARY).read_bytes())
        version, status = summary["format"], summary["status"]
        metrics = files.read_metrics(folder / files.METRICS)
        steps = folder / files.PREPROCESSING
        preprocessing = json.loads(steps.read_bytes()) if steps.exists() else None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{folder} does not hold a whole run: {error!r}. Give the folder that a run wrote, "
            f"with its {files.SUMMARY} and {files.METRICS}."
        ) from error
    if version not in range(1, files.FORMAT + 1):
        raise InputError(
            f"{folder} has format {show(version)}, and this fedpriv reads up to format "
            f"{files.FORMAT}. Upgrade fedpriv."
        )
    experiment = read_toml(folder / files.EXPERIMENT)
    try:
        summary = migrations.current_summary(summary, experiment)
        Warnings().tell(*migrations.doubts_about(experiment, summary))
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"The run in {folder} is damaged: {error!r}. Restore it from a copy."
        ) from error
    if status == "incomplete":
        summary |= {"rounds": len(metrics), **_spending_in(folder)}
    make_model = partial(_stored_model, folder, experiment, summary, model)
    return Run(summary, metrics, experiment, make_model, preprocessing)


def _stored_model(
    folder: Path, experiment: dict[str, Any], summary: Mapping[str, Any], code: Any
) -> "nn.Module":
    from fedpriv.runs.stored_model import read_model

    if code is not None:
        experiment = experiment | {"model": experiment["model"] | {"name": code}}
    return read_model(folder, experiment, summary)


def _spending_in(folder: Path) -> dict[str, Any]:
    from fedpriv.runs.summary import describe_spending

    ledger = migrations.ledger_in(folder)
    return describe_spending(ledger.guarantee, ledger.spending)
