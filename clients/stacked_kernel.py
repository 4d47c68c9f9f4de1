"""Trains many clients at once, with batched matrix products and grouped convolutions."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from fedpriv.arrays import Doubles, Floats, Indices
from fedpriv.data.dataset import Dataset
from fedpriv.models.losses import Loss
from fedpriv.models.network import Network
from fedpriv.randomness import Stream

from .batches import pad
from .kernel import Job
from .per_example import ExampleConv, ExampleLinear, clip_factors
from .stacked_layers import (
    NotStackableError,
    StackedConv,
    StackedLinear,
    as_images,
    as_vectors,
    stackable_layers,
)

_Stacked = StackedLinear | StackedConv

# Larger tensors go back to the operating system after each step, and return as page faults.
_ACTIVATIONS_PER_LAYER = 1_200_000


class StackedKernel:
    def __init__(self, network: Network, input_shape: tuple[int, ...]) -> None:
        """Raises NotStackableError for a module that needs the loop."""
        if network.loss.custom:
            raise NotStackableError("training.loss has no stacked form")
        self._layers = stackable_layers(network.module(), input_shape)
        self._loss = network.loss
        self._size = network.size
        values = torch.zeros(1, *input_shape)
        self._widest = values.numel()
        with torch.no_grad():
            for layer in self._layers:
                values = layer(values)
                self._widest = max(self._widest, values.numel())

    def clients_that_fit(self, batch_size: int) -> int:
        return max(_ACTIVATIONS_PER_LAYER // (self._widest * max(batch_size, 1)), 1)

    def train(self, job: Job) -> Floats:
        # With the longest schedules first, the clients still at work are always a prefix.
        order = sorted(range(len(job.starts)), key=lambda position: -len(job.batches[position]))
        weights = torch.empty(len(order), self._size)
        matrix = weights.numpy()
        for row, position in enumerate(order):
            matrix[row] = job.starts[position]
        pulls = torch.tensor([[job.learning_rate * job.proximal_mu[i]] for i in order])
        anchors = weights.clone() if pulls.any() else None
        drifts = None if job.corrections is None else torch.from_numpy(job.corrections[order])
        layers = self._stack(weights, StackedLinear, StackedConv)
        for step in range(len(job.batches[order[0]])):
            batches = [job.batches[i][step] for i in order if step < len(job.batches[i])]
            active = len(batches)
            rows, lengths = pad(batches)
            shares = _is_real(rows, lengths) * (-job.learning_rate / lengths[:, None])
            gradients = iter(_gradients(layers, self._loss, job.data, rows, shares))
            pulled = None if anchors is None else (anchors - weights)[:active] * pulls[:active]
            if job.weight_decay:
                weights[:active] *= 1 - job.learning_rate * job.weight_decay
            if pulled is not None:
                weights[:active] += pulled
            if drifts is not None:
                weights[:active].sub_(drifts[:active], alpha=job.learning_rate)
            for layer in layers:
                if isinstance(layer, _Stacked):
                    layer.step(gradients, active)
        with np.errstate(invalid="ignore", over="ignore"):
            for row, position in enumerate(order):
                matrix[row] -= job.starts[position]
        return matrix if order == sorted(order) else matrix[np.argsort(order)]

    def clipped_sums(
        self,
        data: Dataset,
        weights: Tensor,
        batches: list[Indices],
        clip_norm: float,
        streams: Iterable[Stream],
    ) -> Tensor:
        sums = torch.zeros_like(weights)
        filled = [position for position, batch in enumerate(batches) if len(batch)]
        if not filled:
            return sums
        layers = self._stack(weights[filled], ExampleLinear, ExampleConv)
        rows, lengths = pad([batches[position] for position in filled])
        gradients = _gradients(layers, self._loss, data, rows, _is_real(rows, lengths))
        trained = [layer for layer in layers if isinstance(layer, ExampleLinear | ExampleConv)]
        norms = [
            layer.squared_norms(slope) for layer, slope in zip(trained, gradients, strict=True)
        ]
        shares = self._loss.clip_shares(torch.from_numpy(data.labels[rows]))
        factors = clip_factors(torch.stack(norms).sum(dim=0) / shares.square(), clip_norm)
        parts = [part.flatten(1) for layer in trained for part in layer.clipped_sums(factors)]
        sums[filled] = torch.cat(parts, dim=1)
        return sums

    def _stack(
        self, weights: Tensor, linear: type[StackedLinear], conv: type[StackedConv]
    ) -> list[_Stacked | nn.Module]:
        """Returns layers whose parameters are views of `weights`, so their steps land there."""
        layers: list[_Stacked | nn.Module] = []
        start = 0
        for layer in self._layers:
            views = []
            for parameter in layer.parameters():
                views.append(
                    weights[:, start : start + parameter.numel()].unflatten(1, parameter.shape)
                )
                start += parameter.numel()
            if isinstance(layer, nn.Linear):
                layers.append(linear(layer, views))
            elif isinstance(layer, nn.Conv2d):
                layers.append(conv(layer, views))
            else:
                layers.append(nn.ReLU() if isinstance(layer, nn.ReLU) else layer)
        return layers


def _is_real(rows: Indices, lengths: Indices) -> Doubles:
    """Returns 1 for each example of the padded batches, and 0 for the padding."""
    return (np.arange(rows.shape[1]) < lengths[:, None]).astype(np.float64)


def _gradients(
    layers: list[_Stacked | nn.Module], loss: Loss, data: Dataset, rows: Indices, shares: Doubles
) -> tuple[Tensor, ...]:
    """Returns what each stacked layer asked for, in order, for the losses weighted by `shares`."""
    active = len(rows)
    values = torch.from_numpy(data.inputs.take(rows, axis=0))
    starts_flat = isinstance(layers[0], nn.Flatten) or values.dim() == 3
    values = values.flatten(2) if starts_flat else as_images(values)
    wanted: list[Tensor] = []
    for layer in layers:
        if isinstance(layer, _Stacked):
            values, tensors = layer.forward(values, active)
            wanted += tensors
        elif not isinstance(layer, nn.Flatten):
            values = layer(values)
        elif values.dim() == 4:
            values = as_vectors(values, active)
    errors = loss.slopes(values.detach(), torch.from_numpy(data.labels[rows]))
    errors *= torch.from_numpy(shares).float().unsqueeze(2)
    # Handing `errors` to autograd directly would make it import SymPy, which takes a second.
    return torch.autograd.grad((values * errors).sum(), wanted)
