"""How rows reach a module, and how its logits are found in what it returns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedpriv.arrays import Indices
from fedpriv.data.row_format import parts_of

_KEYS_OF_LOGITS = ("logits", "out", "output")
_LOGITS_AT_ONCE, _MOST_ROWS = 2**23, 128


def tensors_of(inputs: NDArray[Any], rows: Indices) -> tuple[Tensor, ...]:
    """Returns a tensor for each input. The axes of `rows` come first in each."""
    # `take` is faster, but it would first copy the whole of an array in another order.
    return tuple(
        torch.from_numpy(part.take(rows, 0) if part.flags.c_contiguous else np.array(part[rows]))
        for part in parts_of(inputs)
    )


def token_blocks(rows: Indices, tokens: int, classes: int) -> list[Indices]:
    """Divides the rows so that each part's logits are few, however large the vocabulary is."""
    step = min(max(_LOGITS_AT_ONCE // (tokens * classes), 1), _MOST_ROWS)
    return [rows[start : start + step] for start in range(0, len(rows), step)]


def call(module: Callable[..., Any], names: Sequence[str], inputs: Sequence[Tensor]) -> Any:
    """Passes the inputs by name, unless they have none or are merely numbered."""
    if all(name.isdigit() for name in names):
        return module(*inputs)
    return module(**dict(zip(names, inputs, strict=True)))


def logits_in(output: Any) -> Tensor:
    """Takes a tensor, a tuple that starts with one, a dict or a Hugging Face output.

    Half precision becomes float32, in which a loss is computed.
    """
    if isinstance(output, Tensor):
        return output if output.dtype == torch.float64 else output.float()
    if isinstance(output, Mapping):
        keys = [key for key in _KEYS_OF_LOGITS if key in output] or list(output)
        if len(output) == 1 or (keys and keys[0] in _KEYS_OF_LOGITS):
            return logits_in(output[keys[0]])
        raise TypeError(f'it returns {list(output)}, and none of them is called "logits"')
    if hasattr(output, "logits"):
        return logits_in(output.logits)
    if isinstance(output, tuple | list) and output:
        return logits_in(output[0])
    raise TypeError(f"it returns a {type(output).__name__}, in which no logits are found")


def by_row(logits: Tensor, rows: int) -> Tensor:
    """Returns [rows, outputs], also where a module's `squeeze` took an axis of length 1 away."""
    return logits.reshape(rows, -1)


def by_token(logits: Tensor, rows: int, tokens: int) -> Tensor:
    """Returns [rows, tokens, classes]. torch's own order, with the classes first, is taken too."""
    if logits.dim() == 3 and logits.shape[1] != tokens and logits.shape[2] == tokens:
        return logits.transpose(1, 2)
    return logits.reshape(rows, tokens, -1)


def two_sided(logits: Tensor) -> Tensor:
    """Makes one logit for two classes into one for each, with the same probabilities."""
    return torch.cat([torch.zeros_like(logits), logits], -1) if logits.shape[-1] == 1 else logits
