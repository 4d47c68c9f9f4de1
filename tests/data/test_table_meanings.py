"""A cell means one thing however it was saved, in training and in `predict`."""

import math
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from visits import saved, source_of, text_of

from fedpriv import InputError
from fedpriv.data.new_rows import read_new_rows
from fedpriv.data.preprocessing import Preprocessing
from fedpriv.data.splits import Splitter
from fedpriv.data.tables.cells import category_key
from fedpriv.data.tables.dates import date_readings, numbered_dates
from fedpriv.randomness import Randomness
from fedpriv.runs.migrations import SplitByPosition

VALUES = np.random.default_rng(0).integers(1, 60, 40).tolist()
CLAIM = Splitter(has_claim=True)


def rows_with(cells):
    return [["x", "y"], *([cell, "ab"[n % 2]] for n, cell in enumerate(cells))]


def workbook(rows, formats, name="book.xlsx"):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for number, cell in enumerate(book.active["A"][1:]):
        cell.number_format = formats[number % len(formats)]
    book.save(name)
    return name


def trained(path, splitter=None, x=None, **settings):
    source = source_of(path=path, label="y", columns={"x": x or {}}, **settings)
    return (source.split_by(splitter) if splitter else source).load(Randomness(0))


def read_by(data, content):
    """Returns the values that `predict` would take the column x to hold."""
    steps = Preprocessing.restored(data.preprocessing)
    source = (
        content if isinstance(content, Path | pd.DataFrame) else Path(saved(content, "new.csv"))
    )
    inputs = read_new_rows(source, steps, {}).inputs
    return pytest.approx(
        inputs[:, 0] * steps.columns[0].scale + steps.columns[0].centre,
        rel=1e-6,
        abs=1e-6 * steps.columns[0].scale,
    )


def percent_files():
    book = workbook(rows_with(v / 100 for v in VALUES), ["0%"])
    return [book, saved(rows_with(f"{v}%" for v in VALUES))]


def test_a_percentage_is_one_number_in_a_workbook_in_text_and_in_a_dataframe():
    plain = trained(saved(rows_with(v / 100 for v in VALUES), "plain.csv"))
    new = Path(workbook([["x"], [0.05], [0.12]], ["0.0%"], "new.xlsx"))
    for data in (plain, *map(trained, percent_files())):
        assert data.sha256 == plain.sha256
        for rows in ("x\n5%\n12 %\n", new, pd.DataFrame({"x": [0.05, 0.12]})):
            assert read_by(data, rows) == [0.05, 0.12]
    assert category_key("12%") == category_key(0.12)


def test_percent_signs_are_refused_where_whole_percentages_are_meant():
    for path in percent_files():
        with pytest.raises(InputError, match=r'row \d+, column "x".*12% is 0.12.*reach 100'):
            trained(path, x={"bounds": [0, 100]})
        assert read_by(trained(path, x={"bounds": [0, 100], "unit": "%"}), "x\n900%\n") == [9]
        with pytest.raises(InputError, match=r'row 2, column "x": "40" has no percent sign'):
            read_by(trained(path), "x\n40\n")
    with pytest.raises(InputError, match=r'row 2, column "x": "12%" is a fraction'):
        read_by(trained(saved(rows_with(VALUES))), "x\n12%\n")
    with pytest.raises(InputError, match=r'row 3, column "x": "40" has no percent sign'):
        trained(saved(rows_with(["5%", "40", *["12%"] * 20])))


def test_a_run_of_the_first_release_still_takes_12_percent_for_12():
    old = trained(percent_files()[1], SplitByPosition())
    assert old.sha256 == trained(saved(rows_with(VALUES)), SplitByPosition()).sha256
    assert old.preprocessing.keys() == {"format", "fitted", "label", "columns", "reading"}
    assert read_by(old, "x\n5%\n$12\n") == [5, 12]


GERMAN = text_of(rows_with(f"{v}.100,50" for v in VALUES), "\t")
ENGLISH = text_of(rows_with(f"{v},100.50" for v in VALUES), "\t")


@pytest.mark.parametrize(
    ("training", "new", "values"),
    [
        (GERMAN, "x\tz\n5.500\t1\n4,900\t1\n", [5500, 4.9]),
        (GERMAN, "x\n5.500\n", [5500]),
        (GERMAN, "x;z\n5.500;1\n", [5500]),
        (GERMAN, "x\tz\n5.500\t1\n4900.5\t1\n", [5.5, 4900.5]),
        (ENGLISH, "x\tz\n5,500\t1\n", [5500]),
        (GERMAN, "x,z\n5.500,1\n", None),
        (ENGLISH, "x;z\n5,500;1\n", None),
    ],
    ids=range(7),
)
def test_the_decimal_mark_carries_over_unless_the_new_file_speaks_against_it(training, new, values):
    data = trained(saved(training))
    if values:
        assert read_by(data, new) == values
    else:
        with pytest.raises(InputError, match=r"two ways.*data\.decimal"):
            read_by(data, new)


@pytest.mark.parametrize(("form", "day"), [("%d/%m/%Y", "2024-04-03"), ("%m/%d/%Y", "2024-03-04")])
def test_the_date_order_carries_over_to_new_rows_and_to_test_rows(form, day):
    days = pd.date_range("2024-01-01", periods=40, freq="7D").strftime(form)
    path = saved(rows_with(days))
    assert read_by(trained(path), "x\n03/04/2024\n") == [(pd.Timestamp(day).timestamp() / 86_400)]
    tests = [saved(rows_with([d, d]), f"{n}.csv") for n, d in enumerate(("03/04/2024", day))]
    assert len({trained(path, test_path=test).sha256 for test in tests}) == 1


def test_under_a_claim_nothing_that_the_rows_show_is_stored():
    declared = {"x": {"bounds": [0, 70_000]}}
    signed = trained(saved(GERMAN.replace(",50", ",50 €")), CLAIM, **declared)
    plain = trained(saved(rows_with(VALUES)), CLAIM, **declared)
    assert signed.preprocessing == plain.preprocessing
    with pytest.raises(InputError, match=r"two ways.*data\.decimal"):
        read_by(signed, "x\n5.500\n")


@pytest.mark.parametrize(
    ("first", "second"), [("${}", "¥{}"), ("{} EUR", "{} USD"), ("£{}", "{}%"), ("A${}", "US${}")]
)
def test_two_currencies_in_a_column_are_refused_with_both_places(first, second):
    path = saved(rows_with((second if n == 5 else first).format(v) for n, v in enumerate(VALUES)))
    with pytest.raises(InputError, match=r'row 7, column "x" has the unit.*row 2, column "x"'):
        trained(path)


def test_a_currency_is_one_as_a_sign_a_code_and_a_workbooks_format():
    plain = trained(saved(rows_with(VALUES), "plain.csv"))
    text = saved(rows_with(("€{}", "{} EUR", "{}")[n % 3].format(v) for n, v in enumerate(VALUES)))
    for path in (text, workbook(rows_with(VALUES), ["#,##0 [$€-407]", '"€"0', "[$-409]0"])):
        data = trained(path)
        assert data.sha256 == plain.sha256
        assert read_by(data, "x\n7 €\n8\n") == [7, 8]
        with pytest.raises(InputError, match=r'row 2, column "x" has the unit "\$".*has "€"'):
            read_by(data, "x\n$7\n")
    with pytest.raises(InputError, match=r'row 3, column "x" has the unit "£".*row 2'):
        trained(workbook(rows_with(VALUES), ['"$"0', "[$£-809]0"]))


def site_with(unit, name, values):
    header, *body = rows_with(values)
    return saved([header, *([[unit, ""]] if unit else []), *body], f"sites/{name}.csv")


@pytest.mark.parametrize("other", ["[KG]", None, "lb"])
def test_sites_must_agree_on_their_rows_of_units(other):
    site_with("kg", "north", VALUES[:20]), site_with(other, "south", VALUES[20:])
    if other == "lb":
        with pytest.raises(InputError, match=r'south.csv, row 2, column "x".*north.csv, row 2'):
            trained("sites")
    else:
        assert len(trained("sites").labels) == 40


def test_a_site_on_its_own_checks_the_declared_unit():
    columns = {"x": {"bounds": [0, 60], "unit": "kg"}, "y": {"categories": ["a", "b"]}}
    source = source_of(label="y", columns=columns)
    assert source.read_part(Path(site_with("kg", "north", VALUES))).train_count == 40
    with pytest.raises(InputError, match=r'row 2, column "x" has the unit "lb".*x\.unit'):
        source.read_part(Path(site_with("lb", "south", VALUES)))


@pytest.mark.parametrize(
    ("others", "codes", "is_told"),
    [
        (VALUES, [999], True),
        (VALUES, [998, 999], True),
        (VALUES, [-9.9], True),
        ([30 * v + 600 for v in VALUES], [-200] * 30, True),
        ([v + 80 for v in VALUES], [0] * 5, True),
        (VALUES, [-1], False),
        (VALUES, [437], False),
        ([16 * v for v in VALUES], [999], False),
        ([0, 1] * 20, [], False),
    ],
)
def test_a_likely_code_for_missing_values_is_pointed_out(others, codes, is_told):
    path = saved(rows_with([*others, *codes]))
    told = [line for line in trained(path).warnings if "code for a missing value" in line]
    assert [line.count('row 42, column "x"') for line in told] == [1] * is_told
    listed = trained(path, x={"missing": codes}).warnings
    assert not any("code for a missing value" in line for line in listed)


@pytest.mark.parametrize(
    ("text", "day_first", "month_first"),
    [
        ("2024-01-02", "2024-01-02", "2024-01-02"),
        ("2024/1/2", "2024-01-02", "2024-01-02"),
        ("1/2/24", "2024-02-01", "2024-01-02"),
        ("13-01-69", "1969-01-13", None),
        ("1. 2. 2024", "2024-02-01", "2024-02-01"),
        ("Sept. 3rd, 2024 12:30 am", "2024-09-03T00:30", "2024-09-03T00:30"),
        ("1st August 2024", "2024-08-01", "2024-08-01"),
        ("3-Oct-24 24:00", "2024-10-04", "2024-10-04"),
        ("2024-01-02T03:04:05.5+01", "2024-01-02T02:04:05.5", "2024-01-02T02:04:05.5"),
        ("2024-01-02 03:04 UTC", "2024-01-02T03:04", "2024-01-02T03:04"),
        ("9999-12-31", "9999-12-31", "9999-12-31"),
        *((text, None, None) for text in ("2024-02-30", "1.2.3", "2024-01-02 25:00", "today")),
    ],
)
def test_a_dates_two_readings(text, day_first, month_first):
    since = np.array([day_first, month_first], "datetime64[ms]") - np.datetime64("1970-01-01")
    np.testing.assert_allclose(date_readings([text])[0], since / np.timedelta64(1, "D"), rtol=1e-12)


def test_numbers_that_stand_for_dates():
    found = numbered_dates(np.array([45292.5, 20240101, 2024, 20241301]))
    np.testing.assert_equal(found, [19723.5, 19723, math.nan, math.nan])
