"""A finished run as Python sees it, and reopening one from its folder."""

import json
import os
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedpriv.errors import InputError
from fedpriv.experiment.reading import read_toml
from fedpriv.paths import user_path
from fedpriv.runs import folder as files
from fedpriv.runs import migrations
from fedpriv.settings.base import show
from fedpriv.watcher import Warnings

if TYPE_CHECKING:
    import pandas as pd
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


def load(run_dir: str | os.PathLike[str]) -> Run:
    """Reopens a run's folder, or raises InputError.

    A run that was killed, or is still going, has the status "incomplete". Its privacy is priced
    from its ledger, and its model is the last checkpoint's.
    """
    if not isinstance(run_dir, str | os.PathLike):
        raise InputError(f"run_dir = {show(run_dir)} is not a path. Give a run folder's path.")
    folder = user_path(run_dir).absolute()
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

    def make_model() -> "nn.Module":
        from fedpriv.runs.stored_model import read_model

        return read_model(folder, experiment, summary)

    return Run(summary, metrics, experiment, make_model, preprocessing)


def _spending_in(folder: Path) -> dict[str, Any]:
    from fedpriv.runs.summary import describe_spending

    ledger = migrations.ledger_in(folder)
    return describe_spending(ledger.guarantee, ledger.spending)
