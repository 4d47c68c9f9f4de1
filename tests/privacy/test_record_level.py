"""DP-SGD inside clients, against Opacus and against the noise in the released model."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import fedpriv
from fedpriv.clients.training.batched_kernel import BatchedKernel
from fedpriv.experiment.schema import load_experiment
from fedpriv.ledger.entries import read_ledger
from fedpriv.privacy.claims import state_claims
from fedpriv.privacy.dp_sgd import DpSgdSampler
from sample_plugins import SpreadNorms
from support import FALSE_ALARM, LOCAL, charges_in, federation_of, has_normal_spread, weights_of
from training_jobs import MODELS, both_kernels, clipped_sums, make_job

RECORD = LOCAL | {"privacy.unit": "record"}
CENTRAL_RECORD = RECORD | {"privacy.mode": "central", "training.steps": 1}


def opacus_gradients(module, job, rows):
    from opacus import GradSampleModule

    for layer in module.modules():
        if hasattr(layer, "inplace"):
            layer.inplace = False
    logits = GradSampleModule(module.train(), loss_reduction="sum")(
        torch.tensor(job.data.inputs[rows])
    )
    nn.functional.cross_entropy(
        logits, torch.tensor(job.data.labels[rows]), reduction="sum"
    ).backward()
    return torch.cat(
        [weight.grad_sample.flatten(1) for weight in module.parameters()], dim=1
    ).numpy()


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("model", MODELS)
def test_per_example_clipping_agrees_with_opacus(model):
    make, shape = MODELS[model]
    task, job = make_job(make, shape, [7, 0, 3])
    batches = [np.arange(7), np.arange(0), np.arange(7, 10)]
    each = {
        i: opacus_gradients(task.network.module(job.starts[i]), job, batches[i]) for i in (0, 2)
    }
    # Some examples are then clipped, and some are not.
    clip_norm = float(np.median(np.linalg.norm(each[0], axis=1)))
    expected = np.zeros((3, task.size))
    for client, gradients in each.items():
        expected[client] = np.minimum(clip_norm / np.linalg.norm(gradients, axis=1), 1) @ gradients
    for kernel in both_kernels(task, job):
        error = clipped_sums(kernel, job, batches, clip_norm) - expected
        assert np.linalg.norm(error) < 1e-4 * np.linalg.norm(expected)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30, 1e3])
@pytest.mark.parametrize("model", ["mlp", "cnn"])
def test_one_record_moves_the_sum_by_the_clip_norm_at_most(model, value):
    make, shape = MODELS[model]
    task, job = make_job(make, shape, [4, 9])
    job.data.inputs[0] = value
    for kernel in both_kernels(task, job):
        with_it, without = (
            clipped_sums(kernel, job, [np.arange(first, 4), np.arange(4, 13)], 0.1)
            for first in (0, 1)
        )
        assert np.linalg.norm(with_it - without) <= 0.1


@pytest.mark.parametrize(("adjacency", "expected"), [(None, 4.766), ("replace", 7.107)])
def test_the_epsilon_of_200_steps_agrees_with_opacus(tiny, adjacency, expected):
    from opacus.accountants import PRVAccountant

    changes = RECORD | {"rounds": 10, "training": {"batch_size": 3, "steps": 20}}
    changes |= {"privacy.adjacency": adjacency} if adjacency else {}
    public, server = fedpriv.run(tiny, overrides=changes).summary["privacy"]
    assert (server["unit"], server["adjacency"]) == ("record", adjacency or "zero-out")
    assert public["epsilon"] == server["epsilon"] == pytest.approx(expected, abs=2e-3)
    oracle = PRVAccountant()
    oracle.history = [(1.0, 0.05, 200)]
    assert adjacency or server["epsilon"] == pytest.approx(oracle.get_epsilon(1e-5), abs=0.012)


def test_sampling_clients_amplifies_nothing(tiny):
    changes = RECORD | {"rounds": 100, "training": {"batch_size": 3, "steps": 20}}
    plan = load_experiment(
        tiny, changes | {"sampling.rate": 0.1, "privacy.max_participations": 10}
    ).plan
    assert state_claims(plan.guarantee, plan.forecast())[1].epsilon == pytest.approx(
        4.766, abs=2e-3
    )


@pytest.fixture
def ten_and_a_thousand_rows(monkeypatch):
    monkeypatch.setitem(
        fedpriv.data.partitions._OWNERS,
        "iid",
        lambda labels, *_: (np.arange(len(labels)) >= 10) * 1,
    )
    monkeypatch.setattr("fedpriv.data.dataset.Dataset.train_rows", np.arange(1010))
    return {"rounds": 3, "data": {"name": "fashion-mnist-12k", "clients": 2}}


def test_each_client_has_its_own_rate_and_the_ledger_counts_every_draw(
    ten_and_a_thousand_rows, tmp_path, monkeypatch
):
    draws, add_noise = [], DpSgdSampler.add_noise
    monkeypatch.setattr(
        DpSgdSampler,
        "add_noise",
        lambda guard, total: draws.append(guard.steps) or add_noise(guard, total),
    )
    changes = RECORD | {"training": {"batch_size": 20, "epochs": 2}}
    summary = fedpriv.run(ten_and_a_thousand_rows, overrides=changes, out="run").summary
    large, small = summary["participation"]
    assert (small["clients"], small["batch_rate"], small["steps"]) == ([0], 1, draws.count(2))
    assert (large["clients"], large["batch_rate"], large["steps"]) == ([1], 0.02, draws.count(100))
    assert len(draws) == 3 * 102
    for group, rate, steps in ((small, 1, 6), (large, 0.02, 300)):
        assert group["epsilon"] == fedpriv.epsilon(
            sampling="poisson",
            rate=rate,
            noise_multiplier=1,
            rounds=steps,
            delta=1e-5,
            adjacency="zero-out",
        )
    stored = read_ledger(tmp_path / "run/ledger.jsonl")
    assert state_claims(stored.guarantee, stored.spending)[1].epsilon == small["epsilon"]
    assert summary["privacy"][1]["epsilon"] == small["epsilon"]


def test_a_target_is_met_by_the_worst_client_whoever_is_drawn(tiny):
    changes = {"privacy": {"mode": "local", "unit": "record", "epsilon": 3}, "rounds": 4}
    changes |= {
        "data": {"partition": "dirichlet", "clients": 40, "alpha": 0.05},
        "training.batch_size": 8,
    }
    summary = fedpriv.run(tiny, overrides=changes | {"sampling.clients_per_round": 3}).summary
    assert 2.97 <= summary["privacy"][1]["epsilon"] <= 3
    assert all(group["epsilon"] <= 3 for group in summary["participation"])


def test_batches_are_poisson_samples(tiny):
    policy = federation_of(tiny, RECORD | {"training.batch_size": 15}).transport.app.policy
    guard = policy.dp_sgd(np.arange(60), client=0, round=1, phase="train")
    sizes = np.array([len(guard.next_batch()) for _ in range(4000)])
    assert stats.binomtest(int(sizes.sum()), 240_000, 0.25).pvalue > FALSE_ALARM
    assert has_normal_spread(sizes - 15, math.sqrt(60 * 0.25 * 0.75))


@pytest.fixture
def no_gradients(monkeypatch):
    monkeypatch.setattr(BatchedKernel, "add_clipped", lambda *_: None)


@pytest.mark.parametrize(
    ("changes", "draws", "scale"),
    [
        (RECORD | {"training.steps": 3}, 2 * 5 * 3, 0.05),
        (CENTRAL_RECORD, 2, 0.05),
        (CENTRAL_RECORD | {"strategy": {"name": "fedceo", "personalize": True}}, 2, 0.05),
        (CENTRAL_RECORD | {"strategy": {"name": "cafcor", "rule": "mean", "momentum": 0}}, 2, 0.05),
    ],
    ids=["local", "central", "shares", "cafcor"],
)
def test_the_noise_in_the_model_is_that_of_the_charged_steps(
    tiny, no_gradients, changes, draws, scale
):
    noise = weights_of(fedpriv.run(tiny, overrides=changes | {"training.batch_size": 6}))
    assert has_normal_spread(noise, 0.5 * math.sqrt(draws) * scale / 6 / 5)


def test_central_noise_takes_one_step_at_one_public_rate(tiny, tmp_path):
    changes = CENTRAL_RECORD | {"training.batch_size": 6, "data.partition": "dirichlet"}
    summary = fedpriv.run(tiny, overrides=changes | {"sampling.rate": 0.5}, out="run").summary
    public, server = summary["privacy"]
    assert (public["unit"], public["adjacency"], server["epsilon"]) == (
        "record",
        "zero-out",
        None,
    )
    assert public["epsilon"] == fedpriv.epsilon(
        sampling="poisson", rate=0.1, noise_multiplier=1, rounds=2, delta=1e-5
    )
    assert set(charges_in(tmp_path / "run")[0]) == {"clip_norm", "release"}
    policy = federation_of(tiny, changes).transport.app.policy
    assert {policy.records.rate(rows) for rows in (0, 1, 500)} == {0.1}


def test_without_noise_or_a_binding_clip_it_is_plain_training(tiny):
    training = {"training": {"batch_size": 60, "steps": 3, "weight_decay": 0.5}}
    plain = training | {"privacy.clip_norm": 1e6, "strategy.proximal_mu": 1.0, "model.name": "mlp"}
    by_record = weights_of(fedpriv.run(tiny, overrides=plain | {"privacy.unit": "record"}))
    assert by_record == pytest.approx(weights_of(fedpriv.run(tiny, overrides=plain)), abs=1e-6)


@pytest.mark.parametrize("model", ["linear", "sample_plugins:with_dropout"])
def test_it_learns_with_either_kernel(tiny, model):
    changes = RECORD | {"model.name": model, "data.features": "normalised", "rounds": 4}
    changes |= {"training": {"learning_rate": 2, "batch_size": 30}}
    assert fedpriv.run(tiny, overrides=changes).summary["utility"]["accuracy"] > 0.4


def test_a_half_that_skips_its_noise_fails_the_run(tiny, sample_plugins, monkeypatch):
    monkeypatch.setattr(SpreadNorms, "runs_dp_sgd", True)
    with pytest.raises(fedpriv.RunError, match="0 noises, and the ledger was charged for 2 steps"):
        fedpriv.run(tiny, overrides=RECORD | {"strategy.name": "spread-norms"})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.name": "sample_plugins:WithBatchNorm"}, r'"norm" \(BatchNorm1d\).*GroupNorm'),
        ({"privacy.mode": "central", "training.steps": 2}, "steps = 2 takes several local steps"),
        ({"privacy.mode": "central", "training.epochs": 1}, "epochs = 1 takes several local steps"),
        ({"privacy.adjacency": "add-remove"}, "number of rows"),
        ({"privacy.randomizer": "laplace"}, "no analysis"),
        (CENTRAL_RECORD | {"privacy.clipping": "adaptive"}, "no analysis"),
        ({"strategy.name": "spread-norms"}, "can run DP-SGD"),
    ],
)
def test_unsound_settings_are_refused_before_any_file(
    tiny, tmp_path, sample_plugins, changes, message
):
    with pytest.raises(fedpriv.InputError, match=message):
        fedpriv.run(tiny, overrides=RECORD | changes, out="run")
    assert not (tmp_path / "run").exists()
