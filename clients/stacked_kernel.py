"""Trains many clients at once, with batched matrix products and grouped convolutions."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedpriv.arrays import Doubles, Floats, Indices
from fedpriv.data.dataset import Dataset
from fedpriv.randomness import Stream
from fedpriv.tasks.supervised import SupervisedTask

from .kernel import TrainingJob
from .stacked_layers import (
    ExampleConv,
    ExampleLinear,
    FactoredFirst,
    FactoredLinear,
    NotStackableError,
    StackedConv,
    StackedLinear,
    as_images,
    as_vectors,
    clip_factors,
    stackable_layers,
)

_Trained = StackedLinear | StackedConv | FactoredLinear
_Layers = list[_Trained | nn.Module]

# Larger tensors go back to the operating system after each step, and return as page faults.
_ACTIVATIONS_PER_LAYER = 1_200_000
_WEIGHTS_PER_CHUNK = 1_750_000
_LARGEST_CHUNK = 64
# A GPU needs more work in each call.
_LARGER_ON_A_GPU = 8
_FLOATS_IN_A_LINE = 16


@contextmanager
def full_precision(device: str) -> Iterator[None]:
    """Keeps a GPU to float32 and to repeatable algorithms.

    By default it may multiply with ten bits, and a record's clipped gradient could then pass the
    clip norm by a part in a thousand.
    """
    if device == "cpu":
        yield
        return
    backends = torch.backends
    wanted = [
        (backends.cuda.matmul, "allow_tf32", False),
        (backends.cudnn, "allow_tf32", False),
        (backends.cudnn, "benchmark", False),
        (backends.cudnn, "deterministic", True),
    ]
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in wanted]
    try:
        for switch in wanted:
            setattr(*switch)
        yield
    finally:
        for switch in before:
            setattr(*switch)


class StackedKernel:
    def __init__(
        self, task: SupervisedTask, input_shape: tuple[int, ...], device: str = "cpu"
    ) -> None:
        """Raises NotStackableError for a module that needs the loop."""
        if task.loss.custom:
            raise NotStackableError("training.loss has no stacked form")
        layers = stackable_layers(task.network.module(), input_shape)
        self._layers = [nn.ReLU() if isinstance(layer, nn.ReLU) else layer for layer in layers]
        self._shapes = [[part.shape for part in layer.parameters()] for layer in self._layers]
        self._task = task
        self._size = task.size
        self._device = device
        values = torch.zeros(1, *input_shape)
        self._widest = values.numel()
        with torch.no_grad():
            for layer in self._layers:
                values = layer(values)
                self._widest = max(self._widest, values.numel())

    def clients_that_fit(self, batch_size: int) -> int:
        by_activations = _ACTIVATIONS_PER_LAYER // (self._widest * max(batch_size, 1))
        fitting = max(min(by_activations, _WEIGHTS_PER_CHUNK // self._size, _LARGEST_CHUNK), 1)
        return fitting if self._device == "cpu" else fitting * _LARGER_ON_A_GPU

    def train(self, job: TrainingJob) -> Floats:
        return self.train_on_device(job).cpu().numpy()

    def train_on_device(self, job: TrainingJob) -> Tensor:
        # With the longest schedules first, the clients still at work are always a prefix.
        order = sorted(range(len(job.starts)), key=lambda position: -len(job.batches[position]))
        steps = [
            _padded([job.batches[i][step] for i in order if step < len(job.batches[i])])
            for step in range(len(job.batches[order[0]]))
        ]
        weights = self._matrix(len(order))
        with full_precision(self._device):
            self._descend(job, order, steps, weights)
        weights[len(steps[0][0]) if steps else 0 :] = 0
        return weights if order == sorted(order) else weights[self._put(np.argsort(order))]

    def clipped_sums(
        self,
        data: Dataset,
        weights: Tensor,
        batches: list[Indices],
        clip_norm: float,
        streams: Iterable[Iterable[Stream]],
    ) -> Tensor:
        if not (filled := [position for position, batch in enumerate(batches) if len(batch)]):
            return torch.zeros_like(weights)
        is_whole = len(filled) == len(batches)
        own = (weights if is_whole else weights[filled]).to(self._device)
        layers: _Layers = [
            _stacked(layer, parameters, ExampleLinear, ExampleConv)
            for layer, parameters in zip(self._layers, self._split(own), strict=True)
        ]
        rows, lengths = _padded([batches[position] for position in filled])
        sums = self._matrix(len(filled))
        trained = [
            (layer, parts)
            for layer, parts in zip(layers, self._split(sums), strict=True)
            if isinstance(layer, ExampleLinear | ExampleConv)
        ]
        with full_precision(self._device):
            slopes = self._gradients(layers, data, rows, _is_real(rows, lengths))
            norms = [layer.squared_norms(s) for (layer, _), s in zip(trained, slopes, strict=True)]
            shares = self._task.loss.clip_shares(self._labels(data, rows))
            factors = clip_factors(torch.stack(norms).sum(dim=0) / shares.square(), clip_norm)
            for layer, parts in trained:
                layer.write_clipped_sums(factors, parts)
        if is_whole:
            return sums.cpu()
        return torch.zeros_like(weights).index_copy_(0, torch.tensor(filled), sums.cpu())

    def _descend(
        self,
        job: TrainingJob,
        order: list[int],
        steps: list[tuple[Indices, Indices]],
        weights: Tensor,
    ) -> None:
        """Takes the steps, and leaves each active client's change in its row of `weights`."""
        first = job.starts[0]
        is_common = all(start is first or np.array_equal(start, first) for start in job.starts)
        distinct = [first] if is_common else [job.starts[i] for i in order]
        starts = self._put(np.array(distinct, dtype=np.float32))
        pulls = None
        if any(job.proximal_mu):
            pulls = weights.new_tensor([[job.learning_rate * job.proximal_mu[i]] for i in order])
        drifts = None
        if job.corrections is not None and job.corrections.any():
            drifts = self._put(job.corrections[order])
        is_plain = is_common and pulls is None and drifts is None and not job.weight_decay
        schedule = [rows for rows, _ in steps] if is_plain else []
        layers, copied = self._begun(weights, starts, job.data, schedule)
        for rows, lengths in steps:
            active = len(rows)
            shares = _is_real(rows, lengths) * (-job.learning_rate / lengths[:, None])
            gradients = iter(self._gradients(layers, job.data, rows, shares))
            pulled = None if pulls is None else (starts - weights)[:active] * pulls[:active]
            if job.weight_decay:
                weights[:active] *= 1 - job.learning_rate * job.weight_decay
            if pulled is not None:
                weights[:active] += pulled
            if drifts is not None:
                weights[:active].sub_(drifts[:active], alpha=job.learning_rate)
            for trained in layers:
                if isinstance(trained, _Trained):
                    trained.step(gradients, active)

        for part, start in copied:
            part -= start
        for trained in layers:
            if isinstance(trained, FactoredLinear):
                trained.write_changes()

    def _begun(
        self, weights: Tensor, starts: Tensor, data: Dataset, schedule: list[Indices]
    ) -> tuple[_Layers, list[tuple[Tensor, Tensor]]]:
        """Returns the layers, and each part of `weights` that got a copy of its start, with that.

        With a `schedule`, the rows of each step, Linear layers may be factored and need no copy.
        """
        layers: _Layers = []
        copied: list[tuple[Tensor, Tensor]] = []
        widths = [rows.shape[1] for rows in schedule]
        parts = zip(self._layers, self._split(weights), self._split(starts), strict=True)
        for layer, own, first in parts:
            is_linear, common = isinstance(layer, nn.Linear), [part[0] for part in first]
            if not (schedule and is_linear and FactoredLinear.pays(own[0].shape[1], widths)):
                pairs = zip(own, first, strict=True)
                copied += [(part.copy_(start), start) for part, start in pairs]
                layers.append(_stacked(layer, own, StackedLinear, StackedConv))
            elif all(isinstance(earlier, nn.Flatten) for earlier in layers):
                inputs = self._inputs(data, _side_by_side(schedule)).flatten(2)
                layers = [FactoredFirst(common, own, inputs, widths)]
            else:
                layers.append(FactoredLinear(common, own))
        return layers, copied

    def _matrix(self, clients: int) -> Tensor:
        """Each row starts on a cache line, which makes the products a quarter faster."""
        room = self._size + -self._size % _FLOATS_IN_A_LINE
        return torch.empty(clients, room, device=self._device)[:, : self._size]

    def _split(self, weights: Tensor) -> list[list[Tensor]]:
        """Returns each layer's parameters as views of `weights`, so that steps land there."""
        sizes = [shape.numel() for shapes in self._shapes for shape in shapes]
        parts = iter(weights.split_with_sizes(sizes, dim=1))
        return [[next(parts).view(-1, *shape) for shape in shapes] for shapes in self._shapes]

    def _gradients(
        self, layers: _Layers, data: Dataset, rows: Indices, shares: Doubles
    ) -> tuple[Tensor, ...]:
        """Returns what each trained layer asked for, for the losses weighted by `shares`."""
        active = len(rows)
        if isinstance(layers[0], FactoredFirst):
            values = layers[0].inputs
        else:
            values = self._inputs(data, rows)
            starts_flat = isinstance(layers[0], nn.Flatten) or values.dim() == 3
            values = values.flatten(2) if starts_flat else as_images(values)
        wanted: list[Tensor] = []
        for layer in layers:
            if isinstance(layer, _Trained):
                values, tensors = layer.forward(values, active)
                wanted += tensors
            elif not isinstance(layer, nn.Flatten):
                values = layer.forward(values)
            elif values.dim() == 4:
                values = as_vectors(values, active)
        errors = self._task.loss.slopes(values.detach(), self._labels(data, rows))
        errors *= self._put(shares.astype(np.float32)[:, :, None])
        # Handing `errors` to autograd directly would make it import SymPy, which takes a second.
        return torch.autograd.grad((values * errors).sum(), wanted)

    def _inputs(self, data: Dataset, rows: Indices) -> Tensor:
        """A module that can be stacked is a chain of layers, so it takes one argument."""
        (inputs,) = self._task.batch_inputs(data, rows)
        return inputs.to(self._device)

    def _labels(self, data: Dataset, rows: Indices) -> Tensor:
        return self._task.batch_labels(data, rows).to(self._device)

    def _put(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(values).to(self._device)


def _stacked(
    layer: nn.Module, parameters: list[Tensor], linear: type[StackedLinear], conv: type[StackedConv]
) -> _Trained | nn.Module:
    if isinstance(layer, nn.Linear):
        return linear(parameters)
    return conv(layer, parameters) if isinstance(layer, nn.Conv2d) else layer


def _padded(batches: list[Indices]) -> tuple[Indices, Indices]:
    """Returns the batches as one [k, longest] matrix, and their true lengths.

    A short batch repeats its own first row, so no client's arithmetic sees another's data.
    """
    lengths = np.array([len(batch) for batch in batches])
    if (longest := lengths.max()) == lengths.min():
        return np.array(batches, dtype=np.int64), lengths
    matrix = np.empty((len(batches), longest), dtype=np.int64)
    for padded, batch in zip(matrix, batches, strict=True):
        padded[: len(batch)] = batch
        padded[len(batch) :] = batch[0]
    return matrix, lengths


def _side_by_side(steps: list[Indices]) -> Indices:
    """Joins each step's padded batches. A client whose steps have ended repeats its first row."""
    filler = steps[0][:, :1]
    return np.hstack(
        [np.vstack([rows, filler[len(rows) :].repeat(rows.shape[1], axis=1)]) for rows in steps]
    )


def _is_real(rows: Indices, lengths: Indices) -> Doubles:
    """Returns 1 for each example of the padded batches, and 0 for the padding."""
    return (np.arange(rows.shape[1]) < lengths[:, None]).astype(np.float64)
