"""Public data sets, from their raw files. They lie beside the checkout, or these tests skip."""

import tomllib
from pathlib import Path

import pytest
from visits import population_of, saved, source_of, text_of

import fedpriv
from fedpriv.data.files import anchor_paths
from fedpriv.data.inspection import Hints, inspect
from support import ROOT

FOLDER = ROOT.parent / "shared/data"
needs_files = pytest.mark.skipif(not FOLDER.is_dir(), reason=f"there is no {FOLDER}")


def experiment(name):
    content = tomllib.loads((ROOT / f"experiments/real/{name}.toml").read_text())
    anchor_paths(content["data"], FOLDER)
    return content


@pytest.mark.parametrize("name", ["heart-disease", "parkinsons", "adult"])
def test_the_experiments_on_tables_declare_their_encoding(name):
    source = source_of(**experiment(name)["data"])
    assert source.read_part(None).preprocessing["fitted"] is False


@needs_files
@pytest.mark.parametrize(
    ("file", "rows", "columns", "missing"),
    [
        ("heart-disease/processed.cleveland.data", 303, 14, 6),
        ("heart-disease/processed.hungarian.data", 294, 14, 782),
        ("heart-disease/processed.switzerland.data", 123, 14, 273),
        ("heart-disease/processed.va.data", 200, 14, 698),
        ("adult/adult.test", 16_281, 15, 2203),
        ("ml-latest-small/movies.csv", 9742, 3, 0),
        ("movietweetings-100k/movies.dat", 10_506, 3, None),
    ],
)
def test_a_published_file_has_its_published_counts(file, rows, columns, missing):
    found = inspect(FOLDER / file, Hints()).summary()
    assert (found["rows"], len(found["columns"])) == (rows, columns)
    assert missing in (None, found["missing"])


@needs_files
@pytest.mark.parametrize(
    ("name", "file", "separator"),
    [
        ("heart-disease", "heart-disease/processed.switzerland.data", ","),
        ("parkinsons", "parkinsons-telemonitoring/parkinsons_updrs.data", ","),
        ("adult", "adult/adult.data", ", "),
    ],
)
def test_a_published_file_gives_the_same_rows_when_it_is_saved_again(name, file, separator):
    lines = (FOLDER / file).read_text().splitlines()[:300]
    rows, source = [line.split(separator) for line in lines], source_of(**experiment(name)["data"])
    forms = [
        "\n".join(lines),
        text_of([[cell.replace(".", ",") for cell in row] for row in rows], ";"),
        "A title\n\n" + text_of(rows, "\t", lineterminator="\r\n\r\n"),
        text_of([["", *(f" {cell.upper()} " for cell in row), ""] for row in rows]).encode(
            "utf-16"
        ),
        text_of(rows).replace("?", ""),
    ]
    assert len({source.read_part(Path(saved(form))).sha256 for form in forms}) == 1


@needs_files
@pytest.mark.slow
def test_four_hospitals_learn_under_record_level_privacy():
    summary = fedpriv.run(experiment("heart-disease"), overrides={"rounds": 5}).summary
    assert (summary["data"]["clients"], summary["privacy"][1]["unit"]) == (4, "record")
    assert summary["privacy"][1]["epsilon"] <= 4
    assert summary["utility"]["auc"] > 0.8


@needs_files
@pytest.mark.slow
def test_the_other_sets_have_their_published_clients_and_labels():
    adult = population_of(**experiment("adult")["data"]).data
    assert (adult.train_count, adult.labels[: adult.train_count].sum()) == (32_561, 7841)
    people = population_of(**experiment("parkinsons")["data"])
    assert (people.clients, len(people.data.labels), people.data.classes) == (42, 5875, 1)
    for name, users, items in (
        ("ml-latest-small", 610, 9724),
        ("movietweetings-100k", 1154, 10_506),
    ):
        ratings = population_of(**experiment(name)["data"])
        assert (ratings.clients, ratings.data.input_shape) == (users, (items,))
