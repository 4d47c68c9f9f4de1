"""What a cluster's head and workers do, with Ray itself stood in for."""

from collections import Counter
from contextlib import closing
from dataclasses import asdict

import numpy as np
import pytest
import torch
from flwr.app import Message
from hypothesis import given, settings
from hypothesis import strategies as st

import fedpriv
from fedpriv import resources
from fedpriv.assembly import server_for
from fedpriv.engine.aggregator import PartialSum, SumTree
from fedpriv.experiment.schema import load_experiment
from fedpriv.ledger.entries import Ledger
from fedpriv.runs.preparation import backend_for, prepare_site
from fedpriv.simulation import backends, host, placement, ray_cluster
from fedpriv.simulation.transport import LocalBackend
from support import CENTRAL, LOCAL

if not resources.ray_is_available():
    pytest.skip("needs Ray", allow_module_level=True)

from pretend_ray import THERE, PretendRay

MANY = {
    "rounds": 4,
    "data": {"name": "synthetic-classes", "clients": 60, "rows_per_client": 4, "dimensions": 50},
    "model": {"name": "linear"},
    "sampling": {"name": "poisson", "rate": 0.7},
    "privacy": {"mode": "none", "randomness": "seeded"},
    "evaluation": {"every": 0, "per_client": False},
}
STATEFUL = CENTRAL | {"strategy.name": "counting", "privacy.clip_norm": 100.0}
STATEFUL |= {"privacy.mode": "local", "privacy.max_participations": 3}
FAILING = {"sampling.dropout_rate": 0.4, "sampling.straggler_rate": 0.1}


class Federation:
    """A server whose clients go in chunks of three."""

    def __init__(self, changes, experiment=MANY):
        self.experiment, self.told = load_experiment(experiment, changes), []
        self.site = prepare_site(self.experiment)

    def played(self, *, there, rounds=4, after_round=lambda server: None):
        """Returns all that the rounds leave behind."""
        experiment = load_experiment(self.experiment.content(), THERE) if there else None
        backend = backend_for(experiment, self.site, self.told.append) if there else LocalBackend()
        with closing(backend):
            server, left = server_for(self.experiment, self.site, Ledger("run"), backend), []
            server.transport.app.half.chunk_size = 3
            for _ in range(rounds):
                norms = server.run_round().update_norms.tolist()
                left.append((norms, server.cohort.revealed_sum.tobytes(), server.cohort.arrivals))
                after_round(server)
            state = {name: values.tobytes() for name, values in server.snapshot().items()}
            return left, state, asdict(server.transport.traffic)


def methods(cluster):
    return Counter(method for _, method, _ in cluster.calls)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(1, 70), st.sets(st.integers(1, 69), max_size=6))
def test_any_stretches_add_up_in_the_tree_of_the_whole(count, cuts):
    class Term(str):
        def __add__(self, other):
            return Term(f"({self}+{other})")

    def expected(first, end):
        middle = first + 2 ** (end - first - 1).bit_length() // 2
        return f"({expected(first, middle)}+{expected(middle, end)})" if middle > first else first

    whole, first = SumTree(), 0
    for end in sorted({cut for cut in cuts if cut < count} | {count}):
        part = SumTree(first)
        for chunk in range(first, end):
            part.add(PartialSum(Term(chunk)))
            assert len(part.subtrees) <= 2 * count.bit_length()
        for subtree in part.subtrees:
            whole.add(subtree.summed, subtree.chunks)
        first = end
    assert whole.root().total == str(expected(0, count))


def test_stretches_follow_the_work_and_the_cpus():
    assert placement.borders(np.ones(12), [1, 2, 1]) == [0, 3, 9, 12]
    assert placement.borders(np.array([6.0, 2, 1, 1, 1, 1]), [1, 1]) == [0, 1, 6]


@pytest.mark.parametrize(
    "changes",
    [
        {"data.name": "fashion-mnist-12k", "data.dimensions": None, "data.partition": "quantity"},
        CENTRAL | {"privacy.clipping": "adaptive"},
        LOCAL | FAILING,
        LOCAL | {"privacy.unit": "record"},
        LOCAL | {"privacy.encoder": "quantise"},
        LOCAL | {"privacy.mode": "correlated", "privacy.masks": "pairwise", "data.clients": 12},
        STATEFUL | FAILING | {"engine.state_megabytes": 0.01},
        {"data": {"name": "synthetic-regression", "clients": 20, "dimensions": 4}}
        | {"strategy.name": "private-fedrep", "model": None, "sampling": None}
        | CENTRAL,
    ],
    ids=["unequal", "adaptive", "failing", "records", "encoded", "masks", "state", "shared nodes"],
)
def test_any_nodes_give_the_bytes_of_one_process_and_of_a_server_that_sees_each_update(
    monkeypatch, sample_plugins, changes
):
    monkeypatch.setattr(host, "PARCEL_BYTES", 20_000)
    federation = Federation(changes)
    here = federation.played(there=False)

    def listen(server):
        server.listener = None if server.listener else lambda *_: None

    assert federation.played(there=False, after_round=listen) == here
    for cpus, after_round in (((1, 3, 1), lambda _: None), ((2, 1), listen)):
        cluster = PretendRay(monkeypatch, *cpus)
        assert federation.played(there=True, after_round=after_round) == here
        assert methods(cluster)["summed"] >= 2


def test_the_head_calls_each_node_once_and_makes_no_message_for_a_client(monkeypatch):
    cluster, made, make = PretendRay(monkeypatch, 4, 4), [], Message.__init__
    federation = Federation(LOCAL | FAILING | {"sampling.rate": 1.0})
    call, is_there = host.Host.__call__, []

    def on_a_node(*arguments):
        is_there.append(True)
        return call(*arguments), is_there.pop()

    monkeypatch.setattr(host.Host, "__call__", lambda *given: on_a_node(*given)[0])
    monkeypatch.setattr(
        Message, "__init__", lambda *a, **k: made.append(bool(is_there)) or make(*a, **k)
    )
    federation.played(there=True)
    assert methods(cluster)["summed"] == 2 * 4
    # The strategy's one instruction, and the reply with the mean
    assert made.count(False) == 2 * 4 and made.count(True) >= 60 * 4


def test_a_node_gets_the_rows_of_its_own_clients_once(monkeypatch):
    cluster = PretendRay(monkeypatch, 1, 1, 1, 1)
    federation = Federation({"sampling.rate": 1.0, "data.rows_per_client": 100})
    federation.played(there=True)
    inputs = federation.site.data.inputs
    sent = [size for _, method, size in cluster.calls if method == "set_rows"]
    assert len(sent) == 4 and max(sent) < 0.3 * inputs.nbytes
    assert max(map(cluster.size_of, cluster.store)) < 0.3 * inputs.nbytes


def test_state_stays_with_its_node_until_it_is_needed(monkeypatch, sample_plugins):
    cluster, seen = PretendRay(monkeypatch, 1, 1), []

    def save_after_the_third(server):
        if server.round == 3:
            seen.append(set(methods(cluster)))
            assert len(server.transport.states) == 60

    federation = Federation(STATEFUL | {"sampling.rate": 1.0, "privacy.max_participations": 4})
    federation.played(there=True, after_round=save_after_the_third)
    assert seen == [{"begin", "summed"}]
    assert (methods(cluster)["pop_states"], methods(cluster)["set_states"]) == (4, 2)


@pytest.mark.parametrize("fault", ["node", "worker"])
@pytest.mark.parametrize("randomness", ["seeded", "secure"])
def test_a_loss_at_any_call_changes_no_byte_and_no_clients_turns(
    monkeypatch, sample_plugins, fault, randomness
):
    monkeypatch.setattr(placement, "_MOST_REPLAYED", 2)
    changes = STATEFUL | {"data.clients": 12, "privacy.randomness": randomness}
    is_secure = randomness == "secure"
    federation = Federation(changes | ({"sampling.rate": 1.0} if is_secure else {}))

    def outcome(*, there):
        left, state, traffic = federation.played(there=there, rounds=3)
        turns = {name: values for name, values in state.items() if name.endswith("turns")}
        assert turns
        return (turns, traffic) if is_secure else (left, state, traffic)

    here, cluster = outcome(there=False), PretendRay(monkeypatch, 1, 1)
    assert outcome(there=True) == here
    assert {"pop_states", "set_states"} < set(methods(cluster))
    for moment in range(len(cluster.calls)):
        cluster, struck = PretendRay(monkeypatch, 1, 1), []

        def strike(node, method, cluster=cluster, struck=struck, moment=moment):
            if len(cluster.calls) == moment and not struck:
                struck.append(node)
                if fault == "node":
                    del cluster.nodes[node]
                else:
                    next(a for a in cluster.actors if a.options["node"] == node).restart()

        cluster.before = strike
        assert outcome(there=True) == here and struck
        assert fault == "worker" or f"The node {struck[0]} was lost" in federation.told[-1]


def test_many_workers_may_die_at_once(monkeypatch, sample_plugins):
    federation, cluster = Federation(STATEFUL), PretendRay(monkeypatch, *[1] * 5)

    def kill_all(_):
        for actor in cluster.actors:
            actor.restart()

    assert federation.played(there=True, after_round=kill_all) == federation.played(there=False)


def test_the_run_ends_if_no_node_is_left_or_its_work_kills_every_worker(monkeypatch):
    federation, cluster = Federation({}), PretendRay(monkeypatch, 1, 1)
    with pytest.raises(fedpriv.RunError, match="Every node was lost"):
        federation.played(there=True, after_round=lambda _: cluster.nodes.clear())
    cluster = PretendRay(monkeypatch, 1)
    cluster.before = lambda _, method: method == "summed" and cluster.actors[0].restart()
    with pytest.raises(fedpriv.RunError, match="A Ray worker failed"):
        federation.played(there=True)


def test_a_node_that_joins_is_used_unless_it_has_other_software(monkeypatch, sample_plugins):
    federation, cluster = Federation(STATEFUL), PretendRay(monkeypatch, 1)

    def join(server):
        if server.round < 3:
            cluster.join(1)
        if server.round == 2:
            monkeypatch.setattr(ray_cluster, "software", lambda _: {"torch": "version 1"})

    assert federation.played(there=True, after_round=join) == federation.played(there=False)
    sums = Counter(node for node, method, _ in cluster.calls if method == "summed")
    assert [sums[node] for node in cluster.nodes] == [4, 3, 0]
    (warning,) = federation.told
    assert "came late is left out" in warning and "another torch" in warning


@pytest.mark.parametrize(
    ("changes", "cpus"),
    [({}, [6, 2, 6]), ({"engine.workers": 7}, [6, 1]), ({"strategy.rule": "median"}, [1] * 14)],
)
def test_a_worker_takes_several_cpus_where_threads_can_use_them(monkeypatch, changes, cpus):
    cluster = PretendRay(monkeypatch, 12, 2)
    Federation(changes | {"sampling.rate": 1.0}).played(
        there=True,
        rounds=1,
        after_round=lambda _: changes.update(got=[a.options["num_cpus"] for a in cluster.actors]),
    )
    assert changes["got"] == cpus


def test_on_gpus_each_worker_asks_for_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)

    def backend(**engine):
        settings = load_experiment(MANY, THERE | {"engine.device": "cuda"} | engine).engine
        return backends.choose_backend(
            settings, exchanges=1, data_bytes=0, model_bytes=0, warn=print
        )

    cluster = PretendRay(monkeypatch, 8)
    with pytest.raises(fedpriv.InputError, match="a free GPU"):
        backend()
    cluster.join(8, gpus=2)
    with closing(backend()) as on_gpus:
        on_gpus._pool.workers(16)
        asked = {"node": list(cluster.nodes)[1], "num_cpus": 1, "num_gpus": 1}
        assert [actor.options for actor in cluster.actors] == [asked] * 2
    with pytest.raises(fedpriv.InputError, match="names one GPU"):
        backend(**{"engine.device": "cuda:1"})


def test_a_whole_run_stores_the_bytes_of_one_process(monkeypatch, sample_plugins, tmp_path):
    changes = STATEFUL | {"data.clients": 200}
    fedpriv.run(MANY, overrides=changes, out=tmp_path / "here")
    PretendRay(monkeypatch, 1, 1, 1)
    fedpriv.run(MANY, overrides=changes | THERE, out=tmp_path / "there")
    (clients,) = (path.name for path in (tmp_path / "here").glob("*clients*"))
    for name in ("ledger.jsonl", "metrics.jsonl", "checkpoint.safetensors", clients):
        assert (tmp_path / "there" / name).read_bytes() == (tmp_path / "here" / name).read_bytes()
