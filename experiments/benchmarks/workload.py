"""The work that every system in the speed benchmark does, and how each reports its rate.

DP-FedAvg on Fashion-MNIST: 100 of 1,000 clients a round, each with 60 images and 3 SGD steps.
"""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

CLIENTS = 1000
COHORT = 100
BATCH_SIZE = 20
LEARNING_RATE = 0.1
CLIP_NORM = 0.3
NOISE_MULTIPLIER = 1.0
MODELS = {"MLP": "mlp", "CNN": "cnn"}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How a peer trains. Each client takes one pass over its rows."""

    rounds: int
    cohort: int = COHORT
    batch_size: int = BATCH_SIZE
    learning_rate: float = LEARNING_RATE
    clip_norm: float = CLIP_NORM
    noise_multiplier: float = NOISE_MULTIPLIER
    clock: Callable[[], float] = time.perf_counter


@dataclass(frozen=True)
class Task:
    workload: str
    rounds: int
    data: Path
    variant: str = ""


@dataclass(frozen=True)
class Outcome:
    """`rate` is in client updates per second. The accuracy shows that the work was done."""

    rate: float
    accuracy: float


def make_model(workload: str) -> nn.Module:
    from fedpriv.models.architectures import Cnn, Mlp

    return {"mlp": Mlp, "cnn": Cnn}[MODELS[workload]]().build((1, 28, 28), 10)


def first_model(workload: str) -> nn.Module:
    """Returns the module with the first weights that fedpriv gives it."""
    from fedpriv.models.network import seeded_torch
    from fedpriv.randomness import Randomness

    with seeded_torch(Randomness(0).public("first weights")):
        return make_model(workload)


def load_tensors(folder: Path) -> tuple[torch.Tensor, ...]:
    """Returns inputs and labels as [client, row, ...], then the test inputs and labels."""
    from fedpriv.data.images.named import FashionMnist

    data = FashionMnist().read(folder, "pixels")
    inputs, labels, count = torch.from_numpy(data.inputs), torch.from_numpy(data.labels), 60_000
    by_client = (tensor[:count].unflatten(0, (CLIENTS, -1)) for tensor in (inputs, labels))
    return *by_client, inputs[count:], labels[count:]


def peer_outcome(
    round_ends: list[float], model: nn.Module, inputs: torch.Tensor, labels: torch.Tensor
) -> Outcome:
    """A peer's start and first round are left out, and its median round counts."""
    seconds = float(np.median(np.diff(round_ends)))
    return Outcome(rate=COHORT / seconds, accuracy=accuracy(model, inputs, labels))


@torch.no_grad()
def accuracy(model: nn.Module, inputs: torch.Tensor, labels: torch.Tensor) -> float:
    guesses = torch.cat([model.eval()(block).argmax(dim=1) for block in inputs.split(250)])
    return float((guesses == labels).float().mean())


def main(measure: Callable[[Task], Outcome]) -> None:
    workload, rounds, data, *variant = sys.argv[1:]
    torch.set_num_threads(1)
    print(json.dumps(asdict(measure(Task(workload, int(rounds), Path(data), *variant)))))
