"""The `[tracking]` table."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from fedpriv.paths import user_path
from fedpriv.settings.base import Settings

SQLITE = "sqlite:///"

_Text = Annotated[str, Field(min_length=1, max_length=4096)]


class TrackingSettings(Settings):
    tensorboard: _Text | None = None
    """The folder to log to, from the working directory. Each run gets a folder in it."""
    mlflow: _Text | None = None
    """An MLflow server, as `"http://host:5000"`, or a database file, as `"sqlite:///mlflow.db"`."""
    mlflow_experiment: _Text = "fedpriv"
    """The MLflow experiment that the runs are filed under. It is made if it is missing."""
    not_private: bool = False
    """Also logs what no guarantee covers, under names that start with `not_private/`: the seed,
    the updates' norms, the strategy's numbers, leakage, cost and a study's tuning runs."""

    # Paths are made absolute, so that a run that resumes elsewhere finds the same log.
    @field_validator("tensorboard")
    @classmethod
    def _is_a_folder(cls, folder: str) -> str:
        if "://" in folder:
            raise ValueError("is a URL. Give a folder on this machine.")
        return str(user_path(folder).absolute())

    @field_validator("mlflow")
    @classmethod
    def _is_a_place(cls, place: str) -> str:
        if place.startswith(SQLITE) and (file := place.removeprefix(SQLITE)):
            return f"{SQLITE}{user_path(file).absolute()}"
        url = urlsplit(place)
        if url.scheme not in ("http", "https") or not url.hostname:
            raise ValueError(
                'is neither a server nor a database file. Write it like "http://host:5000" or '
                f'"{SQLITE}mlflow.db".'
            )
        if url.username:
            raise ValueError(
                "holds a login, which would be written into the run's folder and report. Put it in "
                "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD."
            )
        return place
