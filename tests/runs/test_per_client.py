"""Results for each client: the spread, personal scores, and the two gaps."""

import json

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import fedpriv
from fedpriv.experiment.schema import load_experiment
from fedpriv.runs.per_client import describe_gaps
from support import FALSE_ALARM


def held_out(tiny, **data):
    return tiny | {"rounds": 4, "data": tiny["data"] | {"clients": 15, "holdout": 0.2} | data}


def by_client(model, data, partition, measure):
    found = {}
    for client in np.flatnonzero(partition.sizes).tolist():
        rows = partition.rows_of(client)
        with torch.no_grad():
            outputs = model(torch.from_numpy(data.inputs[rows]))
        found[client] = float(measure(outputs, torch.from_numpy(data.labels[rows])))
    return found


def test_the_spread_and_the_gaps_are_those_of_the_final_model(tiny):
    experiment = held_out(tiny, partition="dirichlet", alpha=5.0)
    run, population = fedpriv.run(experiment), load_experiment(experiment).population
    found, absent = run.summary["per_client"], population.held_out_clients
    right = by_client(
        run.model,
        population.data,
        population.held_out,
        lambda o, y: (o.argmax(1) == y).float().mean(),
    )
    scores = {client: score for client, score in right.items() if client not in absent}
    each = dict(zip(found["each"]["client"], found["each"]["shared"], strict=True))
    assert each == pytest.approx(scores)
    ordered = np.sort(list(scores.values()))
    assert found["clients"] == len(ordered) == 12
    assert found["shared"]["worst_tenth"] == pytest.approx(ordered[:2].mean())
    assert found["shared"]["std"] == pytest.approx(ordered.std())

    trained, unseen = (
        by_client(run.model, population.data, part, nn.functional.cross_entropy)
        for part in (population.partition, population.held_out)
    )
    own, others = [unseen[c] for c in trained], [unseen[c] for c in absent]
    gaps = found["gaps"]
    paired = stats.ttest_rel(own, list(trained.values())).confidence_interval()
    apart = stats.ttest_ind(others, own, equal_var=False).confidence_interval()
    assert gaps["out_of_sample"]["interval"] == pytest.approx(paired, abs=1e-5)
    assert gaps["participation"]["interval"] == pytest.approx(apart, abs=1e-5)
    parts = gaps["out_of_sample"]["value"] + gaps["participation"]["value"]
    assert parts == pytest.approx(gaps["total"]["value"], abs=1e-12)


def test_the_intervals_cover_a_gap_of_zero_95_times_in_100_with_few_clients():
    generator, trials = np.random.default_rng(0), 2000
    covered = {"out_of_sample": 0, "participation": 0}
    for _ in range(trials):
        gaps = describe_gaps(*(generator.normal(size=size) for size in (8, 8, 5)))
        for name in covered:
            covered[name] += gaps[name]["interval"][0] < 0 < gaps[name]["interval"][1]
    low, high = stats.binom.interval(1 - FALSE_ALARM / 2, trials, 0.95)
    assert all(low <= count <= high for count in covered.values())


def test_the_participation_gap_is_large_only_where_absent_clients_differ(tiny):
    def gap(seed, **data):
        experiment = held_out(tiny, **data) | {"seed": seed, "training": {"epochs": 5}}
        return fedpriv.run(experiment).summary["per_client"]["gaps"]["participation"]["value"]

    alike = [gap(seed) for seed in range(8)]
    assert stats.ttest_1samp(alike, 0).pvalue > FALSE_ALARM
    unseen_classes = gap(0, clients=5, partition="shards", shards_per_client=1)
    assert unseen_classes > 5 * np.abs(alike).max()


def test_personal_scores_stand_beside_the_shared_ones(tiny):
    tiny["data"] |= {"relabel": True}
    summary = fedpriv.run(tiny | {"evaluation": {"fine_tune": True}}).summary
    found, each = summary["per_client"], summary["per_client"]["each"]
    for model, key in (("personal", "accuracy"), ("shared", "global_accuracy")):
        mean = np.average(each[model], weights=each["rows"])
        assert mean == pytest.approx(summary["utility"][key])
    assert found["personal"]["worst"] > found["shared"]["best"]
    assert "participation" not in found["gaps"]


def test_an_absent_client_is_scored_on_rows_that_its_head_was_not_fitted_on(tiny):
    experiment = held_out(tiny) | {"strategy": {"name": "local-only"}, "training": {"ridge": 1e-6}}
    gaps = fedpriv.run(experiment).summary["per_client"]["gaps"]
    # Every head fits its 16 rows exactly, and nobody gains from taking part.
    assert gaps["training_loss"] < 1e-6
    assert abs(gaps["participation"]["value"]) < 0.3 * gaps["out_of_sample"]["value"]


def test_sites_are_named_as_text_with_errors_in_the_labels_unit(tmp_path, command):
    generator, sites = np.random.default_rng(0), {"<script>": 300, "=1+1": 30, "[red]": 3}
    lines = [
        f"{site},{dose:.3f},{1000 * dose + generator.normal(0, noise):.2f}"
        for site, noise in sites.items()
        for dose in generator.normal(size=400)
    ]
    (tmp_path / "doses.csv").write_text("\n".join(["site,dose,level", *lines]))
    (tmp_path / "doses.toml").write_text(
        'rounds = 20\n[data]\npath = "doses.csv"\nlabel = "level"\nclient_column = "site"\n'
        '[privacy]\nmode = "none"'
    )
    printed = command("run", "doses.toml", "--out", "run").out
    found = json.loads((tmp_path / "run/summary.json").read_text())["per_client"]
    assert (found["metric"], found["scored_on"]) == ("rmse", "own test rows")
    assert found["shared"]["worst_tenth"] == pytest.approx(300, rel=0.4)
    assert "worst tenth" in printed
    assert "Out-of-sample gap" in printed
    page = (tmp_path / "run/report.html").read_text()
    assert "<script>" not in page
    assert page.index("<td>&lt;script&gt;</td>") < page.index("<td>=1+1</td>")


def test_it_can_be_left_out(tiny):
    assert "per_client" not in fedpriv.run(tiny | {"evaluation": {"per_client": False}}).summary
