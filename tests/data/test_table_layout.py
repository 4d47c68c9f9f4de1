"""What is not data is not trained on, and what is data is never taken for anything else."""

import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from visits import loaded, population_of, rows_of, saved, source_of, text_of, visits

from fedpriv import InputError
from fedpriv.data.splits import Splitter
from fedpriv.data.tables.reading import Reading
from fedpriv.randomness import Randomness

FRAME = visits().sort_values("hospital", kind="stable")
HEADER, *BODY = rows_of(FRAME)
GROUPS = [BODY[:20], BODY[20:40], BODY[40:]]


def table_of(content, name="visits.csv", wanted=(), **settings):
    return Reading(**settings).read_table(Path(saved(content, name)), wanted=wanted)


def sum_of(rows, label="", place=1):
    total = ["", "", "", *(f"{sum(float(r[p] or 0) for r in rows):.1f}" for p in (3, 4)), "", ""]
    total[place] = label
    return total


def with_subtotals(label, place=1, groups=GROUPS):
    sums = (sum_of(group, label.format(group[0][1]), place) for group in groups)
    return [row for group, own in zip(groups, sums, strict=True) for row in (*group, own)]


def heading(text):
    return [text, *[""] * 6]


FORMS = {
    "a sum": [*BODY, sum_of(BODY)],
    "a sum on top": [sum_of(BODY), *BODY],
    "a sum with a footnote": [*BODY, sum_of(BODY), [], ["Source: made up"]],
    "a sum with another label": [*BODY, sum_of(BODY, "All hospitals")],
    "subtotals": with_subtotals(""),
    "subtotals and their sum": [*with_subtotals(""), sum_of(BODY)],
    "subtotals with their group": with_subtotals("{}"),
    "subtotals above their groups": with_subtotals("", groups=[g[::-1] for g in GROUPS[::-1]])[
        ::-1
    ],
    "a group of one": with_subtotals("", groups=[BODY[:1], BODY[1:30], BODY[30:]]),
    "labelled subtotals": [*with_subtotals("{} Total"), sum_of(BODY, "Grand Total")],
    "one label for all": [*with_subtotals("Total", 0), sum_of(BODY, "Total", 0)],
    "one subtotal": [*with_subtotals("Subtotal {}", groups=GROUPS[:1]), *BODY[20:]],
    "a mean": [*BODY[:20], ["", "Mean", "", "50", "80", "", ""], *BODY[20:]],
    "headings": [row for g in GROUPS for row in (heading(f"The {g[0][1]} wing"), *g)],
    "a short heading": [*BODY[:20], [], ["Spring"], *BODY[20:]],
    "a second table": [*BODY[:20], [], ["Visits"], ["Exported", "2024-06-01"], HEADER, *BODY[20:]],
}


@pytest.mark.parametrize("form", FORMS)
def test_rows_that_are_not_data_are_left_out_with_a_note(form):
    data = loaded([HEADER, *FORMS[form]])
    assert data.sha256 == loaded(FRAME).sha256
    assert any("left out as" in warning for warning in data.warnings)


def test_sums_are_found_among_bare_numbers_in_any_kind_of_table():
    frame = pd.DataFrame(np.random.default_rng(0).integers(900, size=(30, 2)), columns=["a", "y"])
    summed = pd.concat([frame, frame.sum().to_frame().T])
    summed.to_excel("sums.xlsx", index=False)
    german = [["a", "y"], *([f"{n:_}".replace("_", ".") for n in row] for row in summed.to_numpy())]
    sources = [{"frame": summed}, {"path": "sums.xlsx"}, {"path": saved(text_of(german, ";"))}]
    digests = {population_of(label="y", **source).data.sha256 for source in sources}
    assert digests == {population_of(label="y", frame=frame).data.sha256}


def test_under_a_claim_other_rows_do_not_decide_what_is_left_out():
    path = saved([HEADER, *FORMS["labelled subtotals"]])

    def load(**settings):
        source = source_of(path=path, label="outcome", client_column="hospital", **settings)
        return source.split_by(Splitter(has_claim=True)).load(Randomness(0))

    with pytest.raises(InputError, match=r"row 22 seems to be totals.*skip_rows.* 22, 43, 64, 65"):
        load()
    assert len(load(skip_rows=[22, 43, 64, 65]).labels) == 60
    assert any("row 43 looks like totals" in line for line in load(skip_rows=[22]).warnings)


def test_a_draft_lists_the_sums_that_a_private_run_must_be_told_of(command):
    path = saved([HEADER, *FORMS["labelled subtotals"]])
    classes = 'data.columns.outcome.categories=["healthy", "sick"]'
    printed = command("data", "inspect", path, "--set", classes).out
    draft = tomllib.loads(printed.partition("An experiment:")[2])
    assert draft["data"]["skip_rows"] == [22, 43, 64, 65]
    assert "does not run" not in printed


def test_ordinary_tables_lose_no_row():
    generator, steps = np.random.default_rng(0), np.arange(30)
    frames = [
        pd.DataFrame(draw(size=(rows, columns)))
        for draw in (generator.poisson, generator.normal, generator.standard_cauchy)
        for rows in (5, 6, 8, 40)
        for columns in (1, 2, 3, 9)
    ]
    frames += [pd.DataFrame({"a": a}) for a in (steps % 3 + 1, steps % 4, steps // 2, 0 * steps)]
    frames += [
        pd.DataFrame({"id": 10**5 + steps}),
        pd.DataFrame({"loss": ["None", "Total", "None", "Partial", "None"], "a": [4, 1, 7, 2, 2]}),
        pd.DataFrame({"id": 10**5 + steps, "film": np.resize(["Up", "Total Recall"], 30)}),
        pd.DataFrame({"loss": np.resize(["Total", "Partial"], 30), "a": generator.poisson(2, 30)}),
        pd.DataFrame({"care": ["Total hip", *"abc" * 3], "ward": [None, *"def" * 3], "a": 4}),
        pd.DataFrame({"name": [f"Ann B {n}" for n in steps], "a": [None, *steps[1:]], "b": None}),
    ]
    assert [len(Reading().read_table(frame)) for frame in frames] == list(map(len, frames))


@pytest.mark.parametrize("name", ["Unnamed: 0", "Unnamed: 0.1", "...1", "index", "level_0", "X"])
def test_a_saved_index_is_no_input(name):
    rows = [[name, *HEADER], *([number, *row] for number, row in enumerate(BODY))]
    data = loaded(rows)
    assert data.sha256 == loaded(FRAME).sha256
    assert any(f'"{name}" was left out' in warning for warning in data.warnings)
    assert loaded(rows, columns={name: {"type": "number"}}).sha256 != data.sha256


def test_a_measurement_that_is_called_index_is_an_input():
    data = loaded(FRAME.rename(columns={"weight": "index"}))
    assert "index" in [column["name"] for column in data.preprocessing["columns"]]


@pytest.mark.parametrize("ending", [";;,,,", ",,,"])
def test_stray_separators_are_no_column_and_no_part_of_one(ending):
    lines = text_of([HEADER, *BODY], ";").splitlines()
    lines = [line + ending[: len(ending) - number % 3] for number, line in enumerate(lines)]
    path = saved("\n".join([*lines, ";;;;;;" + ending]))
    assert Reading().read_table(Path(path)).frame.to_numpy().tolist() == BODY


@pytest.mark.parametrize(
    "header",
    [
        ["country", "1990", "2000", "2015"],
        ["country", "2022", "2021", "2020"],
        ["country", "2020", "2010", "size"],
        ["country", "2020", "size", "1995"],
        ["country", "2020-01-31", "2020-02-29", "2020-03-31"],
    ],
)
def test_years_and_days_can_be_names(header):
    rows = [[f"c{n}", 1.5 * n, 7 * n, 100 - n] for n in range(9)]
    assert list(table_of([header, *rows]).frame) == header
    assert list(table_of([row[:2] for row in (header, *rows)]).frame) == header[:2]


def test_a_first_row_with_years_in_it_is_data():
    assert len(table_of([[f"c{n}", 1990 + n, 2000 + n, 2010 - n] for n in range(9)])) == 9
    assert len(table_of([[f"c{n}", 1990 + 300 * n] for n in range(9)])) == 9
    assert len(table_of([["ab"[n % 2], 2000 + 9000 * n] for n in range(9)])) == 9


@pytest.mark.parametrize(("gap", "wanted"), [("\n", []), ("", ["y"])])
def test_a_title_as_wide_as_the_header_is_no_header(gap, wanted):
    table = table_of(f"Site,North\nKeeper,Ward\n{gap}a,y\n1,2\n3,5\n4,4\n", wanted=wanted)
    assert (list(table.frame), len(table)) == (["a", "y"], 3)


def test_a_cell_that_spells_the_labels_name_makes_no_header():
    for first in ("123", "bcd"):
        rows = [["a", "sick"], *zip(first, "nyn", strict=True)]
        assert list(table_of(rows, wanted=["y"]).frame) == ["a", "sick"]


@pytest.mark.parametrize("closing", ['and a closing one" here', 'a 12"', "none", '"another'])
@pytest.mark.parametrize("place", [1, 2])
def test_an_unpaired_quote_between_tabs_joins_no_rows(closing, place):
    rows = [[str(number), "a", "b"] for number in range(9)]
    rows[3][place], rows[4][place], rows[8][place] = '"an opening one', closing, '"the last'
    table = table_of("\n".join(map("\t".join, [["n", "p", "q"], *rows])), "notes.tsv")
    assert table.frame.to_numpy().tolist() == rows


def test_a_quoted_cell_between_tabs_may_hold_a_line_break():
    rows = [["1", "one\ntwo", "x"], ["2", "y", 'a "b"\nc'], ["3", "z", "z"]]
    assert table_of(text_of([["n", "p", "q"], *rows], "\t")).frame.to_numpy().tolist() == rows


def test_an_unpaired_quote_between_commas_is_refused_with_its_place():
    with pytest.raises(InputError, match="row 3, column 2: a quote is opened"):
        table_of('n,p\n1,a\n2,"an opening one\n3,b\n4,a closing one" here\n5,c\n')
    assert table_of('n,p\n1,"Hi" she said\n2,b\n').frame.p.tolist() == ["Hi she said", "b"]
