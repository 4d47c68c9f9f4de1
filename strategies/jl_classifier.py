"""The Johnson-Lindenstrauss classifier of arXiv 2506.19220, with a small random cover."""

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
from fedpriv.privacy.protocol import Traits
from fedpriv.settings.base import NonNegative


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
        if (rounds := self.facts.plan.protocol.rounds) > 1:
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
