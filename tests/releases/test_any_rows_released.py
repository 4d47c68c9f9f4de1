"""Runs on sequences, named inputs and several labels: their private scores, claims and releases."""

import json
from dataclasses import asdict, replace
from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fedpriv
from fedpriv.attacks.audit.neighbour_test import neighbour_test
from fedpriv.data.dataset import Dataset
from fedpriv.data.row_format import IGNORED
from fedpriv.experiment.schema import load_experiment
from fedpriv.releases import releasing
from fedpriv.runs.preparation import prepare_site
from fedpriv.statistics.scores import OVERALL, Layout, outcomes
from fedpriv.tasks.answers import Answers
from fedpriv.watcher import Watcher

GENERATOR = np.random.default_rng(0)
MASK = np.arange(6) < GENERATOR.integers(1, 7, (200, 1))
IDS = GENERATOR.integers(1, 9, (200, 6)) * MASK
LABELS = {
    "tokens": np.where(MASK, (IDS + 1) % 9, IGNORED),
    "several": IDS[:, :3] > 4,
    "numbers": IDS[:, :2] / 9,
}
CLASSES = {"tokens": 9, "several": 3, "numbers": 2}


class Reader(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.table, self.is_pooled = nn.Embedding(9, classes), classes != 9

    def forward(self, input_ids, attention_mask):
        logits = self.table(input_ids) * attention_mask[..., None]
        return {"logits": logits.mean(1) if self.is_pooled else logits}


def experiment_of(kind, **privacy):
    clients = np.arange(200) % 2
    np.savez("rows.npz", input_ids=IDS, attention_mask=MASK, labels=LABELS[kind], clients=clients)
    return {
        "rounds": 2,
        "data": {"path": "rows.npz", "label_kind": kind, "classes": CLASSES[kind]},
        "model": {"name": "test_any_rows_released:Reader"},
        "training": {"steps": 1, "batch_size": 200, "learning_rate": 1.0},
        "privacy": {"mode": "local", "unit": "record", "noise_multiplier": 1.0} | privacy,
    }


@pytest.mark.parametrize("kind", LABELS)
def test_without_noise_the_private_scores_are_the_exact_ones(kind):
    experiment = load_experiment(experiment_of(kind))
    site, query = prepare_site(experiment), experiment.queries[OVERALL]
    data, weights = site.data, site.task.first_weights()
    layout = replace(Layout.of(data, units=40, std=0), bound=50.0)
    vectors = query.vectors(data, data.test_rows, {"weights": weights, "layout": asdict(layout)})
    summed = layout.scores(vectors.sum(axis=0), 0.0, data)
    exact = site.supervised.answers(weights, data, data.test_rows).utility(1.0)
    names = summed.keys() & exact.keys()
    assert len(names) == {"tokens": 3, "several": 2}.get(kind, 1)
    for name in names:
        assert summed[name]["value"] == pytest.approx(exact[name], rel=1e-4)


@pytest.mark.parametrize(
    "kind", ["tokens", *(pytest.param(k, marks=pytest.mark.long) for k in ("several", "numbers"))]
)
def test_one_record_moves_no_more_than_is_claimed(kind):
    experiment = load_experiment(tables := experiment_of(kind), usual_randomness="seeded")
    load = partial(load_experiment, tables, usual_randomness="seeded")
    entries = neighbour_test(experiment, load, Watcher())
    assert not [fault for entry in entries for fault in entry["faults"]]
    assert any(entry["moved"] for entry in entries if entry["changed_in"] == "files")


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.sampled_from(["several", "numbers"]), st.floats(0, 1e6), st.integers(0, 99))
def test_no_row_moves_the_sums_of_the_scores_by_more_than_one(kind, spread, seed):
    data = Dataset(inputs=IDS, labels=LABELS[kind], train_count=0, classes=CLASSES[kind], sha256="")
    outputs = spread * np.random.default_rng(seed).normal(size=data.labels.shape)
    found = outcomes(Answers(data.labels, outputs))
    vectors = Layout.of(data, units=200, std=1).vectors(found, data.labels, np.zeros(200, int), 1)
    assert np.linalg.norm(vectors.toarray(), axis=1).max() <= 1 + 1e-12


@pytest.mark.long
@pytest.mark.parametrize("kind", LABELS)
def test_a_release_predicts_as_its_run_does_also_under_onnx(kind, monkeypatch):
    monkeypatch.setattr(releasing, "audit_on_synthetic_rows", lambda *_: [])
    run = fedpriv.run(experiment_of(kind), out="run")
    fedpriv.release("run", out="release")
    released = fedpriv.load("release", model=Reader)
    assert released.predict("rows.npz").equals(run.predict("rows.npz"))
    assert released.summary["scores"] == json.loads(json.dumps(run.summary["scores"]))
    feed = {"input_ids": IDS, "attention_mask": MASK}
    [found] = onnxruntime.InferenceSession("release/model.onnx").run(None, feed)
    logits = run.model(**{name: torch.tensor(own) for name, own in feed.items()})["logits"].detach()
    expected = {"tokens": logits.softmax(-1), "several": logits.sigmoid(), "numbers": logits}[kind]
    assert found == pytest.approx(expected.numpy(), abs=1e-5)
