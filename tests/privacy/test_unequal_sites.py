"""Local DP-SGD at sites of unequal size: each one's own noise, and its weight in the mean."""

from pathlib import Path

import dp_accounting
import numpy as np
import pandas as pd
import pytest

import fedpriv
from deployments import DirectLink, edit, node_app, write
from fedpriv.deploy.party_settings import read_site_settings
from fedpriv.deploy.site_budget import SiteLedger
from fedpriv.experiment.schema import load_experiment
from fedpriv.ledger.entries import read_ledger
from fedpriv.ledger.forgetting import accounts_in
from fedpriv.privacy.claims import state_claims
from fedpriv.privacy.dp_sgd import DpSgdSampler
from fedpriv.privacy.unequal_sites import MOST_LEVELS
from fedpriv.runs.certificate import Price, Spent
from support import has_normal_spread, played, uploads_in, weights_of

EPSILON, DELTA, BATCH, ROUNDS = 2.0, 1e-5, 40, 3


def sites_of(*sizes, width=2, **privacy):
    """All rows train, and the label is the sign of the first input."""
    generator, folder = np.random.default_rng(0), Path("-".join(map(str, sizes))[:50])
    (folder / "sites").mkdir(parents=True, exist_ok=True)
    files = {"tests": 400} | {f"sites/{number:02}": size for number, size in enumerate(sizes)}
    for name, size in files.items():
        rows = pd.DataFrame(generator.uniform(-1, 1, (size, width)).round(4)).add_prefix("x")
        rows.assign(y=(rows.x0 > 0).astype(int)).to_csv(folder / f"{name}.csv", index=False)
    columns = {f"x{n}": {"bounds": [-1, 1]} for n in range(width)} | {"y": {"categories": [0, 1]}}
    places = {"path": str(folder / "sites"), "test_path": str(folder / "tests.csv")}
    claim = {"mode": "local", "unit": "record", "epsilon": EPSILON, "delta": DELTA}
    return {
        "rounds": ROUNDS,
        "data": {**places, "label": "y", "columns": columns},
        "training": {"learning_rate": 1.0, "batch_size": BATCH, "steps": 1},
        "privacy": claim | {"clip_norm": 1.0, "scores_share": 0.0} | privacy,
    }


def by_the_library(noise, rate):
    step = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    return accountant.compose(step, ROUNDS).get_epsilon(DELTA)


def test_each_site_just_meets_the_target_in_the_ledger_and_in_the_certificate():
    summary = fedpriv.run(sites_of(20, 100, 400), out="run").summary
    groups = sorted(summary["participation"], key=lambda group: group["clients"])
    assert [group["batch_rate"] for group in groups] == [1, 0.4, 0.1]
    for group in groups:
        spent = by_the_library(group["noise_multiplier"], group["batch_rate"])
        assert spent == pytest.approx(group["epsilon"], rel=2e-3)
        assert 0.99 * EPSILON < group["epsilon"] <= summary["privacy"][1]["epsilon"] <= EPSILON
    noises = [group["noise_multiplier"] for group in groups]
    mechanism = summary["mechanism"]
    assert (mechanism["noise_multiplier"], mechanism["least_noise_multiplier"]) == (*noises[::2],)
    assert summary["weighting"] == "precision" and fedpriv.verify("run")
    (spent,) = map(Spent.of, accounts_in(read_ledger(Path("run/ledger.jsonl"))))
    assert sorted(event.noise_multiplier for event, _ in spent.rounds) == sorted(noises)
    assert Price.of([spent]).privacy[1].epsilon == summary["privacy"][1]["epsilon"]


def test_each_upload_carries_the_noise_that_its_site_is_charged_for():
    """The clipped gradients have a norm of at most 1, and the noise one of over 9."""
    experiment = sites_of(20, 400, width=2, randomness="seeded", epsilon=0.3)
    server, seen = played(experiment, {"model": {"name": "mlp", "hidden": [2000]}})
    uploads, charged = uploads_in(seen), server.ledger.spending.own_event
    assert charged[0].noise_multiplier > 4 * charged[1].noise_multiplier
    for client, batch in enumerate([20, BATCH]):
        assert has_normal_spread(uploads[client], charged[client].noise_multiplier / batch)


def test_the_mean_weighs_each_update_by_the_inverse_of_its_variance():
    sizes = np.array([20, 100, 400])
    server, seen = played(sites_of(*sizes, randomness="seeded"))
    noises = np.array([server.ledger.spending.own_event[c].noise_multiplier for c in range(3)])
    variances = 1 / sizes + 200 * (noises / np.minimum(sizes, BATCH)) ** 2 / ROUNDS
    uploads = [upload for _, upload in sorted(uploads_in(seen).items())]
    expected = np.average(uploads, axis=0, weights=1 / variances)
    assert server.weights == pytest.approx(expected, abs=1e-6)


def test_equal_weighting_gives_all_the_noise_of_the_costliest():
    server, seen = played(sites_of(20, 400, randomness="seeded", weighting="equal"))
    assert len({e.noise_multiplier for e in server.ledger.spending.own_event.values()}) == 1
    assert server.weights == pytest.approx(np.mean([*uploads_in(seen).values()], axis=0), abs=1e-6)


def test_a_tiny_site_hardly_moves_the_model():
    def model(*sizes, **privacy):
        experiment = sites_of(*sizes, randomness="seeded", **privacy) | {"rounds": 20}
        return weights_of(fedpriv.run(experiment))

    alone = model(400, 400)
    moved, with_equal = model(400, 400, 5) - alone, model(400, 400, 5, weighting="equal") - alone
    assert np.linalg.norm(moved) < 0.02 * np.linalg.norm(alone) < np.linalg.norm(with_equal) / 10


@pytest.mark.long
def test_many_sizes_share_a_few_levels_and_none_passes_the_target():
    sizes = range(45, 400, 25)
    plan = load_experiment(sites_of(*sizes)).plan
    spent = [by_the_library(plan.multiplier_for(size), BATCH / size) for size in sizes]
    assert len(plan.noise_by_size.levels) <= MOST_LEVELS < len(sizes)
    assert min(spent) > 0.7 * EPSILON and max(spent) < 1.002 * EPSILON


def test_a_person_at_two_unequal_sites_stays_within_the_target():
    experiment = sites_of(30, 300, unit="person", clients_per_person=2)
    del experiment["data"]["test_path"]
    for file in Path(experiment["data"]["path"]).iterdir():
        pd.read_csv(file).to_csv(file, index_label="who")
    plan = load_experiment(experiment, {"data.person_column": "who"}).plan
    assert len(plan.noise_by_size.levels) == 2
    assert 0.95 * EPSILON < state_claims(plan.guarantee, plan.forecast())[0].epsilon <= EPSILON


@pytest.mark.long
def test_the_audit_tries_the_least_noise_too(monkeypatch):
    experiment = sites_of(20, 400)
    assert not fedpriv.audit(experiment, trials=500)["refuted"]
    least, make = load_experiment(experiment).plan.noise_by_size.least, DpSgdSampler.__init__

    def skimping(sampler, *given, **named):
        make(sampler, *given, **named)
        sampler._multiplier /= 4 if sampler._multiplier == least else 1

    monkeypatch.setattr(DpSgdSampler, "__init__", skimping)
    checks = fedpriv.audit(experiment, trials=500)["checks"]
    refuted = {check["subject"] for check in checks if check["exceeds_claim"]}
    assert "one step, with the least noise" in refuted and "one step" not in refuted


def test_a_deployed_site_holds_its_own_noise_to_its_own_policy(tmp_path):
    folder = write(tmp_path / "trial", sites_of(20, 400))
    most = DirectLink(folder).run().summary["mechanism"]["noise_multiplier"]
    for site in (folder / "site-0", folder / "site-1"):
        policy = read_site_settings(site)
        assert 0.99 * EPSILON < SiteLedger.read(site / policy.ledger).epsilon(policy) <= EPSILON
        assert (policy.min_noise_multiplier > 0.99 * most) == (site.name == "site-0")
        edit(site / "site.toml", min_noise_multiplier=most)
    assert node_app(folder / "site-0")._budget.objection() is None
    assert "demands at least" in node_app(folder / "site-1")._budget.objection()
