"""Changing a study from outside, further columns, and figures over any swept key."""

import csv

import numpy as np
import pytest

import fedpriv
from fedpriv.studies.arms import arms_of
from fedpriv.studies.study import read_study


@pytest.fixture
def study(tiny):
    return {
        "base": tiny | {"privacy": {"mode": "central", "epsilon": 4.0}},
        "seeds": [0],
        "variants": [{"name": "central"}, {"name": "plain", "set": {"privacy.mode": "none"}}],
    }


def contents(study, overrides):
    return [
        each.content for arm in arms_of(read_study(study, overrides)) for each in arm.candidates
    ]


def figures(study):
    return {drawing.caption: drawing.figure.axes[0] for drawing, _ in study._figures}


def test_an_override_changes_the_study_or_else_its_base(study):
    study |= {"sweep": {"privacy": {"epsilon": [1, 8]}}, "set": {"rounds": 7, "data.clients": 4}}
    changes = {"seeds": [5], "limits.epsilon": 2, "sweep.privacy.epsilon": [2, 3], "rounds": 9}
    read = read_study(study, changes)
    assert (read.settings.seeds, read.limits.epsilon) == ([5], 2)
    found = contents(study, changes)
    assert [content["privacy"].get("epsilon") for content in found] == [2, 3, None]
    assert {(content["rounds"], content["data"]["clients"]) for content in found} == {(9, 4)}
    assert study["sweep"] == {"privacy": {"epsilon": [1, 8]}}


def test_setting_a_varied_key_fixes_it_and_leaves_the_other_tuning(study):
    study |= {"sweep": {"privacy.epsilon": [1, 8]}, "tune": {"training.batch_size": [5, 10, 20]}}
    study["variants"][1]["tune"] = {"training.learning_rate": [0.1, 0.2, 0.3]}
    found = contents(study, {"privacy.epsilon": 2, "training.batch_size": 7})
    assert [content["training"] for content in found] == [
        {"batch_size": 7},
        *({"learning_rate": rate} for rate in (0.1, 0.2, 0.3)),
    ]
    assert found[0]["privacy"]["epsilon"] == 2
    assert len(contents(study, {"tune": None, "sweep": None})) == 2


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"seed": 3}, "Use seeds"),
        ({"privacy.adjacency": "zero-out"}, "Use adjacency"),
        ({"variants.0.name": "x"}, "only in the study's file"),
        ({"sweep": [1, 2]}, "names no setting"),
        ({"sweep.rounds": None}, "cannot be removed"),
        ({"seeds.0": 1}, "is not a table"),
        ({"privacy.epsilon": None}, "Remove sweep.privacy.epsilon"),
        ({"privacy.noise_multiplier": 1.0}, "would change no run"),
        ({"data.client": 3}, "Did you mean data.clients"),
        (["rounds=3"], "overrides = .* is not a table"),
    ],
)
def test_a_bad_override_is_refused(changes, words, study):
    with pytest.raises(fedpriv.InputError, match=words):
        fedpriv.compare(study | {"sweep": {"privacy.epsilon": [1, 8]}}, overrides=changes)


def test_the_command_points_a_study_at_a_file_in_the_working_folder(command, tmp_path):
    ratings = (f"{user},{item},{1 + user * item % 5}\n" for user in range(6) for item in range(9))
    (tmp_path / "mine.csv").write_text("user,item,rating\n" + "".join(ratings))
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/s.toml").write_text(
        'base = "secemb"\nset = { rounds = 1, "sampling.clients_per_round" = 3 }\n'
    )
    done = command("compare", "elsewhere/s.toml", "--set", "data.path=mine.csv", "--set=seeds=[4]")
    assert (done.status, "The data is ratings, among 6 clients." in done.out) == (0, True)
    assert "mine.csv" in (tmp_path / "studies/s/report.html").read_text()
    with (tmp_path / "studies/s/table.csv").open() as table:
        assert [row["seeds"] for row in csv.DictReader(table)] == ["1"]


def test_several_sweeps_give_their_own_points_and_no_others(study):
    study["sweep"] = [
        {"rounds": [1], "training.batch_size": [5]},
        {"rounds": [2, 3], "training.batch_size": [9]},
    ]
    points = [(c["rounds"], c["training"]["batch_size"]) for c in contents(study, {})]
    assert points == [(1, 5), (2, 9), (3, 9)] * 2


def test_further_columns_hold_what_the_runs_measured(study):
    columns = ["gap", "worst-tenth", "auc", "upload", "upload-saving"]
    comparison = fedpriv.compare(study | {"columns": columns})
    row = comparison.table.iloc[1]
    summary = fedpriv.run(study["base"], overrides={"privacy.mode": "none"}).summary
    clients = summary["per_client"]
    assert row[["gap", "worst_tenth", "auc"]].tolist() == pytest.approx(
        [
            clients["gaps"]["out_of_sample"]["value"],
            clients["shared"]["worst_tenth"],
            summary["utility"]["auc"],
        ]
    )
    assert row["upload"] == pytest.approx(4 * 7850, abs=100)
    assert "No run has the column upload_saving." in repr(comparison)


def test_the_gap_is_that_of_the_honest_clients(tiny):
    run = fedpriv.run(tiny | {"poisoning": {"name": "label-flip", "clients": 2}})
    assert run.summary["per_client"]["gaps"]["out_of_sample"]["clients"] == 3


def test_each_value_of_a_second_key_gets_a_figure_with_its_own_rows(study):
    sweep = {"rounds": [1, 2], "privacy.epsilon": [1, 8]}
    comparison = fedpriv.compare(study | {"sweep": sweep})
    axes = figures(comparison)["Accuracy against epsilon (simulated), where rounds = 2."]
    rows = comparison.table[comparison.table["rounds"] == 2]
    curve, level = axes.containers[0][0], axes.lines[-1]
    np.testing.assert_allclose(curve.get_xydata(), rows[["epsilon_public", "global_accuracy"]][:2])
    assert level.get_ydata()[0] == rows["global_accuracy"].iloc[2]


def test_a_swept_name_runs_across_and_a_voided_claim_is_explained(study):
    study["base"] |= {"poisoning": {"name": "alie", "clients": 1}}
    comparison = fedpriv.compare(study | {"sweep": {"poisoning.name": ["alie", "label-flip"]}})
    axes = figures(comparison)["Accuracy against poisoning."]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["alie", "label-flip"]
    heights = [height for series in axes.containers for height in series[0].get_ydata()]
    assert heights == comparison.table["global_accuracy"].tolist()
    assert "no guarantee for central at alie. Its noise" in repr(comparison)


def test_unequal_tuning_and_a_pick_at_a_grids_end_are_told(study):
    """From a model that is not zero, only the largest of these rates learns anything."""
    study["variants"][0]["tune"] = {}
    study["tune"] = {"training.learning_rate": [0.0, 1e-9, 0.2]}
    said = repr(fedpriv.compare(study, overrides={"model.name": "mlp", "training.epochs": 5}))
    assert "These had fewer settings to try: central." in said
    assert "0.2*" in said
