"""Neural Private FedRep, fine-tuning, and a head for a user who took no part."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import fedpriv
from fedpriv import InputError
from fedpriv.engine import wire
from fedpriv.experiment.schema import load_experiment
from support import CENTRAL, federation_of, played, tapped, uploads_in

FEDREP = {
    "data.clients": 4,
    "data.downscale": 4,
    "model": {"name": "mlp", "hidden": [6], "activation": "tanh"},
    "strategy.name": "private-fedrep",
}
IMAGES = {
    "rounds": 20,
    "data": {
        "name": "fashion-mnist-12k",
        "clients": 1000,
        "partition": "shards",
        "shards_per_client": 5,
        "features": "normalised",
        "downscale": 2,
        "relabel": True,
    },
    "model": {"name": "mlp", "hidden": [16], "activation": "tanh"},
    "privacy": {"mode": "central", "epsilon": 8, "adjacency": "replace", "clip_norm": 1.0},
    "evaluation": {"every": 0},
    "engine": {"backend": "local"},
}
# Rounds in which a client is absent give each client a node of its own.
OWN_NODES = {"sampling.dropout_rate": 1e-9}


def heads_in(federation):
    state = federation.snapshot()
    return {name: value for name, value in state.items() if name.endswith("/head")}


def test_an_upload_is_minus_the_bodys_gradient_under_a_ridge_head(tiny):
    federation = federation_of(tiny, FEDREP | {"strategy.batches": "same"})
    site, seen = federation.transport.app.half.site, tapped(federation)
    body, rows = site.network.module(), site.partition.rows_of(2)
    federation.run_round()
    features = body(torch.from_numpy(site.data.inputs[rows])).double()
    targets, fixed = torch.eye(10).double()[site.data.labels[rows]], features.detach()
    head = torch.linalg.solve(fixed.T @ fixed + torch.eye(6), fixed.T @ targets)
    (features @ head - targets).square().sum(dim=1).mean().backward()
    expected = -torch.cat([weights.grad.reshape(-1) for weights in body.parameters()]).numpy()
    assert uploads_in(seen)[0][2] == pytest.approx(expected, abs=1e-5)


def test_each_head_persists_through_an_absence_and_stays_with_its_client(tiny):
    def to_nodes(message):
        is_absent = 2 <= wire.config_of(message)[wire.ROUND] <= 4
        return not (is_absent and wire.client_of(message.metadata.dst_node_id) == 1)

    changes = FEDREP | OWN_NODES | CENTRAL | {"rounds": 5, "strategy.warm_start": 1.0}
    federation, seen = played(tiny, changes, to_nodes=to_nodes)
    first = heads_in(federation)
    assert len({head.tobytes() for head in first.values()}) == 4
    for _ in range(3):
        federation.run_round()
    kept = [np.array_equal(head, first[name]) for name, head in heads_in(federation).items()]
    assert kept == [False, True, False, False]

    # With another head, the client that returns sends another update, and nobody else does.
    other, state = federation_of(tiny, changes), federation.snapshot()
    other.restore(state | {"client/1/half/head": state["client/0/half/head"]})
    others = tapped(other)
    federation.run_round()
    other.run_round()
    same = [np.array_equal(uploads_in(seen)[c], uploads_in(others)[c]) for c in range(4)]
    assert same == [True, False, True, True]

    body_bytes = 4 * (49 * 6 + 6)
    assert {wire.payload_bytes(message) for pair in seen for message in pair} == {body_bytes}
    assert {tuple(reply.content) for _, reply in seen} == {(wire.ARRAYS,)}


def test_clients_on_one_node_keep_the_heads_that_they_would_keep_apart(tiny):
    changes = FEDREP | {"strategy.warm_start": 1.0}
    together, apart = (played(tiny, changes | extra, rounds=2)[0] for extra in ({}, OWN_NODES))
    assert together.transport.app.clients_per_node > apart.transport.app.clients_per_node == 1
    for ours, theirs in zip(heads_in(together).values(), heads_in(apart).values(), strict=True):
        assert np.array_equal(ours, theirs)


def test_the_stored_model_is_the_body_alone(tiny, tmp_path):
    fedpriv.run(tiny, overrides=FEDREP, out="run")
    stored = load_file(tmp_path / "run/model.safetensors")
    assert sorted(values.shape for values in stored.values()) == [(6,), (6, 49)]
    assert fedpriv.load("run").model(torch.zeros(3, 1, 7, 7)).shape == (3, 6)


def test_each_client_gets_a_labelling_of_its_own(tiny):
    plain, relabelled = (
        load_experiment(tiny, {"data.relabel": relabel}).population for relabel in (False, True)
    )
    tests, namings = relabelled.personal_tests, set()
    for client in range(5):
        rows, asked = plain.partition.rows_of(client), tests.owners == client
        pairs = {*zip(plain.data.labels[rows], relabelled.data.labels[rows], strict=True)}
        assert len(pairs) == len({own for _, own in pairs}) == len({known for known, _ in pairs})
        assert {
            *zip(plain.data.labels[tests.rows[asked]], tests.labels[asked], strict=True)
        } <= pairs
        namings.add(frozenset(pairs))
    assert len(namings) == 5


@pytest.mark.slow
def test_with_private_labels_it_beats_fine_tuned_dp_fedavg_at_epsilon_8():
    fine_tuned = {"training": {"steps": 1, "learning_rate": 1.0}, "evaluation.fine_tune": True}
    fedrep, fedavg = (
        fedpriv.run(IMAGES, overrides=changes).summary
        for changes in ({"strategy.name": "private-fedrep"}, fine_tuned)
    )
    assert fedrep["privacy"] == fedavg["privacy"]
    assert fedrep["utility"]["accuracy"] > fedavg["utility"]["accuracy"] + 0.04
    assert fedavg["utility"]["global_accuracy"] < 0.2


def test_a_newcomer_gets_a_good_linear_head_from_five_rows():
    changes = {"data.clients": 2000, "privacy.epsilon": 8}
    fedpriv.run("private-fedrep", overrides=changes, out="run")
    rule = load_experiment("private-fedrep", changes).population.data.true_basis @ [0.6, -0.8]
    inputs = np.random.default_rng(0).standard_normal((105, 50), "f4")
    model = fedpriv.load("run").personalize(inputs[:5], inputs[:5] @ rule)
    predicted = model(torch.from_numpy(inputs[5:])).detach().numpy()
    assert np.mean(np.square(predicted - inputs[5:] @ rule)) < 0.001


@pytest.mark.parametrize("strategy", ["private-fedrep", "fedavg", "local-only"])
def test_a_newcomer_gets_a_head_for_labels_of_its_own(tiny, strategy):
    changes = FEDREP | {"strategy.name": strategy, "model.hidden": [32]}
    data = load_experiment(tiny, changes).population.data
    trousers_and_boots = np.flatnonzero(np.isin(data.labels, (1, 9)))
    inputs, labels = data.inputs[trousers_and_boots], 9 - data.labels[trousers_and_boots]
    model = fedpriv.run(tiny, overrides=changes).personalize(inputs[:20], labels[:20])
    assert np.mean(model(torch.from_numpy(inputs[20:])).argmax(dim=1).numpy() == labels[20:]) > 0.9


def test_a_newcomer_gets_predicted_ratings():
    changes = {"rounds": 10, "strategy.layout": "ideal", "evaluation.every": 0}
    run, data = fedpriv.run("secemb", overrides=changes), load_experiment("secemb").population.data
    rows = np.flatnonzero(data.owners == np.bincount(data.owners).argmax())
    known, asked = rows[::2], rows[1::2]
    model = run.personalize(data.inputs[known], data.labels[known])
    errors = model(torch.from_numpy(data.inputs[asked])).detach().numpy() - data.labels[asked]
    assert np.mean(np.square(errors)) < 0.9 * data.labels[asked].var()


@pytest.mark.parametrize(
    ("inputs", "labels", "message"),
    [
        (np.zeros((2, 49)), [0, 1], r"Give \[n, 1, 7, 7\] and \[n\]"),
        (np.zeros((2, 1, 7, 7)), [0, 10], "from 0 to 9"),
        (np.full((1, 1, 7, 7), np.nan), [0], "NaN"),
        ("images", [0], "not arrays of numbers"),
    ],
)
def test_a_newcomers_bad_rows_are_refused(tiny, inputs, labels, message):
    with pytest.raises(InputError, match=message):
        fedpriv.run(tiny, overrides=FEDREP).personalize(inputs, labels)


def with_batch_norm():
    layers = torch.nn.Flatten(), torch.nn.Linear(49, 6), torch.nn.BatchNorm1d(6)
    return torch.nn.Sequential(*layers, torch.nn.Linear(6, 10))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": {"name": "linear"}}, "is a head alone"),
        ({"model": {"name": with_batch_norm}}, "running statistics"),
        ({"data.downscale": 3}, "does not divide"),
        ({"data.rows_per_client": 100}, "takes 400 rows"),
    ],
)
def test_a_model_or_data_that_cannot_work_is_refused(tiny, changes, message):
    with pytest.raises(InputError, match=message):
        fedpriv.run(tiny, overrides=FEDREP | changes)
