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


def test_the_suggested_experiment_is_fully_declared_and_learns_in_private(command):
    saved(visits(1200), "data/visits.csv")
    assert command("data", "inspect", "data/visits.csv", "--out", "data/mine.toml").status == 0
    source = load_experiment("data/mine.toml").data.plugin
    source.require_declared()
    assert source.roles() == ("outcome", "hospital", "patient_id")
    summary = fedpriv.run("data/mine.toml", overrides={"rounds": 5}).summary
    assert summary["utility"]["accuracy"] > 0.75
    assert (summary["privacy"][0]["unit"], summary["data"]["preprocessing"]) == (
        "person",
        "declared",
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
    assert set(columns["../x"]["categories"]) == set(names[3:])
    assert "\x1b" not in printed


def test_ratings_and_arrays_get_experiments_of_their_own(command):
    saved(
        "".join(f"{u}::{i:03}::{1 + u * i % 5}::9\n" for u in range(9) for i in range(9)), "r.dat"
    )
    np.savez("rows.npz", x=np.eye(20), y=np.arange(20) % 2)
    for path, name in (("r.dat", "ratings"), ("rows.npz", "arrays")):
        assert command("data", "inspect", path, "--out", f"{name}.toml").status == 0
        assert load_experiment(f"{name}.toml").data.name == name


@pytest.mark.parametrize("path", ["absent.csv", "empty.csv", "x" * 5000, "."], ids=range(4))
def test_a_path_without_a_table_is_one_error(command, path):
    Path("empty.csv").touch()
    printed = command("data", "inspect", path, "--json")
    assert (printed.status, printed.out, printed.err.count("\n")) == (2, "", 1)
