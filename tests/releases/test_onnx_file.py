"""The ONNX file gives what `predict` gives, and tells nothing of the machine that made it."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from manual import blocks_of
from releasable import experiment, files_in, trained
from torch import nn
from visits import COLUMNS, saved, visits

import fedpriv
from fedpriv.releases import releasing

# The exporter takes seconds to load.
pytestmark = pytest.mark.slow

ALONE = """
import runpy, sys
sys.modules.update(dict.fromkeys(["torch", "fedpriv", "onnx", "onnxscript"]))
runpy.run_path("score.py")
"""
SECURE = {"mode": "central", "noise_multiplier": 0.1, "randomness": "secure"}


@pytest.fixture(autouse=True)
def _no_audit(monkeypatch):
    monkeypatch.setattr(releasing, "audit_on_synthetic_rows", lambda *_: [])


def scored_as_in_the_manual():
    [script] = [text for _, text, file in blocks_of("docs/guides/release.md") if file == "score.py"]
    Path("score.py").write_text(script)
    done = subprocess.run([sys.executable, "-c", ALONE], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return pd.read_csv("scored.csv")


def result_of(**feed):
    return onnxruntime.InferenceSession("shared/model.onnx").run(None, feed)[0]


def with_further_columns(rows):
    place = np.arange(len(rows))
    return rows.assign(
        drug=np.array(["Aspirin", "aspirin.", "Beta  blocker", "n/a", "7.0", "Écran"])[place % 6],
        town=np.array(["Ayr", "", "Bath"])[place % 3],
        year=2020 + place % 5,
        balance=np.where(place % 7, (place - 20) * 37.5, np.nan),
        born=pd.Timestamp("1950-01-01") + pd.to_timedelta(place * 31, "D"),
    )


def new_visits():
    """They have gaps, a code for one, values out of bounds, and other spellings."""
    rows = with_further_columns(visits(40)).astype({"age": object})
    rows.loc[9:10, "balance"], rows.loc[11, "drug"] = [1e300, -1e-12], "Unheard of"
    rows.loc[:3, "age"] = ["?", 999, 5, 140]
    rows.loc[4:6, "ward"] = ["", " CARDIOLOGY", "ICU"]
    rows.loc[7, "day"], rows.loc[8, "weight"] = pd.NaT, 1e300
    return saved(rows)


def declared(**changes):
    columns = COLUMNS | {"patient_id": {"type": "ignore"}}
    columns["age"] = {"bounds": [20, 100], "missing": ["?", 999]}
    columns["ward"] = COLUMNS["ward"] | {"mapping": {"ICU": "Cardiology"}}
    return columns | changes


def test_the_manuals_script_needs_neither_torch_nor_fedpriv():
    """Some columns are declared, and the others are estimated or hashed."""
    content = experiment(with_further_columns(visits(400)), columns=declared())
    trained(content, model__name="mlp", privacy__noise_multiplier=0.3)
    released = fedpriv.release("run", out="shared")
    assert sum("estimated" in column for column in released._preprocessing["columns"]) == 5
    predicted = released.predict(new_visits())
    scored = scored_as_in_the_manual()
    assert list(scored) == ["healthy", "sick"] and scored.sick.std() > 1e-3
    np.testing.assert_allclose(scored, predicted.iloc[:, -2:], rtol=0, atol=1e-5)
    content = files_in("shared")["model.onnx"]
    assert not any(word in content for word in (b".py", b"site-packages", bytes(Path.cwd())))


def test_the_piecewise_code_is_in_the_graph():
    """Some numbers have bounds, with or without a mark for gaps, and others are estimated."""
    rows = with_further_columns(visits(400))
    trained(experiment(rows, columns=declared(), features="piecewise"))
    predicted = fedpriv.release("run", out="shared").predict(new_visits())
    np.testing.assert_allclose(scored_as_in_the_manual(), predicted.iloc[:, -2:], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("features", "shape"),
    [
        ("scattering", (3, 12, 9)),
        pytest.param("gradients", (1, 28, 28), marks=pytest.mark.long),
        pytest.param("gradients", (3, 12, 9), marks=pytest.mark.long),
        pytest.param("scattering", (1, 28, 28), marks=pytest.mark.long),
    ],
)
def test_edges_are_found_in_the_graph(features, shape):
    images = np.random.default_rng(0).integers(256, size=(40, *shape), dtype=np.uint8)
    images[0], images[1, :, 3:] = 200, 90
    np.savez("rows.npz", inputs=images, labels=np.arange(40) % 2)
    data = {"path": "rows.npz", "columns": {"label": {"categories": [0, 1]}}, "clients": 2}
    trained(experiment() | {"data": data | {"features": features}})
    predicted = fedpriv.release("run", out="shared").predict(images[:3])
    assert predicted.iloc[:, 2].std() > 1e-3
    np.testing.assert_allclose(result_of(images=images[:3]), predicted.iloc[:, 2:], 0, 1e-5)


def test_a_regression_is_in_the_labels_unit():
    trained(experiment(columns=declared(), label="weight"))
    predicted = fedpriv.release("run", out="shared").predict(new_visits()).prediction
    assert predicted.between(10, 150).all()
    np.testing.assert_allclose(scored_as_in_the_manual()["0"], predicted, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("model", "downscale"), [("linear", 2), ("cnn", 1)])
def test_images_go_in_as_bytes(tiny, model, downscale):
    trained(tiny | {"privacy": SECURE}, model__name=model, data__downscale=downscale)
    images = np.random.default_rng(0).integers(256, size=(3, 1, 28, 28), dtype=np.uint8)
    predicted = fedpriv.release("run", out="shared").predict(images)
    np.testing.assert_allclose(result_of(images=images), predicted.iloc[:, 2:], rtol=0, atol=1e-5)


def test_a_recommender_gives_the_items_vectors():
    data = {"name": "ratings", "clients": 12, "items": 30}
    run = trained(
        {"rounds": 1, "data": data, "model": {"width": 4}, "privacy": SECURE},
        strategy__name="secemb",
    )
    released = fedpriv.release("run", out="shared")
    vectors = run.model(torch.tensor([7])).detach()
    np.testing.assert_allclose(result_of(items=np.array([7])), vectors, rtol=0, atol=1e-6)
    rated = pd.DataFrame({"user": [1, 1, 1], "item": [3, 4, 5], "rating": [2, 5, None]})
    pd.testing.assert_frame_equal(released.predict(rated), run.predict(rated))


class Branching(nn.Linear):
    def forward(self, input):
        return super().forward(input if input.sum().item() > 0 else -input)


class TwoFaced(nn.Linear):
    def forward(self, input):
        return super().forward(input) * (2 if torch.compiler.is_compiling() else 1)


@pytest.mark.parametrize(
    ("kind", "reason"), [(Branching, "cannot be exported"), (TwoFaced, "gives other results")]
)
def test_a_graph_that_is_not_the_model_is_left_out(kind, reason, caplog):
    trained(experiment() | {"model": kind(7, 2)}, privacy__unit="client")
    fedpriv.release("run", out="shared", model=kind(7, 2))
    assert "model.onnx" not in files_in("shared") and reason in caplog.text
    assert fedpriv.verify("shared")


def test_without_the_extra_the_owner_is_told(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    trained()
    done = command("release", "run", "--out", "shared")
    assert done.status == 0 and "install fedpriv[onnx]" in done.err
    assert "model.onnx" not in json.loads(files_in("shared")["certificate.json"])["files"]
