"""DP-SGD for k clients at once: Poisson batches, a clip on each record, and noise on each step."""

import numpy as np
import torch

from fedpriv.arrays import Floats
from fedpriv.privacy.records import RecordGuard

from .kernel import Job, Kernel


def train_privately(kernel: Kernel, job: Job, guards: list[RecordGuard]) -> Floats:
    """Returns each client's update. The guards choose the batches, so the job's are unused."""
    starts = torch.from_numpy(np.stack(job.starts))
    # Kept apart from the start, so that a small step is not lost to rounding.
    updates = torch.zeros_like(starts)
    for step in range(max(guard.steps for guard in guards)):
        active = [row for row, guard in enumerate(guards) if step < guard.steps]
        weights = (starts + updates)[active]
        batches = [guards[row].next_batch() for row in active]
        streams = (
            job.randomness.public(f"layers {step}", client=job.clients[row], round=job.round)
            for row in active
        )
        sums = kernel.clipped_sums(job.data, weights, batches, guards[0].clip_norm, streams)
        for row, total, current in zip(active, sums, weights, strict=True):
            guards[row].add_noise(total.numpy())
            total /= guards[row].expected_batch
            # These two terms depend on the model alone, so they need no clip.
            total.add_(current, alpha=job.weight_decay).add_(
                updates[row], alpha=job.proximal_mu[row]
            )
            updates[row].sub_(total, alpha=job.learning_rate)
    return updates.numpy()
