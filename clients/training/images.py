"""Convolutions, pools and normalisation for all units at once, with the channels last in memory.

Units with weights or batches of their own lie side by side, as [batch, units * channels, height,
width], and one grouped convolution serves all. Single records that share their weights are one
ordinary batch. Either way vmap sees a view, and the functions between keep its layout.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.grad import conv2d_weight

from .batching import Batching
from .dense import is_tappable
from .gradients import Gradients, Written

_LAST = torch.channels_last
# Fewer than fill a vector register are better off beside the other records' channels.
_FEW_CHANNELS = 8


def _is_one_batch(at: Batching, input: Tensor) -> bool:
    return at.owners == 1 and len(input) == 1


def _as_images(at: Batching, input: Tensor, work: Callable[[Tensor], Tensor]) -> Tensor:
    inputs, is_one_batch = at.all_units(input), _is_one_batch(at, input)
    with at.beneath():
        if is_one_batch:
            outputs = work(inputs.squeeze(1).contiguous(memory_format=_LAST)).unsqueeze(1)
        else:
            images = inputs.permute(1, 3, 4, 0, 2).contiguous().flatten(3).permute(0, 3, 1, 2)
            outputs = work(images).unflatten(1, (at.units, -1)).transpose(0, 1)
    at.widest = max(at.widest, outputs.numel())
    return at.for_each_unit(outputs)


def _side_by_side(at: Batching, *parameters: Tensor | None) -> list[Any]:
    return [None if one is None else at.all_units(one).flatten(0, 1) for one in parameters]


def conv2d(
    at: Batching,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    if input.dim() != 4 or at.is_common(weight):
        return NotImplemented
    at.has_convolutions = True
    if not _is_one_batch(at, input):
        filters, offsets = _side_by_side(at, weight, bias)
        options = (stride, padding, dilation, groups * at.units)
        return _as_images(
            at,
            input,
            lambda images: functional.conv2d(
                images, filters.contiguous(memory_format=_LAST), offsets, *options
            ),
        )
    if isinstance(padding, str):
        padding = _margins(padding, weight.shape[2:], dilation)
    if padding is None or not is_tappable(at, input, weight, bias):
        return NotImplemented
    numbers = [at.numbers[id(one)] for one in (weight, bias) if one is not None]

    def work(images: Tensor) -> Tensor:
        filters = at.tapped(numbers[0])[0].contiguous(memory_format=_LAST)
        offsets = None if bias is None else at.weights[numbers[1]][0]
        outputs = functional.conv2d(images, filters, offsets, stride, padding, dilation, groups)
        records, (count, *shape) = len(images), filters.shape
        layout = _LAST if shape[0] < _FEW_CHANNELS else torch.contiguous_format

        def rule(slope: Tensor) -> Iterator[tuple[int, Gradients]]:
            """With each record as a group, the filters' gradient holds every record's own."""
            seen, felt = (_as_one_image(part, layout) for part in (images.detach(), slope))
            options = (stride, padding, dilation, groups * records)
            found = conv2d_weight(seen, (records * count, *shape), felt, *options)
            yield numbers[0], Written(found.unflatten(0, (records, count)))
            yield from ((number, Written(_over_places(slope))) for number in numbers[1:])

        at.tap(outputs, rule)
        return outputs

    return _as_images(at, input, work)


def _margins(padding: str, sides: torch.Size, dilation: Any) -> list[int] | None:
    """Returns None where "same" pads one end more than the other."""
    totals = np.multiply(dilation, np.subtract(sides, 1)) * (padding == "same")
    return None if (totals % 2).any() else (totals // 2).tolist()


def _as_one_image(images: Tensor, layout: torch.memory_format) -> Tensor:
    if layout == _LAST:
        return images.permute(2, 3, 0, 1).flatten(2).unsqueeze(0).permute(0, 3, 1, 2)
    return images.contiguous().flatten(0, 1).unsqueeze(0)


def _over_places(images: Tensor) -> Tensor:
    """Returns the sums [records, channels]. A product is faster than `sum` across few channels."""
    places = images.flatten(2).mT
    return (places.new_ones(len(places), 1, places.shape[1]) @ places)[:, 0]


def pool(function: Any, at: Batching, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if input.dim() != 4 or kwargs.get("return_indices"):
        return NotImplemented
    return _as_images(at, input, lambda images: function(images, *args, **kwargs))


def group_norm(
    at: Batching,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    if input.dim() != 4:
        return NotImplemented
    if not _is_one_batch(at, input):
        options = (num_groups * at.units, *_side_by_side(at, weight, bias), eps)
        return _as_images(at, input, lambda images: torch.group_norm(images, *options))
    if bias is None or not is_tappable(at, input, weight, bias):
        return NotImplemented
    gain, offset = at.numbers[id(weight)], at.numbers[id(bias)]

    def work(images: Tensor) -> Tensor:
        # The native form reads memory in the order that it expects for the device.
        images = images if images.is_cpu else images.contiguous()
        records, channels, rows, columns = images.shape
        own = (at.tapped(gain)[0], at.weights[offset][0])
        sizes = (records, channels, rows * columns, num_groups)
        outputs, means, scales = torch.native_group_norm(images, *own, *sizes, eps)

        def rule(slope: Tensor) -> list[tuple[int, Gradients]]:
            shape = (records, num_groups, -1)
            plain, weighted = _over_places(slope), _over_places(slope * images.detach())
            centred = weighted.view(shape) - plain.view(shape) * means.detach().view(shape)
            gains = (centred * scales.detach().view(shape)).flatten(1)
            return [(gain, Written(gains)), (offset, Written(plain))]

        at.tap(outputs, rule)
        return outputs

    return _as_images(at, input, work)


def batch_norm(
    at: Batching,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    """Each unit moves statistics of its own, which are among its weights."""
    if not training or id(running_mean) not in at.numbers:
        return NotImplemented
    numbers = [at.numbers[id(running_mean)], at.numbers[id(running_var)]]
    inputs, affine = at.all_units(input), _side_by_side(at, weight, bias)
    with at.beneath():
        firsts = [at.of_each_unit(number) for number in numbers]
        now = [
            (first + at.moves.get(number, 0)).flatten()
            for number, first in zip(numbers, firsts, strict=True)
        ]
        joined = inputs.transpose(0, 1).flatten(1, 2)
        outputs = functional.batch_norm(joined, now[0], now[1], *affine, True, momentum, eps)
        for number, first, moved in zip(numbers, firsts, now, strict=True):
            at.moves[number] = moved.view(first.shape) - first
        outputs = outputs.unflatten(1, (at.units, -1)).transpose(0, 1)
    return at.for_each_unit(outputs)


_POOLS = (functional.max_pool2d, functional.avg_pool2d, functional.adaptive_avg_pool2d)
HANDLERS: dict[Any, Callable[..., Any]] = {
    functional.conv2d: conv2d,
    functional.group_norm: group_norm,
    functional.batch_norm: batch_norm,
    **{function: partial(pool, function) for function in _POOLS},
}
