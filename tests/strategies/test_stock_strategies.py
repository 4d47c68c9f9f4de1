"""Flower's own strategies, named in an experiment."""

import inspect

import numpy as np
import pytest
from flower_apps import flat, record_of, served
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import strategy as stock

import fedpriv
from fedpriv.engine import wire
from fedpriv.settings import plugins
from support import CENTRAL, LOCAL, federation_of, has_normal_spread, played, tapped, weights_of

ON_THE_MEAN = {
    "FedAvg": {},
    "FedAvgM": {"server_momentum": 0.9, "server_learning_rate": 0.5},
    "FedProx": {"proximal_mu": 0.5},
    "FedAdam": {"eta": 0.01},
    "FedYogi": {"beta_1": 0.5},
    "FedAdagrad": {"tau": 0.01},
}
ON_EACH = {
    "FedMedian": {},
    "FedTrimmedAvg": {"beta": 0.3},
    "Krum": {"num_malicious_nodes": 1},
    "MultiKrum": {"num_malicious_nodes": 1, "num_nodes_to_select": 3},
    "Bulyan": {"num_malicious_nodes": 0},
}
OPTIONS = ON_THE_MEAN | ON_EACH


def named(name):
    return {"strategy": {"name": f"flower-{name.lower()}", **OPTIONS.get(name, {})}}


@pytest.mark.parametrize("name", OPTIONS)
def test_it_gives_the_model_that_flowers_own_loop_makes_of_the_same_updates(tiny, name):
    federation, seen = played(tiny | named(name) | {"rounds": 3}, rounds=3)
    updates = {
        (wire.sender_of(reply), wire.config_of(asked)[wire.ROUND]): wire.vector_of(reply)
        for asked, reply in seen
    }
    client = ClientApp()

    @client.train()
    def replay(message, context):
        key = context.node_config["partition-id"], message.content["config"]["server-round"]
        weights = record_of(flat=flat(message.content["arrays"]) + updates[key])
        content = RecordDict({"arrays": weights, "metrics": MetricRecord({"num-examples": 60})})
        return Message(content, reply_to=message)

    strategy = getattr(stock, name)(fraction_evaluate=0.0, **OPTIONS[name])
    first = record_of(flat=np.zeros(7850))
    result = served(lambda grid: strategy.start(grid, first, 3), client, 5)
    assert np.abs(federation.weights).max() > 1e-4
    assert np.abs(federation.weights - flat(result.arrays)).max() < 1e-6


@pytest.mark.parametrize("name", OPTIONS)
def test_its_defaults_are_flowers(name):
    kind = plugins.find("strategy", f"flower-{name.lower()}", key="strategy.name")
    theirs = inspect.signature(getattr(stock, name)).parameters
    options = kind()._options()
    assert options == {key: theirs[key].default for key in options}


def test_fedprox_reaches_the_clients(tiny):
    tiny["training"] = {"epochs": 3}
    own = fedpriv.run(tiny | {"strategy": {"proximal_mu": 0.5}})
    assert np.allclose(weights_of(fedpriv.run(tiny | named("FedProx"))), weights_of(own), atol=1e-7)
    assert not np.allclose(weights_of(fedpriv.run(tiny)), weights_of(own), atol=1e-6)


@pytest.mark.parametrize("name", ["FedAvgM", "FedAdam"])
def test_its_state_is_in_the_snapshot(tiny, name):
    whole, _ = played(tiny | named(name), rounds=2)
    first, _ = played(tiny | named(name))
    second = federation_of(tiny | named(name))
    second.restore(first.snapshot())
    second.run_round()
    assert np.array_equal(second.weights, whole.weights)


@pytest.mark.parametrize("name", ON_THE_MEAN)
def test_one_that_needs_only_the_mean_earns_the_central_claim(tiny, name):
    settings = CENTRAL | {"sampling.rate": 0.5}
    claims = fedpriv.run(tiny | named(name), overrides=settings).summary["privacy"]
    expected = fedpriv.epsilon(
        sampling="poisson", rate=0.5, noise_multiplier=1, rounds=2, delta=1e-5
    )
    assert [claim["epsilon"] for claim in claims] == [expected, None]


def test_the_noise_comes_before_the_optimiser_and_its_state(tiny):
    settings = CENTRAL | {"training.learning_rate": 0}
    federation, _ = played(tiny | named("FedAdam"), settings)
    assert has_normal_spread(federation.strategy.state["m_t"], (1 - 0.9) * 0.5 / 5)


@pytest.mark.parametrize("name", ON_EACH)
def test_one_that_reads_each_update_gets_local_noise_and_no_claim_on_the_sum(tiny, name):
    for mode in ("central", "distributed"):
        with pytest.raises(fedpriv.InputError, match="reads each update"):
            fedpriv.run(tiny | named(name), overrides=CENTRAL | {"privacy.mode": mode})
    claims = fedpriv.run(tiny | named(name), overrides=LOCAL).summary["privacy"]
    expected = fedpriv.epsilon(
        sampling="all", rate=1, noise_multiplier=1, rounds=2, delta=1e-5, adjacency="replace"
    )
    assert [claim["epsilon"] for claim in claims] == [expected, expected]


def test_a_median_suffers_less_from_a_poisoner_than_the_mean(tiny):
    tiny |= {"rounds": 5, "poisoning": {"name": "sign-flip", "clients": 2}}
    scores = [
        fedpriv.run(tiny | named(n)).summary["utility"]["loss"] for n in ("FedMedian", "FedAvg")
    ]
    assert scores[0] < scores[1] - 0.05


def test_a_round_without_replies_keeps_the_model_and_says_so(tiny):
    federation = federation_of(tiny | named("Krum"))
    tapped(federation, to_server=lambda reply: False)
    federation.run_round()
    assert "too few clients" in federation.strategy.take_raised_warnings()[0]
    assert not federation.weights.any()


@pytest.mark.parametrize("name", [stock.FedAdam, "FedAdam", "flwr.serverapp.strategy:FedAdam"])
def test_flowers_class_and_its_names_do_as_well(tiny, name):
    run = fedpriv.run(tiny | {"strategy": {"name": name, "eta": 0.01}})
    assert np.array_equal(weights_of(run), weights_of(fedpriv.run(tiny | named("FedAdam"))))


class Mine(stock.FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        return super().configure_train(server_round, arrays, ConfigRecord(), grid)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"name": "QFedAvg"}, "training loss"),
        ({"name": "flower-fedxgbbagging"}, "XGBoost"),
        ({"name": stock.DifferentialPrivacyServerSideFixedClipping}, "global generator"),
        ({"name": "DifferentialPrivacyClientSideAdaptiveClipping"}, "global generator"),
        ({"name": "flwr.server.strategy:FedAdam"}, "legacy"),
        ({"name": Mine}, "not one of Flower's own"),
        ({"name": "flower-fedadam", "fraction_train": 0.5}, "sampling.rate"),
        ({"name": "flower-fedadam", "eta_l": 0.5}, "training.learning_rate"),
        ({"name": "flower-fedadam", "beta_one": 0.5}, "Did you mean strategy.beta_"),
        ({"name": "flower-fedadam", "eta": float("nan")}, "strategy.eta = nan"),
        ({"name": "flower-fedtrimmedavg", "beta": 0.5}, "below 0.5"),
        ({"name": "flower-krum", "num_malicious_nodes": 3}, "honest majority"),
        ({"name": "flower-multikrum", "num_nodes_to_select": 6}, "needs 6 clients"),
        ({"name": "flower-bulyan", "malicious": 1}, "needs 7 clients"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(tiny, table, message):
    with pytest.raises(fedpriv.InputError, match=message):
        fedpriv.run(tiny | {"strategy": table})
