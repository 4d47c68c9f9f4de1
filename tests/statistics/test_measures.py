"""Scores from sums: equal to scikit-learn's without noise, and covering the truth with it."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics

from fedpriv.statistics.scores import Layout, exact_scores


def described(classes):
    return SimpleNamespace(
        label_kind="class" if classes > 1 else "number",
        classes=classes,
        class_names=(),
        label_scale=10.0,
    )


def drawn(classes, count, generator):
    """Returns outputs and labels. A classifier is a little too sure of itself."""
    if classes == 1:
        labels = generator.normal(size=count)
        return (labels + 0.1 + 0.3 * generator.normal(size=count))[:, None], labels
    logits = generator.normal(size=(count, classes)) * 1.5 - 0.3 * np.arange(classes)
    return 1.2 * logits, (logits + generator.gumbel(size=logits.shape)).argmax(axis=1)


def scored(layout, outputs, labels, std=0.0, generator=None):
    total = layout.vectors(outputs, labels, np.zeros(len(labels), int), 1).sum(axis=0)
    noise = generator.normal(0, std, layout.size) if std else 0
    return layout.scores(total + noise, std, described(layout.classes))


def by_scikit_learn(outputs, labels):
    classes = outputs.shape[1]
    if classes == 1:
        return {
            "rmse": 10 * metrics.mean_squared_error(labels, outputs) ** 0.5,
            "mae": 10 * metrics.mean_absolute_error(labels, outputs),
            "bias": 10 * np.mean(outputs[:, 0] - labels),
        }
    chances, answers = special.softmax(outputs, axis=1), outputs.argmax(axis=1)
    found = {"accuracy": metrics.accuracy_score(labels, answers)}
    if classes == 2:
        return found | {
            "sensitivity": metrics.recall_score(labels, answers),
            "specificity": metrics.recall_score(labels, answers, pos_label=0),
            "auc": metrics.roc_auc_score(labels, chances[:, 1]),
            "calibration_gap": np.mean(chances[:, 1] - labels),
        }
    cleared, false = metrics.multilabel_confusion_matrix(labels, answers)[:, 0].T
    return found | {
        "sensitivity": metrics.recall_score(labels, answers, average="macro"),
        "specificity": np.mean(cleared / (cleared + false)),
        "auc": metrics.roc_auc_score(labels, chances, multi_class="ovr", average="micro"),
        "calibration_gap": chances.max(axis=1).mean() - found["accuracy"],
    }


@pytest.mark.parametrize("classes", [1, 2, 5])
def test_without_noise_the_scores_are_scikit_learns(classes):
    outputs, labels = drawn(classes, 2000, np.random.default_rng(0))

    exact = exact_scores(outputs, labels, described(classes))
    binned = scored(Layout(classes, 50, 10.0), outputs, labels)

    for key, value in by_scikit_learn(outputs, labels).items():
        resolution = 2e-3 if key in ("auc", "calibration_gap") else 1e-9
        assert exact[key]["value"] == pytest.approx(value, abs=1e-9)
        assert binned[key]["value"] == pytest.approx(value, abs=resolution)


def test_the_curves_and_the_threshold_are_those_of_the_binned_chances():
    outputs, labels = drawn(2, 2000, np.random.default_rng(0))
    layout = Layout(2, 10, 1.0)
    bins = np.digitize(special.softmax(outputs, axis=1)[:, 1], layout.edges) - 1

    found = scored(layout, outputs, labels)

    fpr, tpr, thresholds = metrics.roc_curve(labels, bins, drop_intermediate=False)
    assert found["roc"] == {"fpr": pytest.approx(fpr), "tpr": pytest.approx(tpr)}
    best = np.argmax(tpr - fpr)
    assert found["threshold"]["above"] == layout.edges[int(thresholds[best])]
    assert found["threshold"]["sensitivity"]["value"] == pytest.approx(tpr[best])
    shares = [labels[bins == place].mean() for place in range(10)]
    assert [point["value"] for point in found["calibration"]] == pytest.approx(shares)


def test_without_noise_a_shares_interval_is_wilsons():
    outputs, labels = drawn(2, 40, np.random.default_rng(0))

    found = scored(Layout(2, 4, 1.0), outputs, labels)["accuracy"]

    right = stats.binomtest(int(np.sum(outputs.argmax(axis=1) == labels)), 40)
    assert found["interval"] == pytest.approx(list(right.proportion_ci(method="wilson")))


@pytest.mark.parametrize(
    ("classes", "count", "std"),
    [(1, 1000, 2.0), (2, 180, 2.8), (2, 1000, 25.0), (3, 150, 2.8), (3, 1500, 10.0)],
)
def test_intervals_cover_the_populations_scores_at_their_stated_rate(classes, count, std):
    """A true rate of 95% fails a check once in 10^6 seeds, and one of 84% usually does."""
    generator, trials = np.random.default_rng(1), 300
    truth = by_scikit_learn(*drawn(classes, 100_000, generator))
    layout = Layout.suited_to(classes, units=count, std=std)

    runs = [
        scored(layout, *drawn(classes, count, generator), std, generator) for _ in range(trials)
    ]

    for key, value in truth.items():
        lows, highs = np.array([run[key]["interval"] for run in runs]).T
        assert np.sum((lows <= value) & (value <= highs)) >= stats.binom.ppf(1e-6, trials, 0.95), (
            key
        )
    # Nor may they be wide for nothing.
    key = "mae" if classes == 1 else "accuracy"
    widths = [np.ptp(run[key]["interval"]) for run in runs]
    assert np.mean(widths) < 1.3 * 2 * 1.96 * np.std([run[key]["value"] for run in runs])


@pytest.mark.parametrize("classes", [1, 2, 3, 40])
def test_no_rows_vector_is_longer_than_one_and_a_broken_row_is_zero(classes):
    outputs, labels = drawn(classes, 200, np.random.default_rng(0))
    outputs[:100] *= 50
    outputs[0], outputs[1, 0], labels[2] = np.nan, np.inf, classes if classes > 1 else np.nan
    groups = np.where(np.arange(200) == 3, -1, 1)

    vectors = Layout(classes, 6, 1.0).vectors(outputs, labels, groups, 2).toarray()

    norms = np.linalg.norm(vectors, axis=1)
    assert not norms[:4].any() and norms[4:].all()
    assert norms.max() == pytest.approx(1, abs=0.02) and norms.max() <= 1 + 1e-12
    assert not vectors[:, : vectors.shape[1] // 2].any()


@pytest.mark.parametrize("classes", [1, 2, 3])
def test_noise_alone_gives_no_scores(classes):
    layout = Layout(classes, 4, 1.0)

    found = layout.scores(np.linspace(-1, 1, layout.size), 5.0, described(classes))

    assert {found[key]["value"] for key in found.keys() & {"accuracy", "auc", "rmse"}} == {None}
    assert not found.get("threshold")


def test_negative_counts_do_not_make_a_fair_model_look_perfect():
    noisy = np.array([[30.0, 35, 20, -3], [-4, 2, 45, 35]])

    found = Layout(2, 4, 1.0).scores(noisy.reshape(-1), 2.8, None)

    # The plain figure is 0.99. The curve leaves a triangle above (0, 35/78) and (17/82, 1).
    assert found["auc"]["value"] == pytest.approx(1 - (17 / 82) * (43 / 78) / 2)


def test_the_bins_follow_the_public_size_and_the_noise():
    cases = (20, 10), (180, 2.8), (180, 6), (100_000, 3)

    bins = [Layout.suited_to(2, units=units, std=std).bins for units, std in cases]

    assert bins == [2, 10, 4, 100]
