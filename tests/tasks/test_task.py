"""A task needs no model, and a supervised one decides what its batches hold."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from fedpriv.clients.local_sgd import LocalSgd
from fedpriv.data.dataset import Dataset
from fedpriv.data.partitions import Partition
from fedpriv.engine.client_half import Site, Turn
from fedpriv.experiment.settings import TrainingSettings
from fedpriv.models.network import Network, flatten, seeded_torch, trained_parameters
from fedpriv.randomness import Randomness
from fedpriv.tasks.supervised import SupervisedTask
from fedpriv.tasks.task import ModelFreeTask

# Token ids, padded with 0.
IDS = np.array([[1, 2, 0], [3, 0, 0], [4, 4, 2], [2, 3, 0]])
DATA = Dataset(inputs=IDS, labels=np.array([0, 1, 0, 1]), train_count=4, classes=2, sha256="")
ROWS = np.arange(4)


class MeanOfTokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 2)

    def forward(self, ids, mask):
        return (self.table(ids) * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)


class TokensAndMask(SupervisedTask):
    def batch_inputs(self, data, rows):
        ids = torch.from_numpy(data.inputs[rows])
        return ids, ids > 0


class Halved(SupervisedTask):
    def batch_inputs(self, data, rows):
        return (torch.from_numpy(data.inputs[rows]).float() / 2,)


def with_frozen_front():
    return nn.Sequential(nn.Linear(3, 4).requires_grad_(False), nn.Linear(4, 2))


def site_of(task):
    return Site(
        data=DATA,
        partition=Partition(ROWS, np.array([0, 4])),
        task=task,
        training=TrainingSettings(learning_rate=0.5, batch_size=4, steps=1),
        randomness=Randomness(0),
    )


def test_a_task_without_a_model_starts_at_zero_and_keeps_the_order_of_its_arrays():
    task = ModelFreeTask({"sums": (2, 3), "count": ()})
    task.first_weights()[:] = 1

    assert list(task.shapes().items()) == [("sums", (2, 3)), ("count", ())]
    assert task.size == 7
    np.testing.assert_array_equal(task.first_weights(), np.zeros(7, np.float32), strict=True)


def test_sgd_says_that_it_needs_a_model():
    with pytest.raises(TypeError, match="needs a model, and a ModelFreeTask has none"):
        LocalSgd(site_of(ModelFreeTask({"sums": (3,)})))


@pytest.mark.parametrize(
    ("kind", "make", "arguments"),
    [
        (TokensAndMask, MeanOfTokens, (IDS, IDS > 0)),
        (Halved, lambda: nn.Linear(3, 2), (np.float32(IDS / 2),)),
        (Halved, with_frozen_front, (np.float32(IDS / 2),)),
    ],
)
def test_training_and_scoring_take_their_batches_from_the_task(kind, make, arguments):
    with seeded_torch(Randomness(0).public("model")):
        module = make()
    logits = module(*map(torch.from_numpy, arguments))
    loss = nn.functional.cross_entropy(logits, torch.from_numpy(DATA.labels))
    gradient = flatten(torch.autograd.grad(loss, trained_parameters(module))).numpy()
    task = kind(Network(module))
    weights, half = task.first_weights(), LocalSgd(site_of(task))
    turn = Turn(
        phase="train",
        round=1,
        update_size=task.size,
        clients=[0],
        models=[weights],
        table_rows=[],
        configs=[{}],
        states=[{}],
        samplers=[],
    )

    assert half.kernel_note == "batched"
    assert half.updates(turn)[0] == pytest.approx(-0.5 * gradient, abs=1e-6)
    assert task.descent(weights, DATA, ROWS) == pytest.approx(-4 * gradient, abs=1e-5)
    scores = task.answers(weights, DATA, ROWS).utility(label_scale=1.0)
    assert scores["loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_real_labels_are_scored_as_a_regression_in_their_own_unit():
    task = SupervisedTask(Network(nn.Linear(3, 1, bias=False)))
    # The sum of a row's inputs is 2 below each label.
    data = replace(DATA, inputs=np.float32(IDS), labels=IDS.sum(axis=1) + 2.0, classes=1)

    answers = task.answers(np.ones(3, dtype=np.float32), data, ROWS)

    assert answers.utility(label_scale=10.0)["rmse"] == pytest.approx(20)
