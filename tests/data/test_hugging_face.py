"""Hugging Face data sets, whose features say what each column is."""

import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from visits import experiment_for, loaded, population_of, saved, source_of, visits

import fedpriv
from fedpriv import InputError
from fedpriv.randomness import Randomness
from fedpriv.runs.migrations import SplitByPosition

pytestmark = pytest.mark.slow


@pytest.fixture
def datasets():
    return pytest.importorskip("datasets")


@pytest.fixture
def stored(datasets):
    """Saves splits, given as columns, with the features that are named. Others are inferred."""

    def save(features, **splits):
        found = datasets.DatasetDict({n: datasets.Dataset.from_dict(c) for n, c in splits.items()})
        found.cast(datasets.Features({**found["train"].features, **features})).save_to_disk("saved")
        return {"name": "huggingface", "path": "saved"}

    return save


def picture(colour):
    return Image.new("RGB", (4, 4), colour)


def test_a_hugging_face_table_gives_the_rows_of_its_file(datasets):
    datasets.Dataset.from_pandas(visits()).class_encode_column("outcome").save_to_disk("saved")
    saved(visits(), "plain/train.csv")
    for path in ("saved", "plain"):
        table = {
            "name": "huggingface",
            "path": path,
            "label": "outcome",
            "client_column": "hospital",
        }
        assert population_of(**table).data.sha256 == loaded(visits()).sha256
    with pytest.raises(InputError, match=r'Set data\.test_split to "train"'):
        _ = population_of(**table, test_split="dev").data


def test_hugging_face_images_come_with_their_writers_and_their_test_split(datasets):
    rows = {"image": [picture("red"), picture("blue")], "label": [1, 0], "writer": ["b", "a"]}
    split = datasets.Dataset.from_dict(rows)
    datasets.DatasetDict(train=split, test=split).save_to_disk("saved")
    population = population_of(name="huggingface", path="saved", client_column="writer")
    data = population.data
    assert population_of(name="huggingface", **population.source.table()).data.sha256 == data.sha256
    assert (data.train_count, data.owners.tolist()) == (2, [1, 0, 1, 0])
    assert data.inputs[:2, :, 0, 0].tolist() == [[1, 0, 0], [0, 0, 1]]


def test_without_its_package_hugging_face_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match=r"\[huggingface\]"):
        _ = population_of(name="huggingface", path=".").data


@pytest.mark.parametrize("names", [["sick", "none", "ill"], ["a", "A", "b"], ["30", "4", "100"]])
def test_classes_have_the_declared_names_and_order_even_without_a_row(datasets, stored, names):
    rows = {"size": [1.5, 2.5, 3.5, 4.5], "label": [1, 0, -1, 1]}
    source = stored({"label": datasets.ClassLabel(names=names)}, train=rows, test=rows)
    data = population_of(**source, clients=1).data
    assert data.class_names == tuple(names)
    assert data.labels[data.test_rows].tolist() == [1, 0, 1]


@pytest.mark.parametrize(("more", "tested"), [({}, 2), ({"validation": 3}, 3)])
def test_a_test_split_with_hidden_labels_is_not_scored(datasets, stored, more, tested):
    def rows(labels):
        return {"size": np.random.default_rng(len(labels)).random(len(labels)), "label": labels}

    splits = {"train": rows([0, 1] * 5), "test": rows([-1] * 7)}
    splits |= {name: rows([1] * count) for name, count in more.items()}
    source = stored({"label": datasets.ClassLabel(names=["no", "yes"])}, **splits)
    data = population_of(**source, clients=1).data
    assert (data.classes, len(data.labels) - data.train_count) == (2, tested)
    assert any("are hidden" in warning for warning in data.warnings)


@pytest.mark.parametrize(
    ("shape", "kind"), [((6,), "float32"), ((2, 3), "float32"), ((2, 3), "uint8")]
)
def test_an_array_reaches_the_model_in_its_shape(datasets, stored, shape, kind):
    values = np.arange(24).reshape(4, *shape)
    feature = (
        datasets.Array2D(shape, kind) if shape[1:] else datasets.Sequence(datasets.Value(kind))
    )
    rows = {"x": values.tolist(), "label": [0, 1, 0, 1]}
    source = stored({"x": feature}, train=rows, test={"x": rows["x"][:1], "label": [1]})
    data = population_of(**source, clients=1, skip_rows=[2]).data
    expected = values[:, None] / 255 if kind == "uint8" else values
    np.testing.assert_allclose(data.inputs, expected[[0, 2, 3, 0]], rtol=1e-6)


def test_a_sequence_beside_other_inputs_gives_columns_that_predict_finds(datasets, stored):
    rows = {"x": [[n, -n] for n in range(20)], "size": [0.5, 1.5] * 10, "label": [0, 1] * 10}
    run = fedpriv.run(experiment_for(**stored({}, train=rows), clients=2), out="run")
    assert run.summary["data"]["input_shape"] == [3]
    datasets.Dataset.from_dict(rows).to_parquet("new.parquet")
    assert run.predict("new.parquet").prediction.tolist() == ["0", "1"] * 10


def test_two_arrays_give_columns_unless_one_is_ignored(datasets, stored):
    rows = {"a": [[[1, 2], [3, n]] for n in range(9)], "b": [[0.5]] * 9, "label": [0, 1, 1] * 3}
    source = stored({"a": datasets.Array2D((2, 2), "int32")}, train=rows) | {"clients": 1}
    names = [column["name"] for column in population_of(**source).data.preprocessing["columns"]]
    assert names == ["a_1_1", "a_1_2", "a_2_1", "a_2_2", "b_1"]
    assert population_of(**source, columns={"b": {"type": "ignore"}}).data.input_shape == (2, 2)


def test_a_stored_run_keeps_the_inputs_and_the_order_of_classes_that_it_had(datasets, stored):
    rows = {"x": [[n, -n] for n in range(20)], "size": [0.5, 1.5] * 10, "label": [0, 1] * 10}
    source = source_of(**stored({"label": datasets.ClassLabel(names=["z", "a"])}, train=rows))
    data = source.split_by(SplitByPosition()).load(Randomness(0))
    assert (data.class_names, data.input_shape) == (("a", "z"), (1,))


def test_inspect_takes_the_split_that_its_message_asks_for(datasets, command):
    rows = datasets.Dataset.from_dict({"size": [0.5, 1.5] * 2000, "label": [0, 1] * 2000})
    datasets.DatasetDict(fit=rows).save_to_disk("saved")
    assert 'Set data.split to "fit"' in command("data", "inspect", "saved").err
    printed = command("data", "inspect", "saved", "--set", "data.split=fit").out
    assert 'split = "fit"' in printed and "To decide" not in printed


def test_sequences_of_different_lengths_are_refused_with_the_row(stored):
    source = stored({}, train={"x": [[1.0, 2.0], [3.0, 4.0], [5.0]], "label": [0, 1, 0]})
    with pytest.raises(InputError, match=r'row 3: the column "x" has another shape'):
        _ = population_of(**source).data


def test_a_row_that_is_skipped_takes_its_image_along(stored):
    rows = {"image": list(map(picture, ("red", "lime", "blue"))), "label": [0, 1, 1]}
    data = population_of(**stored({}, train=rows, test=rows), clients=1, skip_rows=[1]).data
    assert data.inputs[: data.train_count, :, 0, 0].tolist() == [[0, 1, 0], [0, 0, 1]]


@pytest.mark.parametrize("inputs", [[[0.5, n] for n in range(12)], [picture("red")] * 12])
def test_inspect_drafts_an_experiment_without_the_files_classes(datasets, stored, command, inputs):
    classes = datasets.ClassLabel(names=["z", "y", "x"])
    stored({"label": classes}, train={"x": inputs * 20, "label": [0, 1] * 120})
    assert "To decide" not in command("data", "inspect", "saved", "--out", "mine.toml").out
    columns = tomllib.loads(Path("mine.toml").read_text())["data"]["columns"]
    assert columns == {"label": {"type": "category"}}


def test_features_must_suit_the_kind_of_row(stored):
    table = stored({}, train={"age": [20.5, 31.0, 47.5] * 4, "label": [0, 1] * 6})
    assert population_of(**table, clients=2, features="piecewise").data.input_shape == (10,)
    with pytest.raises(InputError, match='"gradients" is for images'):
        _ = population_of(**table, features="gradients").data
    images = stored({}, train={"image": [picture("red"), picture("blue")] * 6, "label": [0, 1] * 6})
    found = population_of(**images, clients=2, size=8, features="gradients").data
    assert found.input_shape == (3 * 9 * 2 * 2,)
    with pytest.raises(InputError, match='"piecewise" is for the columns'):
        _ = population_of(**images, features="piecewise").data
