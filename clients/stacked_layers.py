"""Layers that hold k clients' weights side by side, also factored or with per-example gradients.

Between layers, vectors are [k, batch, features]. Images are [batch, k * channels, height, width]
in channels-last order, so that one grouped convolution serves all k clients.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedpriv.models.network import has_hooks
from fedpriv.privacy import clipping

_ELEMENTWISE = (nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.Identity)
_POOLS = (nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d)


# A float32 norm can be a few parts in a million short.
_ROUNDING_MARGIN = 1 - 1e-5
# Up to this length torch's norm, a running total in four lanes or more, keeps that margin.
_SHORT_VECTOR = 512
_FEW_CHANNELS = 4


class NotStackableError(Exception):
    """Says why a module needs the loop."""


def stackable_layers(module: nn.Module, input_shape: tuple[int, ...]) -> list[nn.Module]:
    """Returns the module's layers in order, or raises NotStackableError.

    Types must match exactly, because a subclass may compute something else.
    """
    layers = list(_unnest(module))
    is_image = len(input_shape) == 3
    if not is_image and len(input_shape) != 1 and type(layers[0]) is not nn.Flatten:
        raise NotStackableError("its inputs are neither vectors nor images")
    for layer in layers:
        if not _has_stacked_form(layer, is_image):
            raise NotStackableError(f"this {type(layer).__name__} has no stacked form")
        is_image = is_image and type(layer) is not nn.Flatten
    held = [id(parameter) for layer in layers for parameter in layer.parameters()]
    if held != [id(parameter) for parameter in module.parameters() if parameter.requires_grad]:
        raise NotStackableError("it has frozen or shared weights")
    return layers


def _unnest(module: nn.Module) -> Iterator[nn.Module]:
    if has_hooks(module) and type(module) not in (nn.Embedding, nn.EmbeddingBag):
        raise NotStackableError(f"a {type(module).__name__} has hooks")
    if type(module) is nn.Sequential:
        for child in module:
            yield from _unnest(child)
    else:
        yield module


def _has_stacked_form(layer: nn.Module, is_image: bool) -> bool:
    if type(layer) is nn.Linear:
        return not is_image
    if type(layer) is nn.Conv2d:
        return is_image and layer.padding_mode == "zeros"
    if type(layer) is nn.Flatten:
        return (layer.start_dim, layer.end_dim) == (1, -1)
    if type(layer) in _POOLS:
        return is_image
    # Working in place would overwrite the output whose gradient a Linear layer needs.
    return type(layer) in _ELEMENTWISE and (
        type(layer) is nn.ReLU or not getattr(layer, "inplace", False)
    )


class StackedLinear:
    """Its step comes from the gradient at its output, so no weight gradient is ever stored."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters

    def forward(self, inputs: Tensor, active: int) -> tuple[Tensor, list[Tensor]]:
        """Returns the outputs, and the tensors whose gradients `step` needs."""
        weight, *bias = (parameter[:active] for parameter in self.parameters)
        # The product runs up to twice as fast with its longer side last. But a gradient would
        # then flow back transposed, which costs more than that saves.
        narrow = weight.shape[1] < inputs.shape[1] and not inputs.requires_grad
        outputs = (weight @ inputs.mT).mT.contiguous() if narrow else inputs @ weight.mT
        if bias:
            outputs += bias[0].unsqueeze(1)
        self._inputs = inputs.detach()
        return outputs, [outputs.requires_grad_()]

    def step(self, gradients: Iterator[Tensor], active: int) -> None:
        weight, *bias = (parameter[:active] for parameter in self.parameters)
        gradient = next(gradients)
        weight.baddbmm_(gradient.mT, self._inputs)
        if bias:
            bias[0] += gradient.sum(dim=1)


class StackedConv:
    def __init__(self, layer: nn.Conv2d, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        self._layer = layer

    def forward(self, inputs: Tensor, active: int) -> tuple[Tensor, list[Tensor]]:
        layer = self._layer
        weight, *bias = (parameter[:active].flatten(0, 1) for parameter in self.parameters)
        weight = weight.clone(memory_format=torch.channels_last)
        leaves = [tensor.detach().requires_grad_() for tensor in (weight, *bias)]
        outputs = functional.conv2d(
            inputs,
            leaves[0],
            leaves[1] if bias else None,
            layer.stride,
            layer.padding,
            layer.dilation,
            active * layer.groups,
        )
        return outputs, leaves

    def step(self, gradients: Iterator[Tensor], active: int) -> None:
        for parameter in self.parameters:
            parameter[:active] += next(gradients).unflatten(0, (active, -1))


def as_images(inputs: Tensor) -> Tensor:
    """Turns [k, batch, channels, height, width] into the layout that convolutions take."""
    return inputs.permute(1, 3, 4, 0, 2).flatten(3).contiguous().permute(0, 3, 1, 2)


def as_vectors(images: Tensor, active: int) -> Tensor:
    return images.unflatten(1, (active, -1)).transpose(0, 1).flatten(2)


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


def clip_factors(squared_norms: Tensor, clip_norm: float) -> Tensor:
    """An example whose gradient is not finite gets 0, so that it cannot spoil the others."""
    factors = clipping.clip_factors(squared_norms.sqrt(), clip_norm, _ROUNDING_MARGIN)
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
