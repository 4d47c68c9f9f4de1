"""Picks a run's kernel: the batched one if it agrees with the loop on made-up rows.

No real row has a say in the choice, and no timing.
"""

from dataclasses import replace
from warnings import catch_warnings

import numpy as np
import torch
from torch import Tensor

from fedpriv.arrays import Indices
from fedpriv.data.dataset import Dataset
from fedpriv.data.row_format import parts_of
from fedpriv.models.network import for_training, single_thread, trained_parameters
from fedpriv.randomness import Stream
from fedpriv.tasks.supervised import SupervisedTask

from .batched_kernel import BatchedKernel
from .coins import Coins
from .dropout import NotBatchableError
from .kernel import Batches, Kernel, LoopKernel

_UNITS, _WIDTH = 2, 3
# Of a parameter's own gradient and of the whole. Rounding can put a ReLU on its other side.
_TOLERANCES = 2e-2, 1e-4
# It takes the weights off their first values, at which a gradient is often zero.
_JITTER = 0.02
_LONGEST_REASON = 150


def choose_kernel(task: SupervisedTask, data: Dataset, device: str) -> tuple[Kernel, str]:
    """Returns it with a few words for the run's record."""
    try:
        with single_thread(), torch.random.fork_rng(devices=[]), catch_warnings(action="ignore"):
            kernel = _checked(BatchedKernel(task, device), made_up(data))
    # The user's module may raise anything under vmap.
    except Exception as error:
        reason = str(error).strip().split("\n")[0].split(". ")[0][:_LONGEST_REASON]
        if not isinstance(error, NotBatchableError):
            reason = f'a batched pass fails with "{reason or type(error).__name__}"'
        return LoopKernel(task), f"loop, because {reason}"
    return kernel, "batched" if device == "cpu" else f"batched, on {device}"


def least_batch(task: SupervisedTask, data: Dataset) -> int:
    """Returns 2 if BatchNorm would see one value in a batch of one row, on which torch raises."""
    if task.network.batch_norm_layers():
        try:
            with torch.random.fork_rng(devices=[]):
                task.mean_loss(for_training(task.network.module()), made_up(data), np.arange(1))
        except ValueError:
            return 2
    return 1


def made_up(data: Dataset) -> Dataset:
    """Returns a few different rows that any module takes: reals up to 1, ids and labels 0 or 1."""
    count, stream = _UNITS * _WIDTH, Stream(bytes(32))
    inputs = np.zeros((count, *data.inputs.shape[1:]), data.inputs.dtype)
    labels = np.zeros((count, *data.labels.shape[1:]), data.labels.dtype)
    for part in (*parts_of(inputs), labels):
        drawn = stream.uniform(part.size).reshape(count, -1)
        if part.dtype.kind != "f":
            # No row may be all padding.
            drawn[:, 0] = 1 if drawn.shape[1] > 1 else np.arange(count) % 2
            drawn = drawn.round()
        part[:] = drawn.reshape(part.shape)
    return replace(data, inputs=inputs, labels=labels, train_count=count)


def _checked(kernel: BatchedKernel, data: Dataset) -> BatchedKernel:
    task, rows = kernel.task, np.arange(_UNITS * _WIDTH).reshape(_UNITS, _WIDTH)
    loop = LoopKernel(task, keyed_dropout=True)
    first = torch.from_numpy(task.first_weights())
    jitter = torch.from_numpy(Stream(bytes(32)).normal(task.size)) * _JITTER
    weights = torch.stack([first + jitter, first - jitter]).to(kernel.device)

    def batches(rows: Indices, *lengths: int) -> Batches:
        return Batches(
            inputs=tuple(one.to(kernel.device) for one in task.batch_inputs(data, rows)),
            labels=task.batch_labels(data, rows).to(kernel.device),
            lengths=np.array(lengths),
            coins=Coins(lambda: np.arange(_UNITS)),
        )

    def agree(weights: Tensor, batches: Batches, found: Tensor | None = None) -> bool:
        found = _changes(kernel, weights, batches) if found is None else found
        sizes = [parameter.numel() for parameter in trained_parameters(loop.module)]
        return _are_close(found, _changes(loop, weights, batches), sizes)

    def ignores_padding() -> bool:
        """Other rows in the padding must leave every bit as it was, however weakly rows mix."""
        others, lengths = rows.copy(), [_WIDTH - 1] * _UNITS
        others[:, -1] = rows[::-1, 0]
        found, again = (_changes(kernel, weights, batches(own, *lengths)) for own in (rows, others))
        return torch.equal(found, again) and agree(weights, batches(rows, *lengths), found)

    # BatchNorm and a loss of the user's own are known to count every row that they see.
    has_batch_norm = bool(task.network.batch_norm_layers())
    kernel.pads = not (has_batch_norm or task.loss.custom) and ignores_padding()
    full, records = batches(rows, *[_WIDTH] * _UNITS), batches(rows[:, :1], *[1] * _UNITS)
    is_right = kernel.pads or agree(weights, full)
    if not is_right or not (has_batch_norm or agree(weights[:1], records)):
        raise NotBatchableError("its batched gradients differ from the loop's")
    kernel.measure(weights[:1], full if has_batch_norm else records)
    kernel.falls_back = True
    return kernel


def _changes(kernel: Kernel, weights: Tensor, batches: Batches) -> Tensor:
    changes = weights.new_zeros(len(batches), weights.shape[1])
    kernel.add_gradients(weights, batches, changes, 1.0, changes)
    return changes


def _are_close(found: Tensor, expected: Tensor, sizes: list[int]) -> bool:
    own, whole = _TOLERANCES
    slack = whole * expected.norm()
    parts = zip((found - expected).split(sizes, dim=1), expected.split(sizes, dim=1), strict=True)
    return all(error.norm() <= own * part.norm() + slack for error, part in parts)
