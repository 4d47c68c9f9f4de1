"""Private FedRep (arXiv 2506.19220): a private shared body, and heads that never leave a client."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from numpy.typing import NDArray
from pydantic import Field

from fedpriv.arrays import Floats
from fedpriv.data.dataset import TaskKind
from fedpriv.engine import wire
from fedpriv.engine.strategy import Strategy, received_mean
from fedpriv.models.heads import packed_size, unpacked
from fedpriv.privacy.facts import Opening, Traits
from fedpriv.privacy.settings import ClipNorm
from fedpriv.settings.base import Decay, OnlyWith, Positive, default_by

START = "start"
_LINEAR = OnlyWith("form", "linear")


class SpectralStart(Strategy):
    """Starts from the leading eigenvectors of the clients' noisy mean moment."""

    start_share: Decay = 0.3
    """The private start's part of the budget, in mu^2. With 0 the basis starts at random."""
    start_clip_norm: ClipNorm = 2.0
    """The bound on a client's matrix in the private start."""

    def opening(self) -> Opening | None:
        """With no share of the budget there is no opening, and the basis starts at random."""
        share = self.start_share
        return Opening(phase=START, share=share, clip_norm=self.start_clip_norm) if share else None

    def update_size(self, shapes: Mapping[str, tuple[int, ...]], phase: str) -> int:
        if phase != START:
            return super().update_size(shapes, phase)
        ((_, dimensions),) = shapes.values()
        return packed_size(dimensions)

    def play_round(
        self, server_round: int, arrays: ArrayRecord, grid: Grid
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if server_round > 0:
            return super().play_round(server_round, arrays, grid)
        asked = self.instructions(server_round, arrays, ConfigRecord(), grid, START)
        moment = received_mean(grid.send_and_receive(asked))
        if not (moment.any() and np.isfinite(moment).all()):
            return None, None
        ((rank, _),) = self.facts.shapes.values()
        # The signal has no negative eigenvalue, so a singular value decomposition would pick noise.
        leading = np.linalg.eigh(unpacked(moment)).eigenvectors[:, ::-1].T[:rank]
        # An eigenvector's sign depends on the library, so each gets its largest entry positive.
        signs = np.sign(leading[np.arange(rank), np.abs(leading).argmax(axis=1)])
        return wire.pack((signs[:, None] * leading).astype(np.float32).reshape(-1)), None


def orthonormal_rows(basis: NDArray[Any], shapes: Mapping[str, tuple[int, ...]]) -> Floats:
    """Returns Q of the flat basis's QR, with the signs that do not depend on the library."""
    (shape,) = shapes.values()
    if not np.isfinite(basis).all():
        return basis.astype(np.float32)
    q, r = np.linalg.qr(basis.astype(np.float64).reshape(shape).T)
    return (q * np.where(np.diag(r) < 0, -1, 1)).T.astype(np.float32).reshape(-1)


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
    def defaults_for(cls, task: TaskKind) -> dict[str, Any]:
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
