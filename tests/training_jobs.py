"""Small networks and jobs for the tests of the kernels."""

import numpy as np
from torch import nn

from fedpriv.clients.kernel import TrainingJob
from fedpriv.clients.local_sgd import client_batches
from fedpriv.data.dataset import Dataset
from fedpriv.experiment.settings import TrainingSettings
from fedpriv.models.architectures import Cnn, Linear, Mlp
from fedpriv.models.network import Network, seeded_torch
from fedpriv.randomness import Randomness
from fedpriv.tasks.supervised import SupervisedTask

IMAGE = (1, 28, 28)


def unusual_convolutions():
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(3, 4, 3, stride=2, padding=1, bias=False), nn.ReLU(inplace=True)),
        nn.Conv2d(4, 6, (3, 2), groups=2, dilation=2, padding="same"),
        nn.GELU(),
        nn.AvgPool2d(2),
        nn.Flatten(),
        nn.Linear(36, 7, bias=False),
        nn.ReLU(inplace=True),
        nn.Linear(7, 10),
    )


MODELS = {
    "linear": (lambda: Linear().build(IMAGE, 10), IMAGE),
    "mlp": (lambda: Mlp(hidden=[16, 8]).build(IMAGE, 10), IMAGE),
    "cnn": (lambda: Cnn().build(IMAGE, 10), IMAGE),
    "unusual": (unusual_convolutions, (3, 12, 8)),
    "vectors": (lambda: nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 10)), (5,)),
    "bare": (lambda: nn.Linear(5, 10), (5,)),
}


def make_job(make, shape, sizes, *, mu=0.0, batch_size=4):
    with seeded_torch(Randomness(0).public("model")):
        task = SupervisedTask(Network(make()))
    generator, count = np.random.default_rng(0), sum(sizes) + 1
    data = Dataset(
        inputs=generator.random((count, *shape), dtype=np.float32),
        labels=generator.integers(10, size=count),
        train_count=count,
        classes=10,
        sha256="",
    )
    training = TrainingSettings(batch_size=batch_size, epochs=2)
    held = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    offsets = 0.01 * generator.standard_normal((len(sizes), task.size), dtype=np.float32)
    return task, TrainingJob(
        data=data,
        starts=list(task.first_weights() + offsets),
        batches=[
            client_batches(rows, training, Randomness(0), i, 1) for i, rows in enumerate(held)
        ],
        learning_rate=0.01,
        proximal_mu=[mu * (1 + client % 2) for client in range(len(sizes))],
        weight_decay=mu / 2,
        randomness=Randomness(0),
        clients=list(range(len(sizes))),
        round=1,
    )
