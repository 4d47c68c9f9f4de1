"""A module, seen as one flat vector of the weights that are trained and sent."""

import copy
from collections.abc import Iterable
from typing import Any, cast

import torch
from numpy.typing import NDArray
from torch import nn

from fedpriv.arrays import Floats, Indices
from fedpriv.models.frozen import FrozenFront, for_training, front_length
from fedpriv.models.losses import Loss
from fedpriv.models.statistics import is_travelling, mend_variances

_SCORED_AT_ONCE = 128
_NUMBERS_SCORED_AT_ONCE = 100_000


class Network:
    """A module as it was first built. Only its trainable parameters ever travel.

    Buffers keep their first values: sent beside the update they would escape the clip and the
    noise. So `build_network` makes parameters of BatchNorm's statistics.
    """

    def __init__(self, module: nn.Module, loss: Loss | None = None) -> None:
        self.loss = loss or Loss()
        self._first = module
        self._front: FrozenFront | None = None
        self._rest: Network | None = None
        self._scorer: nn.Module | None = None
        self.size = sum(parameter.numel() for parameter in trained_parameters(module))

    def with_loss(self, loss: Loss) -> "Network":
        return Network(self._first, loss)

    def behind_front(self, inputs: Floats, rows: Indices) -> "tuple[Network, Floats] | None":
        """Returns what follows the frozen first layers, and its inputs, which are right in `rows`.

        That network has the same flat weights. None means that nothing can be saved this way.
        """
        if not (length := front_length(self._first)):
            return None
        layers = list(cast(nn.Sequential, self._first))
        if self._front is None or self._front.inputs is not inputs:
            self._front = FrozenFront(nn.Sequential(*layers[:length]), inputs)
        self._rest = self._rest or Network(nn.Sequential(*layers[length:]), self.loss)
        features = self._front.features(rows)
        return None if features is None else (self._rest, features)

    def first_weights(self) -> Floats:
        return flat_weights(self._first).numpy()

    def module(self, weights: Floats | None = None) -> nn.Module:
        """Returns a new module in evaluation mode, with these weights or the first ones."""
        module = copy.deepcopy(self._first).eval()
        if weights is not None:
            load_weights(module, torch.tensor(weights))
            mend_variances(module)
        return module

    def working_copy(self) -> nn.Module:
        """Returns a new module in the memory layout that runs fastest."""
        module = self.module()
        # Channels-last halves the time of a convolutional network, but breaks a user's `view`.
        if all(type(layer).__module__.startswith("torch.nn.") for layer in module.modules()):
            for parameter in module.parameters():
                if parameter.dim() == 4:
                    parameter.data = parameter.data.clone(memory_format=torch.channels_last)
        return module

    def logits(self, weights: Floats, inputs: Floats, rows: Indices) -> Floats:
        """Returns [len(rows), classes]."""
        if behind := self.behind_front(inputs, rows):
            return behind[0].logits(weights, behind[1], rows)
        if self._scorer is None:
            self._scorer = self.working_copy()
        load_weights(self._scorer, torch.tensor(weights))
        outputs = outputs_of(self._scorer, inputs, rows)
        return outputs[:, None] if outputs.ndim == 1 else outputs

    def descent(self, weights: Floats, inputs: Floats, labels: Indices, rows: Indices) -> Floats:
        """Returns minus the gradient of the summed loss on `rows`."""
        module, total = self.module(weights), torch.zeros(self.size)
        for start in range(0, len(rows), _SCORED_AT_ONCE):
            block = rows[start : start + _SCORED_AT_ONCE]
            logits, truth = module(torch.from_numpy(inputs[block])), torch.from_numpy(labels[block])
            loss = self.loss.mean(logits, truth) * len(block)
            parts = torch.autograd.grad(loss, trained_parameters(module), materialize_grads=True)
            total -= flatten(parts)
        return total.numpy()

    def shapes(self) -> dict[str, tuple[int, ...]]:
        named = self._first.named_parameters()
        return {name: tuple(weight.shape) for name, weight in named if weight.requires_grad}

    def batch_norm_layers(self) -> list[str]:
        """Returns each that uses its batch's statistics: its name, and its type in brackets."""
        return [
            f'"{name}" ({type(layer).__name__})'
            for name, layer in for_training(self.module()).named_modules()
            if isinstance(layer, nn.modules.batchnorm._BatchNorm)
            and (layer.training or not layer.track_running_stats)
        ]

    def warnings(self) -> list[str]:
        return [
            f'The running statistics of the model\'s layer "{name}" ({type(layer).__name__}) '
            "never leave a client, so the global model is scored without them and may score "
            "badly. Use GroupNorm or LayerNorm."
            for name, layer in for_training(self.module()).named_modules()
            if layer.training and getattr(layer, "track_running_stats", False)
            if not is_travelling(layer)
        ]


@torch.no_grad()
def outputs_of(module: nn.Module, inputs: NDArray[Any], rows: Indices) -> Floats:
    # Narrow rows go through in larger blocks, or the calls would cost more than the arithmetic.
    step = max(_SCORED_AT_ONCE, _NUMBERS_SCORED_AT_ONCE // inputs[0].size)
    first = module(torch.from_numpy(inputs[rows[:step]]))
    # Small outputs that were kept one by one would pin the freed activations around them.
    outputs = first.new_empty((len(rows), *first.shape[1:]))
    outputs[:step] = first
    for start in range(step, len(rows), step):
        outputs[start : start + step] = module(torch.from_numpy(inputs[rows[start : start + step]]))
    return outputs.numpy()


def trained_parameters(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def flatten(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def flat_weights(module: nn.Module) -> torch.Tensor:
    return flatten(trained_parameters(module))


@torch.no_grad()
def load_weights(module: nn.Module, weights: torch.Tensor) -> None:
    parameters = trained_parameters(module)
    parts = weights.split([parameter.numel() for parameter in parameters])
    for parameter, part in zip(parameters, parts, strict=True):
        parameter.copy_(part.view(parameter.shape))
