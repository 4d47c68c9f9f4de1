"""A linear layer's weights after a few steps of plain SGD, kept as the steps' factors."""

from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional

from .gradients import Products

_MOST_STEPS = 4


class FactoredWeights:
    """They spare each client a copy of the matrix, and the passes over it.

    After steps with inputs A and output gradients G, a client's weights are W + G^T A. So its
    outputs are x W^T + (x A^T) G, and the first product is one large one for all clients. The
    clients of a step are the first of those of the step before.
    """

    def __init__(self, start: Tensor) -> None:
        self._start = start.detach().requires_grad_()
        self._steps: list[Products] = []

    @staticmethod
    def pay(shape: torch.Size, terms: list[int]) -> bool:
        """Takes the rows that each step adds. The products with A grow with their square."""
        return len(terms) <= _MOST_STEPS and sum(terms[:-1]) <= min(shape)

    def times(self, inputs: Tensor, bias: Tensor | None) -> Tensor:
        """Takes [k, rows, in] and [k, out]."""
        outputs, active = functional.linear(inputs, self._start), len(inputs)
        for step in self._steps:
            outputs = torch.baddbmm(outputs, inputs @ step.right[:active].mT, step.left[:active])
        return outputs + (0 if bias is None else bias.unsqueeze(1))

    def add(self, gradient: Products, factor: float) -> None:
        self._steps.append(Products(gradient.left * factor, gradient.right))

    def write_changes(self, into: Tensor) -> None:
        filled = 0
        for active, alike in groupby(self._steps, key=lambda step: len(step.left)):
            whole = Products.of_all(list(alike))
            into[:active].baddbmm_(whole.left.mT, whole.right, beta=min(filled, 1))
            filled = filled or active
        into[filled:] = 0
