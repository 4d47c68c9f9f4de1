"""Builds a run's first network, from a plugin or from the user's own function or module."""

import copy
import hashlib
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from pydantic import PrivateAttr
from torch import nn

from fedpriv.errors import InputError
from fedpriv.models.architectures import Model
from fedpriv.models.heads import body_of
from fedpriv.models.network import (
    Network,
    let_statistics_travel,
    outputs_of,
    seeded_torch,
    trained_parameters,
)
from fedpriv.randomness import Randomness
from fedpriv.settings import plugins
from fedpriv.settings.base import show
from fedpriv.settings.plugins import OBJECT_PREFIX


class GivenModel(Model):
    """Every run trains a copy, so the caller's module stays as it was."""

    _module: nn.Module = PrivateAttr()

    def build(self, input_shape: tuple[int, ...], classes: int) -> nn.Module:
        return copy.deepcopy(self._module)

    def fixed_outputs(self, input_shape: tuple[int, ...]) -> int | None:
        return _outputs_of(self, input_shape)


def given_model(module: nn.Module) -> tuple[str, GivenModel]:
    """Returns the model and a name, whose digest tells a resumed run if the module has changed."""
    digest = hashlib.sha256(repr(module).encode())
    for tensor in (*module.parameters(), *module.buffers()):
        if not nn.parameter.is_lazy(tensor):
            octets = tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8)
            digest.update(octets.numpy().data)
            digest.update(bytes([tensor.requires_grad]))
    model = GivenModel()
    model._module = module
    return f"{OBJECT_PREFIX}{type(module).__name__}-{digest.hexdigest()[:12]}", model


def refuse_stored_object(name: str) -> None:
    if name.startswith(OBJECT_PREFIX):
        raise InputError(
            f'model.name = "{name}" stands for a module that was given from Python, and a run '
            "folder holds no code. Give that module again; for the trained weights, use "
            'module.load_state_dict(safetensors.torch.load_file("model.safetensors")).'
        )


class FactoryModel(Model):
    """Calls a function, with `input_shape` and `classes` if it has parameters of those names."""

    _make: Callable[..., nn.Module] = PrivateAttr()

    def build(self, input_shape: tuple[int, ...], classes: int) -> nn.Module:
        offered = {"input_shape": input_shape, "classes": classes}
        wanted = inspect.signature(self._make).parameters
        return self._make(**{name: value for name, value in offered.items() if name in wanted})

    def fixed_outputs(self, input_shape: tuple[int, ...]) -> int | None:
        is_told = "classes" in inspect.signature(self._make).parameters
        return None if is_told else _outputs_of(self, input_shape)


def _outputs_of(model: Model, input_shape: tuple[int, ...]) -> int | None:
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            module = model.build(input_shape, 0)
            _adapt_embeddings(module)
            _, outputs = module.eval()(torch.zeros(2, *input_shape)).shape
    # `build_network` explains whatever is wrong with the user's code.
    except Exception:
        return None
    return int(outputs)


def factory_model(source: str | Callable[..., Any]) -> tuple[str, Model]:
    """Takes a function, its name or a module. Returns the name to record, and the model."""
    if isinstance(source, nn.Module):
        return given_model(source)
    if isinstance(source, str):
        refuse_stored_object(source)
    make = plugins.lookup("model", source, key="model.name") if isinstance(source, str) else source
    if isinstance(make, nn.Module) or not callable(make):
        raise InputError(
            f"model.name = {show(source)} is a {type(make).__name__}. Give a function or a class "
            "that makes the module, so that the seed decides its first weights."
        )
    model = FactoryModel()
    model._make = make
    if isinstance(source, str):
        return source, model
    return f"{make.__module__}:{getattr(make, '__qualname__', type(make).__qualname__)}", model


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
