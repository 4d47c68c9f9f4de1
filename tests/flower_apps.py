"""Ordinary Flower apps, written as a Flower user would, with nothing of fedpriv's in them."""

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

import fedpriv
from fedpriv.engine import wire


def record_of(**arrays):
    return ArrayRecord({name: Array(np.asarray(values)) for name, values in arrays.items()})


def zeros(size=4000):
    return record_of(weight=np.zeros((size // 4, 4), np.float32))


def flat(record):
    return np.concatenate([a.ravel() for a in record.to_numpy_ndarrays()]).astype(np.float64)


def regression_client(mods=()):
    """Each node fits its own data, with a step that shrinks with the count in its state."""
    app = ClientApp(mods=list(mods))

    @app.train()
    def train(message, context):
        config, node = message.content["config"], context.node_config["partition-id"]
        visits = context.state.config_records.get("visits", ConfigRecord())
        visits[config["run"]] = visits.get(config["run"], 0) + 1
        context.state["visits"] = visits
        generator, rows = np.random.default_rng(node), 10 + 3 * node
        inputs, labels = generator.normal(size=(rows, 6)), generator.normal(size=(rows, 2))
        weight, bias = start = message.content["arrays"].to_numpy_ndarrays()
        for _ in range(3):
            errors, rate = (inputs @ weight + bias - labels) / rows, 0.3 / visits[config["run"]]
            pull = config.get("proximal-mu", 0) * (weight - start[0])
            weight, bias = weight - rate * (inputs.T @ errors + pull), bias - rate * errors.sum(0)
        arrays = {"weight": Array(weight.astype("f4")), "bias": Array(bias.astype("f4"))}
        metrics = MetricRecord({"num-examples": rows, "train_loss": float(np.sum(errors**2))})
        content = RecordDict({"arrays": ArrayRecord(arrays), "metrics": metrics})
        return Message(content, reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        weight = message.content["arrays"]["weight"].numpy()
        size = float(np.abs(weight).sum()) * context.node_config["num-partitions"]
        metrics = MetricRecord({"num-examples": 1, "size": size})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    return app


def shifting_client(shift, mods=()):
    """Adds `shift(node, round)` to every real weight, and reports what it should not."""
    app = ClientApp(mods=list(mods))

    @app.train()
    def train(message, context):
        step = shift(context.node_config["partition-id"], message.content["config"]["server-round"])
        sent = {name: array.numpy() for name, array in message.content["arrays"].items()}
        moved = {name: a + (step if a.dtype.kind == "f" else 7) for name, a in sent.items()}
        content = {
            "arrays": record_of(**moved),
            "metrics": MetricRecord({"num-examples": 10**9, "loss": 0.25}),
            "notes": ConfigRecord({"patient": "secret"}),
        }
        return Message(RecordDict(content), reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        metrics = MetricRecord({"num-examples": 12, "loss": 0.25})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    return app


def served(main, client_app, nodes, **options):
    """Returns what `main(grid)` returns inside a ServerApp."""
    app, found = ServerApp(), []
    app.main()(lambda grid, context: found.append(main(grid)))
    fedpriv.simulate(app, client_app, nodes, **options)
    return found[0]


class ForeignGrid(wire.SynchronousGrid):
    """Like a SuperLink's: ids are random 64-bit numbers, and replies come in any order."""

    def __init__(self, app, nodes):
        super().__init__()
        self.app = app
        self.ids = np.random.default_rng(0).integers(2**64, size=nodes, dtype=np.uint64).tolist()
        self.connected = set(self.ids)
        self.asked = []

    def get_node_ids(self):
        return self.connected

    def exchange(self, messages):
        self.asked += messages
        return [self._answer(message) for message in reversed(messages)]

    def _answer(self, message):
        node = message.metadata.dst_node_id
        assert node in self.connected
        context = Context(1, node, {"partition-id": self.ids.index(node)}, RecordDict(), {})
        return self.app(wire.private_copy(message), context)


def replies_of(app, rounds=1, nodes=2, arrays=zeros, kind="train"):
    def main(grid):
        configure = getattr(FedAvg(), f"configure_{kind}")
        asked = (configure(n + 1, arrays(), ConfigRecord(), grid) for n in range(rounds))
        return [reply for messages in asked for reply in grid.send_and_receive(messages)]

    return served(main, app, nodes)
