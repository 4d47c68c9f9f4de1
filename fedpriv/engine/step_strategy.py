"""A strategy with one exchange a round, which is written on arrays and never sees a message."""

import copy
import math
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import ClassVar

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid

from fedpriv.arrays import Floats, State
from fedpriv.engine import wire
from fedpriv.engine.strategy import Strategy, received_mean, received_updates


class StepStrategy(Strategy):
    """Write `step`. Its options that are numbers, flags or text reach the half as its config."""

    # How many vectors of the model's size a client sends, joined. The first is the model's change.
    vectors: ClassVar[int] = 1

    @abstractmethod
    def step(self, model: Floats, update: Floats) -> Floats:
        """Returns the next model. `update` is the cohort's mean, or what `combine` made."""

    def beside_model(self) -> State:
        """Returns named arrays to send to the cohort with the model."""
        return {}

    def combine(self, updates: Floats) -> Floats:
        """Turns [n, update_size] finite updates, n >= 1, into one.

        To override it is to read each update, which rules out every guarantee on their sum.
        """
        return updates.mean(axis=0)

    def metrics(self) -> dict[str, float]:
        """Returns numbers for the report to plot. It is called after each `step`."""
        return {}

    def reads_each_update(self) -> bool:
        return type(self).combine is not StepStrategy.combine

    def update_size(self, shapes: Mapping[str, tuple[int, ...]], phase: str) -> int:
        return self.vectors * sum(map(math.prod, shapes.values()))

    def preview(self, updates: Floats) -> Floats:
        trial = self.model_copy()
        trial._state = copy.deepcopy(self.state)
        return trial.combine(updates.copy())

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        config.update({k: v for k, v in self.table().items() if isinstance(v, int | float | str)})
        return self.instructions(server_round, arrays, config, grid, beside=self.beside_model())

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if self.reads_each_update():
            clients, updates, _ = received_updates(replies)
            if not clients:
                return None, None
            update = self.combine(updates)
        else:
            update = received_mean(replies).copy()
        model = self.step(self.sent.copy(), update)
        numbers = MetricRecord({name: float(value) for name, value in self.metrics().items()})
        return wire.pack(model), numbers
