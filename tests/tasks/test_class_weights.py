"""`training.class_weights`: it weighs the loss, and leaves every claim as it was."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import fedpriv
from fedpriv.experiment.schema import load_experiment
from fedpriv.models.network import flatten
from fedpriv.runs.preparation import prepare_site
from fedpriv.tasks.supervised import Loss
from training_jobs import MODELS, both_kernels, clipped_sums, make_job, train

WEIGHTS = tuple(np.linspace(0.5, 20, 10).tolist())
RECORDS = {"mode": "local", "unit": "record", "epsilon": 8.0, "clip_norm": 1.0}


@pytest.fixture(params=[0, 1], ids=["batched", "loop"])
def weighted(request):
    task, job = make_job(*MODELS["vectors"], [12], batch_size=12)
    task = replace(task, loss=Loss(class_weights=WEIGHTS))
    return task, job, both_kernels(task, job)[request.param]


def clipped(kernel, job, rows, clip_norm):
    return clipped_sums(kernel, job, [rows], clip_norm)[0]


def test_a_step_follows_torchs_weighted_loss_over_the_number_of_rows(weighted):
    task, job, kernel = weighted
    del job.batches[0][1:]
    module, labels = task.network.module(job.starts[0]), torch.from_numpy(job.data.labels[:12])
    logits = module(torch.from_numpy(job.data.inputs[:12]))
    loss = nn.functional.cross_entropy(logits, labels, torch.tensor(WEIGHTS), reduction="sum")
    gradient = flatten(torch.autograd.grad(loss, list(module.parameters()))).numpy()
    assert train(kernel, job)[0] == pytest.approx(-0.01 * gradient / 12, abs=1e-6)
    assert clipped(kernel, job, range(12), 1e6) == pytest.approx(gradient, rel=1e-4, abs=1e-4)


def test_a_record_stays_within_the_clip_norm_and_the_clip_keeps_the_weights_ratios(weighted):
    _, job, kernel = weighted
    norms = [np.linalg.norm(clipped(kernel, job, [row], 0.01)) for row in range(12)]
    shares = np.array(WEIGHTS)[job.data.labels[:12]] / max(WEIGHTS)
    assert norms == pytest.approx(0.01 * shares, rel=1e-3)
    assert max(norms) <= 0.01


@pytest.fixture
def rare(tmp_path):
    """One row in twenty is sick, and its marker is higher by 1.5 deviations."""
    generator = np.random.default_rng(0)
    sick = generator.random(3000) < 0.05
    lines = [f"{generator.normal(1.5 * s):.3f},{'sick' if s else 'well'}" for s in sick]
    (tmp_path / "rare.csv").write_text("\n".join(["marker,outcome", *lines]))
    return {
        "rounds": 10,
        "data": {"path": "rare.csv", "label": "outcome", "clients": 3},
        "training": {"learning_rate": 0.3, "batch_size": 200},
        "privacy": {"mode": "none"},
    }


@pytest.mark.parametrize("privacy", [{"mode": "none"}, RECORDS], ids=["plain", "record"])
def test_weights_rescue_a_rare_outcome_at_the_same_epsilon(rare, privacy):
    plain, weighted = (
        fedpriv.run(rare | {"privacy": privacy}, overrides={"training.class_weights": w}).summary
        for w in ([1, 1], {"sick": 19})
    )
    # The best rule reaches 0.77.
    assert plain["utility"]["balanced_accuracy"] < 0.6
    assert weighted["utility"]["balanced_accuracy"] > 0.7
    assert weighted["privacy"] == plain["privacy"]
    assert not [warning for warning in weighted["warnings"] if "class_weights" in warning]


def test_balanced_weights_count_the_labels_with_noise_under_a_claim(tiny):
    tiny |= {"training": {"class_weights": "balanced"}}
    site = prepare_site(load_experiment(tiny))
    counts = np.bincount(site.data.labels[:300])
    assert site.task.loss.class_weights == pytest.approx(300 / (10 * counts))
    private = load_experiment(
        tiny | {"privacy": {"mode": "local", "unit": "record", "noise_multiplier": 0.5}}
    )
    assert prepare_site(private).task.loss.class_weights == (1,) * 10
    assert list(private.queries) == ["preprocessing: class counts"]


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 2, 3], r'3 weights for 2 classes.*\["sick", "well"\]'),
        ({"sik": 3}, 'Did you mean "sick"'),
        ([1, -1], "class_weights"),
        ([1, float("nan")], "class_weights"),
        ("balance", "balanced"),
    ],
)
def test_bad_weights_are_refused(rare, weights, message):
    with pytest.raises(fedpriv.InputError, match=message):
        fedpriv.run(rare, overrides={"training.class_weights": weights})


def test_a_strategy_that_does_not_read_them_says_so(tiny):
    tiny |= {"training": {"class_weights": [1] * 10}, "strategy": {"name": "local-only"}}
    assert any("class_weights has no effect" in w for w in fedpriv.run(tiny).summary["warnings"])
