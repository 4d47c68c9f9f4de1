"""Texts as a data set: their files, their tokens, and what counts as one record."""

import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from texts import NO_NOISE, loaded, notes, texts_in, write

from fedpriv import InputError
from fedpriv.data.row_format import IGNORED
from fedpriv.data.tables.table import table_of_frame
from fedpriv.data.text.encoding import TextEncoding
from fedpriv.data.text.files import as_text
from fedpriv.data.text.source import Text
from fedpriv.data.text.tokenizers import Tokenizer
from fedpriv.experiment.schema import load_experiment

COLUMN = {"path": "notes.csv", "text_column": "note"}
RECORDS = {"mode": "local", "unit": "record", "epsilon": 8.0, "clip_norm": 1.0}
PLAY = "ANN:\nGood morrow.\nWhat news?\n\nBOB:\nNone:\nbut this.\n\n\nANN:\n\nBOB:\nFarewell.\n"


def part(path, **settings):
    return Text(**settings).read_part(Path(path))


@given(texts=st.lists(st.text(max_size=30), min_size=1, max_size=5), length=st.integers(2, 9))
def test_windows_predict_each_token_once_from_the_one_before(texts, length):
    table = table_of_frame(pd.DataFrame({"text": texts}, dtype=object), "texts")
    encoding = TextEncoding(column="text", length=length, tokenizer=Tokenizer())
    rows = encoding.for_the_next_token(table, windows=True)
    assert rows.inputs.shape == rows.labels.shape == (len(rows.texts), length)
    for place, text in enumerate(texts):
        tokens = [byte + 1 for byte in as_text(text.strip()).encode()]
        inputs, labels = (own[rows.texts == place].ravel() for own in rows[:2])
        assert len(labels) == length * (len(tokens) // length + 1)
        assert labels[labels != IGNORED].tolist() == ([*tokens, 0] if tokens else [])
        assert inputs[labels != IGNORED].tolist() == ([0, *tokens] if tokens else [])


def test_characters_that_are_not_declared_share_one_token():
    write({"a.txt": "abcé"})
    data = part("a.txt", characters="ba", length=6)
    assert data.labels.tolist() == [[3, 2, 1, 1, 0, IGNORED]]
    assert data.classes == 4
    assert "1 of the 1 texts in a.txt have characters that" in data.warnings[0]


def test_a_text_is_one_record_however_long_it_is():
    notes().to_csv("notes.csv", index=False)
    data = COLUMN | {"length": 8, "client_column": "site"}
    assert len(loaded(data).labels) == sum(len(text) // 8 + 1 for text in notes().note)
    by_record = loaded(data, **RECORDS)
    assert sorted(texts_in(by_record.labels)) == sorted(text[:8] for text in notes().note)
    assert "only their beginnings are used" in by_record.warnings[0]
    with pytest.raises(InputError, match="several records of one text"):
        loaded(data | {"long_texts": "windows"}, **RECORDS)


def test_the_windows_of_a_persons_texts_stay_together():
    notes().to_csv("notes.csv", index=False)
    data = COLUMN | {"length": 8, "client_column": "site", "person_column": "author"}
    found = loaded(data, **RECORDS | {"unit": "person"})
    assert len(found.labels) > 2 * len(notes()) and len(set(found.persons)) == 15
    assert not set(found.persons[found.train_rows]) & set(found.persons[found.test_rows])


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet", "jsonl"])
def test_a_table_of_texts_alone_loses_no_row(suffix):
    texts = ['He said "no", twice.', "Two\nlines; or | three", "Total", "12", "the end is near"]
    frame, path = pd.DataFrame({"note": texts}), f"notes.{suffix}"
    if suffix == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        getattr(frame, f"to_{suffix.replace('xlsx', 'excel')}")(path, index=False)
    assert texts_in(part(path, text_column="note").labels) == texts


def test_a_typed_column_of_texts_needs_no_quotes():
    write({"notes.csv": "\ufeffNote\r\nWell, yes\r\nNo,\xa0never; ever\r\nIf so, why\r\n"})
    texts = texts_in(part("notes.csv", text_column="note").labels)
    assert texts == ["Well, yes", "No, never; ever", "If so, why"]


@pytest.mark.parametrize(
    ("piece", "texts"),
    [
        ("line", ["ANN:", "Good morrow.", "What news?", "BOB:", "None:", "but this."]),
        ("paragraph", ["ANN:\nGood morrow.\nWhat news?", "BOB:\nNone:\nbut this.", "ANN:"]),
        ("speech", ["Good morrow.\nWhat news?", "None:\nbut this.", "", "Farewell."]),
        ("file", [PLAY.strip()]),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_divided_as_asked_however_it_was_saved(piece, texts, encoding):
    write({"play.txt": PLAY.replace("\n", " \r\n").encode(encoding)})
    assert texts_in(part("play.txt", one_text_per=piece).labels)[: len(texts)] == texts


def test_speakers_can_be_the_clients():
    write({"play.txt": f"{PLAY}\n" * 5})
    data = loaded({"path": "play.txt", "one_text_per": "speech", "client_column": "speaker"})
    assert data.client_names == ("ANN", "BOB")
    assert set(texts_in(data.labels[data.owners == 0])) == {"Good morrow.\nWhat news?", ""}


def test_folders_give_the_sides_the_clients_and_the_classes():
    write(
        {
            f"set/{'test' if row.Index < 6 else 'train'}/{row.site}/{row.mood}/{row.Index}.txt": (
                row.note
            )
            for row in notes().itertuples()
        }
        | {"set/README.md": "About", "set/train/0/scan.pdf": "x"}
    )
    data = loaded({"path": "set", "label": "folder", "length": 40})
    assert (data.train_count, len(data.test_rows)) == (54, 6)
    moods = np.array(data.class_names)[data.labels]
    found = zip(texts_in(data.inputs), moods, data.owners, strict=True)
    assert sorted(found) == sorted(notes()[["note", "mood", "site"]].itertuples(index=False))
    assert any("scan.pdf" in warning for warning in data.warnings)


def test_a_site_reads_its_own_file_as_the_simulation_does():
    notes().to_csv("notes.csv", index=False)
    settings = {"text_column": "note", "label": "mood", "length": 40}
    with pytest.raises(InputError, match=r"data\.columns\.mood"):
        part("notes.csv", **settings)
    settings["columns"] = {"mood": {"categories": ["sad", "glad"]}}
    data, none = part("notes.csv", **settings), Text(**settings).read_part(None)
    assert texts_in(data.inputs) == notes().note.tolist()
    assert data.labels.tolist() == (notes().mood == "glad").tolist()
    assert (none.row_format, none.preprocessing) == (data.row_format, data.preprocessing)


@pytest.mark.parametrize("more", [{}, {"label": "mood"}, {"characters": "abc"}])
def test_the_stored_settings_read_back(more):
    notes().to_csv("notes.csv", index=False)
    first = load_experiment({"rounds": 1, "data": COLUMN | more, "privacy": NO_NOISE})
    again = load_experiment(first.content())
    assert again.content() == first.content()
    assert again.population.data.sha256 == first.population.data.sha256


def test_a_hugging_face_set_gives_its_column_of_texts():
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_pandas(notes().assign(input_ids=[[1, 2]] * 60))
    datasets.DatasetDict(train=rows.skip(6), test=rows.take(6)).save_to_disk("set")
    data = {"name": "huggingface-text", "path": "set", "text_column": "note", "label": "mood"}
    found = loaded(data)
    assert texts_in(found.inputs[found.test_rows]) == notes().note[:6].tolist()
    assert found.class_names == ("glad", "sad")


@pytest.mark.parametrize(
    ("path", "columns", "expected"),
    [
        ("notes.csv", ["note", "mood", "site"], {"label": "mood", "client_column": "site"}),
        ("notes.csv", ["note"], {"text_column": "note", "label": None}),
        ("notes.csv", ["note", "author", "mood"], {"text_column": None}),
        ("set", ["note"], {"name": "text", "label": "folder"}),
    ],
)
def test_inspect_drafts_an_experiment_on_texts(command, path, columns, expected):
    rows = notes(200)
    rows[columns].to_csv("notes.csv", index=False)
    write({f"set/{row.mood}/{row.Index}.txt": row.note for row in rows.itertuples()})
    done = command("data", "inspect", path, "--out", "draft.toml")
    assert done.status == 0 and "To decide" not in done.out
    data = tomllib.loads(Path("draft.toml").read_text())["data"]
    assert {key: data.get(key) for key in expected} == expected
    assert (data.get("name") == "text") == ("author" not in columns)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"name": "text"}, "data.path is missing"),
        ({"name": "text", "path": "notes.csv"}, "is a table. Set data.text_column"),
        (COLUMN | {"text_column": "nte"}, 'no column "nte".*Did you mean "note"'),
        (COLUMN | {"label": "note"}, "is the column of texts"),
        (COLUMN | {"characters": "aba"}, "holds a character twice"),
        (COLUMN | {"characters": "ab", "tokenizer": "bytes"}, "Remove"),
        (COLUMN | {"features": "piecewise"}, "no effect on texts"),
        (COLUMN | {"label": "mood", "long_texts": "windows"}, "each text is one row"),
        ({"path": "title.txt", "one_text_per": "speech"}, "title.txt, line 1: a speech must"),
        ({"path": "blank.txt", "one_text_per": "line"}, "holds no text"),
        ({"path": "binary.txt", "one_text_per": "line"}, "binary|cannot be read as text"),
        ({"name": "text", "path": "mixed"}, "does not lie as the texts"),
        ({"path": "copies/*.txt", "one_text_per": "line"}, "hold the same rows"),
    ],
)
def test_bad_input_is_named(data, message):
    notes().to_csv("notes.csv", index=False)
    write({"title.txt": f"A Play\n\n{PLAY}", "blank.txt": " \n", "binary.txt": bytes(range(256))})
    write({"mixed/a.txt": "a", "mixed/b/c.txt": "c", "copies/a.txt": PLAY, "copies/b.txt": PLAY})
    with pytest.raises(InputError, match=message):
        loaded(data)
