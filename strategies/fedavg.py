"""Federated averaging, with server momentum, Adam, Yogi and FedProx as options."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from pydantic import Field

from fedpriv.arrays import Floats
from fedpriv.engine import wire
from fedpriv.settings.base import Decay, NonNegative, OnlyWith, Positive

from .ruled import RuledStrategy
from .server_optimizers import adaptive_step, momentum_step

_ADAPTIVE = OnlyWith("server_optimizer", "adam", "yogi")
# Adam and Yogi move every weight by about this rate, whatever the update's size.
_ADAPTIVE_RATE = 0.01


def _default_rate(options: dict[str, Any]) -> float:
    return 1.0 if options.get("server_optimizer") == "sgd" else _ADAPTIVE_RATE


class FedAvg(RuledStrategy):
    """Moves the model by the mean update. Options: momentum, Adam, Yogi, FedProx, robust rules."""

    server_optimizer: Literal["sgd", "adam", "yogi"] = "sgd"
    """What makes a step of the mean update. It runs after the noise, so it costs no privacy."""
    server_learning_rate: Positive = Field(default_factory=_default_rate)
    """A factor on the step. By default 1 for `sgd`, else 0.01."""
    server_momentum: Annotated[Decay, OnlyWith("server_optimizer", "sgd")] = 0.0
    """The share of the last step that is kept."""
    beta1: Annotated[Decay, _ADAPTIVE] = 0.9
    """The decay of the first moment."""
    beta2: Annotated[Decay, _ADAPTIVE] = 0.99
    """The decay of the second moment."""
    tau: Annotated[Positive, _ADAPTIVE] = 1e-3
    """Added to the root of the second moment, which starts at its square."""
    proximal_mu: NonNegative = 0.0
    """FedProx: each client's loss gains half this times its squared distance from the global
    model."""

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        config["proximal-mu"] = self.proximal_mu
        return self.instructions(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        update, metrics = self.combine(replies)
        if update is None:
            return None, metrics
        return wire.pack(self.sent + self.server_learning_rate * self._step(update)), metrics

    def warnings(self) -> list[str]:
        if self.server_optimizer == "sgd" or self.server_learning_rate < 1:
            return super().warnings()
        return [
            *super().warnings(),
            f"strategy.server_learning_rate = {self.server_learning_rate} moves every weight by "
            f"about that much in each round under {self.server_optimizer}. Try {_ADAPTIVE_RATE}.",
        ]

    def _step(self, update: Floats) -> Floats:
        if self.server_optimizer == "sgd":
            return momentum_step(update, self.state, momentum=self.server_momentum)
        yogi = self.server_optimizer == "yogi"
        return adaptive_step(
            update, self.state, yogi=yogi, beta1=self.beta1, beta2=self.beta2, tau=self.tau
        )
