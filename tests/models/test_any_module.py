"""Users' own modules and losses: each trains as plain PyTorch would, also under record-level DP."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import tomli_w
import torch
from safetensors.torch import load_file
from torch import nn

import fedpriv
from fedpriv.clients.training.choice import choose_kernel
from fedpriv.experiment.schema import load_experiment
from fedpriv.models.network import FrozenFront, flat_weights, flatten, trained_parameters
from fedpriv.runs.preparation import prepare_site
from fedpriv.tasks.supervised import Loss
from support import weights_of
from training_jobs import MODELS, both_kernels, clipped_sums, make_job, train

RECORDS = {"mode": "local", "unit": "record", "noise_multiplier": 0.0, "clip_norm": 0.5}


class Tokens(nn.Module):
    """Reads a few pixels as ids, and scores the classes with a part of its own embedding."""

    def __init__(self, **options):
        super().__init__()
        self.embedding = nn.Embedding(16, 6, **options)
        self.output = nn.Linear(6, 16)
        self.output.weight = self.embedding.weight

    def forward(self, images):
        ids = (images.flatten(1)[:, 100::50] * 15).long()
        return self.output(self.embedding(ids).mean(1))[:, :10]


def pretrained():
    backbone = nn.Sequential(nn.Conv2d(1, 3, 7, 7), nn.BatchNorm2d(3), nn.Dropout(), nn.Flatten())
    backbone[1].running_mean += 0.2
    return backbone.requires_grad_(False).eval()


class OnABackbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = pretrained(), nn.Linear(48, 10)

    def forward(self, images):
        return self.head(self.backbone(images))


def with_layer(layer):
    return lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, 8), layer(), nn.Linear(8, 10))


MODULES = {
    "layer norm": (with_layer(lambda: nn.LayerNorm(8)), "batched"),
    "group norm": (with_layer(lambda: nn.GroupNorm(2, 8)), "batched"),
    "tied embedding": (Tokens, "batched"),
    "sparse embedding": (lambda: Tokens(sparse=True), "batched"),
    "frozen part": (OnABackbone, "batched"),
    "frozen front": (lambda: nn.Sequential(pretrained(), nn.Linear(48, 10)), "batched; the frozen"),
}


def seeded(make):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return make()


def one_full_step(tiny, model, **tables):
    training = {"batch_size": 60, "steps": 1, "learning_rate": 0.5} | tables.pop("training", {})
    return tiny | {"rounds": 1, "model": model, "training": training} | tables


def plain_step(module, experiment, clip_norm=np.inf, loss=nn.functional.cross_entropy):
    """All clients are of one size, so their mean step is one step on all 300 rows."""
    data, total = load_experiment(experiment).population.data, 0
    for row in range(300):
        outputs = module(torch.from_numpy(data.inputs[[row]]))
        value = loss(outputs, torch.from_numpy(data.labels[[row]]))
        parts = torch.autograd.grad(value, trained_parameters(module))
        gradient = flatten(part.to_dense() for part in parts)
        total += gradient * min(1, clip_norm / gradient.norm())
    return (flat_weights(module) - 0.5 * total / 300).numpy()


@pytest.mark.parametrize("privacy", [{"mode": "none"}, RECORDS], ids=["plain", "record"])
@pytest.mark.parametrize("name", MODULES)
def test_a_module_takes_the_step_that_plain_pytorch_takes(tiny, name, privacy):
    module = seeded(MODULES[name][0])
    before, experiment = copy.deepcopy(module.state_dict()), one_full_step(tiny, module)
    run = fedpriv.run(experiment | {"privacy": privacy}, out="run" if privacy is RECORDS else None)
    expected = plain_step(module, experiment, privacy.get("clip_norm", np.inf))
    assert np.abs(expected - flat_weights(module).numpy()).max() > 1e-3
    assert np.abs(weights_of(run) - expected).max() < 1e-5
    assert run.summary["engine"]["kernel"].startswith(MODULES[name][1])
    assert not [warning for warning in run.summary["warnings"] if "statistics" in warning]
    trained = {
        name for name, p in module.named_parameters(remove_duplicate=False) if p.requires_grad
    }
    after = load_file("run/model.safetensors") if privacy is RECORDS else run.model.state_dict()
    for key, first in before.items():
        assert torch.equal(module.state_dict()[key], first)
        assert torch.equal(after[key], first) != (key in trained)


@pytest.mark.parametrize("privacy", [{"mode": "none"}, RECORDS], ids=["plain", "record"])
def test_an_embedding_takes_ids_from_an_array(privacy):
    ids = np.random.default_rng(0).integers(20, size=(120, 1))
    module = seeded(lambda: nn.Sequential(nn.EmbeddingBag(20, 16), nn.Linear(16, 2)))
    experiment = {
        "rounds": 20,
        "data": {"inputs": ids, "labels": ids[:, 0] % 2, "clients": 2},
        "training": {"learning_rate": 2.0, "batch_size": 16},
    }
    run = fedpriv.run(experiment | {"model": module, "privacy": privacy})
    assert run.summary["utility"]["accuracy"] > 0.9


@pytest.mark.parametrize("momentum", [0.1, None])
def test_batch_norms_statistics_are_averaged_like_the_weights_and_never_decay(tiny, momentum):
    module = seeded(with_layer(lambda: nn.BatchNorm1d(8, momentum=momentum)))
    experiment = one_full_step(tiny, module, training={"weight_decay": 0.5})
    fedpriv.run(experiment, out="run")
    population, states = load_experiment(experiment).population, []
    for client in range(5):
        own = copy.deepcopy(module).train()
        own(torch.from_numpy(population.data.inputs[population.partition.rows_of(client)]))
        states.append(own[2].state_dict())
    module.load_state_dict(load_file("run/model.safetensors"))
    for name in ("running_mean", "running_var"):
        expected = torch.stack([state[name] for state in states]).mean(0)
        assert torch.allclose(module[2].get_buffer(name), expected, atol=1e-6)


def test_other_running_statistics_stay_on_the_client_with_a_warning(tiny):
    norm = nn.InstanceNorm2d(1, track_running_stats=True)
    run = fedpriv.run(one_full_step(tiny, nn.Sequential(norm, nn.Flatten(), nn.Linear(784, 10))))
    assert not run.model[0].running_mean.any()
    assert any('"0" (InstanceNorm2d)' in warning for warning in run.summary["warnings"])


def test_tied_weights_stay_tied_and_count_once(tiny):
    run = fedpriv.run(one_full_step(tiny, Tokens))
    assert run.model.output.weight is run.model.embedding.weight
    assert run.summary["model"]["parameters"] == 16 * 6 + 16


@pytest.mark.parametrize("privacy", [{"mode": "none"}, RECORDS], ids=["plain", "record"])
def test_dropout_acts_in_training_alone_and_follows_the_seed(tiny, privacy):
    def final(share):
        module = seeded(with_layer(lambda: nn.Dropout(share)))
        return fedpriv.run(one_full_step(tiny, module, privacy=privacy))

    first, again, without = final(0.5), final(0.5), final(0.0)
    assert np.array_equal(weights_of(first), weights_of(again))
    assert first.summary["utility"] == again.summary["utility"]
    assert not np.allclose(weights_of(first), weights_of(without), atol=1e-5)


def test_a_record_cannot_reach_the_next_through_weights_that_a_layer_rewrites():
    task, job = make_job(lambda: Tokens(max_norm=0.5), (1, 28, 28), [2])
    job.data.inputs[1] = 0
    kernel, _ = choose_kernel(task, job.data, "cpu")

    def clipped(*rows):
        return clipped_sums(kernel, job, [rows], 9.0)

    assert np.allclose(clipped(0, 1), clipped(0) + clipped(1), atol=1e-6)


def test_a_frozen_front_cannot_mix_rows():
    class Centring(nn.Module):
        def forward(self, rows):
            return 2 * rows - rows.mean(0)

    class Branching(Centring):
        def forward(self, rows):
            return super().forward(rows) if rows.sum() >= 0 else rows

    inputs = np.random.default_rng(0).random((70, 3), dtype=np.float32)
    for layer in (Centring(), Branching()):
        assert np.allclose(FrozenFront(layer, inputs).features(np.arange(70)), inputs)


def test_a_frozen_front_runs_once_however_many_rounds_there_are(tiny):
    class Counting(nn.Conv2d):
        calls = 0

        def forward(self, images):
            Counting.calls += 1
            return super().forward(images)

    def calls(rounds):
        Counting.calls, front = 0, Counting(1, 1, 7, 7).requires_grad_(False)
        fedpriv.run(
            tiny
            | {"rounds": rounds, "model": nn.Sequential(front, nn.Flatten(), nn.Linear(16, 10))}
        )
        return Counting.calls

    assert calls(1) == calls(4)


def focal(outputs, labels):
    each = nn.functional.cross_entropy(outputs, labels, reduction="none")
    return (1 - (-each).exp()) ** 2 * each


@pytest.mark.parametrize("privacy", [{"mode": "none"}, RECORDS], ids=["plain", "record"])
@pytest.mark.parametrize(
    ("given", "loss"),
    [
        ("test_any_module:focal", focal),
        ("torch.nn:MultiMarginLoss", nn.MultiMarginLoss()),
        (nn.CrossEntropyLoss(label_smoothing=0.3),) * 2,
    ],
)
def test_a_custom_loss_is_the_one_that_is_minimised(tiny, given, loss, privacy):
    module = seeded(with_layer(nn.Tanh))
    experiment = one_full_step(tiny, module, training={"loss": given}, privacy=privacy)
    run = fedpriv.run(experiment)
    expected = plain_step(module, experiment, privacy.get("clip_norm", np.inf), loss)
    assert np.abs(weights_of(run) - expected).max() < 1e-5
    assert "kernel batched" in repr(run)


def test_a_loss_in_a_file_is_found_beside_the_experiment_and_recorded(tiny, tmp_path):
    (folder := tmp_path / "study").mkdir()
    (folder / "mine.py").write_text("def flat(outputs, labels):\n    return 0 * outputs")
    (folder / "e.toml").write_text(tomli_w.dumps(tiny | {"training": {"loss": "mine.py:flat"}}))
    assert not weights_of(fedpriv.run(folder / "e.toml")).any()
    assert load_experiment(folder / "e.toml").code["training.loss"].path == folder / "mine.py"


@pytest.mark.parametrize("custom", [None, nn.L1Loss()])
def test_real_labels_train_on_half_the_squared_error_or_a_custom_loss(custom):
    task, job = make_job(lambda: nn.Linear(5, 1), (5,), [4, 3])
    labels = np.linspace(-3, 3, 8, dtype=np.float32)
    job = replace(
        job, data=replace(job.data, labels=labels, classes=1), batches=[b[:1] for b in job.batches]
    )
    task = replace(task, loss=Loss(custom=custom))
    for kernel in both_kernels(task, job):
        for update, start, (rows,) in zip(train(kernel, job), job.starts, job.batches, strict=True):
            inputs = np.column_stack([job.data.inputs[rows], np.ones(len(rows))])
            errors = inputs @ start - labels[rows]
            slopes = np.sign(errors) if custom else errors
            assert update == pytest.approx(-0.01 * slopes @ inputs / len(rows), abs=1e-6)


def test_both_kernels_add_a_correction_to_every_gradient():
    task, job = make_job(*MODELS["vectors"], [3, 9], learning_rate=1e-3)
    corrections = np.random.default_rng(0).standard_normal((2, task.size), dtype=np.float32)
    for kernel in both_kernels(task, job):
        moved = train(kernel, replace(job, corrections=corrections)) - train(kernel, job)
        assert moved == pytest.approx(-1e-3 * corrections * [[2], [6]], abs=2e-4)


def test_a_stored_run_says_that_it_does_not_hold_an_objects_code(tiny):
    module = seeded(with_layer(nn.Tanh))
    run = fedpriv.run(
        one_full_step(tiny, module, training={"loss": lambda o, y: o.sum()}), out="run"
    )
    assert fedpriv.load("run").summary == run.summary
    with pytest.raises(fedpriv.InputError, match="load_state_dict"):
        _ = fedpriv.load("run").model
    with pytest.raises(fedpriv.InputError, match=r"training.loss.*holds no code"):
        fedpriv.run("run/experiment.toml", overrides={"model.name": module})


def test_a_modules_recorded_name_changes_with_its_weights(tiny):
    module = seeded(with_layer(nn.Tanh))
    names = [
        load_experiment(tiny | {"model": m}).model.name for m in (module, copy.deepcopy(module))
    ]
    module[1].bias.data += 1
    assert names[0] == names[1] != load_experiment(tiny | {"model": module}).model.name


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"model": with_layer(nn.Tanh)().requires_grad_(False)}, "no parameter to train"),
        ({"model": with_layer(lambda: nn.BatchNorm1d(8))(), "privacy": RECORDS}, "GroupNorm"),
        ({"training": {"loss": "huber"}}, "is not a function"),
        ({"training": {"loss": "no_such_module:loss"}}, "training.loss"),
        ({"training": {"loss": nn.BCELoss()}}, r"logits \[n, 10\]"),
        ({"training": {"loss": lambda outputs, labels: 1.0}}, "does not work"),
        ({"training": {"loss": focal, "class_weights": "balanced"}}, "weigh the classes"),
    ],
)
def test_what_cannot_train_is_refused_before_any_work(tiny, tables, message):
    with pytest.raises(fedpriv.InputError, match=message):
        prepare_site(load_experiment(tiny | tables))
