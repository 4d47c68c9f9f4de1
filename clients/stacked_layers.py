"""Layers that hold k clients' weights side by side, and the modules that they can stand in for.

Between layers, vectors are [k, batch, features]. Images are [batch, k * channels, height, width]
in channels-last order, so that one grouped convolution serves all k clients.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedpriv.models.frozen import has_hooks

_ELEMENTWISE = (nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.Identity)
_POOLS = (nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d)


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
