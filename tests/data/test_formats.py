"""JSON Lines, LEAF's JSON, ARFF and LIBSVM, and the kinds of file that are not read."""

import gzip
import io
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy.io import arff
from visits import experiment_for, loaded, population_of, saved, visits

import fedpriv
from fedpriv import InputError
from fedpriv.data import files
from fedpriv.data.tables.reading import Reading

VISITS = visits().astype({"day": str})
RECORDS = json.loads(VISITS.to_json(orient="records"))
LINES = "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in RECORDS)
ARFF = """% Visits, one a row
@RELATION\t'the visits'

@attribute patient_id integer
@attribute hospital string
@attribute 'day' date "yyyy-MM-dd"
@ATTRIBUTE\tage\tNUMERIC % in years
@attribute weight integer
@attribute ward{Cardiology, 'Général care', "Surgery, minor"}
@attribute outcome {healthy,sick}
@data
""" + "".join(
    ", ".join("?" if value is None else repr(value) for value in row.values()) + "\n"
    for row in RECORDS
)
SMALL = (
    "@relation r\n@attribute u real\n@attribute v {1,2}\n@attribute class {yes,no,maybe}\n@data\n"
)
LIBSVM = "+1 1:0.5 3:-2\n-1 2:1.25\n+1\n"


def leaf(**changes):
    users = {
        "f1": {"x": [[0.5, 1], [0.25, 2]], "y": [1, 0]},
        "f0": {"x": [[0.75, 3]], "y": [1]},
    }
    return json.dumps({"users": ["f1", "f0"], "num_samples": [2, 1], "user_data": users} | changes)


def frame_of(content, name, **reading):
    return Reading(**reading).read_table(Path(saved(content, name))).frame


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("visits.jsonl", LINES),
        ("visits.json", LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("visits.txt", LINES.encode("utf-16")),
        ("visits.ndjson.gz", gzip.compress(LINES.encode())),
        ("visits.jsonl", LINES.replace('"age": null, ', "")),
        ("visits.json", json.dumps(RECORDS, indent=2, sort_keys=True)),
        ("visits.arff", ARFF),
        ("visits.txt", ARFF.replace("\n", "\r\n").encode("utf-16")),
        ("visits.arff", ARFF.replace("'\n", "' % checked\n\n% next\n")),
    ],
    ids=range(9),
)
def test_a_format_gives_the_rows_of_the_csv_file(name, content):
    assert loaded(content, name).sha256 == loaded(visits()).sha256


def test_json_keeps_long_ids_and_spreads_what_is_nested():
    rows = [
        {"id": 2**60 + 1, "at": {"town": "A", "place": [1, 2]}, "tags": ["a"]},
        {"at": None, "tags": ["a", "b"]},
    ]
    table = Reading().read_table(Path(saved(json.dumps(rows), "rows.json")))
    first = {"id": 2**60 + 1, "at_town": "A", "at_place_1": 1, "at_place_2": 2}
    assert table.frame.loc[1].to_dict() == first
    assert table.frame.loc[2].isna().all()
    assert '"tags" was left out' in table.notes[0]


def test_leaf_gives_each_user_a_client_in_training_and_in_testing():
    saved(leaf(num_samples=["2", "1"]), "train/all_data_0.json")
    saved(
        leaf(users=["f1"], num_samples=[1], user_data={"f1": {"x": [[0, 0]], "y": [0]}}), "t.json"
    )
    columns = {"x_1": {"bounds": [-1, 1]}, "x_2": {"bounds": [-4, 4]}}
    data = population_of(
        path="train", test_path="t.json", label="y", client_column="user_id", columns=columns
    ).data
    assert data.inputs.tolist() == [[0.5, 0.25], [0.25, 0.5], [0.75, 0.75], [0, 0]]
    assert [data.client_names[owner] for owner in data.owners] == ["f1", "f1", "f0", "f1"]
    assert data.labels.tolist() == [1, 0, 1, 0]


def test_a_json_file_beside_tables_is_no_site():
    saved(visits(), "sites/a.csv")
    saved('{"source": "ours"}', "sites/about.json")
    data = population_of(path="sites", label="outcome", client_column="hospital").data
    assert data.sha256 == loaded(visits()).sha256


def test_arff_agrees_with_scipy_on_what_scipy_reads():
    text = SMALL + "1.5,2,yes\n?,1,no\n-3e-2,1,maybe\n"
    theirs, ours = arff.loadarff(io.StringIO(text))[0], frame_of(text, "small.arff")
    np.testing.assert_array_equal(ours.u.astype(float), theirs["u"])
    assert ours["class"].tolist() == theirs["class"].astype(str).tolist()


def test_a_sparse_arff_row_has_zeros_and_first_categories():
    frame = frame_of(SMALL + "{0 1.5, 2 'no'}\n{}\n{1 2}\n", "sparse.arff")
    assert frame.to_numpy().tolist() == [[1.5, "1", "no"], [0, "1", "yes"], [0, "2", "yes"]]


def test_nominal_attributes_are_categories_in_their_declared_order():
    path = saved(SMALL + "1,2,no\n2,2,yes\n", "small.arff")
    data = population_of(path=path, test_path=path, label="class", clients=1).data
    assert data.class_names == ("yes", "no", "maybe")
    assert data.inputs[:2].tolist() == [[-1, 0, 1], [1, 0, 1]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a1a", LIBSVM),
        ("rows.txt", f"# Three rows\n\n{LIBSVM}".replace("\n", " \r\n").encode("utf-8-sig")),
        ("rows.svm", LIBSVM.replace(" ", "\t").replace("\n", " # a remark\n")),
        ("rows.t.gz", gzip.compress(LIBSVM.encode())),
        ("rows", f"# Three rows\n{LIBSVM}".replace("\n", "\r")),
    ],
    ids=range(5),
)
def test_libsvm_is_known_by_its_look_and_its_gaps_are_zeros(name, content):
    assert frame_of(content, name).to_dict("list") == {
        "label": [1, -1, 1],
        "x_1": [0.5, 0, 0],
        "x_2": [0, 1.25, 0],
        "x_3": [-2, 0, 0],
    }


def test_a_libsvm_row_with_the_index_0_shifts_no_other():
    plain, more = frame_of(LIBSVM, "a"), frame_of(LIBSVM + "1 0:7\n", "b")
    assert more.drop(index=4, columns="x_0").equals(plain)


def test_a_stated_separator_makes_a_file_delimited_text():
    assert frame_of("1 12:30\n2 13:45\n", "times.txt", separator=" ").shape == (2, 2)


def files_in_each_format():
    rows = [(n / 10, n % 3, int(n >= 20)) for n in range(40)]
    own = {"x": [row[:2] for row in rows], "y": [row[2] for row in rows]}
    header = "@relation r\n@attribute u real\n@attribute v real\n@attribute class {0,1}\n@data\n"
    return {
        "rows.jsonl": "".join(json.dumps({"x": [u, v], "label": y}) + "\n" for u, v, y in rows),
        "leaf.json": leaf(users=["a"], num_samples=[40], user_data={"a": own}),
        "rows.arff": header + "".join(f"{u},{v},{y}\n" for u, v, y in rows),
        "rows.libsvm": "".join(f"{y} 1:{u} 2:{v}\n" for u, v, y in rows),
    }


@pytest.mark.parametrize("name", files_in_each_format())
def test_each_format_is_inspected_trained_on_and_predicted(name, command):
    saved(files_in_each_format()[name], name)
    label = {"leaf.json": "y", "rows.arff": "class"}.get(name, "label")
    classes = "--set", f"data.columns.{label}.categories=[0, 1]"
    assert "To decide" not in command("data", "inspect", name, *classes, "--out", "draft.toml").out
    plain = {"privacy": None, "privacy.mode": "none", "training.learning_rate": 1, "rounds": 10}
    predicted = fedpriv.run("draft.toml", overrides=plain).predict(name).prediction
    assert predicted[:15].tolist() + predicted[25:].tolist() == ["0"] * 15 + ["1"] * 15


def test_libsvm_files_of_different_widths_go_together():
    saved("".join(f"{n % 2} 1:{n % 2} 3:{n}\n" for n in range(20)), "train")
    saved("1 1:1\n0 1:0\n", "narrow")
    run = fedpriv.run(experiment_for(path="train", test_path="narrow", label="label", clients=2))
    assert run.summary["utility"]["accuracy"] == 1
    assert run.predict("narrow").equals(run.predict(saved("1 1:1 3:0 9:5\n0 2:0\n", "wide")))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"a": 1}\n7\n{"a": 3}\n'),
        ("a.arff", SMALL + "1,1,no\nx\n3,1,no\n"),
        ("a", LIBSVM),
    ],
)
def test_a_row_can_be_skipped(name, content):
    assert frame_of(content, name, skip_rows=[2]).index.tolist() == [1, 3]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"a": 1}\n{"a": 2,}\n', "not valid JSON.* line 2 "),
        ("a.jsonl", '{"a": 1}\n{"a": 2', "not valid JSON.* line 2 "),
        ("a.jsonl", '{"a": 1, "a": 2}\n', 'the key "a" twice'),
        ("a.jsonl", '{"a": 1}\n[2]\n', "row 2: this is not an object"),
        ("a.json", VISITS.to_json(), 'orient="records"'),
        ("a.json", VISITS.to_json(orient="split"), 'orient="records"'),
        ("a.json", json.dumps({"count": 60, "rows": RECORDS}), 'orient="records"'),
        ("a.json", "[]", "is empty"),
        ("a.json", "[" * 10**5, "not valid JSON"),
        ("a.json", leaf(num_samples=[2, 5]), 'user "f0" 5 rows, and user_data gives 1'),
        ("a.json", leaf(users=["f1"], num_samples=[2]), 'user "f0" no rows'),
        ("a.json", leaf().replace("[1, 0]", "[1]"), "gives 1 and 2"),
        ("a.json", leaf().replace("0.25, ", ""), 'user "f1" has an x of 1 values'),
        ("a.json", leaf(user_data=[]), "not in the layout of LEAF"),
        ("a.arff", SMALL + "1,2,yes\n1,2\n", "line 7: .* each of the 3 attributes"),
        ("a.arff", SMALL + "1,2,yes,{5}\n", "line 6: .* weight"),
        ("a.arff", SMALL + "{7 1}\n", "line 6"),
        ("a.arff", SMALL + "1,3,yes\n", 'line 6: "3" is not among the values'),
        ("a.arff", SMALL.replace("real", "relational"), "line 2: .* neither"),
        ("a.arff", SMALL, "no row under @data"),
        ("a", LIBSVM + "1 3:1 2:1\n", "line 4: this is no LIBSVM row"),
        ("a", "1,2 1:5\n", "line 1: .* one label"),
        ("a", "1 1:1 2000000000:1\n", "the limit is 10,000"),
    ],
    ids=range(23),
)
def test_a_damaged_file_is_refused_in_its_formats_words(name, content, message):
    with pytest.raises(InputError, match=message):
        frame_of(content, name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *((f"a{suffix}", "a,b\n1,2\n") for suffix in (".xls", ".SAV", ".xml.gz", ".csv.bz2")),
        ("a.csv", "<!DOCTYPE html>\n<html><body>Not found, sorry</body></html>\n"),
        ("a", '<?xml version="1.0"?>\n<rows/>\n'.encode("utf-16")),
        ("a.bin", b"\x89HDF\r\n\x1a\n" + bytes(range(256))),
    ],
    ids=range(7),
)
def test_another_kind_of_file_is_named_as_not_read(name, content):
    with pytest.raises(InputError, match="kind that is not read"):
        frame_of(content, name)


@pytest.mark.parametrize("name", files_in_each_format())
def test_each_format_keeps_the_limit_on_cells(name, monkeypatch):
    monkeypatch.setattr(files, "MOST_CELLS", 79)
    with pytest.raises(InputError, match="more than 79 cells"):
        frame_of(files_in_each_format()[name], name)


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from([("a.json", leaf()), ("a.arff", SMALL + "1,2,no\n{0 1}\n"), ("a.svm", LIBSVM)]),
    st.integers(0, 200),
    st.integers(0, 9),
    st.text("{}[]\"':,% \n1-e?@#", max_size=3),
)
def test_any_slip_is_read_or_refused_clearly(file, start, length, inserted):
    name, text = file
    start %= len(text)
    try:
        frame = frame_of(text[:start] + inserted + text[start + length :], name)
    except InputError as error:
        assert name in str(error)
    else:
        assert len(frame)
