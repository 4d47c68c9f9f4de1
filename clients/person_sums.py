"""The sum of some persons' gradients, each a mean over that person's rows and clipped as one."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fedpriv.arrays import Floats, Indices

from .kernel import Job, Kernel

_WEIGHTS_AT_ONCE = 750_000
_ROWS_AT_ONCE = 2_000
# Leaves room for rounding the sum to float32.
_ROUNDING_MARGIN = 1 - 1e-5


def clipped_sum(
    kernel: Kernel, job: Job, weights: Floats, persons: dict[int, Indices], clip_norm: float
) -> Floats:
    """Each person passes through the kernel as a client of their own, so no module can mix two.

    `persons` holds each one's rows. A gradient that is not finite counts as zero.
    """
    total = np.zeros(weights.size)
    for some in _chunks(persons, max(_WEIGHTS_AT_ONCE // weights.size, 1)):
        one_step = replace(
            job,
            starts=[weights] * len(some),
            batches=[[persons[person]] for person in some],
            learning_rate=1.0,
            proximal_mu=[0.0] * len(some),
            weight_decay=0.0,
            clients=some,
        )
        for descent in kernel.train(one_step).astype(np.float64):
            if np.isfinite(norm := np.sqrt(np.einsum("i,i->", descent, descent))):
                total -= descent * (_ROUNDING_MARGIN * clip_norm / max(norm, clip_norm))
    return total.astype(np.float32)


def _chunks(persons: dict[int, Indices], most: int) -> Iterator[list[int]]:
    """Groups persons of like size, since a kernel pads all to the first one's rows."""
    waiting = sorted(persons, key=lambda person: -len(persons[person]))
    start = 0
    while start < len(waiting):
        count = min(max(_ROWS_AT_ONCE // len(persons[waiting[start]]), 1), most)
        yield waiting[start : start + count]
        start += count
