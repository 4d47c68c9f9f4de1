"""Builds a run's first network from a model, and checks that it fits the data."""

from typing import Any

import numpy as np
import torch
from torch import nn

from fedpriv.errors import InputError
from fedpriv.models.heads import body_of
from fedpriv.models.network import Network, outputs_of, trained_parameters
from fedpriv.models.networks import Model
from fedpriv.models.repeatable import seeded_torch
from fedpriv.models.statistics import let_statistics_travel
from fedpriv.randomness import Randomness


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
