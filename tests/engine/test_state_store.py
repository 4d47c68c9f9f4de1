"""The store of client state, in memory and on the disk, and its part of a checkpoint."""

import os
import sqlite3
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
import pytest
from flwr.app import ConfigRecord, MetricRecord, RecordDict
from hypothesis import given, settings
from hypothesis import strategies as st
from resumable import EXPERIMENTS, differences, results_in

import fedpriv
from fedpriv import resources
from fedpriv.engine import state as state_store
from fedpriv.engine import wire
from fedpriv.engine.state import StateStore, named_arrays
from fedpriv.errors import RunError
from fedpriv.runs.checkpointer import (
    Checkpointer,
    ClientLog,
    UnusableCheckpointError,
    read_progress,
)
from support import LOCAL, federation_of

SECRET = b"a private key of thirty-two bytes"
SPILLING = {"engine.state_megabytes": 0.0}
SECURE = LOCAL | {"rounds": 6, "privacy.randomness": "secure", "privacy.max_participations": 6}


@pytest.fixture(autouse=True)
def _no_plots(monkeypatch):
    monkeypatch.setattr("fedpriv.runs.runner.render_page", lambda *_: "report")


def state_of(value, size=3):
    arrays = {"z": np.full(size, value, dtype=np.float32), "a": np.array(value)}
    return RecordDict(
        {
            "half": wire.pack_state(arrays),
            "secrets": ConfigRecord({"key": SECRET, "peers": [int(value), 2], "step": "x"}),
            "scores": MetricRecord({"loss": value / 3}),
        }
    )


def spill_files():
    """The files have no names any more, so only Linux shows them."""
    if not psutil.LINUX:
        pytest.skip("It reads /proc.")
    links = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
    return [path for path in links if "etilqs" in str(path.readlink())]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    megabytes=st.sampled_from([0, 0.005, 0.02, 100]),
    steps=st.lists(st.tuples(st.integers(2, 9), st.sampled_from([None, 0, 1, 2000])), max_size=25),
)
def test_it_is_a_dictionary_whatever_its_budget(megabytes, steps):
    store, expected = StateStore(megabytes), {}
    for step, (node, size) in enumerate(steps):
        if size is None:
            assert store.pop(node, None) == expected.pop(node, None)
        else:
            store[node], expected[node] = state_of(step, size), state_of(step, size)
    assert (list(store), len(store)) == (sorted(expected), len(expected))
    for node, state in expected.items():
        assert store[node] == state
        assert list(store[node]["half"]) == ["z", "a"]
        assert list(map(type, store[node].values())) == list(map(type, state.values()))


@pytest.mark.parametrize("size", [3, 5000])
def test_it_holds_about_its_budget_in_memory(size):
    store = StateStore(0.5)
    tracemalloc.start()
    for node in range(600):
        store[node] = state_of(node, size)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 0 < store.spilled < 600
    assert 250_000 < held < 600_000


def test_the_usual_budget_follows_the_free_memory(monkeypatch):
    monkeypatch.setattr(state_store, "_LEAST_USUAL_BYTES", 0)
    spilled = []
    for free in (8 * 10**5, 8 * 10**6):
        monkeypatch.setattr(resources, "free_bytes", lambda free=free: free)
        store = StateStore()
        store.update({node: state_of(node, 10_000) for node in range(5)})
        spilled.append(store.spilled)
    assert spilled == [3, 0]


def test_the_disk_holds_no_secret_and_is_given_back():
    before, store = set(spill_files()), StateStore(0)
    store.update({node: state_of(7.5, 50_000) for node in range(30)})
    (file,) = set(spill_files()) - before
    content = file.read_bytes()
    assert np.full(20, 7.5, dtype=np.float32).tobytes() in content
    assert SECRET not in content
    assert (file.stat().st_nlink, file.stat().st_mode & 0o077) == (0, 0)
    store.clear()
    assert set(spill_files()) <= before


def test_a_full_disk_is_explained(monkeypatch):
    connect = sqlite3.connect

    def small(*arguments, **options):
        database = connect(*arguments, **options)
        database.execute("PRAGMA max_page_count = 10")
        return database

    monkeypatch.setattr(sqlite3, "connect", small)
    with pytest.raises(RunError, match=r"full.*TMPDIR.*engine\.state_megabytes"):
        StateStore(0)[2] = state_of(1, 100_000)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "fedavg distributed",
        "cafcor correlated",
        "private-fedrep local",
        "private-fedrep heads",
        "secemb distributed",
    ],
)
def test_a_run_writes_the_same_bytes_when_it_spills(tiny, tmp_path, monkeypatch, name):
    changes, spills = EXPERIMENTS[name] | {"rounds": 3}, []
    write = state_store._Spilled.write
    monkeypatch.setattr(state_store._Spilled, "write", lambda *given: spills.append(write(*given)))
    fedpriv.run(tiny, overrides=changes, out="held")
    assert not spills
    fedpriv.run(tiny, overrides=changes | SPILLING, out="spilled")
    assert spills
    assert differences(tmp_path / "spilled", results_in(tmp_path / "held")) == ["experiment.toml"]


def test_a_round_holds_only_a_chunk_of_the_clients_state():
    clients, changes = 150, LOCAL | SPILLING | {"strategy": {"name": "cafcor", "rule": "mean"}}
    data = {"name": "synthetic-classes", "clients": clients, "dimensions": 500}
    model = {"name": "mlp", "hidden": [400]}
    federation = federation_of({"data": data, "model": model, "sampling": {"name": "all"}}, changes)
    federation.run_round()
    tracemalloc.start()
    federation.run_round()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert federation.transport.states.spilled == clients
    assert "momentum" in federation.transport.states[wire.node_of(0)]
    assert peak < 0.3 * clients * federation.weights.nbytes


def test_a_shared_node_is_handed_only_the_cohorts_state(tiny):
    changes = EXPERIMENTS["private-fedrep local"] | {"privacy.max_participations": 6}
    federation = federation_of(tiny, changes | {"sampling": {"name": "poisson", "rate": 0.3}})
    answer, handed = federation.transport.app.answer, []

    def noting(messages, contexts, spec):
        names = {int(name.split()[-1]) for name in contexts[0].state}
        handed.append((names, set(wire.hosted_in(messages[0]))))
        return answer(messages, contexts, spec)

    federation.transport.app.answer = noting
    for _ in range(4):
        federation.run_round()
    seen = set()
    for names, cohort in handed:
        assert names == cohort & seen
        seen |= cohort
    assert handed[-1][0]
    assert seen - handed[-1][1]


def test_a_checkpoint_streams_both_ways_and_holds_no_secret(tmp_path):
    store, restored, path = StateStore(0), StateStore(0), tmp_path / "checkpoint.safetensors"
    store.update({wire.node_of(client): state_of(client, 25_000) for client in range(300)})
    tracemalloc.start()
    place = ClientLog(path, store, appends=False).write(1)
    ClientLog(path, restored, appends=False).read(place)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < place.size / 4
    assert list(restored) == list(store)
    assert all(dict(restored[node]) == {"half": store[node]["half"]} for node in store)
    (file,) = tmp_path.iterdir()
    assert SECRET not in file.read_bytes()


def test_checkpoints_in_every_round_cost_what_the_cohorts_changed(tmp_path):
    store, path, sizes = StateStore(0.2), tmp_path / "checkpoint.safetensors", {}
    log, generator = ClientLog(path, store, appends=True), np.random.default_rng(0)
    for round in range(60):
        store.update({node: state_of(round) for node in generator.choice(300, 10).tolist()})
        place = log.write(round)
        sizes[place.round] = place.size
        if not round:
            one_cohort = place.size
    assert 1 < len(sizes) < 10
    assert sum(sizes.values()) < 3 * 60 * one_cohort
    with next(tmp_path.glob(f"*-{place.round}.*")).open("ab") as file:
        file.write(b"\x92 what a kill left")
    ClientLog(path, restored := StateStore(), appends=True).read(place)
    np.testing.assert_equal(named_arrays(restored), named_arrays(store))


@pytest.mark.parametrize("damage", [None, lambda b: b[:-1], lambda b: b[:-1] + b"\xff"])
def test_a_damaged_file_of_clients_is_refused_whole(tmp_path, damage):
    store, restored, path = StateStore(), StateStore(), tmp_path / "checkpoint.safetensors"
    store.update({2: state_of(1), 3: state_of(2)})
    place = ClientLog(path, store, appends=False).write(1)
    (file,) = tmp_path.iterdir()
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    with pytest.raises(UnusableCheckpointError, match=file.name):
        ClientLog(path, restored, appends=False).read(place)
    assert not restored


def turns_in(folder):
    path, store = Path(folder, "checkpoint.safetensors"), StateStore()
    ClientLog(path, store, appends=False).read(read_progress(path).clients)
    return {int(name.split("/")[1]): int(turns[0]) for name, turns in named_arrays(store).items()}


def participations_in(run):
    return {c: group["rounds"] for group in run.summary["participation"] for c in group["clients"]}


def test_a_secure_run_that_spills_resumes_with_every_clients_count(tiny, monkeypatch):
    changes, save = (
        SECURE | SPILLING | {"sampling.rate": 0.6, "data.clients": 20},
        Checkpointer.save,
    )

    def save_and_stop(keeper):
        save(keeper)
        if keeper._server.round == 4:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpointer, "save", save_and_stop)
        fedpriv.run(tiny, overrides=changes, out="run")
    run = fedpriv.run(out="run", resume=True)
    assert turns_in("run") == participations_in(run)
    assert len([name for name in os.listdir("run") if "clients" in name]) == 1  # noqa: PTH208
