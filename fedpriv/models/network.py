"""A module, seen as one flat vector of the weights that are trained and sent."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController
from torch import nn

from fedpriv.arrays import Floats, Indices
from fedpriv.errors import InputError
from fedpriv.models.frozen import FrozenFront, for_training, front_length
from fedpriv.models.heads import body_of
from fedpriv.models.losses import Loss
from fedpriv.models.networks import Model
from fedpriv.models.statistics import is_travelling, let_statistics_travel, mend_variances
from fedpriv.randomness import Randomness, Stream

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


def build_network(
    model: Model, name: str, *, input_shape: tuple[int, ...], classes: int, randomness: Randomness
) -> Network:
    """Builds the one first model of a run, and checks that it fits the data."""
    if "ratings" in model.tasks:
        with seeded_torch(randomness.public("first weights")):
            return Network(model.build(input_shape, classes))
    batch = torch.zeros(2, *input_shape)
    advice = (
        f"It must be a float32 torch.nn.Module that maps inputs of shape {list(batch.shape)} to "
        f"{'logits' if classes > 1 else 'predictions'} of shape {[2, classes]}."
    )
    with seeded_torch(randomness.public("first weights")):
        try:
            module = model.build(input_shape, classes)
            if not isinstance(module, nn.Module):
                raise TypeError(f"it gave a {type(module).__name__}")
            _adapt_embeddings(module)
            # This pass also gives lazy layers their shapes.
            with torch.no_grad():
                shape = list(module.eval()(batch).shape)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f'model.name = "{name}" does not work: {error!r}. {advice}') from error
    if shape != [2, classes] and (shape, classes) != ([2], 1):
        raise InputError(f'model.name = "{name}" gives outputs of shape {shape}. {advice}')
    if not trained_parameters(module):
        raise InputError(
            f'model.name = "{name}" has no parameter to train. Set requires_grad on at least one.'
        )
    if {parameter.dtype for parameter in trained_parameters(module)} != {torch.float32}:
        raise InputError(f'model.name = "{name}" must train float32 parameters only. {advice}')
    let_statistics_travel(module)
    return Network(module)


def _adapt_embeddings(module: nn.Module) -> None:
    """All inputs are float32, which holds ids exactly up to 2^24, and all updates are dense."""
    for layer in module.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            layer.sparse = False
            layer.register_forward_pre_hook(_as_ids)


def _as_ids(layer: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return (arguments[0].long(), *arguments[1:]) if arguments else arguments


def without_head(network: Network, name: str, input_shape: tuple[int, ...]) -> Network:
    """Returns the network's body, or raises InputError if it has none that gives features."""
    body, batch = body_of(network.module()), np.zeros((2, *input_shape), dtype=np.float32)
    try:
        if body is not None and outputs_of(body, batch, np.arange(2)).ndim == 2:
            return Network(body)
    except RuntimeError:
        pass
    raise InputError(
        f'model.name = "{name}" cannot be split into a body and a personal head. Make its last '
        'layer an nn.Linear, or set it to "mlp".'
    )


@torch.no_grad()
def outputs_of(module: nn.Module, inputs: NDArray[Any], rows: Indices) -> Floats:
    # Narrow rows go through in larger blocks, or the calls would cost more than the arithmetic.
    step = max(_SCORED_AT_ONCE, _NUMBERS_SCORED_AT_ONCE // inputs[0].size)
    blocks = np.split(rows, range(step, len(rows), step))
    return torch.cat([module(torch.from_numpy(inputs[block])) for block in blocks]).numpy()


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


@contextmanager
def seeded_torch(stream: Stream) -> Iterator[None]:
    """Seeds torch's global generator, which initialisers and dropout read, then restores it."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(stream.below(2**63))
        yield


@cache
def _thread_pools() -> ThreadpoolController:
    # Finding the loaded libraries takes longer than a chunk of clients does.
    return ThreadpoolController()


@contextmanager
def single_thread() -> Iterator[None]:
    """Puts torch and NumPy on one thread, with gradients on, whatever the caller had set.

    Results depend on the number of threads, and small kernels run slower on several.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.enable_grad(), _thread_pools().limit(limits=1, user_api="blas"):
            yield
    finally:
        torch.set_num_threads(threads)
