"""Our Grid as Flower code sees it, and the ClientApp as a deployment would call it."""

import random

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import strategy as stock

from fedpriv import RunError
from fedpriv.engine import wire
from fedpriv.engine.server import Callback
from fedpriv.engine.transport import Transport
from fedpriv.simulation.transport import LocalBackend, SimulatedTransport
from support import (
    CENTRAL,
    LOCAL,
    are_uncorrelated,
    federation_of,
    has_normal_spread,
    next_grid,
    tapped,
)


def stock_client_app():
    """Client i adds (i + 1) times its count of calls, and has i + 1 examples."""
    app = ClientApp()

    @app.train()
    def train(message, context):
        number = context.node_config["partition-id"] + 1
        calls = context.state.config_records.setdefault("calls", ConfigRecord({"count": 0}))
        calls["count"] += 1
        # This empties the record, which the strategy has put into every message.
        (weights,) = message.content["arrays"].to_numpy_ndarrays(keep_input=False)
        arrays = ArrayRecord([weights + number * calls["count"]])
        metrics = MetricRecord({"num-examples": number})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    return app


def instruction(federation, client, round=1, **config):
    content = RecordDict(
        {
            "arrays": wire.pack(federation.weights),
            "config": ConfigRecord({wire.ROUND: round, **config}),
        }
    )
    return Message(content, wire.node_of(client), "train")


def context_of(client):
    return Context(1, wire.node_of(client), {"partition-id": client}, RecordDict(), {})


@pytest.mark.parametrize(("strategy", "step"), [(stock.FedAvg, 14 / 6), (stock.FedMedian, 2)])
def test_stock_strategies_and_a_stateful_client_app_run_unchanged(strategy, step):
    grid = SimulatedTransport(stock_client_app(), 3, LocalBackend())
    result = strategy(fraction_evaluate=0.0).start(grid, ArrayRecord([np.zeros(2)]), num_rounds=3)
    assert result.arrays.to_numpy_ndarrays()[0] == pytest.approx([step * (1 + 2 + 3)] * 2)


def test_pushed_messages_are_pulled_once_and_a_missing_node_fails_at_once():
    grid = SimulatedTransport(stock_client_app(), 3, LocalBackend())
    content = RecordDict({"arrays": ArrayRecord([np.zeros(1)])})
    ids = grid.push_messages(grid.create_message(content, "train", node, "") for node in (4, 2))
    assert [reply.metadata.src_node_id for reply in grid.pull_messages(ids)] == [4, 2]
    assert grid.pull_messages(ids) == []
    with pytest.raises(ValueError, match="no node 5 among 3"):
        grid.send_and_receive([Message(content, 5, "train")])


def test_our_arrays_are_ordinary_flower_arrays():
    vector = np.arange(5, dtype=np.float32)
    assert wire.pack(vector)[wire.FLAT].data == ArrayRecord([vector])["0"].data
    state = {"count": np.array(3), "matrix": np.arange(6.0).reshape(2, 3).T, "none": np.empty(0)}
    again = wire.unpack_state(wire.pack_state(state))
    assert all(np.array_equal(again[key], state[key]) for key in state)


@pytest.mark.parametrize("privacy", [{}, CENTRAL, LOCAL], ids=["none", "central", "local"])
def test_one_message_at_a_time_gives_the_replies_of_a_chunk(tiny, privacy):
    changes = privacy | {"model.name": "mlp", "data.partition": "dirichlet"}
    federation = federation_of(tiny, changes)
    assert federation.transport.app.chunks(list(range(5))) == [[0, 1, 2, 3, 4]]
    together = federation.transport.send_and_receive(instruction(federation, i) for i in range(5))
    for client, reply in enumerate(together):
        alone = federation.transport.app(instruction(federation, client), context_of(client))
        assert wire.vector_of(alone) == pytest.approx(wire.vector_of(reply), abs=1e-6)
        assert set(alone.content) == set(reply.content)


@pytest.mark.parametrize("privacy", [CENTRAL, LOCAL], ids=["central", "local"])
def test_a_private_reply_holds_the_update_and_nothing_else(tiny, privacy):
    federation = federation_of(tiny, privacy)
    reply = federation.transport.app(instruction(federation, 0), context_of(0))
    assert {name: list(record) for name, record in reply.content.items()} == {"arrays": ["flat"]}


def test_the_server_cannot_talk_a_client_out_of_its_policy(tiny):
    pleas = {wire.CLIP_NORM: 1e9, "noise-multiplier": 0.0, "randomizer": "none"}
    central = federation_of(tiny, CENTRAL | {"privacy.clip_norm": 1e-3})
    reply = central.transport.app(instruction(central, 0, **pleas), context_of(0))
    assert np.linalg.norm(wire.vector_of(reply)) == pytest.approx(1e-3, rel=1e-4)
    local = federation_of(tiny, LOCAL)
    reply = local.transport.app(instruction(local, 0, **pleas), context_of(0))
    assert has_normal_spread(wire.vector_of(reply), 0.5)


def test_a_client_declines_a_repeated_round_and_any_past_its_cap(tiny):
    federation = federation_of(tiny, LOCAL | {"rounds": 9, "privacy.max_participations": 2})
    context = context_of(0)
    replies = [
        federation.transport.app(instruction(federation, 0, r), context) for r in (3, 3, 2, 5, 6)
    ]
    assert [reply.has_content() for reply in replies] == [True, False, False, True, False]


@pytest.mark.parametrize("randomness", ["seeded", "secure"])
def test_two_clients_in_two_rounds_send_four_independent_noises(tiny, randomness):
    changes = LOCAL | {"training.learning_rate": 0, "privacy.randomness": randomness}

    def noises():
        federation = federation_of(tiny, changes)
        asked = ([instruction(federation, client, round) for client in (0, 1)] for round in (1, 2))
        return [
            wire.vector_of(r) for two in asked for r in federation.transport.send_and_receive(two)
        ]

    first, second = noises(), noises()
    assert are_uncorrelated(first)
    # With secure randomness, knowing the seed and every setting does not give the noise.
    assert are_uncorrelated(first + second) == (randomness == "secure")


def test_an_exception_becomes_an_error_reply_without_its_text(tiny, sample_plugins):
    federation = federation_of(tiny, {"strategy.name": "raising"})
    (reply,) = federation.transport.send_and_receive([instruction(federation, 0, round=3)])
    assert reply.error.code == 2
    assert "patient" not in reply.error.reason


class Meddling(Transport):
    """Stands for any other transport, and changes the replies on their way to the server."""

    def __init__(self, inner, meddle):
        super().__init__()
        self.inner, self.meddle = inner, meddle

    def get_node_ids(self):
        return self.inner.get_node_ids()

    def exchange(self, messages):
        return self.meddle(self.inner.send_and_receive(messages))


def after_meddling(experiment, changes, meddle):
    federation = federation_of(experiment, changes)
    meddling = Meddling(federation.transport, meddle)
    meddling.clients_per_node = federation.transport.clients_per_node
    federation.transport = meddling
    federation.run_round()
    return federation.weights


def test_the_order_of_replies_does_not_matter(tiny):
    changes = CENTRAL | {"data.clients": 30}
    shuffled = after_meddling(tiny, changes, lambda replies: random.Random(0).sample(replies, 30))
    assert shuffled.tobytes() == after_meddling(tiny, changes, list).tobytes()


@pytest.mark.parametrize(("silent", "moves"), [(2, True), (3, False)])
def test_cafcor_goes_on_without_silent_clients_while_the_honest_can_be_a_majority(
    tiny, silent, moves
):
    changes = LOCAL | {"privacy.mode": "correlated", "strategy": {"name": "cafcor", "malicious": 1}}
    assert after_meddling(tiny, changes, lambda replies: replies[silent:]).any() == moves


def forged(replies, vector, rows=1):
    replies[0].content["arrays"] = wire.pack(vector)
    replies[0].content["metrics"] = MetricRecord({wire.ROWS: rows})
    return replies


@pytest.mark.parametrize("strategy", ["fedavg", "median"])
@pytest.mark.parametrize(
    "vector",
    [
        np.full(7850, np.nan, "f4"),
        np.full(7850, np.inf, "f4"),
        np.ones(1, "f4"),
        np.ones(7850, int),
    ],
    ids=["nan", "inf", "short", "integers"],
)
@pytest.mark.parametrize("privacy", [{}, {"privacy.clip_norm": 1.0}, LOCAL], ids=str)
def test_the_server_lets_no_malformed_update_in(tiny, sample_plugins, privacy, vector, strategy):
    changes = privacy | {"training.learning_rate": 0, "strategy.name": strategy}
    if privacy is LOCAL:
        changes["privacy.noise_multiplier"] = 0
    assert not after_meddling(tiny, changes, lambda replies: forged(replies, vector)).any()


def test_one_client_moves_the_mean_by_the_clip_norm_at_most(tiny):
    """It skips its own clipping, claims a billion rows and replies three times."""
    changes = CENTRAL | {"training.learning_rate": 0}
    honest = after_meddling(tiny, changes, list)
    huge = np.full(7850, 1e30, dtype=np.float32)
    moved = after_meddling(tiny, changes, lambda replies: forged(replies, huge, 10**9) * 3)
    assert np.linalg.norm(moved - honest) == pytest.approx(0.5 / 5, rel=1e-4)


def test_a_strategy_that_needs_the_sum_refuses_a_grid_without_the_noise(tiny):
    federation = federation_of(tiny, CENTRAL)
    with pytest.raises(RunError, match="only on a SummingGrid"):
        federation.strategy.start(federation.transport, wire.pack(federation.weights))


def test_a_strategy_cannot_use_a_rounds_grid_for_another_round(tiny):
    server = federation_of(tiny, CENTRAL)
    with pytest.raises(RunError, match="asked for round 2 during round 1"):
        server.strategy.start(next_grid(server), wire.pack(server.weights), num_rounds=2)


def test_a_round_is_sampled_then_charged_then_sent_and_callbacks_stand_around_it(tiny):
    server, steps = federation_of(tiny, CENTRAL), []

    class Noting(Callback):
        def before_round(self, server):
            steps.append(("before", server.round, server.ledger.spending.events.total()))

        def after_round(self, server, result):
            steps.append(("after", server.round, server.ledger.spending.events.total()))

    def note_the_first(message):
        if steps[-1][0] != "sent":
            steps.append(("sent", server.round, server.ledger.spending.events.total()))

    tapped(server, to_nodes=note_the_first)
    server.run(Noting(), until=lambda: server.round == 1)
    assert steps == [("before", 0, 0), ("sent", 0, 1), ("after", 1, 1)]


def test_the_server_cannot_pass_the_planned_rounds(tiny):
    ours = federation_of(tiny, CENTRAL)
    ours.run()
    with pytest.raises(RunError, match="covers rounds 1 to 2"):
        ours.run_round()
