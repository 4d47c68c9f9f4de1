"""What a training kernel must do, and the plainest one: autograd, for any module."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import compress
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from fedpriv.arrays import Floats, Indices
from fedpriv.data.dataset import Dataset
from fedpriv.models.network import (
    derive_buffers,
    flat_weights,
    flatten,
    for_training,
    load_weights,
    seeded_torch,
    statistics_in,
    trained_parameters,
)
from fedpriv.randomness import Randomness, Stream
from fedpriv.tasks.supervised import SupervisedTask

from .stacked_layers import clip_factors


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    """Plain SGD on the mean of the task's loss, for k clients.

    With a `proximal_mu`, each loss gains mu/2 times the squared distance from the start.
    With a `weight_decay`, likewise from zero.
    """

    data: Dataset
    starts: list[Floats]
    batches: list[list[Indices]]
    learning_rate: float
    proximal_mu: list[float]
    weight_decay: float = 0.0
    # [k, d], added to the gradient in every step.
    corrections: Floats | None = None
    # These three key the randomness of layers such as dropout.
    randomness: Randomness
    clients: list[int]
    round: int


class Kernel(Protocol):
    def train(self, job: TrainingJob) -> Floats:
        """Returns a [k, d] matrix of each client's last weights minus its first."""

    def clipped_sums(
        self,
        data: Dataset,
        weights: Tensor,
        batches: list[Indices],
        clip_norm: float,
        streams: Iterable[Iterable[Stream]],
    ) -> Tensor:
        """Returns [k, d]: for each client, the sum of its examples' gradients, each clipped alone.

        A batch may be empty. `streams` has one for each example, for layers such as dropout.
        """


class LoopKernel:
    def __init__(self, task: SupervisedTask) -> None:
        self._task, network = task, task.network
        self._module = for_training(network.working_copy())
        self._parameters = trained_parameters(self._module)
        statistics = statistics_in(self._module)
        self._is_weight = [id(parameter) not in statistics for parameter in self._parameters]
        self._first_buffers = {name: kept.clone() for name, kept in self._module.named_buffers()}
        self._frozen = [(p, p.clone()) for p in self._module.parameters() if not p.requires_grad]
        self._versions = self._parameter_versions()
        # BatchNorm raises on a batch of one row.
        self._least_batch = 2 if network.batch_norm_layers() else 1

    def train(self, job: TrainingJob) -> Floats:
        updates = np.empty((len(job.clients), self._task.size), dtype=np.float32)
        for position, client in enumerate(job.clients):
            with seeded_torch(job.randomness.public("layers", client=client, round=job.round)):
                updates[position] = self._train_one(job, position).numpy()
        return updates

    def clipped_sums(
        self,
        data: Dataset,
        weights: torch.Tensor,
        batches: list[Indices],
        clip_norm: float,
        streams: Iterable[Iterable[Stream]],
    ) -> torch.Tensor:
        """Passes one example at a time, so that no module can mix them."""
        sums = torch.zeros_like(weights)
        for total, own, batch, coins in zip(sums, weights, batches, streams, strict=True):
            self._load(own)
            shares = self._task.clip_shares(data, batch)
            for row, share, stream in zip(batch.reshape(-1, 1), shares, coins, strict=False):
                if self._parameter_versions() != self._versions:
                    self._load(own)
                self._reset_buffers()
                # With a seed of its own, a record cannot shift the others' dropout masks.
                with seeded_torch(stream):
                    gradient = flatten(self._gradients(data, row))
                squared_norm = gradient.square().sum().double() / share**2
                if factor := float(clip_factors(squared_norm, clip_norm)):
                    total.add_(gradient, alpha=factor)
        return sums

    def _train_one(self, job: TrainingJob, position: int) -> torch.Tensor:
        start = torch.tensor(job.starts[position])
        self._load(start)
        self._reset_buffers()
        sizes = [parameter.numel() for parameter in self._parameters]
        anchors = start.split(sizes)
        drifts = (
            () if job.corrections is None else torch.tensor(job.corrections[position]).split(sizes)
        )
        mu = job.proximal_mu[position]
        for rows in job.batches[position]:
            if len(rows) < self._least_batch:
                continue
            gradients = self._gradients(job.data, rows)
            with torch.no_grad():
                parts = zip(self._parameters, anchors, gradients, strict=True)
                for weight, anchor, slope in compress(parts, self._is_weight):
                    if mu or job.weight_decay:
                        pull = mu * (weight - anchor.view(weight.shape))
                        slope = slope + pull + job.weight_decay * weight
                    weight.sub_(slope, alpha=job.learning_rate)
                for weight, drift in zip(self._parameters, drifts, strict=False):
                    weight.sub_(drift.view(weight.shape), alpha=job.learning_rate)
        return flat_weights(self._module) - start

    def _gradients(self, data: Dataset, rows: Indices) -> tuple[torch.Tensor, ...]:
        loss = self._task.mean_loss(self._module, data, rows)
        return torch.autograd.grad(loss, self._parameters, materialize_grads=True)

    def _load(self, weights: torch.Tensor) -> None:
        load_weights(self._module, weights)
        for parameter, first in self._frozen:
            if not torch.equal(parameter, first):
                parameter.copy_(first)
        self._versions = self._parameter_versions()

    def _parameter_versions(self) -> list[int]:
        """They show a forward pass that wrote to its weights, as Embedding's max_norm does."""
        return [parameter._version for parameter in self._module.parameters()]

    def _reset_buffers(self) -> None:
        """What one client, or one private record, left in them must not reach the next."""
        for name, first in self._first_buffers.items():
            self._module.get_buffer(name).detach().copy_(first)
        derive_buffers(self._module)
