"""Stacked layers that also give each example's gradient norm, and the sum after clipping."""

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.grad import conv2d_weight

from .stacked_layers import StackedConv, StackedLinear

# A float32 norm can be a few parts in a million short.
_ROUNDING_MARGIN = 1 - 1e-5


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
        layer, clients, batch = self._layer, len(self.parameters[0]), len(gradient)
        padded = functional.pad(self._inputs, layer._reversed_padding_repeated_twice)
        # With the batch folded into the groups, one weight gradient holds every example's.
        weight = conv2d_weight(
            _batch_in_channels(padded),
            [batch * clients * layer.out_channels, *layer.weight.shape[1:]],
            _batch_in_channels(gradient),
            stride=layer.stride,
            dilation=layer.dilation,
            groups=batch * clients * layer.groups,
        )
        parts = [weight, gradient.sum(dim=(2, 3))][: len(self.parameters)]
        self._gradients = [part.reshape(batch, clients, -1).transpose(0, 1) for part in parts]
        return torch.stack([_squared_lengths(part) for part in self._gradients]).sum(dim=0)

    def write_clipped_sums(self, factors: Tensor, sums: list[Tensor]) -> None:
        for total, part in zip(sums, self._gradients, strict=True):
            total.copy_((factors.unsqueeze(1) @ _finite(part)).view(total.shape))


def _batch_in_channels(images: Tensor) -> Tensor:
    return images.permute(2, 3, 0, 1).flatten(2).contiguous().unsqueeze(0).permute(0, 3, 1, 2)


def _squared_lengths(vectors: Tensor) -> Tensor:
    # `sum` adds pairwise, which keeps its error far below that of a running total.
    return vectors.square().sum(dim=2).double()


def _finite(values: Tensor) -> Tensor:
    """Zero times NaN is NaN, so a factor of 0 alone would not remove a bad example."""
    return values if values.sum().isfinite() else values.nan_to_num(0, 0, 0)
