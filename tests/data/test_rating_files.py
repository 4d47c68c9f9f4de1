"""Files of ratings, as they are published and as people save them again."""

from pathlib import Path

import numpy as np
import pytest
from visits import population_of, saved

import fedpriv
from fedpriv import InputError
from fedpriv.data.files import require_shape
from fedpriv.data.ratings import rating_rows
from fedpriv.data.tables.reading import Reading
from fedpriv.experiment.schema import load_experiment

CLEAN = "userId,movieId,rating,timestamp\n2,31,2.5,9\n10,7,4,9\n2,7,5,9\n10,100,0.5,9\n"
EXPECTED = [[0, 0, 1, 1], [0, 1, 0, 2], [5, 2.5, 4, 0.5]]
BARE = CLEAN.partition("\n")[2]


def read(tmp_path, content, encoding=None):
    path = tmp_path / "ratings.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    found = rating_rows([path], Reading(encoding=encoding))
    order = found.sorted_rows()
    return found.users[order], found.items[order], found.ratings[order], found.warnings


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        BARE,
        BARE.replace(",", "\t"),
        BARE.replace(",", "::"),
        BARE.replace(",", " "),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", " , ").replace("\n", "\r\n\r\n"),
        CLEAN.replace("\n2,", "\n002,", 1).replace(",7,4", ",7.0,4"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"My ratings,,,\n,,,\n{CLEAN},,,\n",
        "Rating,Item ID,USER_ID\n2.5,31,2\n4,7,10\n5,7,2\n.5,100,10",
        'user,item,rating\nann,"b, c",2.5\nbo,a,4\nann,a,5\nbo,d,"0,5"\n',
        CLEAN.replace("2.5,9", "2.5,a\0b"),
    ],
    ids=range(14),
)
def test_a_file_gives_the_clean_files_ratings(tmp_path, content):
    assert [column.tolist() for column in read(tmp_path, content)[:3]] == EXPECTED


def test_the_user_is_told_of_a_title(tmp_path):
    (title,) = read(tmp_path, f"My ratings,,,\n{CLEAN}")[3]
    assert "from row 3" in title


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "2,31,1,9\n", "rows 2 and 6: one user rates one item twice"),
        (CLEAN + "3,31,,9\n", "row 6: the rating is missing"),
        (CLEAN + "3,31\n", "row 6: the rating is missing"),
        (CLEAN + "3,31,good,9\n", 'row 6: the rating "good" is not a number'),
        (CLEAN + "3,31,nan,9\n", "row 6: the rating is missing"),
        (CLEAN + "#N/A,31,1,9\n", "row 6: the user is missing"),
        (CLEAN + "3,1.234,1,9\n", 'row 6, column "movieId": the id "1.234" can be read in two'),
        (CLEAN + "3,31,2,5,9\n", "row 6: it has more columns"),
        (CLEAN.replace("movieId", "thing"), "0 columns that could be the item"),
        (CLEAN.replace("timestamp", "score"), "2 columns that could be the rating"),
        ("user,item,rating\n", "a header and no ratings"),
        ("", "ratings.csv"),
        (bytes(range(256)), "ratings.csv"),
    ],
    ids=range(13),
)
def test_a_damaged_or_ambiguous_file_is_refused_with_its_row(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("mark", "decimal", "ids"),
    [
        *((mark, None, ["1", "1000", "1234"]) for mark in ", \u202f'"),
        (".", ",", ["1", "1000", "1234"]),
        (".", ".", ["1", "1.234"]),
    ],
)
def test_ids_may_have_marks_between_their_thousands(mark, decimal, ids):
    path = saved(f"user;item;rating\n1;1;3\n2;1{mark}000;4\n3;1{mark}234;5\n")
    reading = Reading(decimal=decimal, encoding="utf-8")
    assert rating_rows([Path(path)], reading).item_ids == ids


def test_a_run_that_was_admitted_keeps_its_ids_as_they_are_written():
    path = Path(saved("user;item;rating\n1;1.234;3\nNULL;2,345;4\n"))
    found = rating_rows([path], Reading(), is_admitted=True)
    assert (found.user_ids, found.item_ids) == (["1", "NULL"], ["1.234", "2,345"])


def test_among_names_null_is_a_user(tmp_path):
    assert read(tmp_path, "user,item,rating\nann,1,2\nnull,1,3\n")[0].tolist() == [0, 1]


def test_the_names_of_a_runs_columns_and_any_code_for_a_gap_hold_in_predict():
    rows = [[1 + user * item % 5, user, 10 + item] for user in range(6) for item in range(6)]
    data = {"name": "ratings", "path": saved(rows), "names": ["rating", "user", "item"]}
    plain = {"privacy": {"mode": "none"}, "strategy": {"name": "secemb", "layout": "ideal"}}
    run = fedpriv.run({"rounds": 1, "data": data} | plain)
    blank, coded = (run.predict(saved([*rows[1:], [gap, 0, 10]], "new.csv")) for gap in ("", "NaN"))
    assert blank.equals(coded) and blank.prediction.notna().all()
    assert blank[["user", "item"]].iloc[-1].tolist() == ["0", "10"]


def test_the_limits_admit_movielens_25m():
    require_shape("ratings.csv", rows=25_000_095, columns=4)
    with pytest.raises(InputError, match="the limit"):
        require_shape("ratings.csv", rows=10 * 25_000_095, columns=4)


def test_a_wrong_encoding_names_its_setting(tmp_path):
    with pytest.raises(InputError, match=r"data\.encoding"):
        read(tmp_path, CLEAN.encode("utf-16"), "utf-8")


def test_each_user_of_a_file_is_a_client(tmp_path):
    generator = np.random.default_rng(0)
    lines = [f"{u}::{i}::{generator.integers(1, 6)}::0" for u in range(6) for i in range(u * 5 + 1)]
    (tmp_path / "ratings.dat").write_text("\n".join(lines))
    experiment = {
        "rounds": 1,
        "data": {"name": "ratings", "path": str(tmp_path), "min_ratings": 6},
        "privacy": {"mode": "none"},
        "strategy": {"name": "secemb"},
    }
    data = fedpriv.run(experiment, out="run").summary["data"]
    assert (data["clients"], data["input_shape"], data["synthetic"]) == (5, [26], False)
    assert data["train_rows"] + data["test_rows"] == len(lines) - 1
    (tmp_path / "ratings.dat").unlink()
    assert fedpriv.load("run").model.table.shape == (26, 64)
    with pytest.raises(InputError, match="holds no"):
        load_experiment(experiment)


def test_test_ratings_may_come_from_a_file_of_their_own(tmp_path):
    (tmp_path / "u1.base").write_text(CLEAN)
    (tmp_path / "u1.test").write_text("10\t31\t3\n2\t5\t1\n")
    data = population_of(name="ratings", path="u1.base", test_path="u1.test").data
    assert (data.train_count, data.input_shape) == (4, (4,))
    assert [values[4:].tolist() for values in (data.owners, data.inputs, data.labels)] == [
        [0, 1],
        [0, 2],
        [1, 3],
    ]
