"""What clients minimise, for each kind of label.

The usual losses read no value and pick no entries by a mask, so they run under `torch.func.vmap`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedpriv.data.row_format import IGNORED
from fedpriv.models.calling import by_row, by_token, logits_in, two_sided


class WeightsKept(TorchFunctionMode):
    """Makes torch's weighted losses divide by the number of labels, and notes their weights.

    They divide by the sum of the labels' weights, so in a batch of one the weight cancels.
    """

    found: Tensor | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_weighted = func in (functional.cross_entropy, functional.nll_loss)
        if not is_weighted or kwargs["weight"] is None or args[1].is_floating_point():
            return func(*args, **kwargs)
        self.found = kwargs["weight"]
        if kwargs["reduction"] != "mean":
            return func(*args, **kwargs)
        count = (args[1] != kwargs["ignore_index"]).sum().clamp(min=1)
        return func(*args, **kwargs | {"reduction": "sum"}) / count


@dataclass(frozen=True, kw_only=True)
class Loss:
    """Cross-entropy for classes and tokens, its binary form for several labels, and half the
    squared error for real numbers. `custom` takes outputs and labels in its place.

    The labels' type and axes tell their kind, as in `label_kind`.
    """

    custom: Callable[[Any, Tensor], Tensor] | None = None
    # Beside `custom` they are its own, which are then kept from cancelling.
    class_weights: tuple[float, ...] | None = None
    # `custom` takes all that the module returns, and not only its logits.
    takes_whole_output: bool = False

    def mean(self, output: Any, labels: Tensor) -> Tensor:
        """Takes what a module returned for one batch. Divides by the number of labels.

        torch's sum of weights would tie the rows together. A batch with no label gives zero.
        """
        if self.custom and self.class_weights is not None:
            with WeightsKept():
                return self._custom(output, labels)
        if self.custom:
            return self._custom(output, labels)
        each = self.each(logits_in(output), labels)
        if labels.dim() > 1 and labels.dtype == torch.int64:
            return each.sum() / (labels != IGNORED).sum().clamp(min=1)
        return each.mean()

    def each(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Returns the usual loss at each label of one batch, and zero where one is ignored."""
        if labels.is_floating_point():
            return (logits.reshape(labels.shape) - labels.float()).square() / 2
        if labels.dtype == torch.bool:
            logits = logits.reshape(labels.shape)
            gains = None if self.class_weights is None else logits.new_tensor(self.class_weights)
            truth = labels.to(logits.dtype)
            yes, no = functional.logsigmoid(logits), functional.logsigmoid(-logits)
            return -(truth if gains is None else truth * gains) * yes - (1 - truth) * no
        logits = (
            by_row(logits, len(labels)) if labels.dim() == 1 else by_token(logits, *labels.shape)
        )
        flat = labels.reshape(-1)
        logits = two_sided(logits).reshape(len(flat), -1)
        each = functional.cross_entropy(logits, flat, reduction="none", ignore_index=IGNORED)
        if self.class_weights is not None:
            each = each * each.new_tensor(self.class_weights)[flat.clamp(min=0)]
        return each.reshape(labels.shape)

    def _custom(self, output: Any, labels: Tensor) -> Tensor:
        assert self.custom
        if labels.dtype != torch.int64:
            labels = labels.float()
        if self.takes_whole_output:
            return self.custom(output, labels).mean()
        logits = logits_in(output)
        if labels.is_floating_point():
            logits = logits.reshape(labels.shape)
        elif _is_binary(self.custom):
            logits, labels = logits.reshape(labels.shape), labels.float()
        elif labels.dim() > 1 and _takes_classes_second(self.custom):
            logits, labels = by_token(logits, *labels.shape).flatten(0, 1), labels.flatten()
        return self.custom(logits, labels).mean()

    def slopes(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Returns the usual loss's gradient at each row's outputs, for one label a row."""
        labels = labels.unsqueeze(-1)
        if labels.is_floating_point():
            return outputs - labels.float()
        errors = two_sided(outputs).softmax(dim=-1)
        errors.scatter_add_(-1, labels, errors.new_full(labels.shape, -1.0))
        if self.class_weights is not None:
            errors *= errors.new_tensor(self.class_weights)[labels]
        return errors[..., -outputs.shape[-1] :]

    def clip_shares(self, labels: Tensor, label_axes: int = 0) -> Tensor:
        """Returns the share of the clip norm, at most 1, that each row's gradient may fill.

        One bound for all rows would undo the class weights wherever it binds. The last
        `label_axes` axes are within a row, whose weightiest label counts.
        """
        if self.class_weights is None:
            return labels.new_ones(labels.shape[: labels.dim() - label_axes], dtype=torch.float64)
        weights = labels.new_tensor(self.class_weights, dtype=torch.float64)
        if labels.dtype == torch.bool:
            return torch.where(labels, weights, 1.0).amax(-1) / weights.max().clamp(min=1)
        # A row of no weight has no gradient, and any share but zero will do.
        least = min(filter(None, self.class_weights))
        own = torch.where(labels < 0, least, weights[labels.clamp(min=0)].clamp(min=least))
        return (own.amax(-1) if label_axes else own) / weights.max()


def _is_binary(loss: Callable[..., Tensor]) -> bool:
    is_function = loss is functional.binary_cross_entropy_with_logits
    return is_function or isinstance(loss, nn.BCEWithLogitsLoss)


def _takes_classes_second(loss: Callable[..., Tensor]) -> bool:
    is_function = loss in (functional.cross_entropy, functional.nll_loss)
    return is_function or isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss)
