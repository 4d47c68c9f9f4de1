"""Dropout whose masks follow each unit's own coins, wherever torch would draw one."""

import math
from collections.abc import Callable
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .coins import Coins


class NotBatchableError(Exception):
    """Says why a module needs the loop."""


class KeyedDropout(TorchFunctionMode):
    """Runs a module on one unit's batch. `handlers` stand in for some of torch's functions.

    The batched kernel builds on it, so that it and the loop can be compared mask for mask.
    """

    # The key of the handler for one direction of one layer, which is no function of torch's.
    RECURRENT_LAYER = "recurrent layer"

    def __init__(self, coins: Coins) -> None:
        super().__init__()
        self._coins, self._draws = coins, 0
        self.handlers: dict[Any, Callable[..., Any]] = {
            functional.dropout: self.dropout,
            functional.dropout1d: partial(self.dropout, shared_axes=1),
            functional.dropout2d: partial(self.dropout, shared_axes=2),
            functional.dropout3d: partial(self.dropout, shared_axes=3),
            functional.scaled_dot_product_attention: self.attention,
            functional.multi_head_attention_forward: self._multi_head_attention,
            **{cell: partial(self._recurrent, cell) for cell in _CELLS},
            self.RECURRENT_LAYER: fused_layer,
        }

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self.handlers.get(func, func)(*args, **kwargs or {})

    def for_each_unit(self, values: Tensor) -> Tensor:
        """Takes [units, ...], and returns it as the module sees it."""
        return values[0]

    def dropout(
        self,
        input: Tensor,
        p: float = 0.5,
        training: bool = True,
        inplace: bool = False,
        shared_axes: int = 0,
    ) -> Tensor:
        if not training or not p:
            return input
        self._draws += 1
        shape = (*input.shape[: input.dim() - shared_axes], *[1] * shared_axes)
        kept = torch.from_numpy(self._coins.at(self._draws).kept(math.prod(shape), p))
        factors = kept.to(input.device, input.dtype).mul_(1 / (1 - p) if p < 1 else 0)
        mask = self.for_each_unit(factors.view(-1, *shape))
        return input.mul_(mask) if inplace else input * mask

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """Scaled dot-product attention, written out."""
        if enable_gqa:
            repeats = query.shape[-3] // key.shape[-3]
            key, value = (part.repeat_interleave(repeats, dim=-3) for part in (key, value))
        scores = query * (query.shape[-1] ** -0.5 if scale is None else scale) @ key.mT
        if is_causal:
            attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=key.device).tril()
        if attn_mask is None:
            return self.dropout(scores.softmax(dim=-1), dropout_p) @ value
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0, -math.inf).to(scores.dtype)
        # A query that may see nothing gives zeros in torch, where a softmax would give NaN.
        sees = (attn_mask > -math.inf).any(dim=-1, keepdim=True)
        shares = (scores + attn_mask.masked_fill(~sees, 0)).softmax(dim=-1)
        return self.dropout(shares, dropout_p) @ value * sees

    def _recurrent(self, cell: Any, inputs: Tensor, hidden: Any, *rest: Any) -> tuple[Tensor, ...]:
        if isinstance(rest[1], list):
            raise NotBatchableError("it packs its sequences")
        weights, _, layers, p, training, both_ways, batch_first = rest
        values = inputs.transpose(0, 1) if batch_first else inputs
        ways, lasts = 1 + both_ways, []
        each = len(weights) // (layers * ways)
        for layer in range(layers):
            values, sides = self.dropout(values, p, training and layer > 0), []
            for way in range(ways):
                at = layer * ways + way
                first = [part[at] for part in (hidden if cell is torch.lstm else [hidden])]
                own = weights[at * each : (at + 1) * each]
                read = values.flip(0) if way else values
                outputs, *last = self.handlers[self.RECURRENT_LAYER](cell, read, first, own)
                sides.append(outputs.flip(0) if way else outputs)
                lasts.append(last)
            values = torch.cat(sides, dim=-1) if both_ways else sides[0]
        states = map(torch.stack, zip(*lasts, strict=True))
        return values.transpose(0, 1) if batch_first else values, *states

    def _multi_head_attention(self, *args: Any, **kwargs: Any) -> Any:
        with self:
            return _unguarded(functional.multi_head_attention_forward)(*args, **kwargs)


_CELLS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


def fused_layer(
    cell: Any, inputs: Tensor, first: list[Tensor], weights: list[Tensor]
) -> list[Tensor]:
    """Runs one direction of one layer on [time, batch, features], from the state `first`.

    Returns the outputs, then the last state.
    """
    state = [part.unsqueeze(0) for part in first]
    given = state if cell is torch.lstm else state[0]
    has_biases = any(weight.dim() == 1 for weight in weights)
    outputs, *last = cell(inputs, given, weights, has_biases, 1, 0.0, True, False, False)
    return [outputs, *(part[0] for part in last)]


@cache
def _unguarded(function: Any) -> Callable[..., Any]:
    """Returns it without its first line, which hands the whole call to the mode.

    The mode then sees the calls inside: the projections, the attention and the dropout.
    """
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    return FunctionType(function.__code__, names, argdefs=function.__defaults__)
