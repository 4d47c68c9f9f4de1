"""DP-SGD for k clients at once: Poisson batches, a clip on each unit, and noise on each step."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from fedpriv.arrays import Floats, Indices
from fedpriv.privacy.records import RecordGuard
from fedpriv.randomness import Randomness, Stream

from . import person_sums
from .kernel import Job, Kernel


def train_privately(kernel: Kernel, job: Job, guards: list[RecordGuard]) -> Floats:
    """Returns each client's update. The guards choose the batches, so the job's are unused."""
    starts = torch.from_numpy(np.stack(job.starts))
    # Kept apart from the start, so that a small step is not lost to rounding.
    updates = torch.zeros_like(starts)
    if job.randomness.secure:
        # The claim does not need dropout masks to be secret, but nobody needs to know them.
        job = replace(job, randomness=Randomness(job.randomness.secret("layers").below(2**192)))
    for step in range(max(guard.steps for guard in guards)):
        active = [row for row, guard in enumerate(guards) if step < guard.steps]
        weights = starts + updates if len(active) == len(guards) else (starts + updates)[active]
        stepping = {job.clients[row]: guards[row] for row in active}
        clipped_sums = _sums_of_persons if guards[0].by_person else _sums_of_records
        sums = clipped_sums(kernel, job, weights, stepping, step)
        for row, total, current in zip(active, sums, weights, strict=True):
            guards[row].add_noise(total.numpy())
            update = updates[row]
            # These two terms depend on the model alone, so they need no clip.
            if mu := job.proximal_mu[row]:
                update *= 1 - job.learning_rate * mu
            if job.weight_decay:
                update.sub_(current, alpha=job.learning_rate * job.weight_decay)
            update.sub_(total, alpha=job.learning_rate / guards[row].expected_batch)
    return updates.numpy()


def _sums_of_records(
    kernel: Kernel, job: Job, weights: torch.Tensor, guards: dict[int, RecordGuard], step: int
) -> torch.Tensor:
    batches = [guard.next_batch() for guard in guards.values()]

    def streams_of(client: int, batch: Indices) -> Iterator[Stream]:
        for place in guards[client].places_of(batch).tolist():
            yield job.randomness.public(f"layers {step} {place}", client=client, round=job.round)

    streams = map(streams_of, guards, batches)
    clip_norm = next(iter(guards.values())).clip_norm
    return kernel.clipped_sums(job.data, weights, batches, clip_norm, streams)


def _sums_of_persons(
    kernel: Kernel, job: Job, weights: torch.Tensor, guards: dict[int, RecordGuard], step: int
) -> torch.Tensor:
    sums = [
        person_sums.clipped_sum(
            kernel,
            replace(job, randomness=_for_persons(job.randomness, client, step)),
            own.numpy(),
            guard.next_persons(),
            guard.clip_norm,
        )
        for own, (client, guard) in zip(weights, guards.items(), strict=True)
    ]
    return torch.from_numpy(np.stack(sums))


def _for_persons(randomness: Randomness, client: int, step: int) -> Randomness:
    """Returns a source in which each of a client's persons stands where a client would."""
    return Randomness(randomness.public(f"layers {step}", client=client).below(2**192))
