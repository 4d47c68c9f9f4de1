"""`fedpriv.simulate` runs unmodified Flower apps as Flower's own simulation does."""

import random

import numpy as np
import pytest
from flower_apps import flat, record_of, regression_client, served, shifting_client, zeros
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp import strategy as stock

import fedpriv
from fedpriv.engine import wire
from fedpriv.flower import PrivateStrategy
from fedpriv.flower.mod import is_simulated
from fedpriv.simulation.ray_runtime import ray_runtime

NODES = 8
EVERYONE = dict.fromkeys(("min_train_nodes", "min_evaluate_nodes", "min_available_nodes"), NODES)
STRATEGIES = {
    "FedAvg": {},
    "FedAvgM": {"server_momentum": 0.9},
    "FedProx": {"proximal_mu": 0.5},
    "FedAdam": {},
    "FedYogi": {},
    "FedAdagrad": {},
    "QFedAvg": {"client_learning_rate": 0.3},
    "FedMedian": {},
    "FedTrimmedAvg": {},
    "Krum": {"num_malicious_nodes": 1},
    "MultiKrum": {"num_malicious_nodes": 1, "num_nodes_to_select": 4},
    "Bulyan": {"num_malicious_nodes": 1},
}


def every_strategy(results):
    app = ServerApp()

    @app.main()
    def main(grid, context):
        for name, options in STRATEGIES.items():
            evaluates = float(name == "FedAvg")
            strategy = getattr(stock, name)(fraction_evaluate=evaluates, **EVERYONE, **options)
            first = record_of(weight=np.full((6, 2), 0.1, "f4"), bias=np.zeros(2, "f4"))
            config = ConfigRecord({"run": name})
            results[name] = strategy.start(grid, first, num_rounds=3, train_config=config)
        ours = PrivateStrategy(num_nodes=NODES, privacy={"mode": "none"})
        results["ours"] = ours.start(grid, first, train_config=ConfigRecord({"run": "ours"}))

    return app


@pytest.mark.slow
def test_it_matches_flowers_own_simulation_in_process_and_on_ray():
    from flwr.simulation import run_simulation

    def only_in_a_simulation(message, context, call_next):
        """By this the mod knows that it may start each run afresh."""
        assert is_simulated(context)
        return call_next(message, context)

    theirs, ours, on_ray = {}, {}, {}
    fedpriv.simulate(every_strategy(ours), regression_client(), NODES)
    with ray_runtime(cpus=1, object_store_bytes=200 * 10**6):
        fedpriv.simulate(
            every_strategy(on_ray), regression_client(), NODES, backend="ray", workers=1
        )
        client = regression_client([only_in_a_simulation])
        resources = {"client_resources": {"num_cpus": 1, "num_gpus": 0.0}}
        with wire.cheap_collections():
            run_simulation(every_strategy(theirs), client, NODES, "ray", resources)
    assert list(theirs) == [*STRATEGIES, "ours"]
    assert np.abs(flat(theirs["ours"].arrays) - flat(theirs["FedAvg"].arrays)).max() < 1e-6
    for name, result in theirs.items():
        assert np.abs(flat(result.arrays)[:12] - 0.1).max() > 0.01
        assert np.abs(flat(ours[name].arrays) - flat(result.arrays)).max() < 1e-6, name
        assert np.array_equal(flat(on_ray[name].arrays), flat(ours[name].arrays)), name
    scores = [run["FedAvg"].evaluate_metrics_clientapp[3]["size"] for run in (ours, theirs)]
    assert scores[0] == pytest.approx(scores[1], rel=1e-6)


def test_both_apps_get_the_run_config_and_a_node_answers_its_messages_in_turn():
    client, server = ClientApp(), ServerApp()

    @client.query()
    def count(message, context):
        seen = context.state.config_records.get("seen", ConfigRecord({"count": 0}))
        seen["count"] += context.run_config["local.step"]
        context.state["seen"] = seen
        return Message(RecordDict({"seen": ConfigRecord(dict(seen))}), reply_to=message)

    @server.main()
    def main(grid, context):
        node = next(iter(grid.get_node_ids()))
        asked = [Message(RecordDict(), node, "query") for _ in range(context.run_config["times"])]
        replies = grid.pull_messages(grid.push_messages(asked))
        context.state["found"] = ConfigRecord(
            {"counts": [r.content["seen"]["count"] for r in replies]}
        )

    context = fedpriv.simulate(server, client, 2, run_config={"times": 3, "local": {"step": 5}})
    assert context.state["found"]["counts"] == [5, 10, 15]


def test_a_failing_client_costs_only_its_own_reply_and_its_traceback_is_logged(caplog):
    def main(grid):
        strategy = stock.FedAvg(fraction_evaluate=0.0)
        return grid.send_and_receive(strategy.configure_train(1, zeros(), ConfigRecord(), grid))

    replies = served(main, shifting_client(lambda node, _: 1 / (node - 3)), 32)
    assert [reply.has_error() for reply in replies] == [node == 3 for node in range(32)]
    assert "ZeroDivisionError" in caplog.text


def test_a_client_that_seeds_the_global_generators_does_not_fix_the_servers():
    draws = []

    def reseed(node, round):
        random.seed(0)
        np.random.seed(0)  # noqa: NPY002
        return 0.0

    def note(*_):
        draws.append((random.random(), np.random.random()))  # noqa: NPY002

    strategy = stock.FedAvg(fraction_evaluate=0.0)
    served(
        lambda grid: strategy.start(grid, zeros(), 3, evaluate_fn=note), shifting_client(reseed), 2
    )
    assert [len(set(column)) for column in zip(*draws, strict=True)] == [4, 4]


@pytest.mark.slow
def test_legacy_apps_run():
    from flwr.client import NumPyClient
    from flwr.common import ndarrays_to_parameters
    from flwr.server import ServerAppComponents, ServerConfig
    from flwr.server.strategy import FedAvg

    class Client(NumPyClient):
        def __init__(self, node):
            self.node = node

        def fit(self, parameters, config):
            return [parameters[0] + self.node], 1, {}

    models = []
    strategy = FedAvg(
        fraction_evaluate=0.0,
        min_fit_clients=4,
        min_available_clients=4,
        initial_parameters=ndarrays_to_parameters([np.zeros(3)]),
        evaluate_fn=lambda round, weights, config: models.append(weights[0]),
    )
    parts = ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=2))
    client = ClientApp(lambda context: Client(context.node_config["partition-id"]).to_client())
    fedpriv.simulate(ServerApp(server_fn=lambda context: parts), client, 4)
    assert np.array_equal(models, [[0] * 3, [1.5] * 3, [3] * 3])


def test_a_strategy_that_would_wait_for_ever_fails_at_once():
    strategy = stock.FedAvg(min_available_nodes=5)
    with pytest.raises(fedpriv.InputError, match="waits for 5 nodes, and num_nodes = 4"):
        served(lambda grid: strategy.start(grid, zeros()), shifting_client(max), 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_nodes": 0}, "num_nodes = 0"),
        ({"num_nodes": True}, "num_nodes = true"),
        ({"backend": "rey"}, 'Did you mean "ray"'),
        ({"workers": 2}, "no effect"),
        ({"run_config": "rounds=3"}, "run_config"),
        ({"client_app": ServerApp()}, "Give a Flower ClientApp"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    usual = {"server_app": ServerApp(), "client_app": ClientApp(), "num_nodes": 2}
    with pytest.raises(fedpriv.InputError, match=message):
        fedpriv.simulate(**usual | arguments)
