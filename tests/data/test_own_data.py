"""A user's own rows as a federation: clients, persons, test rows, and what is declared."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from visits import COLUMNS, experiment_for, loaded, population_of, saved, source_of, visits

import fedpriv
from fedpriv import InputError
from fedpriv.data.tables.columns import Column
from fedpriv.data.tables.source import TableSource
from fedpriv.experiment.schema import load_experiment
from support import weights_of

ROLES = {"label": "outcome", "client_column": "hospital"}


def one_file_a_site(folder="sites"):
    for name, own in visits().groupby("hospital"):
        saved(own.drop(columns="hospital"), f"{folder}/{name}.csv")
    return folder


def test_a_csv_with_text_labels_a_blank_and_a_byte_order_mark_runs_and_is_fitted(command):
    saved(visits(200).to_csv(index=False).encode("utf-8-sig"), "study/visits.csv")
    saved(tomli_w.dumps(experiment_for(path="visits.csv", **ROLES)), "study/mine.toml")
    assert command("run", "study/mine.toml", "--out", "run").status == 0
    run = fedpriv.load("run")
    scores, data = run.summary["utility"], run.summary["data"]
    assert min(scores["accuracy"], scores["balanced_accuracy"], scores["auc"]) > 0.85
    assert data["client_names"] == ["East", "North", "South"]
    assert (data["class_names"], data["preprocessing"]) == (["healthy", "sick"], "fitted")
    np.testing.assert_array_equal(weights_of(fedpriv.run("run/experiment.toml")), weights_of(run))


def test_a_dataframe_gives_the_same_run_as_its_file():
    noise = {"noise_multiplier": 1.0, "randomness": "seeded"}
    private = {"privacy": {"mode": "local", "unit": "record", **noise}}
    file = fedpriv.run(experiment_for(path=saved(visits()), **ROLES) | private)
    frame = fedpriv.run(experiment_for(frame=visits(), **ROLES) | private, out="run")
    np.testing.assert_array_equal(weights_of(frame), weights_of(file))
    assert frame.summary["utility"] == file.summary["utility"]
    with pytest.raises(InputError, match=r"data\.frame .* stands for data in memory"):
        fedpriv.run("run/experiment.toml")
    again = fedpriv.run("run/experiment.toml", overrides={"data.frame": visits()})
    np.testing.assert_array_equal(weights_of(again), weights_of(file))


def test_regression_is_scored_in_the_labels_own_unit():
    frame = visits(200).assign(cost=lambda rows: 5000.5 + 30 * rows.weight)
    run = fedpriv.run(
        experiment_for(frame=frame[:150], test_frame=frame[150:], label="cost", clients=2)
        | {"training": {"learning_rate": 0.1, "epochs": 5}}
    )
    errors = run.predict(frame[150:]).prediction - frame.cost[150:].to_numpy()
    assert run.summary["utility"]["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-3)
    assert run.summary["utility"]["rmse"] < 0.1 * frame.cost.std()


@pytest.mark.parametrize(
    ("values", "column", "task"),
    [
        ([0, 1, 2], {}, "classification"),
        ([0, 1, 2], {"type": "number"}, "regression"),
        ([0.5, 1, 2], {}, "regression"),
        (range(30), {}, "regression"),
        (range(30), {"type": "category"}, "classification"),
    ],
)
def test_the_labels_type_decides_the_task(values, column, task):
    frame = visits().assign(y=np.resize(values, 60))
    assert source_of(frame=frame, label="y", columns={"y": column}).task == task


def test_nothing_is_fitted_on_test_rows():
    def preprocessing(test):
        return population_of(frame=visits(), test_frame=test, **ROLES).data.preprocessing

    other = visits().assign(weight=1e4, ward="Unheard of")
    assert preprocessing(other) == preprocessing(visits())


def test_declared_rows_are_encoded_alike_whatever_the_other_rows_hold():
    source = source_of(columns=COLUMNS, clients=3, **ROLES)
    source.require_declared()
    whole = source.read_part(Path(saved(visits())))
    few = source.read_part(Path(saved(visits()[10:12].iloc[:, ::-1], "few.csv")), test=True)
    np.testing.assert_array_equal(few.inputs, whole.inputs[10:12])
    assert (whole.train_count, few.train_count, few.classes) == (60, 0, 2)
    assert source.read_part(None).inputs.shape == (0, *whole.input_shape)
    simulated = loaded(visits(), columns=COLUMNS)
    assert simulated.preprocessing == whole.preprocessing
    assert not any("guarantee" in warning for warning in simulated.warnings)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({}, r"data\.columns\.outcome .* `fedpriv data inspect PATH`"),
        ({"outcome": COLUMNS["outcome"]}, "declares no input"),
        (COLUMNS | {"age": {"type": "number"}}, r"data\.columns\.age gives neither"),
    ],
)
def test_an_encoding_that_is_not_fully_declared_serves_no_single_site(columns, message):
    with pytest.raises(InputError, match=message):
        source_of(columns=columns, **ROLES).read_part(Path(saved(visits())))


def test_a_declaration_maps_labels_marks_codes_clips_and_leaves_out():
    columns = {
        "grade": {"mapping": {"0": "well", "1": "ill", "2": "ill"}},
        "level": {"bounds": [100, 300], "missing": [0]},
        "region": {"categories": ["NA", "EU"]},
        "secret": {"type": "ignore"},
    }
    rows = "level,region,secret,grade\n0.0,NA,a,0\n150,eu,b,2.0\n900,?,c,1\n"
    data = source_of(label="grade", columns=columns).read_part(Path(saved(rows)))
    assert data.inputs.tolist() == [[0, 1, 1, 0], [-0.5, 0, 0, 1], [1, 0, 0, 0]]
    assert (data.labels.tolist(), data.class_names) == ([0, 1, 1], ("well", "ill"))
    assert any("outside their column's bounds" in warning for warning in data.warnings)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"columns": {"wieght": {"type": "ignore"}}}, 'Did you mean "weight"'),
        ({"columns": {"age": {"bound": [0, 1]}}}, r"Did you mean data\.columns\.age\.bounds"),
        ({"columns": {"age": {"bounds": [5, 5]}}}, r"data\.columns\.age\.bounds"),
        ({"columns": {"age": {"bounds": [0, 1], "categories": [1]}}}, "mixes types"),
        ({"columns": {"ward": {"categories": ["a", "A"]}}}, "holds a value twice"),
        ({"columns": {"ward": {"categories": ["Cardiology"]}}}, r'row \d+, column "ward"'),
        ({"columns": {"outcome": {"type": "ignore"}}}, "cannot have the type"),
        ({"label": None}, r"data\.label is missing"),
        ({"label": "hospital"}, "are one column"),
        ({"task": "regression"}, 'type = "number" for regression'),
        ({"clients": 5}, "3 clients of its own, not 5"),
        ({"partition": "dirichlet"}, "come with their own clients"),
        ({"test_path": "visits.csv", "test_share": 0.1}, r"data\.test_path"),
        ({"holdout": 1.5}, "a share below 1"),
        ({"holdout": {"clients": [3]}}, "ids from 0 to 2"),
    ],
)
def test_a_setting_that_does_not_fit_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        loaded(visits(), **changes)


VALUES = st.recursive(
    st.booleans()
    | st.integers(-2, 70)
    | st.floats()
    | st.sampled_from(
        ["", "age", "ward", "number", "date", "category", "ignore", "2024-01-01", ","]
    ),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["age", "rows", "clients", "sick"]), inner, max_size=2)
    ),
    max_leaves=4,
)


@pytest.mark.slow
@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.dictionaries(st.sampled_from(sorted(TableSource.model_fields)), VALUES, max_size=1),
    st.sampled_from(["age", "day", "ward", "outcome", "hospital"]),
    st.dictionaries(st.sampled_from(sorted(Column.model_fields)), VALUES, max_size=1),
)
def test_any_data_table_is_refused_or_can_be_written_and_read_again(changes, name, column):
    table = {"path": saved(visits(20)), "columns": {name: column}, **ROLES} | changes
    try:
        first = population_of(**table)
        digest = first.data.sha256
    except InputError as error:
        assert str(error).endswith((".", "?"))
    else:
        written = tomllib.loads(tomli_w.dumps(json.loads(json.dumps(first.source.table()))))
        assert population_of(**written).data.sha256 == digest


def test_each_file_is_a_client_and_gives_the_rows_that_a_column_would():
    saved("not a table", f"{one_file_a_site()}/README.txt")
    saved(visits().sort_values("hospital", kind="stable"))
    by_column = population_of(path="visits.csv", **ROLES).data
    listed = [f"sites/{name}.csv" for name in by_column.client_names]
    for path in ("sites", "sites/*.csv", listed):
        data = population_of(path=path, label="outcome").data
        assert (data.sha256, data.client_names) == (by_column.sha256, by_column.client_names)
    assert population_of(path="sites", label="outcome", partition="iid", clients=7).clients == 7


def test_a_site_whose_columns_differ_is_named():
    saved(visits().drop(columns=["hospital", "ward"]), f"{one_file_a_site()}/West.csv")
    with pytest.raises(InputError, match=r'West\.csv has no column "ward".*"ignore"'):
        _ = population_of(path="sites", label="outcome").data


def test_a_test_file_among_the_sites_files_is_not_trained_on():
    test = saved(visits(10), f"{one_file_a_site()}/unseen.csv")
    population = population_of(path="sites", test_path=test, label="outcome")
    assert (population.clients, population.data.train_count) == (3, 60)
    tests = population.personal_tests
    assert set(tests.rows) <= set(range(60, 70))
    assert set(tests.owners) == {0, 1, 2}


def test_rows_are_skipped_alike_in_a_file_and_in_a_dataframe():
    by_frame = population_of(frame=visits(), skip_rows=[8], **ROLES).data
    assert (
        by_frame.sha256 == loaded(visits(), skip_rows=[9]).sha256 == loaded(visits().drop(7)).sha256
    )


def test_rows_without_a_label_are_left_out_with_a_note():
    frame = visits()
    frame.loc[[4, 9], "outcome"] = None
    data = loaded(frame)
    assert len(data.labels) == 58
    assert any('row 6, column "outcome"' in warning for warning in data.warnings)


def test_a_clients_test_rows_are_its_share_and_do_not_depend_on_later_clients():
    def tested(frame):
        data = loaded(frame.sort_values("hospital", kind="stable"), columns=COLUMNS)
        return [data.inputs[data.test_rows][data.owners[data.test_rows] == c] for c in (0, 1)]

    all_three, two = tested(visits()), tested(visits().query("hospital != 'South'"))
    assert [len(rows) for rows in all_three] == [4, 4]
    np.testing.assert_array_equal(all_three, two)


@pytest.mark.parametrize(
    "clients", [ROLES, {"label": "outcome", "clients": 4, "partition": "dirichlet"}]
)
def test_a_persons_rows_stay_on_one_side_and_with_one_client(clients):
    population = population_of(
        frame=visits(), person_column="patient_id", holdout={"rows": 0.3}, **clients
    )
    persons, training, held = population.data.persons, population.partition, population.held_out
    groups = [population.data.test_rows, held.rows, *map(training.rows_of, range(len(training)))]
    assert len(held.rows) and len(population.data.test_rows)
    assert sum(len(set(persons[rows])) for rows in groups) == 30


def test_where_each_client_is_one_person_each_has_test_rows():
    data = loaded(visits(), person_column="hospital")
    assert set(data.owners[data.test_rows]) == {0, 1, 2}


def test_held_out_rows_are_never_trained_on_and_clients_keep_their_ids(tiny):
    everything = load_experiment(tiny).population
    holdout = {"data.holdout": {"rows": 0.25, "clients": [3]}}
    population = load_experiment(tiny, holdout).population
    data, training, held = population.data, population.partition, population.held_out
    assert training.sizes.tolist() == [45, 45, 45, 0, 45]
    assert held.sizes.tolist() == [15, 15, 15, 60, 15]
    assert training.rows.max() < data.train_count <= data.test_rows.max() < held.rows.min()
    np.testing.assert_array_equal(data.inputs[data.test_rows], everything.data.inputs[300:])
    for client in range(5):
        own = np.concatenate([training.rows_of(client), held.rows_of(client)])
        before = everything.data.inputs[everything.partition.rows_of(client)]
        assert {row.tobytes() for row in data.inputs[own]} == {row.tobytes() for row in before}
    assert len(load_experiment(tiny, {"data.holdout": 0.2}).population.held_out_clients) == 1


def test_arrays_from_python_and_from_files_agree():
    generator = np.random.default_rng(0)
    inputs, clients = generator.normal(size=(90, 4)), np.arange(90) // 30
    labels = np.where(inputs[:, 0] > 0, "up", "down")
    np.savez("all.npz", X=inputs, y=labels, client_ids=clients)
    Path("sites").mkdir()
    for site in range(3):
        np.savez(
            f"sites/{site}.npz", inputs=inputs[clients == site], labels=labels[clients == site]
        )
    run = fedpriv.run(experiment_for(inputs=inputs, labels=labels, client_ids=clients))
    assert run.summary["utility"]["accuracy"] > 0.8
    in_memory = population_of(inputs=inputs, labels=labels, client_ids=clients).data
    for path in ("all.npz", "sites"):
        assert population_of(path=path).data.sha256 == in_memory.sha256
    assert np.mean(run.predict(inputs).prediction == labels) > 0.9
    declared = source_of(
        name="arrays", shape=[4], columns={"label": {"categories": ["up", "down"]}}
    )
    np.testing.assert_array_equal(declared.read_part(Path("all.npz")).labels, labels == "down")


class Announces:
    def __reduce__(self):
        return Path("unpickled").touch, ()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"inputs": np.array([Announces()] * 2), "labels": [0, 1]}, "never unpickled"),
        ({"inputs": [[0.0], [np.nan]], "labels": [0, 1]}, "row 2: an input is NaN"),
        ({"inputs": [[0.0], [1.0]], "labels": np.eye(2)}, "one label for each row"),
        ({"inputs": np.zeros((2,) * 7), "labels": [0, 1]}, "at most 6 axes"),
        ({"inputs": [[0.0], [1.0]]}, 'no column "label"'),
        ({"things": [1]}, 'no inputs among "things"'),
    ],
)
def test_unusable_arrays_are_refused(arrays, message):
    np.savez("rows.npz", **arrays)
    with pytest.raises(InputError, match=message):
        _ = population_of(path="rows.npz").data
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(
    ("column", "value"),
    [("age", 21), ("outcome", "healthy"), ("hospital", "North"), ("patient_id", 9)],
)
def test_a_run_does_not_resume_on_a_table_with_one_changed_cell(column, value):
    frame, roles = visits(), ROLES | {"person_column": "patient_id", "columns": COLUMNS}
    experiment = experiment_for(path=saved(frame), **roles) | {"rounds": 1}
    fedpriv.run(experiment, out="run")
    frame.loc[0, column] = value
    saved(frame)
    with pytest.raises(InputError, match="data"):
        fedpriv.run(experiment, out="run", resume=True)


@pytest.mark.parametrize(("cell", "helps"), [("NA", True), ("?", True), ("", False)])
def test_exact_is_asked_for_only_where_it_makes_a_cell_a_name(cell, helps):
    frame, exact = visits().replace({"East": cell}), {"hospital": {"exact": True}}
    with pytest.raises(InputError, match="names no client") as refusal:
        loaded(frame)
    assert ("exact = true" in str(refusal.value)) == helps
    if helps:
        assert cell in loaded(frame, columns=exact).client_names
    else:
        with pytest.raises(InputError, match=r"take the row out\.$"):
            loaded(frame, columns=exact)


@pytest.mark.parametrize(("categories", "helps"), [(["a", "A"], True), (["a", "a"], False)])
def test_exact_is_asked_for_only_where_it_keeps_categories_apart(categories, helps):
    with pytest.raises(InputError, match="holds a value twice") as refusal:
        source_of(path="a.csv", label="y", columns={"y": {"categories": categories}})
    assert ("exact = true" in str(refusal.value)) == helps
