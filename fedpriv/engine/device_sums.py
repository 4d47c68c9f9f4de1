"""Clips and sums a chunk's updates on the GPU that trained them. Only the sum leaves it."""

import math

import torch
from torch import Tensor

from fedpriv.arrays import Doubles


def clipped_sum(
    updates: Tensor, clip_norm: float | None, weights: list[float]
) -> tuple[Doubles, list[float]]:
    """Returns the weighted sum of the rows, each within the L2 `clip_norm`, and their first norms.

    A row that is not finite counts as zero, as it would on its client.
    """
    rows = updates.double()
    norms = torch.linalg.vector_norm(rows, dim=1)
    # The margin covers float64's rounding of the norm and of the product.
    factors = ((clip_norm or math.inf) * (1 - 1e-9) / norms).clamp(max=1) * rows.new_tensor(weights)
    total = torch.where(norms.isfinite(), factors, 0) @ rows.nan_to_num_(0, 0, 0)
    return total.cpu().numpy(), norms.tolist()
