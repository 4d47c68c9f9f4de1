"""The engine under statistics, preprocessing and scores: noise, charges and stored answers."""

import io
import math
from dataclasses import dataclass, replace

import numpy as np
import pytest
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent
from dp_accounting.pld import PLDAccountant
from scipy import sparse

from fedpriv import InputError
from fedpriv.experiment.schema import load_experiment
from fedpriv.ledger.entries import Ledger, parse_ledger
from fedpriv.privacy.claims import state_claims
from fedpriv.privacy.planning import plan_privacy
from fedpriv.querying import Querier
from fedpriv.statistics.query import ReportQuery, SumQuery
from support import has_normal_spread

CLIENTS, ROWS, WIDE = 12, 6, 8000
INPUTS = np.random.default_rng(0).normal(size=(CLIENTS * ROWS, 3)).astype(np.float32)


@dataclass(frozen=True, kw_only=True)
class Inputs(SumQuery):
    def size(self, asked):
        return asked["size"]

    def vectors(self, data, rows, asked):
        padded = np.zeros((len(rows), asked["size"]))
        padded[:, :3] = data.inputs[rows] * asked.get("factors", 1)
        return sparse.csr_array(padded) if asked.get("sparse") else padded


@dataclass(frozen=True, kw_only=True)
class Units(ReportQuery):
    def report(self, data, units, asked, noise):
        return [len(units), noise.multiplier, noise.delta]

    def collect(self, reports_of, clients, asked, noise):
        return list(reports_of(dict.fromkeys(range(clients), asked)).values())


def asking(*queries, **privacy):
    data = {
        "inputs": INPUTS,
        "labels": np.arange(len(INPUTS)) % 2,
        "client_ids": np.arange(len(INPUTS)) // ROWS,
        "person_ids": np.arange(len(INPUTS)) // 2,
        "test_inputs": -INPUTS[:4],
        "test_labels": np.arange(4) % 2,
        "columns": {"label": {"categories": [0, 1]}},
    }
    content = {"rounds": 20, "data": data, "training": {"steps": 1, "batch_size": 2}}
    experiment = load_experiment(content | {"privacy": {"randomness": "seeded"} | privacy})
    plan = plan_privacy(experiment.privacy, replace(experiment.plan.facts, queries=queries))
    experiment = replace(experiment, plan=plan, queries={query.name: query for query in queries})
    ledger = Ledger("test", file := io.BytesIO())
    ledger.sync = lambda: None
    ledger.admit(plan.guarantee, {})
    return Querier(experiment, lambda: ledger), ledger, file


def exact_sum(unit, rows=INPUTS):
    clipped = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1)
    return clipped.sum(axis=0) / {"record": 1, "person": 2, "client": ROWS}[unit]


TRUST = [
    *((mode, unit) for mode in ("central", "local") for unit in ("client", "record", "person")),
    *(("distributed", unit) for unit in ("client", "record")),
    ("correlated", "client"),
]


@pytest.mark.parametrize(("mode", "unit"), TRUST)
def test_a_sum_is_of_each_units_mean_of_clipped_rows(mode, unit):
    ask, *_ = asking(Inputs(name="a", share=0.5), mode=mode, unit=unit, noise_multiplier=0.01)

    answer = ask("a", size=3)

    assert answer.std < 0.5
    assert answer.total == pytest.approx(exact_sum(unit), abs=5 * answer.std)


@pytest.mark.parametrize("randomness", ["seeded", "secure"])
@pytest.mark.parametrize(("mode", "unit"), TRUST)
def test_the_noise_is_as_stated_and_at_least_what_is_charged(mode, unit, randomness):
    query = Inputs(name="a", share=0.3)
    ask, ledger, _ = asking(query, mode=mode, unit=unit, epsilon=2.0, randomness=randomness)

    answer = ask("a", size=WIDE, sparse=True)

    (event,) = ledger.spending.uncapped
    assert has_normal_spread(answer.total[3:], answer.std)
    least = {"central": 1, "local": math.sqrt(CLIENTS)}.get(mode)
    assert answer.std >= event.noise_multiplier * (least or 1)
    assert least is None or answer.std == pytest.approx(event.noise_multiplier * least, rel=1e-4)


def test_without_a_claim_every_row_counts_and_nothing_is_charged():
    ask, ledger, _ = asking(Inputs(name="a", share=1), mode="none")

    answer = ask("a", size=3)

    assert answer.total == pytest.approx(exact_sum("record"), rel=1e-5)
    assert (answer.std, ledger.spending.uncapped.total()) == (0, 0)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_row_that_is_not_finite_counts_as_zero(is_sparse):
    ask, *_ = asking(Inputs(name="a", share=1), mode="none")

    answer = ask("a", size=3, factors=np.array([1, np.inf, 1]), sparse=is_sparse)

    assert not answer.total.any()


def test_queries_and_training_together_spend_the_target():
    queries = Inputs(name="a", share=0.1), Inputs(name="b", share=0.15)
    ask, *_ = asking(*queries, mode="local", unit="record", epsilon=3.0)
    plan, oracle = ask.experiment.plan, PLDAccountant()
    noises = [own.noise_multiplier for own in plan.queries.values()]

    oracle.compose(PoissonSampledDpEvent(2 / ROWS, GaussianDpEvent(plan.noise_multiplier)), 20)
    for noise in noises:
        oracle.compose(GaussianDpEvent(noise))

    assert 2.97 < oracle.get_epsilon(1e-5) <= 3
    # A Gaussian release with mu = 0.7191 has epsilon 3 at delta 1e-5.
    assert [(1 / noise / 0.7191) ** 2 for noise in noises] == pytest.approx([0.1, 0.15], rel=5e-3)


def test_rows_that_are_apart_have_a_budget_of_their_own():
    query = Inputs(name="a", share=1, on_test_rows=True, is_apart=True)
    ask, ledger, _ = asking(query, mode="central", unit="record", epsilon=3.0)
    without, *_ = asking(mode="central", unit="record", epsilon=3.0)

    ask("a", size=3)

    plan = ask.experiment.plan
    assert plan.noise_multiplier == without.experiment.plan.noise_multiplier
    assert 2.97 < state_claims(plan.guarantee, ledger.spending)[0].epsilon <= 3
    assert state_claims(plan.guarantee, plan.forecast())[0].epsilon <= 3


def test_a_report_that_may_fail_takes_its_chance_out_of_delta():
    query = Units(name="a", share=0.2, law="pure", may_fail=True)
    ask, ledger, _ = asking(query, mode="local", unit="person", epsilon=3.0)

    reports = ask("a")

    (event,), guarantee = ledger.spending.uncapped, ask.experiment.plan.guarantee
    assert reports == [[ROWS // 2, event.noise_multiplier, guarantee.breach_probability]] * CLIENTS
    assert guarantee.breach_probability == pytest.approx(2e-6)
    assert 1 / event.noise_multiplier == pytest.approx(3 * math.sqrt(0.2), rel=2e-3)


def test_a_stored_answer_is_not_asked_for_again_and_a_lost_one_stays_lost():
    queries = Inputs(name="a", share=0.1), Inputs(name="b", share=0.1)
    ask, ledger, file = asking(*queries, mode="central", epsilon=1.0, randomness="secure")
    first = ask("a", size=3)
    ledger.query("b", ask.experiment.plan.queries["b"].query_event, is_apart=False)

    stored = parse_ledger(file.getvalue())
    again = Ledger.reopened(stored)
    ask = Querier(ask.experiment, lambda: again, stored.answers)

    assert np.array_equal(ask("a", size=3).total, first.total)
    assert ask("b", size=3) is None
    assert again.spending == stored.spending == ledger.spending
    assert again.place == ledger.place


def test_queries_that_leave_nothing_for_training_are_refused():
    with pytest.raises(InputError, match="95% of the budget"):
        asking(Inputs(name="a", share=0.95), mode="central", epsilon=1.0)
