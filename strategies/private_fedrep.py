"""Private FedRep (arXiv 2506.19220): a private shared body, and heads that never leave a client."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from pydantic import Field

from fedpriv.data.dataset import Task
from fedpriv.engine import wire
from fedpriv.engine.strategy import received_mean
from fedpriv.privacy.protocol import Traits
from fedpriv.privacy.settings import ClipNorm
from fedpriv.settings.base import Decay, OnlyWith, Positive, default_by

from .bases import SpectralStart, orthonormal_rows

_LINEAR = OnlyWith("form", "linear")


class PrivateFedRep(SpectralStart):
    """Learns a shared representation under DP, while each client keeps a head of its own."""

    form: Literal["linear", "neural"] = "linear"
    """The paper's linear form, or any model with its last linear layer as the head. Without it,
    classification gets `neural`."""
    server_learning_rate: Positive = default_by("form", "linear", 1.5, 3.0)
    """The step size on the body. By default 1.5 for `linear` and 3 for `neural`."""
    batches: Literal["same", "disjoint"] = default_by("form", "linear", "same", "disjoint")
    """Whether the head and the gradient use the same rows, or a fresh split in each round. By
    default `same` for `linear` and `disjoint` for `neural`."""
    start_share: Annotated[Decay, _LINEAR] = 0.3
    start_clip_norm: Annotated[ClipNorm, _LINEAR] = 2.0
    warm_start: Annotated[float, Field(ge=0, le=1), OnlyWith("form", "neural")] = 0.0
    """The ridge pulls towards this times the client's last head."""

    @classmethod
    def defaults_for(cls, task: Task) -> dict[str, Any]:
        return {"form": "linear" if task == "regression" else "neural"}

    def client_half(self) -> str:
        return f"fedrep-{self.form}"

    def traits(self) -> Traits:
        opening = self.opening() if self.form == "linear" else None
        clip_norm = 0.5 if self.form == "linear" else 1.0
        return Traits(opening=opening, usual_adjacency="replace", usual_clip_norm=clip_norm)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        config["batches"], config["warm-start"] = self.batches, self.warm_start
        return self.instructions(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        moved = self.sent + self.server_learning_rate * received_mean(replies)
        if self.form == "linear":
            moved = orthonormal_rows(moved, self.facts.shapes)
        return wire.pack(moved), None
