"""CafCor (arXiv 2505.01874): gradients with correlated noise, momentum, and the CAF rule."""

from collections.abc import Iterable

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid

from fedpriv.engine import wire
from fedpriv.settings.base import Decay, Positive

from .fedavg import RuledStrategy


class CafCor(RuledStrategy):
    """Robust SGD for an untrusted server: one clipped gradient a client, momentum, and CAF."""

    client = "gradient"

    rule: str = "caf"
    momentum: Decay = 0.9
    """m = momentum m + (1 - momentum) g. It is kept on the clients if all take part and add the
    noise, and otherwise on the server."""
    server_learning_rate: Positive = 1.0
    """A factor on the step, beside `training.learning_rate`."""

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if self._clients_keep_momentum:
            config[wire.MOMENTUM] = self.momentum
        return self.instructions(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        descent, metrics = self.combine(replies)
        if descent is None:
            return None, metrics
        if not self._clients_keep_momentum:
            kept = self.momentum * self.state.get("momentum", np.float32(0))
            descent = self.state["momentum"] = kept + (1 - self.momentum) * descent
        rate = self.facts.learning_rate * self.facts.step_share(server_round)
        rate *= self.server_learning_rate
        return wire.pack(self.sent + rate * descent), metrics

    @property
    def _clients_keep_momentum(self) -> bool:
        """Masks cancel only between momenta of one history. Noise on the sum must come first."""
        plan = self.facts.plan
        return plan.facts.rate == 1 and plan.mechanism.allows_client_momentum
