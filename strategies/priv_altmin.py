"""Priv-AltMin (Jain et al., NeurIPS 2021), as the authors of Private FedRep run it."""

import math
from collections.abc import Iterable, Mapping
from typing import Annotated

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from pydantic import Field

from fedpriv.engine import wire
from fedpriv.engine.strategy import received_mean
from fedpriv.models.symmetric import packed_size, unpacked
from fedpriv.privacy.protocol import Traits
from fedpriv.privacy.settings import ClipNorm
from fedpriv.settings.base import NonNegative

from .bases import SpectralStart, orthonormal_rows

_LEAST_RIDGE = 1e-9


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
        return size if phase == wire.OPENING_PHASE else packed_size(size) + size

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
        noise = plan.noise_std_on_sum / plan.protocol.cohort_size * math.sqrt(2 * size)
        matrix = unpacked(triangle) + (self.damping * noise + _LEAST_RIDGE) * np.eye(size)
        return wire.pack(orthonormal_rows(np.linalg.solve(matrix, vector), self.facts.shapes)), None
