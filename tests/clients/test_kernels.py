"""Both kernels against ordinary PyTorch training, written out here."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import sample_plugins
from fedpriv.clients.kernel import LoopKernel
from fedpriv.clients.local_sgd import client_batches
from fedpriv.clients.stacked_kernel import StackedKernel
from fedpriv.clients.stacked_layers import FactoredLinear, NotStackableError
from fedpriv.experiment.settings import TrainingSettings
from fedpriv.models.architectures import Cnn, Linear, Mlp
from fedpriv.models.network import Network, flat_weights
from fedpriv.randomness import Randomness
from training_jobs import IMAGE, MODELS, make_job


def plain_updates(task, job):
    updates = []
    for start, batches, mu in zip(job.starts, job.batches, job.proximal_mu, strict=True):
        module = task.network.module(start)
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        optimizer = torch.optim.SGD(trained, lr=job.learning_rate, weight_decay=job.weight_decay)
        for rows in batches:
            logits = module(torch.tensor(job.data.inputs[rows]))
            distance = nn.utils.parameters_to_vector(trained) - torch.tensor(start)
            loss = nn.functional.cross_entropy(logits, torch.tensor(job.data.labels[rows]))
            optimizer.zero_grad()
            (loss + mu / 2 * distance.square().sum()).backward()
            optimizer.step()
        updates.append(flat_weights(module).numpy() - start)
    return np.array(updates)


def assert_same(found, expected):
    assert np.linalg.norm(found - expected) <= 1e-4 * np.linalg.norm(expected)


@pytest.mark.parametrize("mu", [0.0, 5.0])
@pytest.mark.parametrize("sizes", [[8, 8, 8], [3, 0, 13, 1, 8], [5]], ids=str)
@pytest.mark.parametrize("model", MODELS)
def test_both_kernels_equal_the_plain_loop(model, sizes, mu):
    make, shape = MODELS[model]
    task, job = make_job(make, shape, sizes, mu=mu)
    expected = plain_updates(task, job)
    assert np.abs(expected).max() > 1e-4
    assert_same(StackedKernel(task, shape).train(job), expected)
    assert_same(LoopKernel(task).train(job), expected)


def from_one_start(job):
    return replace(job, starts=[job.starts[0].copy() for _ in job.starts])


@pytest.mark.parametrize("sizes", [[8, 8, 8], [3, 0, 7, 1, 8], [5], [0, 0]], ids=str)
@pytest.mark.parametrize("model", MODELS)
def test_clients_with_one_start_and_few_steps_share_their_weights(model, sizes, monkeypatch):
    make, shape = MODELS[model]
    task, job = make_job(make, shape, sizes)
    job, factored, pays = from_one_start(job), [], FactoredLinear.pays
    monkeypatch.setattr(FactoredLinear, "pays", lambda *_: factored.append(1) or True)
    assert_same(StackedKernel(task, shape).train(job), plain_updates(task, job))
    assert factored or not any(sizes)
    # Layers of both kinds in one model.
    monkeypatch.setattr(FactoredLinear, "pays", pays)
    assert_same(StackedKernel(task, shape).train(job), plain_updates(task, job))


def test_a_model_that_was_sent_in_float64_trains_as_in_float32():
    task, job = make_job(*MODELS["mlp"], [8, 8])
    job, kernel = from_one_start(job), StackedKernel(task, IMAGE)
    wide = replace(job, starts=[start.astype(np.float64) for start in job.starts])
    assert np.array_equal(kernel.train(wide), kernel.train(job))


@given(sizes=st.lists(st.integers(0, 30), min_size=1, max_size=6), batch_size=st.integers(1, 25))
def test_any_sizes_stack(sizes, batch_size):
    task, job = make_job(*MODELS["vectors"], sizes, batch_size=batch_size)
    assert_same(StackedKernel(task, (5,)).train(job), plain_updates(task, job))


@pytest.mark.parametrize("starts", [replace, from_one_start])
@pytest.mark.parametrize("model", ["mlp", "cnn", "unusual"])
def test_one_clients_bad_data_reaches_no_other_client(model, starts):
    make, shape = MODELS[model]
    task, job = make_job(make, shape, [6, 8, 3])
    job = starts(job)
    clean = StackedKernel(task, shape).train(job)
    job.data.inputs[:6] = np.nan
    spoilt = StackedKernel(task, shape).train(job)
    assert np.isnan(spoilt[0]).any()
    assert np.array_equal(spoilt[1:], clean[1:])


def hooked():
    module = nn.Sequential(nn.Flatten(), nn.Linear(784, 10))
    module[1].register_forward_hook(lambda _, __, output: 2 * output)
    return module


class Doubled(nn.Linear):
    def forward(self, inputs):
        return 2 * super().forward(inputs)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (sample_plugins.tied_and_frozen, "frozen or shared"),
        (hooked, "hooks"),
        (lambda: nn.Sequential(nn.Flatten(), Doubled(784, 10)), "Doubled"),
        (lambda: nn.Sequential(nn.Linear(28, 2), nn.Flatten(), nn.Linear(56, 10)), "Linear"),
    ],
)
def test_other_modules_fall_back_to_a_loop_that_is_right(make, reason):
    task, job = make_job(make, IMAGE, [5, 7])
    with pytest.raises(NotStackableError, match=reason):
        StackedKernel(task, IMAGE)
    assert_same(LoopKernel(task).train(job), plain_updates(task, job))


@pytest.mark.parametrize(
    "make", [sample_plugins.WithBatchNorm, lambda: sample_plugins.with_dropout(IMAGE, 10)]
)
def test_in_the_loop_a_client_depends_on_no_one_before_it(make):
    task, job = make_job(make, IMAGE, [9, 9])
    kernel, state = LoopKernel(task), torch.get_rng_state()
    first = kernel.train(job)
    job.batches[0].clear()
    assert np.array_equal(kernel.train(job)[1], first[1])
    assert torch.equal(torch.get_rng_state(), state)


def test_an_epoch_uses_each_row_once_and_steps_run_on_into_the_next():
    rows = np.arange(10, 20)

    def batches(round=1, **settings):
        return client_batches(
            rows, TrainingSettings(batch_size=4, **settings), Randomness(0), 0, round
        )

    two_epochs = batches(epochs=2)
    assert [len(batch) for batch in two_epochs] == [4, 4, 2, 4, 4, 2]
    first, second = np.concatenate(two_epochs).reshape(2, 10).tolist()
    assert sorted(first) == sorted(second) == rows.tolist()
    assert first != second
    assert np.concatenate(batches(steps=4)).tolist() == first + second[:4]
    assert np.concatenate(batches(round=2, epochs=1)).tolist() != first


@pytest.mark.parametrize(("model", "size"), [(Linear(), 7_850), (Mlp(), 50_890), (Cnn(), 46_730)])
def test_the_built_in_networks_have_their_documented_sizes(model, size):
    assert Network(model.build(IMAGE, 10)).size == size
