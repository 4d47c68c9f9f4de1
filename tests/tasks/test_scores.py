"""The scores agree with scikit-learn's."""

import numpy as np
import pytest
from scipy import special

from fedpriv.tasks.scores import regression_utility, utility

metrics = pytest.importorskip("sklearn.metrics")


@pytest.mark.parametrize("classes", [2, 5])
def test_a_classifiers_scores(classes):
    generator = np.random.default_rng(0)
    labels = np.minimum(generator.geometric(0.6, 400) - 1, classes - 1)
    # Repeated rows make ties.
    logits = generator.normal(size=(20, classes))[generator.integers(20, size=400)]
    logits = (logits + np.eye(classes)[labels] * (generator.random((400, 1)) < 0.5)).astype("f4")
    chances, found = special.softmax(logits.astype(float), axis=1), utility(logits, labels)
    auc = metrics.roc_auc_score(
        labels, chances[:, 1] if classes == 2 else chances, multi_class="ovr"
    )
    assert found["auc"] == pytest.approx(auc, abs=2e-3)
    balanced = metrics.balanced_accuracy_score(labels, logits.argmax(axis=1))
    assert found["balanced_accuracy"] == pytest.approx(balanced)


def test_a_constant_model_has_half_an_auc_and_one_class_has_none():
    assert utility(np.zeros((3, 2), "f4"), np.array([0, 0, 1]))["auc"] == 0.5
    assert utility(np.zeros((3, 2), "f4"), np.array([1, 1, 1]))["auc"] is None


def test_a_regressions_scores():
    truth, outputs = np.random.default_rng(0).normal(size=(2, 50))
    found = regression_utility(outputs[:, None], truth, 7.0)
    assert found["mse"] == pytest.approx(metrics.mean_squared_error(7 * truth, 7 * outputs))
    assert found["r2"] == pytest.approx(metrics.r2_score(truth, outputs))
