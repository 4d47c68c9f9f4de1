"""A table gives one result however it was saved, or a message that names the cause."""

import csv
import datetime
import gzip
import math
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from visits import COLUMNS, loaded, population_of, rows_of, saved, text_of, visits

from fedpriv import InputError
from fedpriv.data import files
from fedpriv.data.inspection import Hints, inspect
from fedpriv.data.tables.cells import number_readings
from fedpriv.data.tables.columns import Column, numbers_in
from fedpriv.data.tables.dates import date_readings
from fedpriv.data.tables.reading import Reading

ROWS = rows_of(visits())
HEADER, BODY, CLEAN = ROWS[0], ROWS[1:], text_of(ROWS)
in_one_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def changed(name, change, only=None):
    """Returns the rows with a column's cells changed, or only that of the file's row `only`."""
    place, rows = HEADER.index(name), [list(row) for row in ROWS]
    for row in rows[1:] if only is None else [rows[only - 1]]:
        row[place] = change(row[place])
    return rows


def dated(form):
    return changed("day", lambda day: datetime.date.fromisoformat(day).strftime(form))


def with_commas(rows=ROWS):
    return [[cell.replace(".", ",") for cell in row] for row in rows]


FORMS = {
    "semicolons": text_of(ROWS, ";"),
    "tabs": text_of(ROWS, "\t"),
    "bars": text_of(ROWS, "|"),
    "decimal commas": text_of(with_commas(), ";"),
    "quoted decimal commas": with_commas(),
    "Excel's hint": "sep=;\n" + text_of(ROWS, ";"),
    "all quoted": text_of(ROWS, quoting=csv.QUOTE_ALL),
    "spaces after separators": text_of(ROWS, "\t", quoting=csv.QUOTE_ALL).replace("\t", ", "),
    "padded": [[f" {cell}\u00a0" for cell in row] for row in ROWS],
    "Windows": text_of(ROWS, lineterminator="\r\n").encode("cp1252"),
    "a NUL": CLEAN.replace("Cardiology", "Cardiology\0", 1).replace("\n", "\n\n", 1),
    "old Mac": text_of(ROWS, lineterminator="\r").rstrip(),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": text_of(ROWS, "\t").encode("utf-16"),
    "separate accents": unicodedata.normalize("NFD", CLEAN),
    "title": "Visits, 2024\n\nExported,2024-06-01\n" + CLEAN,
    "title in a sheet": [["Visits", *[""] * 6], [""] * 7, *ROWS],
    "group names": [["Who", "", "", "Measured", "", "", ""], *ROWS],
    "units": [HEADER, ["", "", "", "years", "kg", "", ""], *BODY],
    "totals": [*ROWS, ["Total", "", "", "3500", "4800.5", "", ""]],
    "footnote": CLEAN + "\nSource: made up\n",
    "header again": [*ROWS[:30], HEADER, *ROWS[30:]],
    "empty rows": CLEAN.replace("\n", "\n\n,,,,,,\n  \n"),
    "empty columns": [["", *row[:3], "", *row[3:], ""] for row in ROWS],
    "index": visits().to_csv(),
    "columns reversed": [row[::-1] for row in ROWS],
    "names in words": [[name.replace("_", " ").title() for name in HEADER], *BODY],
    "labels in capitals": changed("outcome", str.upper),
    "one label differs": changed("outcome", lambda label: f"{label.title()}.", only=5),
    "one client differs": changed("hospital", str.lower, only=2),
    "ids with zeros": changed("patient_id", lambda number: number.zfill(4)),
    "whole numbers with a point": changed("age", lambda age: age and f"{age}.0"),
    "exponents": changed("weight", lambda weight: f"{float(weight):e}"),
    **{f"missing as {code}": changed("age", lambda age, c=code: age or c) for code in ("?", "NA")},
    **{form: dated(form) for form in ("%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d %b %Y", "%B %d, %Y")},
}


@pytest.mark.parametrize("form", FORMS)
def test_a_form_gives_the_clean_files_rows(form):
    assert loaded(FORMS[form]).sha256 == loaded(CLEAN).sha256


def test_the_clean_file_gives_the_inputs_that_its_declaration_implies():
    data = population_of(path=saved(CLEAN), label="outcome", columns=COLUMNS).source.read_part(
        Path("visits.csv")
    )
    frame = visits()
    age = frame.age.astype(float)
    expected = [
        ((age - 60) / 40).fillna(0),
        age.isna(),
        frame.day.dt.day_of_year.sub(1) / 182.5 - 1,
        *(frame.ward == ward for ward in COLUMNS["ward"]["categories"]),
        (frame.weight - 80) / 40,
    ]
    np.testing.assert_allclose(data.inputs, np.array(expected, dtype=float).T, atol=1e-6)
    assert data.labels.tolist() == (frame.outcome == "sick").tolist()


@pytest.mark.parametrize("title", ["", "|1x3 Cross validator\n"])
def test_a_file_without_a_header_loses_no_row(title):
    assert loaded(title + text_of(BODY), names=HEADER).sha256 == loaded(CLEAN).sha256
    assert inspect(Path(saved(title + text_of(BODY))), Hints()).rows == len(BODY)


def test_a_column_that_is_empty_at_one_site_keeps_its_name():
    data = loaded(changed("age", lambda _: "")[1:], names=HEADER, columns=COLUMNS)
    assert data.inputs[:, 1].all()


def test_other_formats_give_the_same_rows():
    frame = visits()
    frame.to_parquet("visits.parquet")
    with pd.ExcelWriter("book.xlsx") as book:
        pd.DataFrame({"Notes": ["made up"]}).to_excel(book, sheet_name="About")
        frame.to_excel(book, sheet_name="Visits", index=False, startrow=2, startcol=1)
    Path("book.xlsx").rename("visits.XLSX")
    saved(gzip.compress(CLEAN.encode()), "visits.csv.gz")
    roles = {"label": "outcome", "client_column": "hospital"}
    sources = [{"path": f"visits.{kind}"} for kind in ("parquet", "XLSX", "csv.gz")]
    sources += [
        {"frame": frame},
        {"frame": frame.set_index("hospital").astype({"ward": "category"})},
    ]
    digests = {population_of(**source, **roles).data.sha256 for source in sources}
    assert digests == {loaded(CLEAN).sha256}


@pytest.mark.parametrize(
    ("text", "rows", "columns"),
    [
        ("name,b,c\nAnn,1,2\nBo,3,4\nCy,,\n", 3, ["name", "b", "c"]),
        ("a,b,c\n?,?,?\n1,2,3\n4,5,6\n", 3, ["a", "b", "c"]),
        ("id,2019,2020\n1,1.5,2\n2,3,4\n", 2, ["id", "2019", "2020"]),
        ("city,country\nParis,France\nRome,Italy\n", 2, ["city", "country"]),
        ("red,yes\nblue,no\nred,no\nblue,yes\n", 4, ["column_1", "column_2"]),
        ("name\nAnn Lee\nBo Chan\nCy Dee\n", 3, ["name"]),
        ("a  b\n 1  2.5\n10  3.5\n", 2, ["a", "b"]),
        ('0;0,5;"x\n,x"\n1;1,5;y\n', 2, ["column_1", "column_2", "column_3"]),
        ("1,a|b,0\n2,c|d,1\n", 2, ["column_1", "column_2", "column_3"]),
        ("1|0,5|a\n2|1,5|b\n", 2, ["column_1", "column_2", "column_3"]),
        ("Lee, Ann;833\nChan, Bo;694\n", 2, ["column_1", "column_2"]),
        ("street, city\n1 Main St, Paris\n2 High St, Rome\n", 2, ["street", "city"]),
        ("day\n1 Jan 2024\n2 Feb 2024\n", 2, ["day"]),
        ("id,tags\n1,a;b\n2,c;d\n", 2, ["id", "tags"]),
        ("".join(f"note {n}\n" for n in range(12)) + "a;b\n1;2\n3;4\n", 2, ["a", "b"]),
    ],
    ids=range(15),
)
def test_an_unusual_table_keeps_its_rows_and_names(text, rows, columns):
    table = Reading().read_table(Path(saved(text)))
    assert (len(table), [cells.name for cells in table.columns]) == (rows, columns)


def test_a_row_that_looks_like_totals_can_be_kept():
    path = Path(saved("loss,amount\nPartial,1\nNone,2\nTotal,3\n"))
    assert [len(Reading(skip_rows=rows).read_table(path)) for rows in (None, [])] == [2, 3]


def test_an_accent_far_into_a_file_is_read():
    saved("a,b\n" + "1,plain\n" * 40_000 + "2,café\n")
    assert Reading().read_table(Path("visits.csv")).columns[1].distinct == ["plain", "café"]


@pytest.mark.parametrize(
    ("form", "told"),
    [
        ("title", "What stands in row 1 was taken for a title"),
        ("units", "row 2 was left out as units"),
        ("totals", "row 62 was left out as totals"),
        ("footnote", "row 63 was left out as a footnote"),
        ("header again", "row 31 was left out as the header again"),
        ("index", '"column_1" was left out'),
        ("one label differs", "data.columns.outcome.exact"),
        ("%d/%m/%Y", 'data.date_order = "day-first"'),
        ("missing as ?", '1 cells in "age" are missing'),
    ],
)
def test_nothing_is_dropped_or_reinterpreted_in_silence(form, told):
    assert any(told in warning for warning in loaded(FORMS[form]).warnings)


EARLY_DAYS = changed("day", lambda day: f"{int(day[8:]) % 12 + 1:02}/{day[5:7]}/2024")
THOUSANDS = changed("weight", lambda weight: f"{round(float(weight) * 1000):,}")
TWO_IDS = changed("hospital", {"East": "7", "North": "007", "South": "8"}.get)


@pytest.mark.parametrize(
    ("content", "message", "decision"),
    [
        (EARLY_DAYS, 'row 2, column "day".*data.date_order', {"date_order": "day-first"}),
        (THOUSANDS, 'row 2, column "weight".*data.decimal', {"decimal": "."}),
        (
            text_of([[cell.replace(",", ".") for cell in row] for row in THOUSANDS], ";"),
            'row 2, column "weight".*data.decimal',
            {"decimal": ","},
        ),
        (
            TWO_IDS,
            'row 4, column "hospital".*data.columns.hospital.exact',
            {"columns": {"hospital": {"exact": True}}},
        ),
        (
            changed("age", lambda _: "about 50", only=9),
            'row 9, column "age": "about 50".*data.columns.age.missing',
            {"columns": {"age": {"missing": ["about 50"]}}},
        ),
        (changed("age", lambda _: "inf", only=9), 'row 9, column "age"', {"skip_rows": [9]}),
        (changed("day", lambda _: "2024-02-30", only=9), "row 9.*not a date", {"skip_rows": [9]}),
        (changed("hospital", lambda _: "", only=9), "row 9.*no client", {"skip_rows": [9]}),
        (CLEAN + "1,East,2024-01-01,50,70,5,Cardiology,sick\n", "row 62: it has more", None),
        (
            CLEAN.replace("\n", ",\n") + "1,East,2024-01-01,50,70,5,x,sick,\n",
            "row 62: it has",
            None,
        ),
        (CLEAN + "1,East,2024-01-01,50\n", "row 62: the weight is missing", {"skip_rows": [62]}),
        (CLEAN + '1,East,2024-01-01,50,70,x,"sick\n2,East\n', "row 62, column 7: a quote", None),
        (text_of(BODY), "no header: set data.names", {"names": HEADER}),
        (CLEAN.replace("outcome", "outcomes"), 'Did you mean "outcomes"', {"label": "outcomes"}),
        (bytes(range(256)) * 4, "data.encoding", None),
        (text_of([HEADER]), "a header and no rows", None),
        ("\n\n", "is empty", None),
    ],
    ids=range(17),
)
def test_what_is_ambiguous_or_damaged_is_refused_with_the_setting_that_decides(
    content, message, decision
):
    with pytest.raises(InputError, match=message):
        loaded(content)
    if decision:
        assert len(loaded(content, **decision).labels) >= len(BODY) - 1


def test_a_stated_encoding_counts_and_its_failure_names_the_setting():
    assert loaded(CLEAN.encode("cp850"), encoding="cp850", columns=COLUMNS).classes == 2
    with pytest.raises(InputError, match=r"Set data\.encoding"):
        loaded(CLEAN.encode("cp1252"), encoding="utf-8")


def test_two_like_sheets_need_a_choice():
    with pd.ExcelWriter("visits.xlsx") as book:
        visits().to_excel(book, sheet_name="2023", index=False)
        visits(40).to_excel(book, sheet_name="2024", index=False)
    with pytest.raises(InputError, match=r'data\.sheet to "2023" or "2024"'):
        _ = population_of(path="visits.xlsx", label="outcome").data
    assert len(population_of(path="visits.xlsx", label="outcome", sheet="2024").data.labels) == 40


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet", "a.csv.gz", "a.xls", "a.npz"])
def test_a_file_that_is_not_what_its_name_says_is_refused(name):
    with pytest.raises(InputError, match=name):
        _ = population_of(path=saved(CLEAN, name), **{} if "npz" in name else {"label": "a"}).data


@pytest.mark.parametrize(
    ("cell", "point", "comma"),
    [
        (".7", 0.7, math.nan),
        ("1,234.5", 1234.5, math.nan),
        ("1.234,5", math.nan, 1234.5),
        ("1\u00a0234,5", math.nan, 1234.5),
        ("12,34,567", 1234567, math.nan),
        ("0,123", math.nan, 0.123),
        ("\u22122", -2, -2),
        ("(2)", -2, -2),
        ("2-", -2, -2),
        ("$1,200", 1200, 1.2),
        ("\uff11\uff12", 12, 12),
        *((text, math.nan, math.nan) for text in ("1_000", "10²", "1e999", "1-2", "555 1234")),
    ],
)
def test_a_numbers_two_readings(cell, point, comma):
    np.testing.assert_equal(number_readings(cell), (point, comma))


@given(
    st.datetimes(datetime.datetime(1900, 1, 1), datetime.datetime(2100, 1, 1)), st.integers(-11, 11)
)
def test_a_time_reads_as_the_standard_library_counts_it(moment, hours):
    moment = moment.replace(
        microsecond=0, tzinfo=datetime.timezone(datetime.timedelta(hours=hours))
    )
    for text in (moment.isoformat(), moment.strftime("%d/%m/%Y %I:%M:%S %p %z")):
        assert date_readings([text])[0, 0] == pytest.approx(moment.timestamp() / 86_400, abs=1e-7)


def test_input_past_a_limit_is_refused(monkeypatch):
    with Path("huge.csv").open("wb") as file:
        file.truncate(files.LARGEST_FILE + 1)
    with pytest.raises(InputError, match="more than 1 GiB"):
        Reading().read_table(Path("huge.csv"))
    with pytest.raises(InputError, match="10,001 columns, and the limit is 10,000"):
        loaded([list(range(files.MOST_COLUMNS + 1))] * 2)
    many = [["code", "outcome"], *([f"c{n // 3}", "ab"[n % 2]] for n in range(33_000))]
    with pytest.raises(InputError, match=r"categories, and the limit is 10,000.*code\.type"):
        loaded(many, client_column=None)
    with pytest.raises(InputError, match="row 2: field larger"):
        loaded(f"a,outcome\n{'x' * 200_000},b\n")
    book = openpyxl.Workbook()
    book.active.cell(1, 16_384, "far")
    book.save("wide.xlsx")
    with pytest.raises(InputError, match="16,384 columns"):
        Reading().read_table(Path("wide.xlsx"))
    with zipfile.ZipFile("bomb.xlsx", "w") as archive:
        archive.writestr("sheet", "x")
        archive.filelist[0].file_size = 2 * files.LARGEST_FILE
    with pytest.raises(InputError, match="more than 1 GiB"):
        Reading().read_table(Path("bomb.xlsx"))
    for limit in ("MOST_CELLS", "MOST_NUMBERS"):
        with monkeypatch.context() as lowered:
            lowered.setattr(files, limit, 100)
            with pytest.raises(InputError, match=r"100\b.* limit|limit is 100"):
                loaded(CLEAN)


def test_a_cell_that_holds_a_list_is_left_out_with_a_note():
    visits().assign(codes=[[[1], [2]]] * 60).to_parquet("visits.parquet")
    data = population_of(path="visits.parquet", label="outcome", client_column="hospital").data
    assert data.sha256 == loaded(CLEAN).sha256
    assert any('"codes" was left out' in warning for warning in data.warnings)


WORDS = st.text("abcé ,;|\t\n\"'=<>/", max_size=8).map(lambda text: f"x{text}x")


@in_one_folder
@given(
    rows=st.lists(
        st.tuples(st.integers(-999, 999), st.integers(-(10**6), 10**6), WORDS),
        min_size=2,
        max_size=25,
    ),
    separator=st.sampled_from(",;\t|"),
    decimal=st.sampled_from(".,"),
    has_header=st.booleans(),
    title=st.sampled_from(["", "A title\n\n"]),
    line_end=st.sampled_from(["\n", "\r\n"]),
)
def test_what_is_written_is_read_back(rows, separator, decimal, has_header, title, line_end):
    cells = [[a, f"{b / 100:.2f}".replace(".", decimal), word] for a, b, word in rows]
    header = [["count", "amount", "word"]] if has_header else []
    text = title + text_of(header + cells, separator, lineterminator=line_end)
    table = Reading(encoding="utf-8").read_table(Path(saved(text)))
    assert (table.has_header, len(table.columns)) == (has_header, 3)
    counts, amounts, words = table.columns
    assert numbers_in(table, counts, Column(), "number").tolist() == [row[0] for row in rows]
    assert numbers_in(table, amounts, Column(), "number").tolist() == [row[1] / 100 for row in rows]
    assert [words.distinct[code] for code in words.codes] == [row[2] for row in rows]


CELLS = st.sampled_from(["", "1", "2", "0,5", "1e308", "a", "outcome", "?", '"', "1/2/24", "Total"])


@settings(in_one_folder, max_examples=150)
@given(
    st.binary(max_size=60)
    | st.lists(st.lists(CELLS, max_size=4).map(",".join), max_size=7).map("\n".join)
    | st.lists(st.lists(CELLS, min_size=2, max_size=2), max_size=7).map(
        lambda rows: [["a", "outcome"], *rows]
    )
)
def test_any_file_is_refused_or_gives_finite_inputs(content):
    try:
        data = loaded(content, client_column=None)
    except InputError as error:
        assert str(error).endswith(".")
    else:
        assert np.isfinite(data.inputs).all()
        assert 0 < data.train_count < len(data.labels)
