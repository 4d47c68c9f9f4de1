"""Both kernels against ordinary PyTorch training."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn

import sample_plugins
from fedpriv.clients.local_sgd import client_batches
from fedpriv.clients.training.choice import choose_kernel
from fedpriv.clients.training.coins import Coins
from fedpriv.clients.training.dropout import KeyedDropout
from fedpriv.clients.training.kernel import LoopKernel
from fedpriv.experiment.settings import TrainingSettings
from fedpriv.models.architectures import Cnn, Linear, Mlp
from fedpriv.models.network import Network
from fedpriv.randomness import Randomness
from support import FALSE_ALARM
from training_jobs import (
    IMAGE,
    MODELS,
    assert_same,
    batched,
    both_kernels,
    clipped_sums,
    make_job,
    plain_updates,
    train,
)


@pytest.mark.parametrize("mu", [0.0, 5.0])
@pytest.mark.parametrize("sizes", [[8, 8, 8], [3, 0, 13, 1, 8], [5]], ids=str)
@pytest.mark.parametrize("model", MODELS)
def test_both_kernels_equal_the_plain_loop(model, sizes, mu):
    make, shape = MODELS[model]
    task, job = make_job(make, shape, sizes, mu=mu)
    expected = plain_updates(task, job)
    assert np.abs(expected).max() > 1e-4
    for kernel in both_kernels(task, job):
        assert_same(train(kernel, job), expected)


def from_one_start(job):
    return replace(job, starts=[job.starts[0].copy() for _ in job.starts])


@pytest.mark.parametrize("sizes", [[8, 8, 8], [3, 0, 7, 1, 8], [5], [0, 0]], ids=str)
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("steps", [1, 3])
def test_clients_with_one_start_and_few_steps_share_their_weights(model, sizes, steps):
    task, job = make_job(*MODELS[model], sizes, epochs=None, steps=steps)
    job = from_one_start(job)
    assert_same(train(batched(task, job), job), plain_updates(task, job), 1e-3)


@pytest.mark.parametrize("change", [lambda x: x.mul_(2), lambda x: x.flip(0), lambda x: x[:1]])
def test_a_first_layer_whose_inputs_are_not_the_batchs_own_is_still_right(change):
    class Changing(nn.Linear):
        def forward(self, inputs):
            return super().forward(change(inputs)).expand(len(inputs), -1)

    task, job = make_job(lambda: Changing(12, 10), (12,), [8, 8], epochs=1)
    job, (kernel, _) = from_one_start(job), choose_kernel(task, job.data, "cpu")
    assert_same(train(kernel, job), plain_updates(task, job), 1e-3)


def test_a_model_that_was_sent_in_float64_trains_as_in_float32():
    task, job = make_job(*MODELS["mlp"], [8, 8])
    job, kernel = from_one_start(job), batched(task, job)
    wide = replace(job, starts=[start.astype(np.float64) for start in job.starts])
    assert np.array_equal(train(kernel, wide), train(kernel, job))


@given(sizes=st.lists(st.integers(0, 30), min_size=1, max_size=6), batch_size=st.integers(1, 25))
def test_any_sizes_stack(sizes, batch_size):
    task, job = make_job(*MODELS["vectors"], sizes, batch_size=batch_size)
    assert_same(train(batched(task, job), job), plain_updates(task, job))


@pytest.mark.parametrize("starts", [replace, from_one_start])
@pytest.mark.parametrize("model", ["mlp", "cnn", "unusual"])
def test_one_clients_bad_data_reaches_no_other_client(model, starts):
    make, shape = MODELS[model]
    task, job = make_job(make, shape, [6, 8, 3])
    job = starts(job)
    clean = train(batched(task, job), job)
    job.data.inputs[:6] = np.nan
    spoilt = train(batched(task, job), job)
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
    "make",
    [
        sample_plugins.tied_and_frozen,
        hooked,
        lambda: nn.Sequential(nn.Flatten(), Doubled(784, 10)),
        lambda: nn.Sequential(nn.Linear(28, 2), nn.Flatten(), nn.Linear(56, 10)),
    ],
)
def test_hooks_subclasses_and_shared_weights_are_batched(make):
    task, job = make_job(make, IMAGE, [5, 7])
    assert_same(train(batched(task, job), job), plain_updates(task, job))


def test_the_check_catches_a_batched_pass_that_is_wrong(monkeypatch):
    task, job = make_job(*MODELS["vectors"], [5])
    monkeypatch.setattr("fedpriv.clients.training.dense.affine", lambda x, w, bias: x @ w)
    assert "differ from the loop's" in choose_kernel(task, job.data, "cpu")[1]


@pytest.mark.parametrize(
    "make", [sample_plugins.WithBatchNorm, lambda: sample_plugins.with_dropout(IMAGE, 10)]
)
def test_a_client_depends_on_no_one_beside_it(make):
    for which in range(2):
        task, job = make_job(make, IMAGE, [10, 10])
        kernel, state = (
            (choose_kernel(task, job.data, "cpu")[0], LoopKernel(task))[which],
            torch.get_rng_state(),
        )
        first = train(kernel, job)
        job.batches[0].clear()
        assert_same(train(kernel, job)[1], first[1])
        assert torch.equal(torch.get_rng_state(), state)


def test_a_records_dropout_masks_follow_its_place_and_not_its_batch():
    task, job = make_job(lambda: sample_plugins.with_dropout(IMAGE, 10), IMAGE, [3])
    job.data.inputs[1], job.data.labels[1] = job.data.inputs[0], job.data.labels[0]
    for kernel in (batched(task, job), LoopKernel(task)):
        alone = [clipped_sums(kernel, job, [[row]], 1.0) for row in range(3)]
        assert_same(clipped_sums(kernel, job, [[2, 0, 1]], 1.0), sum(alone))
        assert np.linalg.norm(alone[0] - alone[1]) > 0.1


def test_masks_drop_the_stated_share_independently_and_keep_the_mean():
    masks, ones = [], torch.ones(20_000)
    for key in range(2):
        with KeyedDropout(Coins(np.array([key]).copy)):
            masks += [nn.functional.dropout(ones, 0.2) for _ in range(2)]
    assert set(torch.stack(masks).unique().tolist()) == {0, 1.25}
    dropped = [mask == 0 for mask in masks]
    pairs = [(dropped[0] & other, 0.04) for other in dropped[1:]]
    for found, share in [*((one, 0.2) for one in dropped), *pairs]:
        assert stats.binomtest(int(found.sum()), 20_000, share).pvalue > FALSE_ALARM / 7


class Cancelling(nn.Module):
    """Its two positions' large gradients cancel all but a little."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(300, 300, bias=False)

    def forward(self, pairs):
        outputs = self.layer(pairs)
        return (outputs[:, 0] - outputs[:, 1])[:, :10]


@pytest.mark.parametrize("size", [1.0, 1e2, 1e4, 1e6, 1e8])
def test_terms_that_cancel_take_no_gradient_past_the_clip(size):
    task, job = make_job(Cancelling, (2, 300), [20])
    job.data.inputs[:] = size * job.data.inputs[:, :1] + job.data.inputs
    kernel = batched(task, job)
    job.starts[0][:] = 0
    norms = [
        np.linalg.norm(clipped_sums(kernel, job, [[row]], 0.1).astype(float)) for row in range(20)
    ]
    assert max(norms) <= 0.1
    assert size > 1e2 or min(norms) > 0.099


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
