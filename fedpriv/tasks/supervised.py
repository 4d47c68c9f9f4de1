"""Training a network on labelled rows: what a batch holds, the loss on it, and the scores."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedpriv.arrays import Floats, Indices
from fedpriv.data.dataset import Dataset
from fedpriv.data.row_format import row_size
from fedpriv.models.calling import by_row, call, logits_in, tensors_of, two_sided
from fedpriv.models.network import Network, flatten, in_blocks, trained_parameters
from fedpriv.tasks.loss import Loss as Loss
from fedpriv.tasks.scores import regression_utility, utility
from fedpriv.tasks.task import Task

_ROWS_IN_A_GRADIENT = 128


@dataclass(frozen=True)
class SupervisedTask(Task):
    """A network and its loss. The labels' type and axes tell what it predicts."""

    network: Network
    loss: Loss = field(default_factory=Loss)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self.network.shapes()

    def first_weights(self) -> Floats:
        return self.network.first_weights()

    def batch_inputs(self, data: Dataset, rows: Indices) -> tuple[Tensor, ...]:
        """Returns the module's arguments for `rows`, whose axes come first in each tensor.

        There may be any number, of any type, such as token ids and their mask.
        """
        return tensors_of(data.inputs, rows)

    def batch_labels(self, data: Dataset, rows: Indices) -> Tensor:
        return torch.from_numpy(data.labels[rows])

    def batch_loss(
        self, module: Callable[..., Any], inputs: tuple[Tensor, ...], labels: Tensor
    ) -> Tensor:
        """Returns the mean loss on one batch. With the usual losses it runs under `vmap`."""
        return self.loss.mean(call(module, self.network.names, inputs), labels)

    def clip_shares(self, data: Dataset, rows: Indices) -> Tensor:
        """Returns, in the shape of `rows`, the share of the clip norm that each may fill."""
        return self.loss.clip_shares(self.batch_labels(data, rows), data.labels.ndim - 1)

    def mean_loss(self, module: nn.Module, data: Dataset, rows: Indices) -> Tensor:
        return self.batch_loss(module, self.batch_inputs(data, rows), self.batch_labels(data, rows))

    def descent(self, weights: Floats, data: Dataset, rows: Indices) -> Floats:
        """Returns minus the gradient of the summed loss on `rows`."""
        module, total = self.network.module(weights), torch.zeros(self.size)
        for start in range(0, len(rows), _ROWS_IN_A_GRADIENT):
            block = rows[start : start + _ROWS_IN_A_GRADIENT]
            loss = self.mean_loss(module, data, block) * len(block)
            parts = torch.autograd.grad(loss, trained_parameters(module), materialize_grads=True)
            total -= flatten(parts)
        return total.numpy()

    def outputs(self, weights: Floats, data: Dataset, rows: Indices) -> Floats:
        """Returns [len(rows), classes]: logits, or a regressor's predictions.

        It is not for a label for each token, whose logits would not fit into memory.
        """
        task, data = self.behind_front(data, rows)
        module = task.network.for_scoring(weights)

        def forward(block: Indices) -> Tensor:
            output = call(module, task.network.names, task.batch_inputs(data, block))
            logits = by_row(logits_in(output), len(block)).float()
            return two_sided(logits) if data.label_kind == "class" else logits

        return in_blocks(forward, rows, row_size(data.inputs))

    def scores(
        self, outputs: NDArray[Any], labels: NDArray[Any], label_scale: float
    ) -> dict[str, float | None]:
        """Returns how well `outputs` fit `labels`, by the name of each score."""
        if labels.dtype.kind == "f":
            return regression_utility(outputs, labels, label_scale)
        return utility(outputs, labels)

    def behind_front(self, data: Dataset, rows: Indices) -> "tuple[SupervisedTask, Dataset]":
        """Returns the task after the frozen first layers, and its data, which is right in `rows`.

        It has the same flat weights. Where nothing can be saved this way, it is this task itself.
        """
        # The frozen layers are run on the stored rows, which another kind of batch would not be.
        is_stored_form = type(self).batch_inputs is SupervisedTask.batch_inputs
        if is_stored_form and (behind := self.network.behind_front(data.inputs, rows)):
            return replace(self, network=behind[0]), replace(data, inputs=behind[1])
        return self, data
