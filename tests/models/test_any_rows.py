"""Inputs, outputs and labels of every kind: each trains and is scored as in plain torch."""

import copy
from typing import NamedTuple

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import fedpriv
from fedpriv.data.row_format import IGNORED
from fedpriv.experiment.schema import load_experiment
from fedpriv.models.network import flat_weights, flatten, for_training, trained_parameters
from fedpriv.runs.preparation import prepare_site
from fedpriv.tasks.loss import Loss

RECORDS = {"mode": "local", "unit": "record", "noise_multiplier": 0.0, "clip_norm": 0.5}
NOISY = RECORDS | {"noise_multiplier": 1.0, "delta": 1e-5}

GENERATOR = np.random.default_rng(0)
X = GENERATOR.normal(size=(24, 5)).astype(np.float32)
Y = np.arange(24) % 3
LENGTHS = GENERATOR.integers(1, 7, 24)
IDS = np.where(np.arange(6) < LENGTHS[:, None], GENERATOR.integers(1, 9, (24, 6)), 0)
TAGS = np.where(IDS > 0, (IDS + 1) % 9, IGNORED)


class Module(nn.Module):
    """`step` takes the module and its inputs."""

    def __init__(self, step, **layers):
        super().__init__()
        self.step, self.layers = step, nn.ModuleDict(layers)

    def forward(self, *inputs, **named):
        return self.step(self.layers, *inputs, **named)


def linear(step, outputs=3):
    return lambda: Module(step, head=nn.Linear(5, outputs))


def tagger():
    return nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9))


def packed(layers, ids):
    rows = nn.utils.rnn.pack_padded_sequence(
        layers.table(ids), (ids != 0).sum(1), batch_first=True, enforce_sorted=False
    )
    return layers.head(layers.lstm(rows)[1][0][-1])


def recurrent():
    return Module(packed, table=nn.Embedding(9, 4), lstm=nn.LSTM(4, 4), head=nn.Linear(4, 3))


def masked(layers, *, mask, x):
    return {"hidden": x, "logits": layers.head(x * mask)}


def on_tokens(logits, labels):
    return functional.cross_entropy(logits.transpose(1, 2), labels)


def binary(logits, labels):
    return functional.binary_cross_entropy_with_logits(logits.reshape(labels.shape), labels.float())


def with_second(outputs, labels):
    return functional.cross_entropy(outputs[0], labels) + outputs[1].square().mean()


class Case(NamedTuple):
    make: object
    inputs: object = X
    labels: object = Y
    # What plain torch minimises, and what the run is told
    loss: object = functional.cross_entropy
    given: object = None


CASES = {
    "integers": Case(
        lambda: Module(
            lambda m, ids: m.head(functional.one_hot(ids, 9).float().mean(1)), head=nn.Linear(9, 3)
        ),
        IDS,
    ),
    "packed": Case(recurrent, IDS),
    "named": Case(
        linear(masked),
        {"x": X, "mask": X > -1},
        loss=lambda out, y: functional.cross_entropy(out["logits"], y),
    ),
    "two outputs": Case(
        linear(lambda m, x: (m.head(x), m.head(-x))), loss=with_second, given=with_second
    ),
    "one logit": Case(linear(lambda m, x: m.head(x).squeeze(), 1), X, Y % 2, binary),
    "torch's BCE": Case(lambda: nn.Linear(5, 1), X, Y % 2, binary, nn.BCEWithLogitsLoss()),
    "several": Case(lambda: nn.Linear(5, 3), X, X[:, :3] > 0, binary),
    "numbers": Case(
        lambda: nn.Linear(5, 2), X, X[:, :2] ** 2, lambda out, y: functional.mse_loss(out, y) / 2
    ),
    "tokens": Case(tagger, IDS, TAGS, on_tokens),
    "torch's loss on tokens": Case(tagger, IDS, TAGS, on_tokens, nn.CrossEntropyLoss()),
}


def made(make):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return make()


def experiment_of(module, inputs=X, labels=Y, privacy=None, data=(), **training):
    """Two clients of 12 rows take one full step each."""
    rows = {"inputs": inputs, "labels": labels, "test_inputs": inputs, "test_labels": labels}
    return {
        "rounds": 1,
        "data": rows | {"client_ids": np.arange(24) // 12} | dict(data),
        "model": module,
        "training": {"learning_rate": 0.5, "batch_size": 12, "steps": 1} | training,
        "privacy": privacy or {"mode": "none"},
        "evaluation": {},
    }


def output_of(module, inputs, rows=slice(None)):
    if isinstance(inputs, dict):
        return module(**{name: torch.tensor(own[rows]) for name, own in inputs.items()})
    return module(torch.tensor(inputs[rows]))


def plain_step(module, case, size, clip_norm=np.inf):
    total = 0
    for rows in np.arange(24).reshape(-1, size):
        loss = case.loss(output_of(module, case.inputs, rows), torch.tensor(case.labels[rows]))
        gradient = flatten(torch.autograd.grad(loss, trained_parameters(module)))
        total += gradient * min(1, clip_norm / gradient.norm()) * size / 24
    return flat_weights(module) - 0.5 * total


@pytest.mark.parametrize("privacy", [None, RECORDS], ids=["plain", "record"])
@pytest.mark.parametrize("name", CASES)
def test_a_run_takes_the_step_that_plain_torch_takes(name, privacy):
    case = CASES[name]
    module = made(case.make)
    run = fedpriv.run(experiment_of(module, case.inputs, case.labels, privacy, loss=case.given))
    expected = plain_step(module, case, 1, 0.5) if privacy else plain_step(module, case, 12)
    assert (expected - flat_weights(module)).abs().max() > 1e-3
    assert torch.allclose(flat_weights(run.model), expected, atol=1e-5)


@pytest.mark.parametrize("labels", [Y, X[:, 0], X[:, :3] > 0, X[:, :3], TAGS])
def test_the_usual_losses_run_under_vmap(labels):
    labels = torch.tensor(labels).unflatten(0, (4, 6))
    shape = {2: (4, 6, 1 if labels.is_floating_point() else 3), 3: labels.shape}[labels.dim()]
    if labels.dim() == 3 and labels.dtype == torch.int64:
        labels[0], shape = IGNORED, (*shape, 9)
    outputs = made(lambda: torch.randn(shape))
    together = torch.func.vmap(Loss().mean)(outputs, labels)
    assert together.isfinite().all()
    assert torch.allclose(together, torch.stack(list(map(Loss().mean, outputs, labels))))


def test_tokens_are_scored_and_predicted_in_blocks(monkeypatch):
    monkeypatch.setattr("fedpriv.models.calling._LOGITS_AT_ONCE", 300)
    experiment = experiment_of(made(tagger), IDS, TAGS)
    experiment["evaluation"] = {"metrics": ["f1", "top_3"]}
    run = fedpriv.run(experiment)
    logits, has_label = output_of(run.model, IDS).detach(), TAGS != IGNORED
    loss, truth = on_tokens(logits, torch.tensor(TAGS)).item(), TAGS[has_label]
    chosen = logits.argmax(2).numpy()
    assert run.summary["utility"] == pytest.approx(
        {
            "accuracy": np.mean(chosen[has_label] == truth),
            "loss": loss,
            "perplexity": np.exp(loss),
            "f1": metrics.f1_score(truth, chosen[has_label], average="macro"),
            "top_3": metrics.top_k_accuracy_score(truth, logits[has_label], k=3, labels=range(9)),
        },
        rel=1e-5,
    )
    exact = run.summary["not_private"]["scores"]["overall"]
    assert exact["perplexity"]["value"] == pytest.approx(np.exp(loss), rel=1e-5)
    assert run.predict(IDS)["prediction"].tolist() == [" ".join(map(str, own)) for own in chosen]
    assert "perplexity" in repr(run)


def test_several_labels_are_scored_and_predicted_one_by_one():
    labels = X[:, :3] > 0
    run = fedpriv.run(experiment_of(made(lambda: nn.Linear(5, 3)), X, labels.astype(np.float32)))
    chances = output_of(run.model, X).sigmoid().detach().numpy()
    assert run.summary["utility"] == pytest.approx(
        {
            "accuracy": 1 - metrics.hamming_loss(labels, chances > 0.5),
            "auc": metrics.roc_auc_score(labels, chances),
            "loss": metrics.log_loss(labels.ravel(), chances.ravel()),
        },
        rel=1e-5,
    )
    assert run.predict(X).iloc[:, 2:].to_numpy() == pytest.approx(chances, abs=1e-6)


def test_one_logit_is_scored_as_two_classes():
    run = fedpriv.run(experiment_of(made(lambda: nn.Linear(5, 1)), X, Y % 2))
    chances = output_of(run.model, X).sigmoid().detach().numpy()[:, 0]
    assert run.summary["utility"]["auc"] == pytest.approx(metrics.roc_auc_score(Y % 2, chances))
    assert run.predict(X)["probability of 1"].to_numpy() == pytest.approx(chances, abs=1e-6)


def site_of(*arguments, **options):
    return prepare_site(load_experiment(experiment_of(*arguments, **options)))


def test_sequences_are_padded_or_cut_to_the_stated_length():
    ids, tags = ([row[:n] for row, n in zip(own, LENGTHS, strict=True)] for own in (IDS, TAGS))
    data = site_of(tagger, ids, tags).data
    assert np.array_equal(data.inputs[:24], IDS)
    assert np.array_equal(data.labels[:24], TAGS)
    run = fedpriv.run(experiment_of(made(recurrent), ids, data={"length": 4}))
    assert any("cut to 4 steps" in warning for warning in run.summary["warnings"])
    assert run.predict([row.tolist() for row in ids]).equals(run.predict(IDS[:, :4]))


@pytest.mark.parametrize(
    "dataset",
    [
        TensorDataset(*map(torch.tensor, (X, X > -1, Y))),
        [{"x": x, "mask": x > -1, "note": "text", "label": y} for x, y in zip(X, Y, strict=True)],
    ],
    ids=["tuples", "dicts"],
)
def test_a_torch_data_set_gives_inputs_and_labels(dataset):
    data = site_of(linear(lambda m, x, mask: m.head(x * mask)), dataset, None).data
    first, second = (data.inputs[name][:24] for name in data.inputs.dtype.names)
    assert np.array_equal(first, X)
    assert np.array_equal(second, X > -1)
    assert np.array_equal(data.labels[:24], Y)


def test_a_random_transform_is_not_lost_in_silence():
    class Noisy(TensorDataset):
        def __getitem__(self, row):
            x, y = super().__getitem__(row)
            return x + torch.rand(5), y

    data = site_of({}, Noisy(torch.tensor(X), torch.tensor(Y)), None).data
    assert any("random transform" in warning for warning in data.warnings)


def test_integers_become_real_numbers_for_a_model_that_takes_no_others():
    whole, real = (fedpriv.run(experiment_of({}, own)) for own in (IDS, IDS.astype(np.float32)))
    assert torch.equal(flat_weights(whole.model), flat_weights(real.model))
    assert whole.predict(IDS).equals(real.predict(IDS))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_steps_that_are_small_beside_the_weights_are_not_lost_to_their_type(dtype):
    module = made(lambda: nn.Linear(5, 3).to(dtype))
    run = fedpriv.run(experiment_of(module, learning_rate=1e-4))
    loss = functional.cross_entropy(module(torch.tensor(X).to(dtype)).float(), torch.tensor(Y))
    step = -1e-4 * flatten(torch.autograd.grad(loss, trained_parameters(module))).float()
    moved = flat_weights(run.model) - flat_weights(module).float()
    assert torch.allclose(moved, step, atol=0.02 * step.abs().max())


@pytest.mark.parametrize(
    "normed", [nn.utils.parametrizations.spectral_norm, nn.utils.spectral_norm]
)
def test_spectral_normalisation_holds_in_training_and_in_the_final_model(normed):
    module = made(lambda: nn.Sequential(normed(nn.Linear(5, 4)), nn.Linear(4, 3)))
    run = fedpriv.run(experiment_of(module, learning_rate=5.0))
    settled = copy.deepcopy(module)
    for _ in range(300):
        output_of(settled, X)
    expected = 10 * plain_step(settled, Case(None), 12) - 9 * flat_weights(module)
    assert torch.allclose(flat_weights(run.model), expected, atol=1e-4)
    output_of(run.model, X)
    assert torch.linalg.matrix_norm(run.model[0].weight, 2).item() == pytest.approx(1, abs=1e-5)


WEIGHTS = [1.0, 19.0, 3.0]


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(weight=torch.tensor(WEIGHTS)),
        lambda out, y: functional.nll_loss(out.log_softmax(1), y, torch.tensor(WEIGHTS)),
    ],
)
def test_a_losss_own_class_weights_act_on_records_as_the_setting_does(loss):
    module = made(lambda: nn.Linear(5, 3))
    own, setting, plain = (
        flat_weights(fedpriv.run(experiment_of(module, privacy=RECORDS, **training)).model)
        for training in ({"loss": loss}, {"class_weights": WEIGHTS}, {})
    )
    assert torch.allclose(own, setting, atol=1e-6)
    assert not torch.allclose(own, plain, atol=1e-3)


def test_a_frozen_body_drops_out_but_keeps_its_statistics():
    body = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Dropout()).requires_grad_(False)
    site = site_of(nn.Sequential(body, nn.Linear(4, 3)))
    assert [layer.training for layer in for_training(site.network.module())[0]] == [1, 0, 1]
    assert site.network.behind_front(X, np.arange(24)) is None
    site = site_of(nn.Sequential(body.eval(), nn.Linear(4, 3)))
    assert not any(layer.training for layer in for_training(site.network.module())[0])
    assert site.network.behind_front(X, np.arange(24))


def test_the_rows_that_the_check_uses_leave_no_trace_in_the_model():
    class Remembering(nn.Linear):
        def forward(self, x):
            self.bias.data = x.mean(0)[:3]
            return super().forward(x)

    module = made(lambda: Remembering(5, 3))
    one, other = (site_of(module, own).task.first_weights() for own in (X, -X))
    assert np.array_equal(one, other)


@pytest.mark.parametrize("loss", [None, with_second])
def test_an_auxiliary_head_is_trained_or_else_named_in_a_warning(loss):
    layers = made(lambda: {"head": nn.Linear(5, 3), "extra": nn.Linear(5, 3)})
    module = Module(lambda m, x: (m.head(x), m.extra(x)), **layers)
    run = fedpriv.run(experiment_of(module, loss=loss))
    is_idle = torch.equal(run.model.layers.extra.weight, layers["extra"].weight)
    assert is_idle == (loss is None) == any("layers.extra" in w for w in run.summary["warnings"])


def in_place(layers, x):
    return layers.head(x).sigmoid().mul_(2)


class Causal(nn.Sequential):
    generate = None


LAST_IS_LARGE = np.where(np.arange(24)[:, None] == 23, 99, IDS)
RAGGED = [row[:n] for row, n in zip(IDS, LENGTHS, strict=True)]
WITH_NORM = nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3))


@pytest.mark.parametrize(
    ("experiment", "message"),
    [
        (experiment_of(linear(in_place)), "fails in the backward pass"),
        (experiment_of(linear(lambda m, x: {"a": x, "b": x})), 'none of them is called "logits"'),
        (experiment_of(linear(lambda m, x: x if m.training else m.head(x))), "when it trains"),
        (experiment_of(recurrent, LAST_IS_LARGE), "index out of range"),
        (experiment_of(WITH_NORM, batch_size=1), "batch of 1: .*more than 1 value"),
        (experiment_of(linear(masked), {"x": X, "other": X}), "unexpected keyword argument"),
        (experiment_of(nn.Linear(5, 1), X, Y % 2, loss=nn.BCELoss()), "BCEWithLogitsLoss"),
        (experiment_of(Causal(*tagger()), IDS, IDS), "learn to copy"),
        (experiment_of({}, X, np.eye(3)[Y]), "not a one-hot matrix"),
        (experiment_of({}, DataLoader(TensorDataset(torch.tensor(X))), None), r"\.dataset"),
        (experiment_of(tagger, IDS, TAGS, data={"classes": 5}), "a class from 0 to 4"),
        (experiment_of(recurrent, RAGGED, Y, NOISY), "Set data.length"),
        (experiment_of(tagger, IDS, TAGS, NOISY), "Set data.label_kind"),
        (experiment_of(tagger, IDS, TAGS, NOISY, {"label_kind": "tokens"}), "classes is missing"),
        (experiment_of(tagger, IDS, TAGS, class_weights="balanced"), "a label for each token"),
        (experiment_of(tagger, IDS, TAGS) | {"evaluation": {"fine_tune": True}}, "personal heads"),
        (experiment_of(tagger, IDS, TAGS) | {"attacks": [{"name": "inversion"}]}, "cannot attack"),
    ],
)
def test_what_cannot_be_done_is_refused_before_any_work(experiment, message):
    with pytest.raises(fedpriv.InputError, match=message):
        prepare_site(load_experiment(experiment))
