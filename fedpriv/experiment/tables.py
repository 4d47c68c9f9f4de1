"""The tables of an experiment that belong to no plugin and no other subpackage."""

from typing import Annotated, Literal

from pydantic import Field

from fedpriv.data.dataset import Task
from fedpriv.privacy.settings import MOST_ROUNDS
from fedpriv.settings.base import Count, Settings

USUAL_RIDGE: dict[Task, float] = {"classification": 1.0, "regression": 1e-6, "ratings": 10.0}

_Repeats = Annotated[int, Field(ge=1, le=10**6)]


class TopSettings(Settings):
    """The keys before the first table."""

    format: Literal[1] = 1
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    rounds: Annotated[int, Field(ge=1, le=MOST_ROUNDS)] = 40


class TrainingSettings(Settings):
    alternatives = (("epochs", "steps"),)

    # Training runs in float32.
    learning_rate: Annotated[float, Field(ge=0, le=1e38)] = 0.05
    weight_decay: Annotated[float, Field(ge=0, le=1e6)] = 0.0
    batch_size: Count = 50
    epochs: _Repeats | None = None
    steps: _Repeats | None = None
    ridge: Annotated[float, Field(ge=1e-12, le=1e12)] | None = None


class EvaluationSettings(Settings):
    every: Annotated[int, Field(ge=0)] = 1
    fine_tune: bool | None = None
    view_megabytes: Annotated[float, Field(gt=0, le=1e6)] = 200.0

    @property
    def view_bytes(self) -> int:
        return int(self.view_megabytes * 1e6)


class EngineSettings(Settings):
    backend: Literal["auto", "local", "ray"] = "auto"
    workers: Count | None = None
    device: str = "cpu"
