"""Recurrent layers for all units at once. vmap has no rule for torch's, so they are written out.

Tensors here are [k, time, rows, features], with the rows of all units that share weights.
"""

from typing import Any

import torch
from torch import Tensor

from .batching import Batching
from .dense import affine, is_tappable, product_rule
from .dropout import NotBatchableError, fused_layer

# From so many products in a step, torch's fused LSTM is faster even one unit after another.
_FUSED_PAYS = 200_000


def recurrent_layer(
    at: Batching, cell: Any, input: Tensor, first: list[Tensor], weights: list[Tensor]
) -> list[Tensor]:
    """Runs one direction of one layer on [time, batch, features]. Returns outputs and state."""
    is_frozen = all(map(at.is_common, weights))
    if len(weights) not in (2, 4) or not (is_frozen or is_tappable(at, input, *weights)):
        raise NotBatchableError("a recurrent layer has a projection, or is partly frozen")
    inputs, *state = map(at.all_units, (input, *first))
    is_large = input.shape[1] > 1 and input.shape[1] * weights[1].numel() >= _FUSED_PAYS
    if cell is torch.lstm and is_large and input.is_cpu and not is_frozen:
        each = [whole.unbind() for whole in (inputs, *state, *map(at.all_units, weights))]
        with at.beneath():
            own_calls = zip(*each, strict=True)
            found = [fused_layer(cell, x, [h, c], list(own)) for x, h, c, *own in own_calls]
            stacked = list(map(torch.stack, zip(*found, strict=True)))
        at.widest = max(at.widest, 4 * stacked[0].numel())
        return list(map(at.for_each_unit, stacked))
    units, owners = at.units, 1 if is_frozen else at.owners
    steps, batch = input.shape[:2]

    def by_unit(values: Tensor) -> Tensor:
        apart = values.view(owners, steps, -1, batch, values.shape[-1]).transpose(1, 2)
        return apart.reshape(units, steps * batch, -1)

    with at.beneath():
        own = [one[None] if is_frozen else at.tapped(at.numbers[id(one)]) for one in weights]
        rows = inputs.unflatten(0, (owners, -1)).transpose(1, 2).reshape(owners, -1, input.shape[2])
        state = [part.reshape(owners, -1, part.shape[-1]) for part in state]
        biases: list[Any] = weights[2:] or [None, None]
        is_gru = cell is torch.gru
        offset = None if len(own) == 2 else own[2] if is_gru else own[2] + own[3]
        gates = affine(rows, own[0].mT, offset).view(owners, steps, -1, own[0].shape[1])
        hidden_side = gates
        if cell is torch.lstm:
            outputs, memory = _Lstm.apply(gates, own[1], *state)
        elif is_gru:
            start = own[1][:, :, 0] * 0 if len(own) == 2 else own[3]
            hidden_side = start[:, None, None].expand(gates.shape)
            outputs = _gru(gates, hidden_side, own[1], state[0])
        else:
            outputs = _elman(
                torch.tanh if cell is torch.rnn_tanh else torch.relu, gates, own[1], *state
            )
        if not is_frozen:
            earlier = torch.cat([state[0].detach().unsqueeze(1), outputs.detach()[:, :-1]], dim=1)
            at.tap(gates, product_rule(at, rows, weights[0], biases[0], by_unit=by_unit))
            at.tap(hidden_side, product_rule(at, earlier, weights[1], biases[1], by_unit=by_unit))
        lasts = [outputs[:, -1], *([memory] if cell is torch.lstm else [])]
        results = [by_unit(outputs).view(units, steps, batch, -1)]
        results += [last.reshape(units, batch, -1) for last in lasts]
    return list(map(at.for_each_unit, results))


def _elman(activation: Any, gates: Tensor, weight: Tensor, hidden: Tensor) -> Tensor:
    matrix, outputs = weight.mT.contiguous(), []
    for gate in gates.unbind(1):
        outputs.append(hidden := activation(torch.baddbmm(gate, hidden, matrix)))
    return torch.stack(outputs, dim=1)


def _gru(gates: Tensor, biases: Tensor, weight: Tensor, hidden: Tensor) -> Tensor:
    matrix, outputs, sizes = weight.mT.contiguous(), [], [2 * hidden.shape[2], hidden.shape[2]]
    for gate, bias in zip(gates.unbind(1), biases.unbind(1), strict=True):
        (switches, new), (others, old) = (
            side.split(sizes, dim=2) for side in (gate, torch.baddbmm(bias, hidden, matrix))
        )
        reset, update = (switches + others).sigmoid().chunk(2, dim=2)
        outputs.append(hidden := torch.addcmul(new, reset, old).tanh().lerp(hidden, update))
    return torch.stack(outputs, dim=1)


class _Lstm(torch.autograd.Function):
    """From the inputs' part of the gates to the outputs and the last memory.

    It is the commonest cell, and autograd's own backward pass through it takes twice as long. The
    weight's gradient comes from a tap.
    """

    @staticmethod
    def forward(
        ctx: Any, gates: Tensor, weight: Tensor, hidden: Tensor, memory: Tensor
    ) -> tuple[Tensor, Tensor]:
        matrix, size = weight.mT.contiguous(), hidden.shape[2]
        outputs = gates.new_empty(*gates.shape[:3], size)
        ctx.weight, ctx.steps = weight, []
        for gate, output in zip(gates.unbind(1), outputs.unbind(1), strict=True):
            gate = torch.baddbmm(gate, hidden, matrix)
            new = (
                gate[..., 2 * size : 3 * size].clone(memory_format=torch.contiguous_format).tanh_()
            )
            write, keep, _, show = gate.sigmoid_().chunk(4, dim=2)
            earlier, memory = memory, (keep * memory).addcmul_(write, new)
            shown = memory.tanh()
            hidden = torch.mul(show, shown, out=output)
            ctx.steps.append((write, keep, new, show, earlier, shown))
        return outputs, memory

    @staticmethod
    def backward(ctx: Any, at_outputs: Tensor, at_memory: Tensor) -> tuple[Tensor | None, ...]:
        owners, _, rows, size = at_outputs.shape
        slopes = at_outputs.new_empty(owners, len(ctx.steps), rows, 4 * size)
        at_hidden = at_outputs.new_zeros(owners, rows, size)
        aten = torch.ops.aten
        through_sigmoid, through_tanh = aten.sigmoid_backward.grad_input, aten.tanh_backward
        for slope, at_output in zip(
            slopes.unbind(1)[::-1], at_outputs.unbind(1)[::-1], strict=True
        ):
            write, keep, new, show, earlier, shown = ctx.steps.pop()
            at_write, at_keep, at_new, at_show = slope.chunk(4, dim=2)
            at_hidden += at_output
            at_memory = through_tanh.default(at_hidden * show, shown).add_(at_memory)
            through_sigmoid(at_hidden * shown, show, grad_input=at_show)
            through_sigmoid(at_memory * new, write, grad_input=at_write)
            through_sigmoid(at_memory * earlier, keep, grad_input=at_keep)
            through_tanh.grad_input(at_memory * write, new, grad_input=at_new)
            at_memory *= keep
            at_hidden = slope @ ctx.weight
        return slopes, None, at_hidden, at_memory
