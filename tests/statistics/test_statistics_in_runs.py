"""Statistics as a user meets them: in runs, folders, reports, audits and plugins."""

import json
import math
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from dp_accounting import GaussianDpEvent
from dp_accounting.pld import PLDAccountant

import fedpriv
from fedpriv import InputError, plugins
from fedpriv.attacks.audit.auditing import canary_audit
from fedpriv.attacks.audit.neighbour_test import neighbour_test
from fedpriv.experiment.schema import load_experiment
from fedpriv.ledger.entries import Ledger, read_ledger
from fedpriv.querying import Querier
from fedpriv.randomness import Stream
from fedpriv.report.statistics import render_statistics
from fedpriv.runs.metrics import MetricsLog
from fedpriv.statistics import local
from fedpriv.watcher import Watcher
from support import FALSE_ALARM, has_normal_spread

ROWS, SITES = 600, 4
DECLARED = {
    "age": {"bounds": [0, 100]},
    "sex": {"categories": ["F", "M"]},
    "seen": {"bounds": ["2020-01-01", "2022-01-01"]},
    "ill": {"categories": [0, 1]},
}
MEAN = {"name": "mean", "column": "age"}
NOISY = {"mode": "central", "unit": "record", "noise_multiplier": 0.5, "randomness": "seeded"}
HYPOTHESES = {"null": {"female": 0.9, "male": 0.1}, "alternative": {"female": 0.5, "male": 0.5}}
LOCAL_TEST = {"name": "local-test", "column": "sex", **HYPOTHESES}
SUMS = [
    {"name": "count", "by": "sex"},
    {"name": "sum", "column": "age"},
    MEAN | {"by": "sex"},
    {"name": "variance", "column": "age"},
    {"name": "histogram", "column": "age"},
    {"name": "quantiles", "column": "seen"},
    {"name": "survival", "column": "age", "event": "ill", "event_value": 1, "bins": 5},
    {"name": "running-sum", "time": "seen", "steps": 8},
    {"name": "distribution", "column": "sex"},
]


@pytest.fixture
def rows():
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "age": generator.integers(20, 90, ROWS),
            "sex": generator.choice(["F", "M"], ROWS),
            "seen": np.datetime64("2020-01-01") + generator.integers(700, size=ROWS),
            "ill": generator.integers(2, size=ROWS),
            "drug": ["Unobtainium", *generator.choice(["aspirin", "Insulin"], ROWS - 1)],
            "site": np.arange(ROWS) % SITES,
            "person": np.arange(ROWS) // 8 * SITES + np.arange(ROWS) % SITES,
        }
    )
    frame.to_csv("rows.csv", index=False)
    return frame


def alone(*statistics, privacy=NOISY, columns=DECLARED, **data):
    data = {"path": "rows.csv", "client_column": "site", "columns": columns} | data
    return {"rounds": 0, "data": data, "privacy": privacy, "statistics": list(statistics)}


def synthetic(*statistics, clients=10, rows=100, **privacy):
    data = {"name": "synthetic-patients", "clients": clients, "rows_per_client": rows}
    return {"rounds": 0, "data": data, "privacy": privacy, "statistics": list(statistics)}


def entries_of(experiment, **options):
    return fedpriv.run(experiment, **options).summary["statistics"]


def test_alone_they_take_every_row_and_need_no_label(rows):
    dates = {"name": "mean", "column": "seen"}

    *ages, seen = entries_of(alone(MEAN | {"by": "sex"}, dates, privacy={"mode": "none"}))

    assert [(e["name"], e["column"], e["group"]) for e in ages] == [
        ("mean", "age", s) for s in "FM"
    ]
    assert [e["value"] for e in ages] == pytest.approx(rows.groupby("sex").age.mean(), rel=1e-5)
    days = (rows.seen - pd.Timestamp(0)).dt.days
    assert (seen["value"], seen["in_days"]) == (pytest.approx(days.mean(), abs=0.01), True)


@pytest.mark.parametrize("unit", ["person", "client"])
def test_a_person_or_a_client_counts_once_with_the_mean_of_its_rows(rows, unit):
    rows = rows[(rows.index < 40) | (rows.site > 0)].drop(index=range(1, 30, 3))
    rows.to_csv("rows.csv", index=False)
    privacy = NOISY | {"unit": unit, "noise_multiplier": 1e-5}

    count, mean = entries_of(
        alone({"name": "count"}, MEAN, privacy=privacy, person_column="person")
    )

    means = rows.groupby(unit.replace("client", "site")).age.mean()
    assert (count["value"], mean["value"]) == pytest.approx((len(means), means.mean()), rel=1e-4)


@pytest.mark.parametrize(
    ("mode", "unit"),
    [
        ("central", "client"),
        ("local", "record"),
        ("distributed", "record"),
        ("correlated", "client"),
    ],
)
def test_the_noise_is_what_the_ledger_declares_and_the_interval_says(mode, unit):
    """Nobody is under 18, so the first 180 of a thousand bins hold noise alone."""
    histogram = {"name": "histogram", "column": "age", "bins": 1000, "by": "sex"}
    experiment = load_experiment(synthetic(histogram, mode=mode, unit=unit, noise_multiplier=0.2))
    ask = Querier(experiment, lambda: ledger)
    ledger = Ledger("test")

    entries = experiment.asking.results(ask)

    ((event, times),), (answer,) = ledger.spending.uncapped.items(), ask.answers.values()
    assert (event.noise_multiplier, times) == (pytest.approx(0.2), 1) or mode == "correlated"
    assert has_normal_spread(np.reshape(answer["total"], (2, -1))[:, :180].ravel(), answer["std"])
    sources = {"central": 1, "local": 10}.get(mode)
    assert answer["std"] >= event.noise_multiplier * math.sqrt(sources or 1) * (1 - 1e-9)
    assert not sources or answer["std"] == pytest.approx(0.2 * math.sqrt(sources), rel=1e-3)
    widest = max(np.diff(entry["interval"]).max() for entry in entries)
    assert widest == pytest.approx(2 * 1.959964 * answer["std"])


def test_each_statistic_is_charged_its_weight_and_together_they_spend_the_target(rows):
    privacy = {"mode": "central", "unit": "record", "epsilon": 8.0}
    statistics = [one | {"weight": 1.0 + (one["name"] == "sum")} for one in SUMS]

    run = fedpriv.run(alone(*statistics, privacy=privacy), out="run")

    stored, oracle = read_ledger(Path("run/ledger.jsonl")), PLDAccountant()
    for event, times in stored.spending.uncapped.items():
        oracle.compose(GaussianDpEvent(event.noise_multiplier), times)
    assert 7.9 < oracle.get_epsilon(1e-5) <= run.summary["privacy"][0]["epsilon"] + 1e-3 <= 8.001
    stds = [answer["std"] for answer in stored.answers.values()]
    assert np.square(stds[0] / np.array(stds)) == pytest.approx([1, 2, *[1] * 6, 0.5, 0.5])
    charged = [event.noise_multiplier for event in stored.spending.uncapped.elements()]
    assert sorted(stds) == pytest.approx(sorted(charged), rel=1e-4)
    assert fedpriv.verify("run") and fedpriv.load("run").summary == run.summary
    assert not {"model.safetensors", "checkpoint.safetensors"} & {
        p.name for p in Path("run").iterdir()
    }
    assert Path("run/report.html").read_text().count("<figure>") == 7


@pytest.mark.slow
def test_before_training_they_take_their_share_of_one_budget(command):
    changes = ["--set", "rounds=3", "--set", "training.steps=1"]
    changes += ["--set", "privacy.statistics_share=0.4", "--set", "privacy.mode=central"]
    changes += ["--set", "training.batch_size=1000"]

    shares = json.loads(command("budget", "statistics", "--json", *changes).out)["shares"]
    shown = command("run", "statistics", "--out", "run", *changes).out

    assert [one["share"] for one in shares] == pytest.approx([0.08] * 5 + [0.6])
    # A Gaussian release with epsilon 1 at delta 1e-5 has the deviation 3.7306.
    assert shares[0]["noise_std"] == pytest.approx(3.7306 / math.sqrt(0.08), rel=5e-3)
    summary = fedpriv.load("run").summary
    assert 0.99 <= summary["privacy"][0]["epsilon"] <= 1 and summary["rounds"] == 3
    assert "Mean of age, sex = female" in shown and len(summary["statistics"]) == 8
    assert fedpriv.verify("run")


def test_columns_that_are_not_declared_are_estimated_and_a_rare_value_shows_nowhere(rows):
    statistics = (
        MEAN | {"by": "drug"},
        *({"name": n, "column": "drug"} for n in ("frequent-values", "histogram")),
    )

    first, second, values, counts = entries_of(alone(*statistics, columns={}), out="run")

    assert values["value"] == [first["group"], second["group"]] == ["aspirin", "insulin"]
    assert counts["labels"] == ["aspirin", "insulin", "(other)"]
    assert first["value"] == pytest.approx(rows[rows.drug == "aspirin"].age.mean(), abs=5)
    assert first["estimated"] == ["age", "drug"]
    for file in Path("run").iterdir():
        assert b"unobtainium" not in file.read_bytes().lower()


@pytest.mark.parametrize("randomness", ["seeded", "secure"])
def test_a_run_that_was_interrupted_asks_nothing_twice(rows, monkeypatch, randomness):
    experiment = alone(*SUMS[:3], privacy=NOISY | {"randomness": randomness})
    answer, answered = Ledger.answer, []

    def interrupted(ledger, name, value):
        if answered:
            raise KeyboardInterrupt
        answered.append(value)
        return answer(ledger, name, value)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Ledger, "answer", interrupted)
        fedpriv.run(experiment, out="run")
    rows.assign(age=rows.age + 1).to_csv("rows.csv", index=False)
    with pytest.raises(InputError, match="data is no longer"):
        fedpriv.run(out="run", resume=True)
    rows.to_csv("rows.csv", index=False)

    entries = fedpriv.run(out="run", resume=True).summary["statistics"]

    assert [entry["value"] for entry in entries[:2]] == answered[0]["total"]
    assert (entries[2]["value"] is None) == (randomness == "secure") and entries[3]["value"]
    assert read_ledger(Path("run/ledger.jsonl")).spending.uncapped.total() == 3
    assert fedpriv.verify("run")
    assert fedpriv.run(out="run", resume=True).summary["statistics"] == entries


def test_commands_that_need_a_model_say_that_there_is_none(rows, command):
    run = fedpriv.run(alone(MEAN), out="run")

    for arguments in (
        ["predict", "run", "rows.csv"],
        ["attack", "run"],
        ["forget", "run", "--client", "0"],
    ):
        done = command(*arguments)
        assert done.status == 2 and "holds statistics and no model" in done.err
    with pytest.raises(InputError, match="no model"):
        _ = run.model
    Path("run/model.safetensors").write_bytes(b"planted")
    assert not fedpriv.verify("run")


STRICT = {"mode": "local", "unit": "record", "epsilon": 0.05}
BY_CLIENT = {"mode": "local", "noise_multiplier": 0.01}


@pytest.mark.parametrize(
    ("experiment", "message"),
    [
        (alone({"name": "mean", "column": "aeg"}), '"aeg".*Did you mean "age"'),
        (alone(MEAN | {"by": "ward"}), '"ward"'),
        (synthetic({"name": "mean", "column": "aeg"}, mode="none"), 'Did you mean "age"'),
        (alone({"name": "meen", "column": "age"}), 'Did you mean "mean"'),
        (alone({"name": "mean"}), "statistics.column is missing"),
        (alone({"name": "mean", "column": "sex"}), "needs a column of numbers"),
        (alone({"name": "mean", "column": "drug"}), "is not a finite number"),
        (alone(MEAN | {"by": "age"}), "Remove it"),
        (alone(SUMS[6] | {"event_value": "dead"}), "is not a category"),
        (alone(SUMS[7] | {"steps": 1025}), "at most 1024"),
        (alone(MEAN, privacy=STRICT), r"too few rows for the budget.*the data has 600\."),
        (alone(MEAN, privacy=NOISY | {"unit": "client", "noise_multiplier": 2}), "16 clients"),
        (alone({"name": "local-quantile", "column": "age"}, privacy=BY_CLIENT), "5,000 clients"),
        (alone({"name": "local-quantile", "column": "age"}), 'privacy.mode = "local"'),
        (synthetic(LOCAL_TEST, mode="local", unit="record", epsilon=1.0), 'unit = "client"'),
        (synthetic(LOCAL_TEST | {"by": "relapsed"}, **BY_CLIENT), "each client's group"),
        (alone(MEAN | {"by": "drug"}, privacy=BY_CLIENT), "List data.columns.drug.categories"),
        (alone({"name": "frequent-values", "column": "sex"}), "are declared"),
        (alone(MEAN, holdout=0.2), "Remove data.holdout"),
        (alone(MEAN, privacy=BY_CLIENT | {"client_budget": 1.0}), "client_budget"),
        (alone(MEAN) | {"guard": {"max_epsilon": 1.0}}, "max_epsilon"),
        (alone(), "there are no statistics"),
    ],
)
def test_bad_input_gets_one_error_before_any_work(rows, experiment, message):
    with pytest.raises(InputError, match=message):
        fedpriv.run(experiment, out="run")
    assert not Path("run").exists()


def test_two_files_with_the_same_rows_are_refused(rows):
    rows[rows.columns[::-1]].to_csv("copy.csv", index=False)
    data = {"path": ["rows.csv", "copy.csv"], "columns": DECLARED}

    with pytest.raises(InputError, match="hold the same rows"):
        fedpriv.run(alone(MEAN) | {"data": data})


def test_a_local_test_favours_the_true_hypothesis():
    experiment = synthetic(LOCAL_TEST, clients=300, rows=1, mode="local", noise_multiplier=0.25)

    summary = fedpriv.run(experiment).summary

    assert summary["privacy"][1]["epsilon"] == pytest.approx(4, abs=1e-3)
    assert summary["statistics"][0]["p_value"] < 1e-10


@pytest.mark.slow
def test_a_local_quantile_is_near_the_true_one():
    median = {"name": "local-quantile", "column": "age"}
    experiment = synthetic(median, clients=5000, rows=1, mode="local", epsilon=3.0)

    (entry,) = entries_of(experiment)

    low, high = entry["interval"]
    assert (
        low < np.median(load_experiment(experiment).population.data.columns["age"]) < high < low + 5
    )


def test_names_stay_text_in_the_report(rows):
    names = ["<script>", r"$\broken$"]
    rows.assign(sex=np.where(rows.sex == "F", *names)).to_csv("rows.csv", index=False)
    columns = DECLARED | {"sex": {"categories": names}}

    page = render_statistics(entries_of(alone(SUMS[2], SUMS[4] | {"by": "sex"}, columns=columns)))

    assert "<script>" not in page and "&lt;script&gt;" in page and page.count("<figure>") == 2


class Centred(plugins.SumStatistic):
    """Its fault: a row's vector depends on the rows beside it."""

    def size(self, domains):
        return 1

    def vectors(self, rows, domains):
        cells = rows[self.column]
        return (cells >= cells.max(initial=0) - 30)[:, None].astype(float)

    def estimate(self, noisy, domains):
        total = noisy.total[0]
        return plugins.Estimate(total, (total - noisy.margin, total + noisy.margin))


class Overconfident(Centred):
    def vectors(self, rows, domains):
        return np.ones((len(rows), 1))

    def estimate(self, noisy, domains):
        return super().estimate(noisy._replace(std=noisy.std / 2), domains)


class Unscaled(Centred):
    def vectors(self, rows, domains):
        return rows[self.column][:, None]


class OwnNoise(local.LocalQuantile):
    pass


@pytest.mark.parametrize(
    ("plugin", "clause"),
    [(Centred, "each row alone"), (Overconfident, "interval"), (Unscaled, "vectors")],
)
def test_the_contract_finds_a_plugins_fault(plugin, clause):
    assert list(plugins.check(plugin).failures) == [clause]


def test_a_plugin_may_bring_only_a_sum():
    with pytest.raises(InputError, match="may not bring queries of its own"):
        load_experiment(synthetic({"name": OwnNoise, "column": "age"}, **BY_CLIENT))


@pytest.mark.parametrize(
    "privacy",
    [
        NOISY | {"randomness": "secure"},
        NOISY | {"mode": "local", "unit": "person"},
        NOISY | {"unit": "client", "noise_multiplier": 0.001},
    ],
    ids=lambda privacy: privacy["unit"],
)
def test_one_unit_moves_each_sum_no_further_than_is_charged(rows, privacy):
    statistics = SUMS if privacy["unit"] == "client" else [MEAN | {"by": "drug"}, SUMS[6]]
    columns = DECLARED if privacy["unit"] == "client" else {}
    content = alone(*statistics, privacy=privacy, columns=columns, person_column="person")

    def load(**changes):
        return load_experiment(content, **changes)

    found = neighbour_test(load(), load, Watcher())

    assert len(found) >= 4 and not any(entry["faults"] for entry in found)
    assert {entry["changed_in"] for entry in found} == {"files"}
    assert 0.5 < max(entry["moved"] for entry in found) <= 1.01


def test_the_audit_finds_a_row_that_moves_the_others(rows):
    result = fedpriv.audit(alone({"name": Centred, "column": "age"}), trials=100)

    assert result["refuted"]
    assert any("times as far" in fault for one in result["neighbours"] for fault in one["faults"])


def halved(real):
    return lambda stream, count: real(stream, count) / 2


AGES = {"name": "histogram", "column": "age"}
DIAGNOSES = {"name": "frequent-values", "column": "diagnosis"}
AUDITED = {
    "a sum": ([AGES], {"mode": "central"}, (Stream, "normal", halved)),
    "a sum of records": ([AGES], {"mode": "local", "unit": "record"}, (Stream, "normal", halved)),
    "Laplace sums": (
        [{"name": "distribution", "column": "sex"}],
        {"mode": "central"},
        (Stream, "laplace", halved),
    ),
    "set union": ([DIAGNOSES], {"mode": "central"}, (Stream, "fine_normal", halved)),
    "one symbol": ([LOCAL_TEST], {"mode": "local"}, (local, "_excess", None)),
    "one bit": (
        [{"name": "local-quantile", "column": "age"}],
        {"mode": "local"},
        (local, "_excess", None),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", AUDITED)
def test_the_audit_passes_each_query_and_catches_it_with_halved_noise(case, monkeypatch):
    statistics, privacy, (owner, name, spoilt) = AUDITED[case]
    clients = 5000 if case == "one bit" else 100
    content = synthetic(*statistics, clients=clients, rows=1, noise_multiplier=1.0, **privacy)
    experiment, real = load_experiment(content), getattr(owner, name)

    def audited():
        return canary_audit(experiment, 2000, 1 - FALSE_ALARM, Watcher())

    honest = audited()
    monkeypatch.setattr(owner, name, spoilt(real) if spoilt else lambda noise: real(noise / 2))

    assert not honest["refuted"] and max(check["lower_bound"] for check in honest["checks"]) > 0
    assert audited()["refuted"]


@pytest.mark.parametrize("randomness", ["seeded", "secure"])
def test_training_that_resumes_keeps_the_statistics_of_a_raw_table(rows, monkeypatch, randomness):
    privacy = {"mode": "central", "unit": "record", "epsilon": 8.0, "randomness": randomness}
    privacy["statistics_share"] = 0.4
    experiment = alone(MEAN | {"by": "sex"}, privacy=privacy, columns={}, label="ill")
    experiment |= {"rounds": 2, "training": {"steps": 1, "batch_size": ROWS}}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(MetricsLog, "after_round", Mock(side_effect=KeyboardInterrupt))
        fedpriv.run(experiment, out="run")
    before = fedpriv.load("run").summary["statistics"]

    summary = fedpriv.run(out="run", resume=True).summary

    assert summary["statistics"] == before and [one["group"] for one in before] == ["f", "m"]
    assert summary["status"] == "completed" and summary["privacy"][0]["epsilon"] <= 8
    assert fedpriv.verify("run")


def test_a_study_compares_models_and_so_refuses_statistics():
    with pytest.raises(InputError, match="A study compares models"):
        fedpriv.compare({"base": "statistics", "sweep": {"privacy.epsilon": [1.0, 2.0]}})


@pytest.mark.parametrize("mode", ["central", "local", "distributed"])
def test_frequent_values_alone_follow_the_best_rule_for_one_value_a_record(rows, mode):
    privacy = {"mode": mode, "unit": "record", "epsilon": 1.0}
    experiment = alone({"name": "frequent-values", "column": "drug"}, privacy=privacy)

    run = fedpriv.run(experiment)

    assert run.summary["statistics"][0]["value"] == ["aspirin", "insulin"]
    assert 0.99 <= run.summary["privacy"][0]["epsilon"] <= 1 and "aspirin" in run._repr_html_()
    (query,) = load_experiment(experiment).queries.values()
    assert (query.law, query.at_server) == ("pure", mode == "central")


def test_frequent_values_are_found_in_each_group(rows):
    """Insulin is frequent, and one man alone takes it."""
    drugs = np.where(rows.sex == "F", rows.drug, "aspirin")
    drugs[np.argmax(rows.sex == "M")] = "insulin"
    rows.assign(drug=drugs).to_csv("rows.csv", index=False)
    values = {"name": "frequent-values", "column": "drug"}

    entries = entries_of(alone(values | {"by": "sex"}, values))

    found = {entry["group"]: entry["value"] for entry in entries}
    assert found == {"F": ["aspirin", "insulin"], "M": ["aspirin"], None: ["aspirin", "insulin"]}


def test_a_column_of_codes_can_be_counted_and_name_groups_in_one_run(rows):
    statistics = {"name": "count", "column": "ill"}, {"name": "count", "by": "ill"}

    entries = entries_of(alone(*statistics, privacy={"mode": "none"}, columns={}))

    assert [entry["value"] for entry in entries] == pytest.approx([ROWS, *np.bincount(rows.ill)])
