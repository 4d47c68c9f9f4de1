import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, stats

import fedpriv
from fedpriv.attacks import findings
from fedpriv.attacks.methods import inversion
from support import FALSE_ALARM, leakage_of, local_noise

ONE_IMAGE_EACH = {
    "rounds": 1,
    "data": {
        "name": "fashion-mnist-12k",
        "clients": 100,
        "rows_per_client": 1,
        "features": "pixels",
    },
    "model": {"name": "mlp", "hidden": [100]},
    "training": {"steps": 1, "batch_size": 64, "learning_rate": 1.0},
    "privacy": {"mode": "none"},
}
EPSILON_8 = local_noise(0.6)
IMPRINT = {"name": "inversion", "method": "imprint", "clients": 10}
BATCHES = {"data__clients": 10, "data__rows_per_client": 64}


def method(name, **options):
    return {"name": "inversion", "method": name, **options}


def test_psnr_and_ssim_follow_their_definitions():
    a, b = np.random.default_rng(0).uniform(0.1, 0.9, (2, 1, 12, 12))
    assert inversion.psnr(np.stack([a + 0.1, a]), np.stack([a, a])) == pytest.approx([20, 100])

    def local(image):
        return ndimage.uniform_filter(image[0], 7)[3:-3, 3:-3]

    def covariance(x, y):
        return (local(x * y) - local(x) * local(y)) * 49 / 48

    above = (2 * local(a) * local(b) + 1e-4) * (2 * covariance(a, b) + 9e-4)
    below = (local(a) ** 2 + local(b) ** 2 + 1e-4) * (covariance(a, a) + covariance(b, b) + 9e-4)
    assert inversion.ssim(a, b) == pytest.approx(np.mean(above / below))


def test_matching_is_one_to_one_and_undoes_a_shuffle():
    originals, order = np.random.default_rng(0).random((5, 9)), np.array([3, 0, 4, 1, 2])
    assert inversion.matched(originals[order], originals)[1].tolist() == order.tolist()
    assert sorted(inversion.matched(originals[[0] * 5], originals)[1]) == list(range(5))


@given(st.lists(st.floats(0, 1), min_size=1, max_size=9).map(np.array), st.integers(0, 99))
def test_whole_shares_add_up_and_are_each_within_one(weights, count):
    shares = inversion.whole_shares(weights, count)
    assert shares.sum() == count
    assert not weights.sum() or np.abs(shares - count * weights / weights.sum()).max() < 1


@pytest.mark.parametrize("count", [5, 6, 12, 101])
def test_the_medians_interval_is_scipys(count):
    values = np.random.default_rng(0).random(count)
    theirs = np.nan_to_num(stats.quantile_test(values).confidence_interval(), nan=-1)
    assert findings.median_interval(values, -1, -1) == tuple(theirs)


@pytest.mark.parametrize("features", ["pixels", "normalised"])
def test_one_gradient_gives_away_its_image_and_label_until_there_is_noise(features):
    attacks = method("analytic", noise_sweep=[1e-4]), method("labels")
    image, label = leakage_of(ONE_IMAGE_EACH, *attacks, privacy=EPSILON_8, data__features=features)
    assert image["control"]["value"] > 80
    assert image["control"]["ssim"] > 0.999
    assert image["control"]["verdict"] == label["control"]["verdict"] == "leakage found"
    assert label["control"]["value"] == 1
    assert 40 < image["noise_sweep"][0]["value"] < 80
    assert (image["verdict"], image["share_recovered"]) == ("inconclusive", 0)
    assert image["value"] < 12 < image["baseline"] < 18
    assert label["value"] < 0.4


def test_clipping_alone_hides_nothing():
    found = leakage_of(ONE_IMAGE_EACH, {"name": "inversion"}, privacy__clip_norm=0.01)
    assert found["value"] > 80
    assert "is_the_run" not in found["control"]


@pytest.mark.parametrize("strategy", ["fedavg", "cafcor"])
def test_the_counts_of_a_batchs_labels_are_recovered(strategy):
    changes = BATCHES | {"data__rows_per_client": 100, "training__learning_rate": 0.1}
    found = leakage_of(ONE_IMAGE_EACH, method("labels"), strategy__name=strategy, **changes)
    assert found["value"] > 0.97
    assert 0.8 < found["baseline"] < 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model", "steps", "least"),
    [
        pytest.param("idlg", "sigmoid_cnn", 300, 35, marks=pytest.mark.long),
        ("inverting-gradients", "relu_cnn", 150, 20),
    ],
)
def test_a_search_recovers_images_through_convolutions_until_there_is_noise(
    name, model, steps, least, monkeypatch
):
    # On one small image, setting up oneDNN's convolutions takes a third of the time.
    monkeypatch.setattr("torch.backends.mkldnn.enabled", False)
    experiment = ONE_IMAGE_EACH | {"model": {"name": f"sample_plugins:{model}"}}
    found = leakage_of(experiment, method(name, clients=6, steps=steps), privacy=EPSILON_8)
    assert found["control"]["value"] > least
    assert found["value"] < 12


@pytest.mark.parametrize("bins", [128, 256])
def test_imprint_recovers_each_image_that_is_alone_in_its_bin(bins):
    found = leakage_of(ONE_IMAGE_EACH, IMPRINT | {"bins": bins, "examples": 32}, **BATCHES)
    assert found["inputs"] == 640
    # Two images that share a bin now and then come out above 20 dB as well.
    assert -0.06 < found["share_recovered"] - (1 - 1 / bins) ** 63 < 0.12
    assert found["value"] > 40


def test_imprint_is_exact_for_the_share_that_the_formula_gives(monkeypatch):
    monkeypatch.setattr("fedpriv.attacks.methods.inversion._Images.recovered", 40.0)
    found = leakage_of(ONE_IMAGE_EACH, IMPRINT, privacy=EPSILON_8, **BATCHES)
    assert found["control"]["share_recovered"] == pytest.approx((255 / 256) ** 63, abs=0.06)
    assert found["value"] < 12


def test_imprint_works_through_secure_aggregation_but_not_through_its_noise():
    attacks = IMPRINT | {"view": "client_update"}, IMPRINT
    changes = {"data__clients": 10, "data__rows_per_client": 2, "model": {"name": "linear"}}
    experiment = ONE_IMAGE_EACH | {"model": changes.pop("model")}
    hidden = {"secure_aggregation": True, "clip_norm": 1.0}
    single, summed = leakage_of(experiment, *attacks, privacy=hidden, **changes)
    assert single["verdict"] == "not applicable"
    assert (summed["inputs"], summed["verdict"]) == (20, "leakage found")
    assert summed["value"] > 40
    noisy = leakage_of(
        experiment, attacks[1], privacy=EPSILON_8 | {"mode": "distributed"}, **changes
    )
    assert (noisy["verdict"], noisy["ceiling_from"]["observer"]) == ("inconclusive", "server")


def test_a_tables_rows_are_scored_by_their_cells(tmp_path):
    table = ONE_IMAGE_EACH | {
        "data": {"name": "synthetic-margin", "clients": 20, "rows_per_client": 4}
    }
    changes = {"attacks": [{"name": "inversion"}], "training.batch_size": 1, "privacy": EPSILON_8}
    (found,) = fedpriv.run(table, overrides=changes, out="run").summary["leakage"]
    assert (found["metric"], found["control"]["value"]) == ("cells_recovered", 1)
    assert found["verdict"] == "inconclusive"
    assert "100% of all its cells" in (tmp_path / "run/report.html").read_text()


def test_the_server_sees_the_same_under_fedceo_as_under_fedavg():
    changes = {"privacy": local_noise(1e-3), "data__clients": 12}
    ours, plain = (
        leakage_of(ONE_IMAGE_EACH, {"name": "inversion"}, strategy__name=name, **changes)
        for name in ("fedceo", "fedavg")
    )
    assert ours == plain
    assert 25 < ours["value"] < 60


def test_a_method_that_does_not_fit_the_model_is_not_applicable():
    found = leakage_of(ONE_IMAGE_EACH, method("analytic"), model__name="cnn", data__clients=2)
    assert (found["verdict"], found["value"]) == ("not applicable", None)
    assert "fully connected" in found["reason"]


def test_the_interval_of_a_share_covers_it():
    draws = np.random.default_rng(0).random((2000, 30)) < 0.2
    missed = sum(not low <= 0.2 <= high for low, high in map(findings.mean_interval, draws))
    assert stats.binomtest(missed, 2000, 0.05, alternative="greater").pvalue > FALSE_ALARM
    assert findings.mean_interval(np.ones(10))[0] == pytest.approx(math.pow(0.025, 0.1))
