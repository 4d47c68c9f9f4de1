"""SecEmb's two-server protocol, on the messages that it really sends."""

import math

import numpy as np
import pytest
import torch
from flwr.app import Message

import fedpriv
from fedpriv import InputError
from fedpriv.aggregation.rows import ASK, RETRIEVE, SUM
from fedpriv.engine import wire
from fedpriv.engine.client_half import Turn
from fedpriv.models.architectures import fit_user
from support import (
    federation_of,
    has_normal_spread,
    has_uniform_bytes,
    played,
    uploads_in,
    weights_of,
)

USERS = 8
HELPER = wire.node_of(USERS)
SMALL = {
    "rounds": 2,
    "data": {"name": "ratings", "clients": USERS, "items": 300},
    "model": {"width": 8},
    "training": {"weight_decay": 0.1},
    "privacy": {"mode": "none"},
    "strategy": {"name": "secemb", "slots": 50},
}
NOISY = {"privacy": {"mode": "distributed", "noise_multiplier": 2.0, "clip_norm": 1.0}}
NEURAL = {"model.name": "neural-recommender"}


def changed_part(message, name, change):
    parts = wire.unpack_state(message.content[wire.PROTOCOL])
    parts[name] = change(parts[name])
    message.content[wire.PROTOCOL] = wire.pack_state(parts)


def flipped(values):
    values.reshape(-1)[-1] ^= 1
    return values


def to_helper(seen, action):
    return [pair for pair in seen if wire.phase_of(pair[0]) == action]


@pytest.mark.parametrize(
    "changes",
    [{}, NEURAL, NOISY, {"sampling.dropout_rate": 0.3}, {"privacy.clip_norm": 0.5}],
    ids=["plain", "neural", "noise", "dropouts", "clipped"],
)
def test_the_three_layouts_give_the_same_bits(changes):
    ideal, flat, bucketed = (
        fedpriv.run(SMALL, overrides=changes | {"strategy.layout": layout})
        for layout in ("ideal", "flat", "bucketed")
    )
    assert weights_of(ideal).tobytes() == weights_of(flat).tobytes()
    assert weights_of(ideal).tobytes() == weights_of(bucketed).tobytes()
    assert not np.array_equal(weights_of(ideal), federation_of(SMALL, changes).weights)
    dropped = 2 * USERS - bucketed.summary["cost"]["client_updates"]
    assert bool(dropped) == ("sampling.dropout_rate" in changes)


@pytest.mark.parametrize("layout", ["flat", "bucketed"])
def test_a_client_trains_on_the_exact_bits_of_its_own_rows(layout, monkeypatch):
    federation, turns = federation_of(SMALL, {"strategy.layout": layout}), []
    half, table = federation.transport.app.half, federation.weights.reshape(300, 8)
    train = half.updates
    monkeypatch.setattr(half, "updates", lambda turn: turns.append(turn) or train(turn))
    federation.run_round()
    (turn,) = turns
    for client, model, rows in zip(turn.clients, turn.models, turn.table_rows, strict=True):
        assert set(rows) <= set(half.table_rows(client))
        assert len(rows) == min(len(half.table_rows(client)), 50)
        assert model[: 8 * len(rows)].tobytes() == table[rows].tobytes()


@pytest.mark.parametrize("model", ["matrix-factorisation", "neural-recommender"])
def test_an_update_is_minus_the_gradient_at_the_users_fitted_vector(model):
    federation = federation_of(SMALL, {"model.name": model, "strategy.slots": 300})
    half, module = (
        federation.transport.app.half,
        federation.transport.app.half.site.network.module(),
    )
    own = half.site.partition.rows_of(0)
    items, ratings = half.site.data.inputs[own], half.site.data.labels[own]
    vectors = module(torch.from_numpy(items)).double()
    user, offset = fit_user(vectors.detach().numpy(), ratings, ridge=10)
    errors = vectors @ torch.from_numpy(user) + offset - torch.from_numpy(ratings)
    (errors.square().sum() / 2 + 0.1 / 2 * module.table[items].square().sum()).backward()
    dense = [weights.grad.reshape(-1) / len(items) for weights in module.tower.parameters()]
    expected = -torch.cat([module.table.grad[items].reshape(-1), *dense]).numpy()
    _, seen = played(SMALL, {"model.name": model, "strategy": {"slots": 300, "layout": "plain"}})
    assert uploads_in(seen)[0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("layout", "keys", "depth"), [("flat", 50, 9), ("bucketed", 75, 4)])
def test_messages_have_one_length_whatever_a_user_rated(layout, keys, depth):
    federation, seen = played(SMALL, NEURAL | {"strategy.layout": layout})
    rated = federation.transport.app.half.site.partition.sizes
    assert rated.min() < 50 < rated.max()
    up, down = np.zeros((2, USERS), dtype=int)
    for asked, reply in (pair for pair in seen if pair[1].metadata.src_node_id != HELPER):
        down[wire.sender_of(reply)] += wire.payload_bytes(asked)
        up[wire.sender_of(reply)] += wire.payload_bytes(reply)
    tree, dense = 16 * depth + math.ceil(depth / 4), 2 * 8 * 32
    # Beside the formula go a seed and a sealed box, and a nonce and a tag on the way down.
    assert set(up) == {keys * (tree + 4 + 4 * 8) + 4 * dense + 16 + 80}
    assert set(down) == {2 * keys * 4 * 8 + 4 * dense + 28}


def test_the_ideal_layout_reports_the_bytes_that_the_bucketed_one_sends():
    ideal, bucketed = (
        fedpriv.run(SMALL, overrides=NEURAL | {"strategy.layout": layout})
        for layout in ("ideal", "bucketed")
    )
    real = bucketed.summary["cost"]["per_user"]
    assert real["counted_from"] == "messages"
    assert ideal.summary["cost"]["per_user"] == real | {"counted_from": "formula"}
    assert "nothing was really hidden" in ideal._repr_html_()
    assert "nothing was really hidden" not in bucketed._repr_html_()


@pytest.mark.long
def test_at_93386_items_a_flat_upload_is_80_times_smaller_than_dense_sharing():
    changes = {
        "rounds": 1,
        "data.items": 93_386,
        "sampling.clients_per_round": 1,
        "strategy": {"layout": "flat", "slots": 500, "min_cohort": 1},
    }
    _, seen = played("secemb", changes)
    helper = wire.node_of(943)
    sent = [reply for _, reply in seen if reply.metadata.src_node_id != helper]
    assert len(uploads_in(seen)) == 1
    assert sum(map(wire.payload_bytes, sent)) <= 4 * 93_386 * 64 / 80


def test_what_a_client_uploads_looks_uniform_and_never_follows_the_seed():
    first, again = (uploads_in(played(SMALL, NEURAL | {"model.width": 64})[1]) for _ in range(2))
    assert has_uniform_bytes(first[0])
    assert has_uniform_bytes(first[0] - again[0])


@pytest.mark.slow
def test_the_ready_experiment_has_the_error_of_training_in_the_clear_and_no_guarantee():
    hidden, clear, alone = (
        fedpriv.run("secemb", overrides={"rounds": 10} | changes).summary
        for changes in ({}, {"strategy.layout": "plain"}, {"strategy.name": "local-only"})
    )
    assert hidden["utility"]["rmse"] == pytest.approx(clear["utility"]["rmse"], abs=1e-4)
    assert hidden["utility"]["rmse"] < alone["utility"]["rmse"] - 0.05
    assert [claim["epsilon"] for claim in hidden["privacy"]] == [None, None]
    assert hidden["data"]["synthetic"]


def test_rows_that_nobody_touched_get_the_noise_of_both_servers():
    changes = NOISY | {"data.items": 3000, "strategy.server_learning_rate": USERS}
    federation, _ = played(SMALL, changes)
    site = federation.transport.app.half.site
    moved = (federation.weights - site.network.first_weights()).reshape(3000, 8)
    untouched = np.delete(moved, site.data.inputs[site.data.train_rows], axis=0)
    assert has_normal_spread(untouched, math.sqrt(2) * 2.0)


@pytest.mark.parametrize(("adjacency", "default"), [("zero-out", True), ("replace", False)])
def test_the_claim_counts_one_servers_noise_and_no_sampling(adjacency, default):
    changes = NOISY | {"rounds": 10, "sampling.rate": 0.5, "strategy.layout": "ideal"}
    changes |= {"privacy.max_participations": 6} | (
        {} if default else {"privacy.adjacency": adjacency}
    )
    public, server = fedpriv.run(SMALL, overrides=changes).summary["privacy"]
    expected = fedpriv.epsilon(
        sampling="all", rate=1, noise_multiplier=2, rounds=6, delta=1e-5, adjacency=adjacency
    )
    assert server == public | {"observer": "server"}
    assert (server["adjacency"], server["epsilon"]) == (adjacency, pytest.approx(expected))


@pytest.mark.parametrize("part", ["box", "common"])
def test_a_client_whose_box_or_keys_were_changed_is_left_out(part):
    def is_asking(reply):
        return wire.sender_of(reply) == 3 and wire.phase_of(reply) == ASK

    def tamper(reply):
        if is_asking(reply):
            changed_part(reply, part, flipped)

    tampered, seen = played(SMALL, to_server=tamper)
    without, _ = played(SMALL, to_server=lambda reply: not is_asking(reply))
    assert sorted(uploads_in(seen)) == [0, 1, 2, 4, 5, 6, 7]
    assert np.array_equal(tampered.weights, without.weights)


@pytest.mark.parametrize(("round", "client"), [(2, 0), (1, 1)], ids=["later round", "other client"])
def test_a_replayed_request_is_left_out(round, client):
    requests = []

    def replay(reply):
        if wire.phase_of(reply) == ASK:
            requests.append(reply.content)
            if len(requests) - 1 == (round - 1) * USERS + client:
                reply.content = requests[0]

    _, seen = played(SMALL, rounds=round, to_server=replay)
    _, answer = to_helper(seen, RETRIEVE)[-1]
    assert set(range(USERS)) - set(wire.part(answer, "clients", np.int32, None)) == {client}


def test_a_client_does_not_train_on_a_changed_answer():
    def tamper(message):
        if message.metadata.dst_node_id == wire.node_of(3) and not wire.is_query(message):
            changed_part(message, "sealed", flipped)

    assert sorted(uploads_in(played(SMALL, to_nodes=tamper)[1])) == [0, 1, 2, 4, 5, 6, 7]


@pytest.mark.parametrize("action", [RETRIEVE, SUM, "train"])
def test_no_party_answers_a_step_twice(action):
    federation, seen = played(SMALL)
    asked, answered = to_helper(seen, action)[0]
    again = Message(asked.content, asked.metadata.dst_node_id, asked.metadata.message_type)
    assert answered.has_content()
    assert federation.transport.send_and_receive([again])[0].has_error()


@pytest.mark.parametrize("clients", [[0], [0, 0, 1], [0, 1, 99]], ids=str)
def test_the_second_server_refuses_a_sum_of_one_client_a_double_or_a_stranger(clients):
    def narrow(message):
        if wire.phase_of(message) == SUM:
            changed_part(message, "clients", lambda _: np.array(clients, dtype=np.int32))
            changed_part(message, "final", lambda final: final[: len(clients)])

    federation, seen = played(SMALL, to_nodes=narrow)
    assert to_helper(seen, SUM)[0][1].has_error()
    assert np.array_equal(federation.weights, federation_of(SMALL).weights)


def test_no_secret_goes_into_a_checkpoint():
    federation, _ = played(SMALL)
    assert sorted(federation.snapshot()) == ["clip_norm", "round", "weights"]


def test_a_user_with_no_rows_sends_a_zero_update():
    half = federation_of(SMALL).transport.app.half
    nothing = dict.fromkeys(("configs", "states", "samplers"), ())
    model, rows = np.ones(400, np.float32), np.arange(0)
    turn = Turn(
        phase="train",
        round=1,
        update_size=400,
        clients=[0],
        models=[model],
        table_rows=[rows],
        **nothing,
    )
    assert not half.updates(turn).any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"strategy.value_bits": 30}, "could overflow: 8 clients' values of 30 bits need 33 bits"),
        ({"strategy.value_bits": 4}, "too coarse"),
        (NOISY | {"privacy.noise_multiplier": 1e6}, "with room for the noise"),
        (NOISY | {"privacy.adjacency": "add-remove"}, "sees who takes part"),
        (NOISY | {"privacy.mode": "local"}, "which rows those are would still show"),
        (NOISY | {"strategy.layout": "plain"}, "shows each update to the server"),
        (NOISY | {"strategy.layout": "ideal", "privacy.randomness": "secure"}, "cannot be secure"),
        (NOISY | {"privacy.unit": "record"}, "can run DP-SGD"),
        ({"privacy.secure_aggregation": True}, "has a protocol of its own"),
        ({"strategy.min_cohort": 9}, "more than the 8 clients"),
        ({"strategy.name": "fedavg"}, "is for ratings"),
        ({"poisoning.name": "alie", "poisoning.clients": 1}, "attack one shared classifier"),
    ],
)
def test_an_unsound_setting_is_refused_before_any_file_is_made(changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        fedpriv.run(SMALL, overrides=changes, out="run")
    assert not (tmp_path / "run").exists()
