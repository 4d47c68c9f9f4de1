"""Further scores: the built-in ones against scikit-learn, and the user's own."""

from functools import partial

import numpy as np
import pytest
import tomli_w
from sklearn import metrics

import fedpriv
from fedpriv.data.dataset import Dataset
from fedpriv.experiment.schema import load_experiment
from fedpriv.runs.preparation import prepare_site
from fedpriv.tasks.answers import Answers
from fedpriv.tasks.metrics import Metrics
from fedpriv.tracking.settings import numbers_of_round

GENERATOR = np.random.default_rng(0)
X = GENERATOR.normal(size=(60, 4)).astype(np.float32)
DATA = {"inputs": X, "labels": (X[:, 0] > 0.5) * 1, "clients": 2}
SMALL = {"rounds": 2, "data": DATA, "privacy": {"mode": "none"}}


@pytest.mark.parametrize(
    ("labels", "classes", "average"),
    [
        (X[:, 0].round().clip(0, 1), 2, "binary"),
        (np.arange(60) % 3, 4, "macro"),
        (X > 0, 4, "macro"),
    ],
)
def test_built_in_scores_equal_scikit_learns(labels, classes, average):
    labels = labels if labels.ndim > 1 else labels.astype(np.int64)
    outputs = np.random.default_rng(1).normal(size=(60, classes))
    chosen = outputs > 0 if labels.ndim > 1 else outputs.argmax(axis=1)
    data = Dataset(inputs=X, labels=labels, train_count=0, classes=classes, sha256="")
    oracles = {
        "f1": partial(metrics.f1_score, average=average),
        "precision": partial(metrics.precision_score, average=average),
        "recall": partial(metrics.recall_score, average=average),
        "micro_f1": partial(metrics.f1_score, average="micro"),
    }
    found = Metrics.named({name: name for name in oracles}, data.label_kind).of(
        Answers(labels, outputs), data
    )
    expected = {name: one(labels, chosen, zero_division=0) for name, one in oracles.items()}
    assert found == pytest.approx(expected)


def hits(outputs, labels):
    return np.mean(outputs.argmax(axis=1) == labels)


def test_a_function_is_scored_in_every_round_and_reaches_the_trackers():
    run = fedpriv.run(SMALL | {"evaluation": {"metrics": [hits, "top_1"]}})
    for line in (*run.metrics, run.summary["utility"]):
        assert line["hits"] == line["top_1"] == line["accuracy"]
    assert numbers_of_round(run.metrics[0])["utility/hits"] == run.metrics[0]["accuracy"]
    assert "hits" in repr(run)


def test_a_regressions_metrics_are_in_the_labels_own_unit():
    asked = {"own": metrics.mean_absolute_error, "mae": "mae", "centre": lambda _, y: y.mean()}
    data = DATA | {"labels": 1000 + 50 * X[:, 0]}
    found = fedpriv.run(SMALL | {"data": data, "evaluation": {"metrics": asked}}).summary["utility"]
    assert found["own"] == pytest.approx(found["mae"])
    assert 950 < found["centre"] < 1050


def test_a_metric_in_a_file_is_found_beside_the_experiment_and_recorded(tmp_path):
    (folder := tmp_path / "mine").mkdir()
    np.savez(folder / "rows.npz", inputs=X, labels=DATA["labels"])
    (folder / "scores.py").write_text("def rows(outputs, labels):\n    return len(labels)\n")
    tables = {
        "data": {"path": "rows.npz", "clients": 2},
        "evaluation": {"metrics": ["scores.py:rows"]},
    }
    (folder / "e.toml").write_text(tomli_w.dumps(SMALL | tables))
    fedpriv.run(folder / "e.toml", out=tmp_path / "run")
    again = fedpriv.run(tmp_path / "run" / "experiment.toml").summary
    assert again["utility"]["rows"] == again["data"]["test_rows"]


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        (["f_1"], 'Did you mean "f1"'),
        ("f1", "is no list"),
        (["mae"], "not for data with one class"),
        ([metrics.f1_score], r"logits \[12, 2\] and labels \[12\], in that order"),
        ([lambda outputs, labels: 0], "Give it another"),
        ({"epsilon": hits}, "Give it another"),
        ([hits, hits], "two of one name"),
        (["nowhere.py:cost"], "evaluation.metrics.cost"),
    ],
)
def test_a_metric_that_cannot_work_is_refused_before_any_work(asked, message):
    with pytest.raises(fedpriv.InputError, match=message):
        prepare_site(load_experiment(SMALL | {"evaluation": {"metrics": asked}}))


def misses(outputs, labels):
    return 1 - hits(outputs, labels)


def study(**settings):
    base = SMALL | {"evaluation": {"metrics": [misses, "f1"]}}
    tune = {"training.learning_rate": [0.0, 1.0]}
    return {"base": base, "seeds": [0], "tune": tune, "limits": {}, "workers": 1} | settings


@pytest.mark.parametrize(("direction", "rate"), [("minimise", 1.0), ("maximise", 0.0)])
def test_a_study_tunes_for_its_objective_and_lists_the_other_scores(direction, rate):
    found = fedpriv.compare(study(objective="misses", direction=direction))
    [row] = found.table.to_dict("records")
    assert found.best["training"]["learning_rate"] == rate
    assert row["global_misses"] == pytest.approx(1 - row["accuracy"])
    assert 0 <= row["f1"] <= 1


@pytest.mark.parametrize(
    ("objective", "message"), [("misses", "Set direction"), ("perplexity", '"misses" or "f1"')]
)
def test_an_objective_must_be_a_score_of_the_runs_with_a_known_direction(objective, message):
    with pytest.raises(fedpriv.InputError, match=message):
        fedpriv.compare(study(objective=objective))
