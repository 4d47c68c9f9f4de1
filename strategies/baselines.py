"""Baselines for personal models: training alone, Priv-AltMin and a Johnson-Lindenstrauss one."""

import math
from collections.abc import Iterable, Mapping
from typing import Annotated

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from pydantic import Field

from fedpriv.arrays import Floats
from fedpriv.engine import wire
from fedpriv.engine.strategy import Strategy, received_mean
from fedpriv.models.heads import packed_size, unpacked
from fedpriv.privacy.facts import Traits
from fedpriv.privacy.settings import ClipNorm
from fedpriv.settings.base import NonNegative

from .private_fedrep import START, SpectralStart, orthonormal_rows

_LEAST_RIDGE = 1e-9


class LocalOnly(Strategy):
    """A baseline: nothing is sent, and each client fits a linear model to its own rows."""

    client = "alone"
    phases = ()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return []

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        return None, None


class PrivAltMin(SpectralStart):
    """A baseline for linear Private FedRep: solves noisy normal equations for the basis."""

    client = "altmin"

    feature_clip: ClipNorm = 1e-4
    """The bound on each row's product of input and head."""
    label_clip: ClipNorm = 1e-4
    """The bound on each label."""
    matrix_share: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """Both sides of the equations go as one clipped vector, of which the matrix has this share."""
    damping: NonNegative = 100.0
    """The server adds a ridge of this times the noise's largest eigenvalue."""

    def traits(self) -> Traits:
        return Traits(opening=self.opening(), usual_adjacency="replace", usual_clip_norm=0.5)

    def update_size(self, shapes: Mapping[str, tuple[int, ...]], phase: str) -> int:
        size = super().update_size(shapes, phase)
        return size if phase == START else packed_size(size) + size

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        config["feature-clip"], config["label-clip"] = self.feature_clip, self.label_clip
        config["matrix-share"] = self.matrix_share
        return self.instructions(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """The two sides' scales only stretch the solution, which the QR undoes."""
        plan, size, mean = self.facts.plan, len(self.sent), received_mean(replies)
        if not mean.any():
            return None, None
        triangle, vector = np.split(mean, [-size])
        # The noise's largest eigenvalue is about its deviation times the root of twice the side.
        noise = plan.noise_std_on_sum / plan.facts.cohort_size * math.sqrt(2 * size)
        matrix = unpacked(triangle) + (self.damping * noise + _LEAST_RIDGE) * np.eye(size)
        return wire.pack(orthonormal_rows(np.linalg.solve(matrix, vector), self.facts.shapes)), None


class JlClassifier(Strategy):
    """Picks a shared basis for two classes among random ones, by the exponential mechanism."""

    client = "candidate-scores"

    projected_dimensions: Annotated[int, Field(ge=1, le=1000)] = 8
    """The inputs are projected at random to this many dimensions."""
    candidates: Annotated[int, Field(ge=2, le=20_000)] = 2000
    """How many random bases to choose from."""
    margin: NonNegative = 0.1
    """A candidate's score is the clients' least loss at this margin."""

    def traits(self) -> Traits:
        return Traits(picks_one=True, usual_adjacency="replace", usual_clip_norm=1.0)

    def update_size(self, shapes: Mapping[str, tuple[int, ...]], phase: str) -> int:
        return self.candidates

    def warnings(self) -> list[str]:
        if (rounds := self.facts.plan.facts.rounds) > 1:
            return [f"rounds = {rounds} splits the budget, and only the last pick counts. Use 1."]
        return []

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        config["projected-dimensions"], config["margin"] = self.projected_dimensions, self.margin
        config["score-bound"] = self.facts.plan.clip_norm or 1.0
        both = np.concatenate([part.reshape(-1) for part in self._drawn()])
        return self.instructions(server_round, wire.pack(both), config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        projection, candidates = self._drawn()
        best = candidates[received_mean(replies).argmax()]
        return wire.pack((best.T @ projection).reshape(-1)), None

    def _drawn(self) -> tuple[Floats, Floats]:
        """Returns the projection and the candidates. The guarantee needs them free of the data."""
        ((rank, dimensions),), sides = self.facts.shapes.values(), self.projected_dimensions
        stream = self.facts.randomness.public("candidates")
        projection = np.copysign(np.float32(sides**-0.5), stream.normal(sides * dimensions))
        candidates = stream.normal(self.candidates * sides * rank).reshape(self.candidates, -1)
        candidates *= math.sqrt(2 * rank) / np.linalg.norm(candidates, axis=1, keepdims=True)
        return projection.reshape(sides, -1), candidates.reshape(-1, sides, rank)
