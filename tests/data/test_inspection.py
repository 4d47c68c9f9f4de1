"""`fedpriv data inspect`."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pytest
from visits import rows_of, saved, text_of, visits

import fedpriv
from fedpriv.experiment.schema import load_experiment


def test_json_holds_the_table_without_titles_and_empty_rows_and_columns(command):
    header, *body = rows_of(visits().assign(patient_id=lambda f: f.patient_id.map("{:03}".format)))
    body[0][4] = "?"
    rows = [["Visits"], [], *([*row[:2], "", *row[2:]] for row in [header, [""] * 7, *body])]
    printed = command("data", "inspect", saved(text_of(rows, ";").replace(".", ",")), "--json")
    assert json.loads(printed.out) == {
        "rows": 60,
        "columns": header,
        "types": ["text", "text", "date", "number", "number", "text", "text"],
        "missing": 2,
    }
    assert 'separated by ";"' in printed.err


def test_what_a_run_would_refuse_is_guessed_and_listed(command):
    path = saved("day,dose,outcome\n01/02/2024,1,a\n03/04/2024,2,b\n05/06/2024,about 3,a\n")
    assert json.loads(command("data", "inspect", path, "--json").out)["types"][:2] == [
        "date",
        "number",
    ]
    printed = command("data", "inspect", path)
    assert printed.status == 0
    assert "data.date_order" in printed.out and 'row 4, column "dose"' in printed.out
    assert (
        "from 2024-02-01"
        in command("data", "inspect", path, "--set", "data.date_order=day-first").out
    )


def test_the_suggested_experiment_holds_only_types_and_learns_in_private(command):
    saved(visits(1200), "data/visits.csv")
    assert command("data", "inspect", "data/visits.csv", "--out", "data/mine.toml").status == 0
    source = load_experiment("data/mine.toml").data.plugin
    source.require_declared()
    assert all(column.table().keys() == {"type"} for column in source.columns.values())
    assert source.roles() == ("outcome", "hospital", "patient_id")
    summary = fedpriv.run("data/mine.toml", overrides={"rounds": 5}).summary
    assert summary["utility"]["accuracy"] > 0.75
    assert (summary["privacy"][0]["unit"], summary["data"]["preprocessing"]) == (
        "person",
        "estimated",
    )
    assert not any("bounds" in warning for warning in summary["warnings"])
    assert command("data", "inspect", "data/visits.csv", "--out", "data/mine.toml").status == 2


def test_the_draft_keeps_awkward_text_as_text(command):
    names = ["<script>", "=1+1", "../x", 'a"]\\ [b', "\x1b[31m[red]"]
    path = saved([[*names, "y"], *([*names[n:], *names[:n], n] for n in (1, 2, 1, 2))])
    printed = command(
        "data", "inspect", path, "--set", "data.header=1", "--set", "data.encoding=utf-8"
    ).out
    columns = tomllib.loads(printed.partition("An experiment:")[2])["data"]["columns"]
    assert list(columns) == [*names, "y"]
    assert columns["../x"] == {"type": "category"}
    assert "\x1b" not in printed


def test_ratings_and_arrays_get_experiments_of_their_own(command):
    saved(
        "".join(f"{u}::{i:03}::{1 + u * i % 5}::9\n" for u in range(9) for i in range(9)), "r.dat"
    )
    np.savez("rows.npz", x=np.eye(200), y=np.arange(200) % 2)
    for path, name in (("r.dat", "ratings"), ("rows.npz", "arrays")):
        assert command("data", "inspect", path, "--out", f"{name}.toml").status == 0
        assert load_experiment(f"{name}.toml").data.name == name


@pytest.mark.parametrize("path", ["absent.csv", "empty.csv", "x" * 5000, "."], ids=range(4))
def test_a_path_without_a_table_is_one_error(command, path):
    Path("empty.csv").touch()
    printed = command("data", "inspect", path, "--json")
    assert (printed.status, printed.out, printed.err.count("\n")) == (2, "", 1)


def drafted(command, path, *assignments):
    """Returns what is printed, on one line, and the draft's `[data]`."""
    flags = [word for assignment in assignments for word in ("--set", assignment)]
    report, _, draft = command("data", "inspect", path, *flags).out.partition("An experiment:")
    return " ".join(report.split()), tomllib.loads(draft).get("data")


def test_the_guesses_of_the_label_the_task_and_the_ids_are_listed(command):
    report, _ = drafted(command, saved(visits(240)))
    assert 'The label is "outcome" (data.label).' in report
    assert '"hospital" is a client' in report and '"patient_id" is a person' in report
    assert "The task is classification, with 2 classes." in report
    assert "To decide" not in report
    report, _ = drafted(command, "visits.csv", "data.label=weight")
    assert "The label is" not in report and "The task is regression" in report


@pytest.mark.parametrize(
    "last",
    [{"year": 2024}, {"result": "ok"}, {"unit": ["kg", "KG"] * 30}, {"site": [1, 2] * 30}],
)
def test_a_constant_column_or_a_site_is_never_the_label(command, last):
    frame = visits()[["age", "weight", "outcome"]].rename(columns={"outcome": "state"})
    assert drafted(command, saved(frame.assign(**last)))[1]["label"] == "state"


def test_without_a_possible_label_the_columns_are_listed_and_nothing_is_written(command):
    path = saved("a,b\n1,2\n1,2\n1,2\n")
    report, draft = drafted(command, path)
    assert "no column that could be the label" in report and draft is None
    assert command("data", "inspect", path, "--out", "mine.toml").status == 2
    assert not Path("mine.toml").exists()


def test_classes_that_are_numbered_from_1_to_26_are_classes(command):
    labels = np.arange(104) % 26 + 1
    np.savez("letters.npz", x=np.eye(26)[labels - 1], y=labels)
    report, data = drafted(command, "letters.npz")
    assert data["columns"]["label"] == {"type": "category"}
    assert 'For regression, inspect again with data.columns.label.type = "number"' in report
    data = drafted(command, "letters.npz", "data.columns.label.type=number")[1]
    assert data["columns"]["label"] == {"type": "number"}


def test_other_whole_numbers_are_called_a_regression_and_the_named_fix_works(command):
    path = saved([["size", "no. of rings"], *([n / 7, n % 26 + 1] for n in range(10_400))])
    report, _ = drafted(command, path)
    fix = 'data.columns."no. of rings".type = "category"'
    assert "The task is regression" in report and fix in report
    report, data = drafted(command, path, fix)
    assert data["columns"]["no. of rings"] == {"type": "category"} and "To decide" not in report


def test_a_draft_that_does_not_run_says_why_and_the_named_fix_works(command):
    path = saved(visits(240).assign(hospital=["7", "007"] * 120))
    report, _ = drafted(command, path)
    assert "does not run yet" in report and "data.columns.hospital.exact = true" in report
    report, data = drafted(command, path, "data.columns.hospital.exact=true")
    assert "To decide" not in report and data["columns"]["hospital"] == {"exact": True}


def test_classes_that_are_each_too_rare_to_be_found_are_told_of_before_the_run(command):
    path = saved([["size", "letter"], *([n / 7, chr(65 + n % 26)] for n in range(520))])
    report, _ = drafted(command, path)
    assert "does not run yet" in report and "data.columns.letter.categories" in report


def test_a_table_too_small_to_find_its_classes_is_told_to_list_them(command):
    report, _ = drafted(command, path := saved(visits(30)))
    assert "does not run yet" in report and "data.columns.outcome.categories" in report
    report, _ = drafted(command, path, 'data.columns.outcome.categories=["healthy", "sick"]')
    assert "To decide" not in report


def test_a_missing_code_that_is_given_goes_into_the_draft(command):
    path = saved(visits(240).astype({"age": object}).fillna("refused"))
    assert "data.columns.age.missing" in drafted(command, path)[0]
    report, data = drafted(command, path, 'data.columns.age.missing=["refused"]')
    assert data["columns"]["age"] == {"type": "number", "missing": ["refused"]}
    assert "To decide" not in report


def test_a_column_that_one_site_lacks_is_left_out_of_the_draft(command):
    saved(visits(240)[:120], "sites/a.csv")
    saved(visits(240)[120:].drop(columns="ward"), "sites/b.csv")
    report, data = drafted(command, "sites")
    assert data["columns"]["ward"] == {"type": "ignore"}
    assert "not in all files" in report and "To decide" not in report


def test_of_a_folder_like_movielens_only_the_ratings_are_read(command):
    rows = ([user, item, 1 + user * item % 5] for user in range(9) for item in range(9))
    saved([["userId", "movieId", "rating"], *rows], "films/ratings.csv")
    saved("movieId,title\n1,One\n2,Two\n", "films/movies.csv")
    report, data = drafted(command, "films")
    assert "81 rows" in report and 'the rating "rating" that the user "userId"' in report
    assert data == {"name": "ratings", "path": "films"} and "To decide" not in report
