"""Training a network on labelled rows: what a batch holds, the loss on it, and the scores."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from fedpriv.arrays import Floats, Indices
from fedpriv.data.dataset import Dataset
from fedpriv.models.network import Network, flatten, in_blocks, trained_parameters
from fedpriv.tasks.scores import regression_utility, utility
from fedpriv.tasks.task import Task


@dataclass(frozen=True, kw_only=True)
class Loss:
    """What clients minimise: cross-entropy for classes, half the squared error for real numbers.

    `custom` takes outputs and labels in its place.
    """

    custom: Callable[[Tensor, Tensor], Tensor] | None = None
    class_weights: tuple[float, ...] | None = None

    def mean(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Divides by the number of rows. torch's sum of weights would tie the rows together."""
        is_real = labels.is_floating_point()
        if is_real:
            outputs, labels = outputs.reshape(labels.shape), labels.float()
        if self.custom:
            return self.custom(outputs, labels).mean()
        if is_real:
            return functional.mse_loss(outputs, labels) / 2
        if self.class_weights is None:
            return functional.cross_entropy(outputs, labels)
        each = functional.cross_entropy(outputs, labels, reduction="none")
        return (each * torch.tensor(self.class_weights)[labels]).mean()

    def slopes(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Returns the usual loss's gradient at each row's outputs, in closed form."""
        labels = labels.unsqueeze(-1)
        if labels.is_floating_point():
            return outputs - labels.float()
        errors = outputs.softmax(dim=-1)
        errors.scatter_add_(-1, labels, errors.new_full(labels.shape, -1.0))
        if self.class_weights is not None:
            errors *= errors.new_tensor(self.class_weights)[labels]
        return errors

    def clip_shares(self, labels: Tensor) -> Tensor:
        """Returns the share of the clip norm, at most 1, that each row's gradient may fill.

        One bound for all rows would undo the class weights wherever it binds.
        """
        if self.class_weights is None:
            return torch.ones_like(labels, dtype=torch.float64)
        weights = labels.new_tensor(self.class_weights, dtype=torch.float64)
        return (weights / weights.max())[labels]


_ROWS_IN_A_GRADIENT = 128


@dataclass(frozen=True)
class SupervisedTask(Task):
    """A classifier if the labels are integers, and a regressor if they are real numbers."""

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
        # `take` is faster, but it would first copy the whole of an array in another order.
        is_in_order = data.inputs.flags.c_contiguous
        return (torch.from_numpy(data.inputs.take(rows, 0) if is_in_order else data.inputs[rows]),)

    def batch_labels(self, data: Dataset, rows: Indices) -> Tensor:
        return torch.from_numpy(data.labels[rows])

    def mean_loss(self, module: nn.Module, data: Dataset, rows: Indices) -> Tensor:
        return self.loss.mean(module(*self.batch_inputs(data, rows)), self.batch_labels(data, rows))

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
        """Returns [len(rows), classes]: logits, or a regressor's one prediction."""
        task, data = self.behind_front(data, rows)
        module = task.network.for_scoring(weights)
        found = in_blocks(
            lambda block: module(*task.batch_inputs(data, block)), rows, data.inputs[0].size
        )
        return found[:, None] if found.ndim == 1 else found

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
