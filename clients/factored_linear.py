"""Linear layers for clients that start from the same weights and take only a few steps."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional


class FactoredLinear:
    """Keeps each step as its two factors, so that no client needs a copy of the weights.

    After steps with inputs A and output gradients G, a client's weights are W + G^T A. So its
    outputs are x W^T + (x A^T) G, and the first product is one large one for all clients.
    """

    def __init__(self, first: list[Tensor], changes: list[Tensor]) -> None:
        """`first` holds the common weight and bias, and `changes` gets each client's change."""
        self._first = first
        self._changes = changes
        self._steps: list[tuple[Tensor, Tensor]] = []

    @staticmethod
    def pays(outputs: int, widths: list[int]) -> bool:
        """Takes the batch size of each step. The products with A grow with their square."""
        return len(widths) <= 4 and sum(widths[:-1]) <= outputs

    def forward(self, inputs: Tensor, active: int) -> tuple[Tensor, list[Tensor]]:
        outputs = functional.linear(inputs, *self._first)
        for earlier, gradient in self._steps:
            overlaps = inputs @ earlier[:active].mT
            # A bias is the weight of an input that is always 1.
            if len(self._first) == 2:
                overlaps += 1
            outputs = torch.baddbmm(outputs, overlaps, gradient[:active])
        self._inputs = inputs.detach()
        return outputs, [outputs.requires_grad_()]

    def step(self, gradients: Iterator[Tensor], active: int) -> None:
        self._steps.append((self._inputs, next(gradients)))

    def write_changes(self) -> None:
        """Fills the rows of the clients that took a step."""
        weight, *bias = self._changes
        for number, (inputs, gradient) in enumerate(self._steps):
            weight[: len(inputs)].baddbmm_(gradient.mT, inputs, beta=min(number, 1))
        for change in bias:
            change.zero_()
            for _, gradient in self._steps:
                change[: len(gradient)] += gradient.sum(dim=1)


class FactoredFirst(FactoredLinear):
    """A model's first layer knows every step's inputs beforehand, so three products serve all."""

    def __init__(
        self, first: list[Tensor], changes: list[Tensor], inputs: Tensor, widths: list[int]
    ) -> None:
        """`inputs` is [k, sum(widths), features]. Steps that a client lacks are padded."""
        super().__init__(first, changes)
        self.inputs, self._widths = inputs, iter(widths)
        self._unchanged = functional.linear(inputs, *first)
        self._gradients = torch.zeros_like(self._unchanged)
        # The first step has no earlier one, and the last no later one.
        self._skipped = widths[0]
        self._overlaps = inputs[:, widths[0] :] @ inputs[:, : -widths[-1]].mT + (len(first) - 1)
        self._now = slice(0, 0)

    def forward(self, inputs: Tensor, active: int) -> tuple[Tensor, list[Tensor]]:
        begin, end = self._now.stop, self._now.stop + next(self._widths)
        self._now, outputs = slice(begin, end), self._unchanged[:active, begin:end]
        if begin:
            overlaps = self._overlaps[:active, begin - self._skipped : end - self._skipped, :begin]
            outputs = torch.baddbmm(outputs, overlaps, self._gradients[:active, :begin])
        outputs = outputs.detach().contiguous().requires_grad_()
        return outputs, [outputs]

    def step(self, gradients: Iterator[Tensor], active: int) -> None:
        self._gradients[:active, self._now] = next(gradients)

    def write_changes(self) -> None:
        self._steps = [(self.inputs, self._gradients)]
        super().write_changes()
