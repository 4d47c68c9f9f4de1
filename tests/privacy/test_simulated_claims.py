"""Whatever shows an epsilon says when it is only simulated, and what a score was taken on."""

from pathlib import Path

import pytest
from visits import COLUMNS, experiment_for, saved, visits

import fedpriv
from fedpriv.flower import experiment_apps
from fedpriv.forgetting import forget
from fedpriv.report.trust import protection_sentences
from fedpriv.runs import runner
from support import CENTRAL, LOCAL

SEEDED = {"privacy.randomness": "seeded"}


def own_data(**data):
    table = {"label": "outcome", "client_column": "hospital", "columns": COLUMNS} | data
    table = {key: value for key, value in table.items() if value is not None}
    return experiment_for(path=saved(visits(90)), **table) | {"rounds": 1}


def said_of(run):
    return " ".join(protection_sentences(run.summary))


@pytest.fixture
def without_plots(monkeypatch):
    for module in (runner, forget):
        monkeypatch.setattr(module, "render_page", lambda *_: "")


def test_a_run_says_why_its_epsilon_is_simulated_and_how_to_mend_that():
    secure, seeded = (fedpriv.run(own_data(), overrides=LOCAL | more) for more in ({}, SEEDED))
    pooled = own_data(
        client_column=None, clients=3, columns=COLUMNS | {"hospital": {"type": "ignore"}}
    )
    dealt = fedpriv.run(pooled, overrides=LOCAL)
    assert "simulated" not in repr(secure) + said_of(secure)
    for run, fix in ((seeded, "privacy.randomness"), (dealt, "data.client_column")):
        assert repr(run).count("replace), simulated") == 2
        assert "(simulated) at delta" in said_of(run)
        assert fix in said_of(run)


def test_every_command_marks_each_line_with_a_simulated_epsilon(command):
    small = ("--set", "rounds=1", "--unset", "attacks")
    for arguments in (
        ("run", *small, "--out", "run"),
        ("budget", "quickstart", *small),
        ("verify", "run"),
        ("forget", "run", "--client", 0),
    ):
        done = command(*arguments)
        figures = done.out.count("delta 1e-05") + done.out.count("round 1/1")
        assert done.out.count("simulated") >= figures > 0, done.out
    assert "(simulated)" in Path("run/report.html").read_text()


@pytest.mark.parametrize("randomness", ["seeded", "secure"])
def test_a_certificate_and_a_joint_claim_inherit_it(without_plots, randomness):
    fedpriv.run(own_data(), overrides=CENTRAL | {"privacy.randomness": randomness}, out="run")
    for mode in ("covered", "retrain"):
        run = fedpriv.forget("run", 0, mode=mode)
        step = run.summary["forgetting"]
        marks = step["guarantee"]["simulated"], run.summary["privacy"][0]["simulated"]
        assert {*marks, "(simulated)" in " ".join(step["statements"])} == {randomness == "seeded"}


@pytest.mark.parametrize(
    ("changes", "public", "secret"),
    [
        ({}, "the list of clients; the columns' names and types", "numbers of rows"),
        ({"privacy.population": 5}, "privacy.population = 5", "list of clients"),
        (
            LOCAL | {"privacy.unit": "record"},
            "rows, counting rows that were left out",
            "population",
        ),
    ],
)
def test_the_report_says_what_counts_as_public(changes, public, secret):
    said = said_of(fedpriv.run(own_data(), overrides=CENTRAL | changes))
    assert (public in said, secret in said) == (True, False)


def test_a_score_on_repeated_training_rows_is_a_training_score():
    repeating = own_data(test_path=saved(visits(90), "copy.csv"))
    assert "training score" not in repr(fedpriv.run(own_data()))
    said = repr(fedpriv.run(repeating | {"attacks": [{"name": "membership"}]}))
    assert "Accuracy, training score" in said
    assert "membership: not applicable" in said
    comparison = fedpriv.compare({"base": repeating, "seeds": [0], "limits": {}})
    assert repr(comparison).count("accuracy (training score)") == 2
    assert comparison.table["tests_repeat_training"].all()


def test_an_experiments_flower_apps_have_secret_noise_on_own_data(without_plots):
    for out in ("one", "other"):
        fedpriv.simulate(*experiment_apps(own_data(), out=out, overrides=LOCAL), 3)
    assert not fedpriv.load("one").summary["privacy"][0]["simulated"]
    assert (
        Path("one/model.safetensors").read_bytes() != Path("other/model.safetensors").read_bytes()
    )
