"""What clients minimise: cross-entropy for classes, half the squared error for real numbers."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True, kw_only=True)
class Loss:
    """The labels' type picks the usual loss. `custom` takes outputs and labels in its place."""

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
