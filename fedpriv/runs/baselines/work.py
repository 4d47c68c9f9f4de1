"""How much work a baseline is, from sizes alone, so that any machine trains the same ones.

The unit is about one multiplication. A core does some 20 billion in a second.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedpriv.arrays import Doubles, Indices
from fedpriv.data.row_format import row_size
from fedpriv.engine.client_half import Site
from fedpriv.experiment.schema import Experiment
from fedpriv.models.calling import call

# All of a run's baselines together get a few times its own work, within these bounds.
_TIMES_THE_RUN, LIMITS = 3, (3e11, 1.2e12)

# What Python and the messages cost, beside the arithmetic
_A_ROUND, _A_TURN, _A_STEP, _A_ROW = 2e7, 2e6, 5e5, 6e3
# For a step that many clients take at once
_A_CALL = 1e7
# For each number that is fetched into a batch, or that travels.
_A_COPY = 20
# The backward pass costs twice the forward one.
_PASSES = 3


class UnaffordableError(Exception):
    def __init__(self, work: float, limit: float) -> None:
        super().__init__(
            f"it takes about {work / 1e9:,.0f} billion operations, and only "
            f"{limit / 1e9:,.0f} billion are left for it; evaluation.baselines = true lifts "
            "the limit"
        )


def usual_limit(experiment: Experiment, site: Site) -> float:
    return float(np.clip(_TIMES_THE_RUN * of_a_run(experiment, site), *LIMITS))


def of_a_row(site: Site) -> float:
    """Counts each trained weight once for each place at which its layer is applied."""
    module, uses = site.network.module(), 0.0

    def count(layer: nn.Module, _: Any, output: Any) -> None:
        nonlocal uses
        own = [weights for weights in layer.parameters(recurse=False) if weights.requires_grad]
        first = output[0] if isinstance(output, tuple) else output
        if own and isinstance(first, Tensor) and not isinstance(layer, nn.Embedding):
            width = len(own[0]) if own[0].dim() else 1
            uses += sum(map(Tensor.numel, own)) * max(first.numel() / width, 1)

    for layer in module.modules():
        layer.register_forward_hook(count)
    rows = site.partition.rows[:1].repeat(2)
    with torch.no_grad():
        call(module, site.network.names, site.supervised.batch_inputs(site.data, rows))
    return _A_ROW + _PASSES * uses / len(rows) + _A_COPY * row_size(site.data.inputs)


def of_turns(site: Site, sizes: Indices) -> Doubles:
    """Returns that of one turn, for each client with so many rows."""
    training, steps = site.training, _steps(site, sizes)
    rows = sizes.astype(np.float64) * (training.epochs or 1)
    if training.steps:
        rows = steps * np.minimum(sizes, training.batch_size)
    fixed = _A_TURN + _A_COPY * site.task.size
    return fixed + steps * (_A_STEP + site.task.size) + rows * of_a_row(site)


def _steps(site: Site, sizes: Indices) -> Doubles:
    if site.training.steps:
        return np.full(len(sizes), float(site.training.steps))
    return np.ceil(sizes / site.training.batch_size) * (site.training.epochs or 1)


def of_a_run(experiment: Experiment, site: Site) -> float:
    sizes, half = site.partition.sizes, experiment.client_half
    fixed = _A_ROUND
    if "batch_size" in half.ignores:
        everyone = sizes.sum() * of_a_row(site) + len(sizes) * _A_COPY * site.task.size
    else:
        everyone = of_turns(site, sizes).sum()
        fixed += _A_CALL * _steps(site, sizes).max()
    return experiment.top.rounds * float(fixed + experiment.plan.facts.rate * everyone)


def of_heads(site: Site) -> float:
    """Returns that of fitting a linear model in closed form at each client."""
    sizes, width = site.partition.sizes.astype(np.float64), row_size(site.data.inputs)
    return math.fsum(sizes * width * (_A_COPY + 2 * np.minimum(sizes, width)))
