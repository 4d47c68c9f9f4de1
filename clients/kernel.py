"""What every training kernel is asked to do."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from fedpriv.arrays import Floats, Indices
from fedpriv.data.dataset import Dataset
from fedpriv.randomness import Randomness, Stream


@dataclass(frozen=True, kw_only=True)
class Job:
    """Plain SGD on the mean of the network's loss, for k clients.

    With a `proximal_mu`, each loss gains mu/2 times the squared distance from the start.
    With a `weight_decay`, likewise from zero.
    """

    data: Dataset
    starts: list[Floats]
    batches: list[list[Indices]]
    learning_rate: float
    proximal_mu: list[float]
    weight_decay: float = 0.0
    # [k, d], added to the gradient in every step.
    corrections: Floats | None = None
    # These three key the randomness of layers such as dropout.
    randomness: Randomness
    clients: list[int]
    round: int


class Kernel(Protocol):
    def train(self, job: Job) -> Floats:
        """Returns a [k, d] matrix of each client's last weights minus its first."""

    def clipped_sums(
        self,
        data: Dataset,
        weights: Tensor,
        batches: list[Indices],
        clip_norm: float,
        streams: Iterable[Iterable[Stream]],
    ) -> Tensor:
        """Returns [k, d]: for each client, the sum of its examples' gradients, each clipped alone.

        A batch may be empty. `streams` has one for each example, for layers such as dropout.
        """
