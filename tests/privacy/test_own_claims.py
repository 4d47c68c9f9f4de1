"""What a claim on a user's own files rests on: secret noise, public counts and stated readings."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from visits import COLUMNS, saved, visits

import fedpriv
from fedpriv import InputError
from fedpriv.experiment.schema import load_experiment
from support import has_normal_spread, weights_of

ROLES = {"label": "outcome", "client_column": "hospital"}
DECLARED = COLUMNS | {"patient_id": {"type": "ignore"}}
DEALT = {
    "client_column": None,
    "clients": 4,
    "columns": DECLARED | {"hospital": {"type": "ignore"}},
}
PERSONS = {"person_column": "patient_id", "columns": COLUMNS}
CENTRAL = {"mode": "central", "noise_multiplier": 1.0}
RECORDS = {"mode": "local", "unit": "record", "noise_multiplier": 1.0}


def own(privacy, rows=None, **data):
    path = saved(visits() if rows is None else rows)
    table = {"path": path, **ROLES, "columns": DECLARED} | data
    return {"rounds": 2, "data": table, "privacy": privacy, "training": {"steps": 1}}


def terms_of(experiment):
    return load_experiment(experiment).plan.guarantee


def test_noise_on_own_data_is_secret_whatever_the_seed():
    first, second = (fedpriv.run(own(RECORDS) | {"seed": 3}) for _ in range(2))
    assert not np.array_equal(weights_of(first), weights_of(second))
    assert first.summary["mechanism"]["randomness"] == "secure"
    assert [claim["simulated"] for claim in first.summary["privacy"]] == [False, False]


def test_noise_on_public_data_is_seeded_and_its_claim_simulated(tiny):
    first, second = (fedpriv.run(tiny | {"privacy": CENTRAL}) for _ in range(2))
    assert np.array_equal(weights_of(first), weights_of(second))
    assert first.summary["privacy"][0]["simulated"]
    assert not terms_of(tiny | {"privacy": CENTRAL | {"randomness": "secure"}}).simulated


def test_a_run_without_noise_repeats_and_does_not_hand_its_seed_on_to_one_with_noise():
    plain = own({"mode": "none"}) | {"sampling": {"rate": 0.5}}
    assert np.array_equal(weights_of(fedpriv.run(plain, out="run")), weights_of(fedpriv.run(plain)))
    noisy = load_experiment("run/experiment.toml", {"privacy": CENTRAL})
    assert noisy.privacy.is_secure


@pytest.mark.parametrize(
    ("privacy", "data", "reasons"),
    [
        (CENTRAL | {"randomness": "seeded"}, {}, ["seeded"]),
        (CENTRAL, {}, []),
        (CENTRAL, DEALT, ["dealt"]),
        (RECORDS, DEALT, []),
        (RECORDS, DEALT | {"partition": "quantity"}, []),
        *((RECORDS, DEALT | {"partition": way}, ["dealt"]) for way in ("dirichlet", "shards")),
        (RECORDS | {"randomness": "seeded"}, DEALT | {"partition": "feature"}, ["seeded", "dealt"]),
    ],
)
def test_a_claim_says_when_it_is_only_simulated(privacy, data, reasons):
    summary = fedpriv.run(own(privacy, **data)).summary
    assert summary["mechanism"]["simulated_because"] == reasons
    assert summary["privacy"][0]["simulated"] == bool(reasons)


@pytest.mark.parametrize(
    ("privacy", "data", "obstacle"),
    [
        ({}, {}, "own number of clients"),
        ({"randomness": "seeded"}, {}, "own number of clients"),
        ({}, {"clients": 3}, "own number of clients"),
        ({"randomness": "seeded"}, {"clients": 3}, None),
        ({}, DEALT, None),
        ({"population": 5}, {}, None),
        ({"population": 5}, {"holdout": 0.1}, None),
        ({"population": 5}, {"holdout": {"clients": [1]}}, "picks clients by number"),
        ({"unit": "record"}, DEALT, "own number of records"),
        ({"unit": "record", "population": 50}, {}, "a record has no id"),
        ({"unit": "person"}, PERSONS, "own number of persons"),
        ({"unit": "person", "population": 30}, PERSONS, "lists its categories"),
        ({"unit": "person", "population": 30}, PERSONS | {"clients": 3}, "clients_per_person"),
        (
            {"unit": "person", "population": 30, "clients_per_person": 1},
            PERSONS | {"clients": 3},
            None,
        ),
        ({"unit": "person", "population": 30}, PERSONS | DEALT, None),
        ({"unit": "person", "population": 30}, PERSONS | DEALT | {"partition": "quantity"}, "iid"),
    ],
)
def test_add_remove_needs_a_number_of_units_that_is_a_setting(privacy, data, obstacle):
    usual = terms_of(own(CENTRAL | privacy, **data)).adjacency
    assert usual == ("zero-out" if obstacle else "add-remove")
    if obstacle:
        with pytest.raises(InputError, match=f'"add-remove" does not hold here: .*{obstacle}'):
            terms_of(own(CENTRAL | privacy | {"adjacency": "add-remove"}, **data))


def test_the_divisor_and_the_usual_delta_follow_the_stated_population():
    width, generator = 4000, np.random.default_rng(0)
    data = {"inputs": generator.normal(size=(40, width)), "labels": np.arange(40) % 2}
    data["columns"] = {"label": {"categories": [0, 1]}}
    privacy = CENTRAL | {"population": 10**6, "clip_norm": 1e3, "randomness": "seeded"}
    experiment = {"rounds": 1, "data": data | {"client_ids": np.arange(40) // 5}}
    run = fedpriv.run(experiment | {"privacy": privacy, "training": {"learning_rate": 0}})
    assert has_normal_spread(weights_of(run), 1e3 / 10**6)
    assert run.summary["privacy"][0]["delta"] == pytest.approx(1e-7)


def test_a_population_is_refused_where_the_true_count_would_still_matter():
    with pytest.raises(InputError, match="this sampler's rate follows from it"):
        terms_of(own(CENTRAL | {"population": 3}) | {"sampling": {"clients_per_round": 2}})
    with pytest.raises(InputError, match=r"population = 2 is below .* overflow"):
        terms_of(own(CENTRAL | {"population": 2, "secure_aggregation": True}))


def with_days(first):
    days = [first, *(f"{1 + row % 12:02}/{1 + row % 5:02}/2024" for row in range(59))]
    return visits().assign(day=days)


def test_under_a_claim_one_row_does_not_decide_the_date_order():
    with pytest.raises(InputError, match=r'row 8, .* Set data.date_order = "day-first" if that'):
        fedpriv.run(own(RECORDS, with_days("13/01/2024")))
    guessed = fedpriv.run(own({"mode": "none"}, with_days("13/01/2024")))
    stated = fedpriv.run(own({"mode": "none"}, with_days("13/01/2024"), date_order="day-first"))
    assert np.array_equal(weights_of(guessed), weights_of(stated))
    assert fedpriv.run(own(RECORDS, with_days("13/01/2024"), date_order="day-first")).summary


@pytest.mark.parametrize(
    ("first", "others", "advice"),
    [
        ("55.5", "61.234", None),
        ("55,5", "61.234", ","),
        ("55.5", "61,234", "."),
        ("5,5", "6,1", None),
    ],
)
def test_under_a_claim_a_point_is_the_only_decimal_mark_that_is_assumed(first, others, advice):
    experiment = own(RECORDS, visits().assign(weight=[first, *[others] * 59]))
    if advice:
        with pytest.raises(InputError, match=f'Set data.decimal = "{advice}" if that is right'):
            fedpriv.run(experiment)
    else:
        assert not any("decimal" in line for line in fedpriv.run(experiment).summary["warnings"])


def test_a_draft_states_what_was_guessed_and_no_randomness(command):
    saved(with_days("01/13/2024").drop(columns="patient_id"))
    assert command("data", "inspect", "visits.csv", "--out", "draft.toml").status == 0
    draft = Path("draft.toml").read_text()
    assert 'date_order = "month-first"' in draft and "randomness" not in draft
    changes = {"rounds": 1, "data.columns.outcome": COLUMNS["outcome"]}
    assert not fedpriv.run("draft.toml", overrides=changes).summary["privacy"][0]["simulated"]


@pytest.mark.parametrize("copy", ["workbook", "shuffled", "most"])
def test_two_inputs_with_the_same_rows_are_refused_by_name(copy):
    rows = visits().drop(columns="hospital")
    saved(rows[:30], "sites/east.csv"), saved(rows[30:], "sites/west.csv")
    name = "sites/x.xlsx" if copy == "workbook" else "sites/x.csv"
    if copy == "workbook":
        rows[30:].to_excel(name, index=False)
    else:
        saved(rows[:29:-1] if copy == "shuffled" else rows[35:], name)
    with pytest.raises(InputError, match=rf"west.csv and .*{name}.* hold the same rows"):
        fedpriv.run(own(RECORDS, path="sites", client_column=None))


def test_sites_whose_rows_agree_by_chance_are_not_refused():
    generator = np.random.default_rng(0)
    for site in range(30):
        rows = pd.DataFrame(generator.integers(2, size=(8 + site, 3)), columns=["a", "b", "y"])
        saved(rows, f"sites/{site}.csv")
    saved(rows[:10], "test.csv")
    data = {"path": "sites", "test_path": "test.csv", "label": "y"}
    summary = fedpriv.run({"rounds": 1, "data": data, "privacy": {"mode": "none"}}).summary
    assert summary["data"]["clients"] == 30 and "tests_repeat_training" not in summary["data"]


@pytest.mark.parametrize(("rows", "repeats"), [(slice(60), 60), (slice(9), 9), (slice(60, 99), 0)])
def test_test_rows_that_repeat_training_rows_give_a_training_score(rows, repeats):
    everyone = visits(99)
    test_path = saved(everyone[rows], "test.csv")
    summary = fedpriv.run(own(RECORDS, everyone[:60], test_path=test_path)).summary
    assert summary["data"].get("tests_repeat_training", False) == bool(repeats)
    told = [line for line in summary["warnings"] if "training scores" in line]
    assert [line.split()[0] for line in told] == ([str(repeats)] if repeats else [])


def test_ratings_that_are_tested_on_themselves_give_a_training_score():
    path = saved([["user", "item", "rating"], *([u, i, 3] for u in range(3) for i in range(4))])
    data = {"name": "ratings", "path": path, "test_path": path}
    settings = {"privacy": {"mode": "none"}, "strategy": {"name": "secemb", "layout": "plain"}}
    summary = fedpriv.run({"rounds": 1, "data": data, **settings}).summary
    assert summary["data"]["tests_repeat_training"]


def test_no_stored_warning_quotes_a_cell():
    rows = visits(300).astype(object).assign(drug="aspirin")
    rows["day"] = "02/03/2024"
    rows.loc[0, ["day", "drug"]] = "27/03/2024", "ASPIRIN"
    rows.loc[1, "outcome"] = "#REF!"
    rows.loc[2:40, "drug"] = [f"dolutegravir {number}" for number in range(39)]
    lines = rows.to_csv(index=False).splitlines()
    text = "\n".join(["Register of Ward Nine", *lines, "", "Patient seven has left"])
    data = {"path": saved(text), **ROLES}
    run = fedpriv.run({"rounds": 1, "data": data, "privacy": {"mode": "none"}})
    told = json.dumps(run.summary["warnings"])
    for about in ("title", "footnote", "no label", "date_order", "spellings", "no training row"):
        assert about in told
    for cell in ("Ward Nine", "seven", "#REF!", "/2024", "ASPIRIN", "dolutegravir"):
        assert cell not in told
