"""The clients' optimisers against torch.optim, their schedule, and augmentation."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import fedpriv
from fedpriv.clients.training.augmentation import augmentation_for
from fedpriv.clients.training.coins import Coins
from fedpriv.experiment.settings import TrainingSettings
from support import FALSE_ALARM, weights_of
from training_jobs import (
    MODELS,
    Drawn,
    assert_same,
    batched,
    both_kernels,
    clipped_sums,
    make_job,
    plain_updates,
    train,
    trainer_for,
)

OPTIMIZERS = [{"momentum": 0.8}, {"optimizer": "adam"}, {"optimizer": "adamw"}]
NOISE = {"privacy.noise_multiplier": 1.0, "privacy.clip_norm": 1.0, "training.steps": 1}
CENTRAL_RECORD = NOISE | {"privacy.mode": "central", "privacy.unit": "record"}


@pytest.mark.parametrize("mu", [0.0, 3.0])
@pytest.mark.parametrize("options", OPTIMIZERS, ids=str)
def test_each_optimizer_takes_torchs_steps(options, mu):
    task, job = make_job(*MODELS["vectors"], [3, 0, 13, 8], mu=mu, **options)
    for kernel in both_kernels(task, job):
        assert_same(train(kernel, job), plain_updates(task, job), 1e-3)


@pytest.mark.parametrize("options", OPTIMIZERS, ids=str)
def test_under_dp_sgd_the_optimizer_sees_only_the_noisy_sums(options):
    class Drowned(Drawn):
        def add_noise(self, clipped_sum):
            clipped_sum[:] = noises.pop()

    task, job = make_job(*MODELS["vectors"], [6], weight_decay=0.1, **options)
    noises = list(np.random.default_rng(0).standard_normal((3, task.size), dtype=np.float32))
    weights = torch.tensor(job.starts[0], requires_grad=True)
    kind = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}.get(options.get("optimizer"))
    usual = {"lr": 0.01, "weight_decay": 0.1}
    optimizer = kind([weights], **usual) if kind else torch.optim.SGD([weights], **usual | options)
    for noise in noises[::-1]:
        weights.grad = torch.from_numpy(noise / 4)
        optimizer.step()
    trainer = trainer_for(batched(task, job), job)
    found = trainer.train_privately(job.for_trainer(), [Drowned(range(6), 1.0, steps=3)])
    assert_same(found[0].numpy(), weights.detach().numpy() - job.starts[0])


@pytest.mark.parametrize(
    ("given", "instead"),
    [
        ({"training.optimizer": "adam"}, "server_optimizer"),
        ({"training.momentum": 0.9}, "server_m"),
    ],
)
def test_an_optimizer_that_would_act_before_the_noise_is_refused(tiny, given, instead):
    with pytest.raises(fedpriv.InputError, match=f"after the noise.*strategy.{instead}"):
        fedpriv.run(tiny, overrides=CENTRAL_RECORD | given)


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_a_schedule_follows_torchs_after_its_warmup(schedule):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    if schedule == "cosine":
        theirs = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
    else:
        theirs = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 8)
    expected = [0.5, 1.0]
    for _ in range(8):
        expected += theirs.get_last_lr()
        optimizer.step()
        theirs.step()
    training = TrainingSettings(schedule=schedule, warmup_rounds=2)
    assert [training.step_share(round, 10) for round in range(1, 11)] == pytest.approx(expected)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        NOISE | {"privacy.mode": "local", "privacy.unit": "record"},
        CENTRAL_RECORD,
        NOISE | {"privacy.mode": "local", "strategy.name": "cafcor"},
    ],
    ids=str,
)
def test_a_schedule_scales_the_step_and_the_noise_that_is_in_it(tiny, changes):
    def first_step(more):
        return weights_of(fedpriv.run(tiny | {"rounds": 1}, overrides=changes | more))

    quarter = first_step({"training.learning_rate": 0.4, "training.warmup_rounds": 4})
    assert_same(quarter, first_step({"training.learning_rate": 0.1}))


def test_a_gradient_stays_a_gradient_whatever_the_optimizer(tiny):
    usual, run = (
        fedpriv.run(
            tiny, overrides={"strategy.name": "cafcor", "training.learning_rate": 0.1} | more
        )
        for more in ({}, {"training.optimizer": "adam"})
    )
    assert np.array_equal(weights_of(run), weights_of(usual))
    assert any("training.optimizer has no effect" in text for text in run.summary["warnings"])


def test_crop_and_flip_draw_each_shift_and_side_alike():
    _, job = make_job(lambda: nn.Linear(1, 1), (1, 8, 8), [1])
    images = torch.zeros(40, 45, 1, 8, 8)
    images[..., 4, 1] = 1
    augment = augmentation_for(["crop", "flip"], job.data)
    changed = augment(images, np.full(40, 45), Coins(np.arange(40).copy))
    counts = changed.sum(dim=(0, 1, 2)).numpy()
    reached = counts[3:6, [0, 1, 2, 5, 6, 7]]
    assert reached.sum() == counts.sum() == 1800
    assert stats.chisquare(reached.ravel()).pvalue > FALSE_ALARM


@pytest.mark.parametrize("given", [["crop", "flip"], lambda x: x.mean(0) + torch.randn_like(x)])
def test_a_record_is_augmented_alone_and_by_its_own_coins(given):
    task, job = make_job(*MODELS["mlp"], [4], augmentation=given)
    kernel, (_, plain) = batched(task, job), make_job(*MODELS["mlp"], [4])
    together = clipped_sums(kernel, job, [[3, 1, 0]], 1.0)
    assert_same(together, sum(clipped_sums(kernel, job, [[row]], 1.0) for row in (0, 1, 3)))
    assert np.linalg.norm(together - clipped_sums(kernel, plain, [[3, 1, 0]], 1.0)) > 0.1
    assert np.array_equal(job.data.inputs, plain.data.inputs)


def blank(inputs):
    return 0 * inputs


def test_augmentation_reaches_training_and_is_recorded(tiny):
    run = fedpriv.run(tiny, out="run", overrides={"training.augmentation": f"{__name__}:blank"})
    assert not weights_of(run)[:-10].any() and weights_of(run)[-10:].any()
    assert np.array_equal(weights_of(fedpriv.run("run/experiment.toml")), weights_of(run))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"training.augmentation": ["rotate"]}, "is unknown"),
        ({"training.augmentation": lambda x: x[..., 1:]}, "same shape"),
        ({"training.augmentation": ["flip"], "data": {"name": "synthetic-classes"}}, "for images"),
        ({"training.optimizer": "adam", "training.momentum": 0.9}, "momentum"),
    ],
)
def test_what_cannot_apply_is_refused_before_any_work(tiny, tmp_path, changes, message):
    data = {"data": changes.pop("data")} if "data" in changes else {}
    with pytest.raises(fedpriv.InputError, match=message):
        fedpriv.run(tiny | data, out=tmp_path / "run", overrides=changes)
    assert not (tmp_path / "run").exists()
