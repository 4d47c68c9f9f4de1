"""The parts of a module that are not trained, such as a pretrained backbone."""

import copy
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedpriv.arrays import Floats, Indices

# They compute the same in training as in evaluation.
_PLAIN = (nn.Flatten, nn.Unflatten, nn.Identity, nn.Upsample, nn.ReLU, nn.AdaptiveAvgPool2d)
_ROWS_AT_ONCE = 64
_MOST_KEPT_NUMBERS = 250_000_000


def is_frozen(module: nn.Module) -> bool:
    trained = [parameter.requires_grad for parameter in module.parameters()]
    return bool(trained) and not any(trained)


def for_training(module: nn.Module) -> nn.Module:
    """Frozen parts stay in evaluation mode, so they keep their statistics and drop nothing out."""
    module.train()
    for part in filter(is_frozen, module.modules()):
        part.eval()
    return module


def has_hooks(module: nn.Module) -> bool:
    hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks)
    return any(hooks) or "forward" in vars(module)


def front_length(module: nn.Module) -> int:
    """Returns how many of a Sequential's first layers are a frozen function of one row."""
    length = 0
    if type(module) is nn.Sequential and not has_hooks(module):
        for count, layer in enumerate(module, start=1):
            if is_frozen(layer):
                length = count
            elif type(layer) not in _PLAIN or has_hooks(layer):
                break
    return length


class FrozenFront:
    """Passes each row of one array through the frozen layers once, and keeps the result."""

    def __init__(self, layers: nn.Module, inputs: NDArray[Any]) -> None:
        self.inputs = inputs
        self._layers = copy.deepcopy(layers).eval()
        self._done = np.zeros(len(inputs), dtype=bool)
        self._features: Floats | None = None
        with torch.no_grad():
            sample = self._layers(torch.zeros(1, *inputs.shape[1:]))
        if isinstance(sample, Tensor) and sample.dtype == torch.float32 and len(sample) == 1:
            shape = (len(inputs), *sample.shape[1:])
            if math.prod(shape) <= _MOST_KEPT_NUMBERS:
                self._features = np.zeros(shape, dtype=np.float32)

    def features(self, rows: Indices) -> Floats | None:
        """Returns an array like the inputs, right in `rows`; None if they cannot be kept."""
        if self._features is None:
            return None
        missing = np.unique(rows[~self._done[rows]])
        # On a Ray worker the arrays are read-only.
        if len(missing) and not self._done.flags.writeable:
            self._done, self._features = self._done.copy(), self._features.copy()
        for start in range(0, len(missing), _ROWS_AT_ONCE):
            block = missing[start : start + _ROWS_AT_ONCE]
            self._features[block] = self._apart(torch.from_numpy(self.inputs[block])).numpy()
            self._done[block] = True
        return self._features

    @torch.no_grad()
    def _apart(self, rows: Tensor) -> Tensor:
        """Each row is a batch of its own, so that no layer can mix records or clients."""
        try:
            return torch.func.vmap(self._layers)(rows.unsqueeze(1)).squeeze(1)
        except RuntimeError:
            # vmap refuses, among others, a layer that branches on its input.
            return torch.cat([self._layers(row) for row in rows.split(1)])
