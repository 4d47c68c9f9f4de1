"""A round's cost follows the cohort. Work is counted in calls and bytes, and never timed."""

import cProfile
import pstats
import tracemalloc

import numpy as np
import pytest

import fedpriv
from fedpriv.data.arrays import table_of_arrays
from fedpriv.data.roles import ids_in
from fedpriv.data.tables.columns import Column
from fedpriv.experiment.schema import load_experiment
from fedpriv.privacy.accountant import Accountant
from fedpriv.privacy.curves import suitable_grid
from fedpriv.privacy.events import DpEvent
from fedpriv.runs.folder import RunFolder
from fedpriv.runs.preparation import prepare_site
from fedpriv.runs.runner import carry_out
from fedpriv.runs.scoring import estimator_for, scorer_for
from fedpriv.watcher import Watcher
from support import CENTRAL, LOCAL

COHORT = 20
FEW, MANY = 2_000, 200_000


class EnoughError(BaseException):
    pass


def classes(clients, **options):
    data = {"name": "synthetic-classes", "clients": clients, **options}
    return {"data": data, "privacy": {"mode": "none"}, "engine": {"backend": "local"}}


def work_in_two_rounds(clients, sampler, changes):
    """Returns the calls made, and the most bytes taken, with the scores and any checkpoints."""
    size = {"clients_per_round": COHORT} if sampler == "fixed" else {"rate": COHORT / clients}
    changes = changes | {"sampling": {"name": sampler, **size}, "evaluation.clients": 500}
    experiment = load_experiment(classes(clients, rows_per_client=1, dimensions=2), changes)
    profile, peaks = cProfile.Profile(), []

    class Gauge(Watcher):
        def round_ended(self, metrics):
            if metrics["round"] == 1:
                tracemalloc.start()
                profile.enable()
            elif metrics["round"] == 3:
                profile.disable()
                peaks.append(tracemalloc.get_traced_memory()[1])
                tracemalloc.stop()
                raise EnoughError

    with pytest.raises(EnoughError):
        carry_out(experiment, RunFolder(str(clients)), Gauge())
    return pstats.Stats(profile).total_calls, peaks[0]


@pytest.mark.parametrize(
    ("sampler", "changes"),
    [
        ("fixed", CENTRAL),
        ("poisson", CENTRAL),
        ("poisson", LOCAL),
        ("fixed", LOCAL | {"privacy.randomness": "secure"}),
        ("fixed", CENTRAL | {"evaluation.fine_tune": True}),
    ],
    ids=["central-fixed", "central-poisson", "local-poisson", "local-secure", "personal"],
)
def test_a_round_takes_no_more_work_in_a_hundred_times_the_population(sampler, changes):
    few, many = (work_in_two_rounds(clients, sampler, changes) for clients in (FEW, MANY))
    # A Poisson cohort's size varies. One call for each client, or one byte, would be far more.
    assert many[0] < 1.5 * few[0] < MANY
    assert many[1] < few[1] + MANY / 2


@pytest.mark.parametrize(
    ("experiment", "score"),
    [
        (classes(3000), "accuracy"),
        (classes(3000, client_shift=2.0) | {"evaluation": {"fine_tune": True}}, "accuracy"),
        (classes(3000, holdout=0.2) | {"evaluation": {"fine_tune": True}}, "accuracy"),
        (
            classes(3000)
            | {"data": {"name": "fashion-mnist-12k", "clients": 3000, "relabel": True}},
            "accuracy",
        ),
        (
            classes(3000)
            | {"data": {"name": "synthetic-regression", "clients": 3000, "dimensions": 4}}
            | {"strategy": {"name": "private-fedrep"}},
            "mse",
        ),
    ],
    ids=["shared", "personal", "held-out", "own-labels", "known-rules"],
)
def test_a_sample_of_all_clients_but_one_scores_as_they_all_do(experiment, score):
    """One client can move the mean only so far, so each must be scored on its own rows."""
    scored = 2400 if "holdout" in experiment["data"] else 3000
    loaded = load_experiment(experiment, {"evaluation.clients": scored - 1})
    site = prepare_site(loaded)
    weights = site.network.first_weights()
    estimate, whole = estimator_for(loaded, site)(weights), scorer_for(loaded, site)(weights)
    assert estimate.pop("scored_share") == (scored - 1) / scored
    assert estimate.keys() == whole.keys()
    assert estimate[score] == pytest.approx(whole[score], abs=2 / scored)
    assert estimate != whole


def test_the_sample_changes_no_model_and_not_the_last_score():
    experiment = classes(2000) | {"rounds": 8, "training": {"learning_rate": 0.5}}
    whole, sampled = (
        fedpriv.run(experiment, overrides={"sampling.rate": 0.02, "evaluation.clients": clients})
        for clients in (2000, 500)
    )
    assert [line.get("scored_share") for line in sampled.metrics] == [0.25] * 7 + [None]
    assert not any("scored_share" in line for line in whole.metrics)
    assert sampled.metrics[-1] == whole.metrics[-1]
    assert sampled.summary["utility"] == whole.summary["utility"]
    assert "a random 25% of" in sampled._repr_html_()
    # Chance is a quarter.
    assert whole.summary["utility"]["accuracy"] > 0.8


def test_a_rough_price_takes_fewer_points_and_is_barely_higher():
    rare, usual = (
        DpEvent(law="gaussian", noise_multiplier=1.0, sampling="poisson", rate=rate)
        for rate in (0.001, 0.25)
    )
    grids = [suitable_grid(rare, "add-remove", rough=rough) for rough in (False, True)]
    assert grids[1] > 4 * grids[0]
    fine, rough = (Accountant({rare: 300}, "add-remove", rough=r).epsilon(1e-7) for r in (0, 1))
    assert fine < rough < 1.005 * fine
    assert suitable_grid(usual, "add-remove", rough=True) == suitable_grid(usual, "add-remove")


def test_one_training_row_each_gives_the_gap_of_all_rows(monkeypatch):
    """A client's loss on one of its two rows is on average that on both."""
    experiment = classes(3000, rows_per_client=2, client_shift=3.0) | {"rounds": 1}
    experiment |= {"sampling": {"rate": 0.01}, "evaluation": {"fine_tune": True}}
    whole = fedpriv.run(experiment).summary["per_client"]["gaps"]["out_of_sample"]
    monkeypatch.setattr("fedpriv.runs.per_client._MOST_TRAINING_ROWS", 100)
    one = fedpriv.run(experiment).summary["per_client"]["gaps"]["out_of_sample"]
    assert 0 < whole["interval"][0] < one["value"] < whole["interval"][1]
    assert one != whole


def test_a_small_test_set_is_scored_whole():
    arrays = {"inputs": np.eye(400), "labels": np.arange(400) % 2, "clients": 300}
    experiment = classes(1) | {"data": {"name": "arrays", **arrays}, "evaluation": {"clients": 200}}
    loaded = load_experiment(experiment)
    assert estimator_for(loaded, prepare_site(loaded)) is None


def test_synthetic_clients_hold_equal_work_in_any_population():
    for clients in (3, 5000):
        population = load_experiment(classes(clients, rows_per_client=7)).population
        assert set(population.partition.sizes) == {7}
        assert population.data.owners[population.data.test_rows].tolist() == list(range(clients))
    with pytest.raises(fedpriv.InputError, match=r"Lower data\.clients"):
        load_experiment(classes(10**7, dimensions=100))


def test_whole_numbers_as_ids_are_numbered_as_their_text_is():
    ids = [np.array([10, -3, 9, 10, 2**40]), np.array([9, 100])]
    numbers, text = (
        ids_in(
            [table_of_arrays("", {"inputs": own, "client": own.astype(kind)}) for own in ids],
            "client",
            Column(),
            "client",
        )
        for kind in (np.int64, str)
    )
    assert numbers.names == text.names == ["-3", "9", "10", "100", str(2**40)]
    assert numbers.codes.tolist() == text.codes.tolist() == [2, 0, 1, 2, 4, 1, 3]
