"""Each of Flower's own strategies that an experiment may name, with its options."""

from typing import Annotated, ClassVar

from flwr.serverapp import strategy as stock
from pydantic import Field

from fedpriv.privacy.protocol import Protocol
from fedpriv.settings.base import Count, Decay, NonNegative, Positive

from .stock_adapter import RobustStock, SelectingStock, Stock


class FedAvg(Stock):
    """Flower's FedAvg."""

    original = stock.FedAvg


class FedAvgM(Stock):
    """Flower's FedAvgM: momentum on the server."""

    original = stock.FedAvgM

    server_learning_rate: Positive = 1.0
    """A factor on the step."""
    server_momentum: Decay = 0.0
    """The share of the last step that is kept."""


class FedProx(Stock):
    """Flower's FedProx: clients are pulled towards the server's model."""

    original = stock.FedProx

    proximal_mu: NonNegative = 0.0
    """The strength of the pull."""


class FedAdagrad(Stock):
    """Flower's FedAdagrad."""

    original = stock.FedAdagrad

    eta: Positive = 0.1
    """The server's learning rate."""
    tau: Positive = 1e-3
    """Added to the root of the second moment."""


class FedAdam(Stock):
    """Flower's FedAdam, which corrects the bias of its moments."""

    original: ClassVar[type[stock.FedAvg]] = stock.FedAdam

    eta: Positive = 0.1
    """The server's learning rate."""
    beta_1: Decay = 0.9
    """The decay of the first moment."""
    beta_2: Decay = 0.99
    """The decay of the second moment."""
    tau: Positive = 1e-3
    """Added to the root of the second moment."""


class FedYogi(FedAdam):
    """Flower's FedYogi."""

    original = stock.FedYogi

    eta: Positive = 0.01


class FedMedian(RobustStock):
    """Flower's FedMedian. It reads each update."""

    original = stock.FedMedian


class FedTrimmedAvg(RobustStock):
    """Flower's FedTrimmedAvg. It reads each update."""

    original = stock.FedTrimmedAvg

    beta: Annotated[float, Field(ge=0, lt=0.5)] = 0.2
    """The share that is cut from each end."""


class Krum(SelectingStock):
    """Flower's Krum. It reads each update."""

    original = stock.Krum


class MultiKrum(SelectingStock):
    """Flower's MultiKrum. It reads each update."""

    original = stock.MultiKrum

    num_nodes_to_select: Count = 1
    """How many of the best updates are averaged."""

    def check(self, protocol: Protocol) -> None:
        super().check(protocol)
        count = self.num_nodes_to_select
        self._require_cohort(count, f"strategy.num_nodes_to_select = {count}", protocol)


class Bulyan(SelectingStock):
    """Flower's Bulyan. It reads each update."""

    original = stock.Bulyan
    copies = 12

    def check(self, protocol: Protocol) -> None:
        count = self._allowed_for
        self._require_cohort(4 * count + 3, f"strategy.num_malicious_nodes = {count}", protocol)
