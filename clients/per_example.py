"""Stacked layers that also give each example's gradient norm, and the sum after clipping."""

import torch
from torch import Tensor
from torch.nn import functional

from .stacked_layers import StackedConv, StackedLinear

# A float32 norm can be a few parts in a million short.
_ROUNDING_MARGIN = 1 - 1e-5
# Up to this length torch's norm, a running total in four lanes or more, keeps that margin.
_SHORT_VECTOR = 512
_FEW_CHANNELS = 4


def clip_factors(squared_norms: Tensor, clip_norm: float) -> Tensor:
    """An example whose gradient is not finite gets 0, so that it cannot spoil the others."""
    factors = (_ROUNDING_MARGIN * clip_norm / squared_norms.sqrt()).clamp(max=1)
    return torch.where(squared_norms.isfinite(), factors, 0).float()


class ExampleLinear(StackedLinear):
    """An example's weight gradient is an outer product, so its norm needs no matrix."""

    def squared_norms(self, gradient: Tensor) -> Tensor:
        """Takes the gradient at the outputs. Returns [k, batch]."""
        self._gradient = gradient
        has_bias = len(self.parameters) == 2
        return _squared_lengths(gradient) * (_squared_lengths(self._inputs) + has_bias)

    def write_clipped_sums(self, factors: Tensor, sums: list[Tensor]) -> None:
        gradient = _finite(self._gradient) * factors.unsqueeze(2)
        sums[0].baddbmm_(gradient.mT, _finite(self._inputs), beta=0)
        for bias in sums[1:]:
            bias.copy_(gradient.sum(dim=1))


class ExampleConv(StackedConv):
    """Filters are small, so each example's gradient is written out."""

    def forward(self, inputs: Tensor, active: int) -> tuple[Tensor, list[Tensor]]:
        self._inputs = inputs.detach()
        outputs, _ = super().forward(inputs, active)
        return outputs, [outputs]

    def squared_norms(self, gradient: Tensor) -> Tensor:
        layer, groups = self._layer, len(self.parameters[0]) * self._layer.groups
        # Images are [groups, batch, height, width, channels], and slopes have one axis of places.
        padded = functional.pad(self._inputs, layer._reversed_padding_repeated_twice)
        images, slopes = _by_group(padded, groups), _by_group(gradient, groups).flatten(2, 3)
        for axis, size, stride, gap in zip(
            (2, 3), layer.kernel_size, layer.stride, layer.dilation, strict=True
        ):
            images = images.unfold(axis, gap * (size - 1) + 1, stride)[..., ::gap]
        # A copy is fast where its last axis is long, and lies together in memory.
        if images.shape[4] < _FEW_CHANNELS:
            patches = images.permute(0, 1, 5, 6, 4, 2, 3).flatten(5).flatten(2, 4).mT
        else:
            patches = images.permute(0, 1, 2, 3, 5, 6, 4).flatten(4).flatten(2, 3)
        parts = [slopes.mT @ patches, slopes.sum(dim=2, keepdim=True).mT]
        # Each is [groups, batch, filters, weights].
        self._gradients = parts[: len(self.parameters)]
        lengths = (_squared_lengths(part).sum(dim=2) for part in self._gradients)
        return torch.stack(list(lengths)).sum(dim=0).unflatten(0, (-1, layer.groups)).sum(dim=1)

    def write_clipped_sums(self, factors: Tensor, sums: list[Tensor]) -> None:
        factors = factors.repeat_interleave(self._layer.groups, dim=0).unsqueeze(1)
        for total, part in zip(sums, self._gradients, strict=True):
            in_order = total.movedim(2, -1) if total.dim() > 2 else total
            in_order.copy_((factors @ _finite(part).flatten(2)).view(in_order.shape))


def _by_group(images: Tensor, groups: int) -> Tensor:
    return images.unflatten(1, (groups, -1)).permute(1, 0, 3, 4, 2).contiguous()


def _squared_lengths(vectors: Tensor) -> Tensor:
    if vectors.shape[-1] <= _SHORT_VECTOR and vectors.is_contiguous():
        return torch.linalg.vector_norm(vectors, dim=-1).double().square()
    # `sum` adds pairwise, which keeps its error far below that of a running total.
    return vectors.square().sum(dim=-1).double()


def _finite(values: Tensor) -> Tensor:
    """Zero times NaN is NaN, so a factor of 0 alone would not remove a bad example."""
    return values if values.sum().isfinite() else values.nan_to_num(0, 0, 0)
