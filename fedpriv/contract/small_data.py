"""Synthetic experiments that run in a fraction of a second."""

from typing import Annotated, Any

import numpy as np
from pydantic import Field

from fedpriv.data.dataset import ClientCount, Dataset, digest_of
from fedpriv.data.pooled import PooledSource
from fedpriv.experiment.matching import strategy_with
from fedpriv.randomness import Randomness

_CLASSES, _TRAINING_ROWS, _TEST_ROWS = 4, 160, 160


class Speckles(PooledSource):
    """Synthetic: small images, each a noisy copy of its class's pattern."""

    clients: ClientCount = 8
    side: Annotated[int, Field(ge=1, le=256)] = 6

    @property
    def is_public(self) -> bool:
        return True

    def load(self, randomness: Randomness) -> Dataset:
        generator = randomness.public("synthetic data").numpy_generator()
        labels = generator.integers(_CLASSES, size=_TRAINING_ROWS + _TEST_ROWS)
        shape = (1, self.side, self.side)
        patterns = generator.random((_CLASSES, *shape), dtype=np.float32)
        inputs = patterns[labels] + generator.random((len(labels), *shape), np.float32) - 1
        data = Dataset(
            inputs=inputs,
            labels=labels,
            train_count=_TRAINING_ROWS,
            classes=_CLASSES,
            sha256=digest_of(inputs, labels),
            is_synthetic=True,
        )
        return self.thinned(data, randomness)


def small_experiment() -> dict[str, Any]:
    return {
        "rounds": 4,
        "data": {"name": f"{__name__}:Speckles"},
        "model": {"name": "mlp", "hidden": [16]},
        "training": {"batch_size": 10, "learning_rate": 0.1},
        "privacy": {"mode": "none"},
        "engine": {"backend": "local"},
    }


def settings_to_try() -> list[dict[str, Any]]:
    """Returns changes to the small experiment, one for each sort of task that a plugin may need."""
    subspace = {"model.name": "subspace", "data.clients": 8, "data.dimensions": 6}
    ratings = {
        "data": {"name": "ratings", "clients": 8, "items": 60},
        "model.name": "matrix-factorisation",
        "strategy.name": strategy_with(lambda traits: traits.rows),
    }
    return [
        {},
        {"data.side": 28},
        subspace | {"data.name": "synthetic-margin"},
        subspace | {"data.name": "synthetic-regression", "data.rows_per_client": 20},
        ratings,
        ratings | {"strategy.layout": "plain"},
    ]
