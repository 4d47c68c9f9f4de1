"""The tables of an experiment that belong to no plugin and no other subpackage."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_serializer, field_validator, model_validator

from fedpriv.data.dataset import Task
from fedpriv.privacy.settings import MOST_ROUNDS
from fedpriv.settings.base import Count, Settings

USUAL_RIDGE: dict[Task, float] = {"classification": 1.0, "regression": 1e-6, "ratings": 10.0}

# Starts the recorded name of something that was given from Python and cannot be imported.
OBJECT_PREFIX = "object:"

_Repeats = Annotated[int, Field(ge=1, le=10**6)]
_Weight = Annotated[float, Field(ge=1e-6, le=1e6)]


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
    class_weights: Literal["balanced"] | list[_Weight] | dict[str, _Weight] | None = None
    loss: Any = None

    @field_validator("loss")
    @classmethod
    def _loss_is_a_function(cls, loss: Any) -> Any:
        if not (loss is None or callable(loss) or (isinstance(loss, str) and ":" in loss)):
            raise ValueError(
                'is not a function. Write it as "module:function", such as "torch.nn:HuberLoss".'
            )
        return loss

    @field_serializer("loss")
    def _name_of_loss(self, loss: Any) -> str | None:
        if not callable(loss):
            return loss
        return f"{OBJECT_PREFIX}{getattr(loss, '__name__', type(loss).__name__)}"

    @model_validator(mode="after")
    def _one_loss_is_chosen(self) -> Self:
        if self.loss is not None and self.class_weights is not None:
            raise ValueError(
                "training.class_weights weighs the usual loss, which training.loss replaces. "
                "Remove it, and weigh the classes in your own loss."
            )
        return self


class EvaluationSettings(Settings):
    every: Annotated[int, Field(ge=0)] = 1
    fine_tune: bool | None = None
    per_client: bool = True
    view_megabytes: Annotated[float, Field(gt=0, le=1e6)] = 200.0

    @property
    def view_bytes(self) -> int:
        return int(self.view_megabytes * 1e6)


class EngineSettings(Settings):
    backend: Literal["auto", "local", "ray"] = "auto"
    workers: Count | None = None
    device: str = "cpu"
