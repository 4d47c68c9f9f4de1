"""A finished run, applied to new rows."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from visits import COLUMNS, experiment_for, rows_of, saved, text_of, visits

import fedpriv
from fedpriv import InputError
from fedpriv.data.images import named

TRAINING, NEW = visits(200)[:160], visits(200)[160:]


def trained(frame=TRAINING, **data):
    table = {"path": saved(frame), "label": "outcome", "client_column": "hospital"} | data
    return fedpriv.run(experiment_for(**table), out="run")


def test_the_command_repeats_the_runs_score_without_the_training_file(command):
    accuracy = trained(test_path=saved(NEW, "test.csv")).summary["utility"]["accuracy"]
    Path("visits.csv").unlink()
    rows = rows_of(NEW.drop(columns=["outcome", "hospital"]).iloc[:, ::-1].assign(remark="new"))
    saved(text_of([[cell.replace(".", ",") for cell in row] for row in rows], ";"), "new.csv")
    printed = command("predict", "run", "new.csv", "--keep", "patient_id")
    found = pd.read_csv(io.StringIO(printed.out))
    assert np.mean(found.prediction == NEW.outcome.to_numpy()) == accuracy > 0.85
    assert (found.row.tolist(), found.patient_id.tolist()) == ([*range(2, 42)], [*NEW.patient_id])
    np.testing.assert_allclose(found.filter(like="probability").sum(axis=1), 1, atol=1e-6)
    assert command("predict", "run", "new.csv", "--out", "new.csv").status == 2


def test_one_row_alone_gets_the_prediction_that_it_gets_among_others():
    run = trained()
    alone, among = run.predict(saved(NEW[5:6], "one.csv")), run.predict(NEW)
    assert alone["probability of sick"][0] == pytest.approx(
        among["probability of sick"][5], abs=1e-6
    )


def test_a_file_without_a_header_may_lack_the_label():
    header, *body = rows_of(TRAINING)
    run = trained(body, names=header)
    bare = run.predict(saved([row[:-1] for row in rows_of(NEW)[1:]], "bare.csv"))
    assert bare.prediction.tolist() == run.predict(NEW).prediction.tolist()


def test_a_new_category_is_told_of_and_a_missing_column_is_refused(caplog):
    run = trained()
    assert len(run.predict(NEW.assign(ward="Maternity"))) == len(NEW)
    assert '"ward" holds a value that no training row has' in caplog.text
    with pytest.raises(InputError, match='no column "weight"'):
        run.predict(NEW.drop(columns="weight"))


def test_ambiguous_dates_are_decided_on_the_command_line(command):
    trained(columns=COLUMNS)
    saved(NEW.assign(day="03/04/2024"), "new.csv")
    assert "data.date_order" in command("predict", "run", "new.csv").err
    decided = command("predict", "run", "new.csv", "--set", "data.date_order=day-first")
    assert decided.out == command("predict", "run", saved(NEW.assign(day="2024-04-03"))).out != ""


def test_awkward_names_stay_text(command, tmp_path):
    names = {"East": "<script>", "North": "=1+1", "South": "../x", "sick": "=1+1", "healthy": "-x"}
    frame = TRAINING.replace(names).rename(
        columns={"age": "<script>", "ward": "=1+1", "day": "../x"}
    )
    run = trained(frame)
    assert run.summary["data"]["client_names"] == ["../x", "<script>", "=1+1"]
    assert "<script>" not in Path("run/report.html").read_text() + run._repr_html_()
    printed = command("predict", "run", "visits.csv", "--keep", "=1+1", "--keep", "hospital").out
    cells = {cell for row in csv.reader(io.StringIO(printed)) for cell in row}
    assert {"'=1+1", "'-x", "<script>", "../x"} <= cells
    assert not [cell for cell in cells if cell.startswith(("=", "+", "-", "@"))]
    assert set(run.predict(frame).prediction) == {"=1+1", "-x"}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run", "visits.csv"]
    assert not (tmp_path.parent / "x").exists()


@pytest.mark.parametrize(
    ("changes", "message"), [({"format": 3}, "Upgrade"), ({"columns": [{}]}, "damaged")]
)
def test_preprocessing_of_another_format_is_refused(changes, message):
    trained()
    path = Path("run/preprocessing.json")
    saved(json.dumps(json.loads(path.read_text()) | changes), path)
    with pytest.raises(InputError, match=message):
        fedpriv.load("run").predict(NEW)


def test_a_named_set_predicts_on_raw_pixels(tiny, small_data):
    run = fedpriv.run(tiny)
    images, labels = (
        named.read(small_data, f"t10k-{kind}-ubyte") for kind in ("images-idx3", "labels-idx1")
    )
    right = run.predict(images).prediction.astype(int) == labels
    assert right.mean() == run.summary["utility"]["accuracy"]


def test_a_personal_run_fits_each_clients_head_on_its_labelled_rows():
    experiment = experiment_for(frame=TRAINING, label="outcome", client_column="hospital")
    run = fedpriv.run(experiment | {"strategy": {"name": "local-only"}, "training": {}})
    truth = visits(200).outcome.mask(
        visits(200).hospital == "East", lambda o: o.map({"sick": "healthy", "healthy": "sick"})
    )
    found = run.predict(visits(200).assign(outcome=truth.where(truth.index < 160)))
    assert np.mean(found.prediction[160:] == truth[160:]) > 0.8
    with pytest.raises(InputError, match="no labels to fit"):
        run.predict(NEW.drop(columns="outcome"))


def test_ratings_are_predicted_from_the_users_others():
    generator = np.random.default_rng(0)
    pairs = [(user, f"film {item}") for user in range(8) for item in range(12)]
    frame = pd.DataFrame(pairs, columns=["user", "item"]).assign(
        rating=generator.integers(1, 6, 96)
    )
    experiment = {"rounds": 1, "privacy": {"mode": "none"}, "strategy": {"name": "secemb"}}
    run = fedpriv.run(experiment | {"data": {"name": "ratings", "frame": frame}})
    by_file = fedpriv.run(experiment | {"data": {"name": "ratings", "path": saved(frame)}})
    assert run.summary["utility"] == by_file.summary["utility"]
    found = run.predict(
        saved("user,item,rating\nann,film 10,5\nann,film 2,\nann,new,\nbo,film 2,\n")
    )
    expected = run.personalize([10], [5])(torch.tensor([2])).item()
    assert found.prediction[1] == pytest.approx(expected)
    assert found.prediction[2:].isna().all()
