"""Private scores in a run: when they are asked for, what they cost, and what one unit can move."""

import json
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import fedpriv
from fedpriv.experiment.schema import load_experiment
from fedpriv.ledger.entries import Ledger, read_ledger
from fedpriv.querying import Querier
from fedpriv.report.figures import figure_rows
from fedpriv.report.scores import scores_html
from fedpriv.runs import migrations
from fedpriv.runs.preparation import prepare_site
from fedpriv.runs.runner import Runner
from fedpriv.statistics.scores import Layout

RARE = [f"rare {number}" for number in range(20)]
NUMBER = {"type": "number", "bounds": [-4, 4]}


def table(rows=1200, sites=3, classes=2, seed=0):
    generator, places = np.random.default_rng(seed), np.arange(rows)
    x = generator.normal(size=rows)
    signal = x + 0.5 * generator.normal(size=rows)
    label = np.digitize(signal, np.linspace(-1, 1, classes + 1)[1:-1]) if classes > 1 else signal
    site, person = [f"s{n}" for n in places * sites // rows], [f"p{n}" for n in places // 2]
    return pd.DataFrame({"x": x, "y": label.astype(float), "site": site, "person": person})


def settings(frame, classes=2, data=None, **privacy):
    label = {"categories": list(range(classes))} if classes > 1 else NUMBER
    source = {"frame": frame, "label": "y", "client_column": "site", "person_column": "person"}
    columns = {"x": NUMBER, "y": label}
    noise = {} if "noise_multiplier" in privacy else {"epsilon": 3.0}
    return {
        "rounds": 3,
        "data": {"name": "table", **source, "columns": columns} | (data or {}),
        "training": {
            "steps": 1,
            "batch_size": 10_000,
            "learning_rate": 8.0 if classes > 1 else 1.5,
        },
        "privacy": {"mode": "central", "unit": "record", "randomness": "seeded"} | noise | privacy,
        "engine": {"backend": "local"},
        "evaluation": {"every": 0, "per_client": False},
    }


def query_of(*given, **named):
    return load_experiment(settings(*given, **named)).queries.get("scores")


@pytest.mark.parametrize(
    ("classes", "mode", "key"),
    [(2, "local", "auc"), (3, "distributed", "accuracy"), (1, "central", "mae")],
)
def test_a_run_on_own_data_has_private_scores_near_the_exact_ones(classes, mode, key, tmp_path):
    run = fedpriv.run(settings(table(classes=classes), classes, mode=mode), out=tmp_path / "run")

    private, exact = run.summary["scores"]["overall"], run.summary["not_private"]["scores"]
    low, high = private[key]["interval"]
    assert low < exact["overall"][key]["value"] < high < low + 0.4
    assert private["count"]["value"] != exact["overall"]["count"]["value"] == 240
    assert 2.9 < run.summary["privacy"][0]["epsilon"] <= 3
    assert read_ledger(tmp_path / "run" / "ledger.jsonl").spending.apart.total() == 1
    assert fedpriv.verify(tmp_path / "run")
    assert any(row.group == "Private scores" for row in figure_rows(run.summary))
    assert "not for release" in (tmp_path / "run" / "report.html").read_text()
    assert "not for release" not in scores_html(run.summary["scores"])


def test_scores_on_rows_that_are_apart_take_nothing_from_training_and_others_a_share():
    def noise(**changes):
        return load_experiment(settings(table(), **changes)).plan.noise_multiplier

    given = {"test_frame": table(seed=1)}

    assert noise() == pytest.approx(noise(scores_share=0), rel=1e-3)
    assert noise(data=given) / noise(data=given, scores_share=0) == pytest.approx(0.95**-0.5, 2e-3)


def test_only_units_that_cannot_be_on_both_sides_are_apart():
    alone = table()
    alone.loc[alone.site == "s0", "person"] = "the only one"
    asked = {"unit": "person", "scores_share": 0.1}
    held_out = {"holdout": {"clients": [0]}}

    assert query_of(table()).is_apart and query_of(table(), unit="person").is_apart
    assert not query_of(alone, **asked).is_apart
    assert not query_of(alone, data=held_out, **asked).is_apart
    assert not query_of(table(), data={"test_frame": table(seed=1)}, **asked).is_apart
    assert not query_of(table(), unit="client", scores_share=0.1).is_apart


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"unit": "client"}, "all noise"),
        ({"unit": "client", "randomizer": "laplace", "delta": 0.0}, "delta above 0"),
        ({"unit": "client", "data": {"test_frame": table(seed=1)[["x", "y"]]}}, "which client"),
        ({"unit": "person", "data": {"test_frame": table(seed=1)[["x", "y"]]}}, "which person"),
    ],
)
def test_a_run_that_cannot_have_scores_says_why_and_pays_nothing(changes, reason):
    experiment = load_experiment(settings(table(), **changes))

    assert reason in experiment.why_unscored
    assert not {"scores"} & (experiment.queries.keys() | experiment.plan.queries.keys())


def test_personal_models_studies_public_data_and_older_runs_have_no_scores():
    usual = settings(table())
    personal = settings(table(), unit="client", scores_share=0.1)
    personal |= {"strategy": {"name": "private-fedrep"}, "model": {"name": "mlp"}}

    assert "of its own" in load_experiment(personal).why_unscored
    assert "scores" not in load_experiment(usual, usual_randomness="seeded").queries
    assert "scores" not in load_experiment(usual, splitter=migrations.SplitByPosition()).queries
    assert "scores" not in load_experiment("quickstart").queries


def test_test_rows_that_repeat_training_rows_are_never_asked_about(tmp_path):
    content = settings(table(), data={"test_frame": table()[:600]})

    summary = fedpriv.run(content, out=tmp_path / "run").summary

    assert "scores" not in summary and "repeat" in summary["unscored"]
    assert "scores" not in read_ledger(tmp_path / "run" / "ledger.jsonl").answers


@pytest.mark.parametrize("is_answered", [True, False])
def test_a_run_that_resumes_does_not_ask_again(is_answered, tmp_path, monkeypatch):
    content, real = settings(table(), randomness="secure"), Querier._summed

    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        score = Runner._score
        patch.setattr(Runner, "_score", lambda self: stop(score(self)))
        patch.setattr(Querier, "_summed", real if is_answered else stop)
        fedpriv.run(content, out=tmp_path / "run")
    monkeypatch.setattr(Querier, "_summed", None)

    summary = fedpriv.run(content, out=tmp_path / "run", resume=True).summary

    assert read_ledger(tmp_path / "run" / "ledger.jsonl").spending.apart.total() == 1
    assert ("scores" in summary, "unscored" in summary) == (is_answered, not is_answered)
    assert summary["status"] == "completed" and summary["privacy"][0]["epsilon"] <= 3


def by_group(column, **columns):
    frame = table().assign(sex=np.tile(["F", "M", "M"], 400))
    frame.loc[::60, "sex"], frame["site"] = RARE, frame.site.str.upper()
    content = settings(frame, mode="local")
    content["data"]["columns"] |= columns
    return content | {"evaluation": {"groups": column, "per_client": False}}


@pytest.mark.parametrize(
    ("column", "stated", "groups"),
    [
        ("sex", {"type": "ignore"}, ["f", "m"]),
        ("sex", {"categories": ["M", "f", *RARE]}, ["M", "f", *RARE]),
        ("site", {"type": "ignore"}, ["S0", "S1", "S2"]),
    ],
)
def test_groups_are_declared_or_frequent_or_the_clients(column, stated, groups):
    summary = fedpriv.run(by_group(column, sex=stated)).summary

    private = {group["group"]: group for group in summary["scores"]["groups"]}
    exact = {group["group"].lower(): group for group in summary["not_private"]["scores"]["groups"]}
    assert list(private) == groups
    for name in groups[:2]:
        low, high = private[name]["accuracy"]["interval"]
        assert private[name]["count"]["value"] > 30
        assert low < exact[name.lower()]["accuracy"]["value"] < high
    assert summary["privacy"][0]["epsilon"] <= 3


def test_the_groups_cannot_change_when_a_run_resumes_nor_be_unknown(tmp_path):
    ignored = {"sex": {"type": "ignore"}}
    fedpriv.run(by_group("sex", **ignored), out=tmp_path / "run")

    with pytest.raises(fedpriv.InputError, match=r"evaluation\.groups is no longer"):
        fedpriv.run(by_group("site", **ignored), out=tmp_path / "run", resume=True)
    with pytest.raises(fedpriv.InputError, match="gender"):
        fedpriv.run(by_group("gender", **ignored))


def test_a_test_row_of_a_class_that_was_not_found_counts_nowhere():
    def scores(label):
        content = settings(table(), data={"test_frame": (tests := table(300, seed=1))})
        tests.loc[0, "y"] = label
        content["data"]["columns"]["y"] = {"type": "category"}
        content["privacy"]["scores_share"] = 0.1
        summary = fedpriv.run(content).summary
        return summary["scores"], summary["not_private"]["scores"]

    assert scores(7) == scores(np.nan)


class Centred(nn.Linear):
    """In a batch, each row would move every other's output."""

    def __init__(self, input_shape, classes):
        super().__init__(input_shape[0], classes)

    def forward(self, inputs):
        return super().forward(2 * inputs - inputs.mean(dim=0))


def summed(content):
    """Returns what is public before the query, and its noisy answer for fixed weights."""
    experiment, ledger = load_experiment(content), Ledger("neighbours")
    size, plan = prepare_site(experiment).task.size, experiment.plan
    weights = torch.linspace(-9, 9, size).numpy()
    layout = asdict(Layout(experiment.population.data.classes, 100, 1.0))
    answer = Querier(experiment, lambda: ledger)("scores", weights=weights, layout=layout)
    public = plan.guarantee, plan.noise_multiplier, ledger.spending, answer.std
    return (*public, experiment.queries["scores"].expected_units), answer.total


@pytest.mark.parametrize("change", ["zero-out", "replace"])
@pytest.mark.parametrize(
    ("unit", "classes", "is_given"),
    [("record", 2, False), ("record", 1, True), ("person", 3, True), ("client", 2, True)],
)
def test_a_unit_among_the_test_rows_moves_the_sum_no_further_than_is_charged(
    unit, classes, is_given, change
):
    rows, tests = table(120, 4, classes), table(120, 4, classes, seed=1)
    # This person has test rows at every client, and training rows at one.
    tests.loc[::10, "person"] = "p0"

    def content():
        data = {"test_frame": tests.copy()} if is_given else None
        found = settings(rows.copy(), classes, data, unit=unit, scores_share=0.1, adjacency=change)
        return found | {"model": {"name": Centred}}

    before, data = summed(content()), load_experiment(content()).population.data
    changed = tests if is_given else rows
    first = np.abs(changed.x / 4 - data.inputs[data.test_rows[0], 0]).argmin()
    theirs = {"record": changed.index == first, "person": changed.person == "p0"}
    marked = theirs.get(unit, changed.site == "s0")
    changed.loc[marked, ["x", "y"]] = [3.9, np.nan if change == "zero-out" else 0]
    after = summed(content())

    assert before[0] == after[0] and before[0][0].clients_per_person == 1
    assert 0 < np.linalg.norm(before[1] - after[1]) <= (2 if change == "replace" else 1) + 1e-4


def test_test_rows_of_no_client_do_not_count_under_the_unit_client():
    def total(tests):
        data = {"test_frame": tests}
        return summed(settings(table(120), data=data, unit="client", scores_share=0.1))[1]

    tests, strangers = table(120, seed=1), table(30, seed=2).assign(site="elsewhere")

    assert np.array_equal(total(tests), total(pd.concat([tests, strangers])))


def test_a_class_name_stays_text_in_the_report():
    content = settings(table().replace({"y": {0: "no", 1: "<b>yes"}}))
    content["data"]["columns"]["y"] = {"categories": ["no", "<b>yes"]}

    scores = json.loads(json.dumps(fedpriv.run(content).summary["scores"], allow_nan=False))

    assert "&lt;b&gt;yes" in scores_html(scores) and "<b>" not in scores_html(scores)
