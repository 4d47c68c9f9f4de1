"""The baseline that every federation must beat: each client on its own."""

from collections.abc import Iterable

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid

from fedpriv.engine.strategy import Strategy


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
