"""A sum streams, and whatever needs each update says beforehand how much memory that takes."""

import gc
import tracemalloc

import pytest

import fedpriv
from fedpriv import resources
from fedpriv.experiment.schema import load_experiment
from fedpriv.models.network import single_thread
from fedpriv.runs.preparation import prepare_site, update_memory
from support import CENTRAL, LOCAL, federation_of


def experiment(clients, dimensions, hidden):
    return {
        "rounds": 2,
        "data": {"name": "synthetic-classes", "clients": clients, "dimensions": dimensions},
        "model": {"name": "mlp", "hidden": [hidden]},
        "sampling": {"name": "all"},
        "privacy": {"mode": "none"},
    }


def peak_of_rounds(federation, rounds):
    """The collector is off, since arrays that wait for it fill the memory all the same."""
    gc.disable()
    tracemalloc.start()
    with single_thread():
        for _ in range(rounds):
            federation.run_round()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    gc.enable()
    return peak


def reading(**strategy):
    return LOCAL | {"strategy": {"malicious": 2, **strategy}}


def poisoned(name):
    return {"poisoning": {"name": name, "clients": 2}}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        CENTRAL,
        LOCAL,
        CENTRAL | poisoned("label-flip"),
        CENTRAL | {"privacy.mode": "distributed"},
        CENTRAL | {"privacy.mode": "correlated"},
    ],
    ids=["none", "central", "local", "label-flip", "distributed", "correlated"],
)
def test_a_sum_takes_no_more_memory_for_a_larger_cohort(changes):
    small, large = (federation_of(experiment(n, 1000, 400), changes) for n in (24, 48))
    # Both cohorts are several whole chunks.
    assert large.transport.app.half.chunk_size in (1, 2, 3, 4, 6)
    # Simulated masks take a copy or two more whenever the cohort doubles.
    assert peak_of_rounds(large, 1) < peak_of_rounds(small, 1) + 3 * large.weights.nbytes
    loaded = load_experiment(experiment(24, 1000, 400), changes)
    assert update_memory(loaded, prepare_site(loaded)) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        reading(rule="median"),
        reading(rule="caf", mix_neighbours=True),
        reading(name="fedceo", personalize=True, interval=1),
        reading(name="flower-fedmedian"),
        reading(name="flower-bulyan"),
        poisoned("alie"),
        poisoned("non-finite"),
    ],
    ids=["median", "mixing", "fedceo", "stock-median", "stock-bulyan", "alie", "non-finite"],
)
def test_the_stated_memory_is_what_the_rounds_take(changes):
    tables = experiment(20, 200, 250)
    loaded = load_experiment(tables, changes)
    stated = update_memory(loaded, prepare_site(loaded)).bytes
    assert 0.6 * stated < peak_of_rounds(federation_of(tables, changes), 2) < 1.15 * stated


def test_the_gram_matrix_of_a_large_cohort_is_counted():
    tables, changes = experiment(400, 2, 2), reading(rule="caf")
    loaded = load_experiment(tables, changes)
    stated = update_memory(loaded, prepare_site(loaded)).bytes
    assert 0.5 * stated < peak_of_rounds(federation_of(tables, changes), 1) < 1.15 * stated


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        (reading(rule="median"), 'strategy.rule = "median"'),
        (reading(name="flower-krum"), 'strategy.name = "flower-krum"'),
        (poisoned("sign-flip"), 'poisoning.name = "sign-flip"'),
    ],
)
def test_what_cannot_fit_is_refused_before_any_work(monkeypatch, tmp_path, changes, named):
    monkeypatch.setattr(resources, "free_bytes", lambda: 5 * 10**8)
    with pytest.raises(fedpriv.InputError, match=rf"{named} reads.* 200 clients.* 0\.50 GB are"):
        fedpriv.run(experiment(200, 1000, 400), overrides=changes, out="run")
    assert not (tmp_path / "run").exists()


def test_a_notable_need_is_told_before_the_first_round(monkeypatch, caplog):
    monkeypatch.setattr("fedpriv.engine.server.Server.run", lambda *_: 1 / 0)
    monkeypatch.setattr("fedpriv.runs.runner.render_page", lambda *_: "report")
    with pytest.raises(ZeroDivisionError):
        fedpriv.run(experiment(100, 1000, 400), overrides=reading(rule="median"), out="run")
    # 402,004 numbers of 4 bytes, twice for each client and twelve times more.
    assert "takes about 0.34 GB of memory" in caplog.text
    assert fedpriv.load("run").summary["update_memory"]["bytes"] == pytest.approx(3.41e8, rel=0.01)
