"""The workload on stock Flower: its Ray simulation, FedAvg and client-side fixed clipping."""

# isort: off
# This import comes first because it turns off Flower's and Ray's calls to outside hosts.
from fedpriv.simulation.ray_runtime import ray_runtime

# isort: on
import logging
import time
from collections.abc import Callable
from typing import Any

import ray
import torch
import workload
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import fixedclipping_mod
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import DifferentialPrivacyClientSideFixedClipping, FedAvg
from flwr.simulation import run_simulation
from workload import Outcome, Task

ACTORS = 2


def make_client_app(name: str, fetch: Callable[[], Any]) -> ClientApp:
    app = ClientApp(mods=[fixedclipping_mod])

    @app.train()
    def train(message: Message, context: Context) -> Message:
        logging.getLogger("flwr").setLevel(logging.ERROR)
        client = int(context.node_config["partition-id"])
        inputs, labels = (torch.tensor(array[client]) for array in fetch())
        model = workload.make_model(name)
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        optimizer = torch.optim.SGD(model.parameters(), lr=workload.LEARNING_RATE)
        for rows in torch.arange(len(labels)).split(workload.BATCH_SIZE):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs[rows]), labels[rows]).backward()
            optimizer.step()
        counts = MetricRecord({"num-examples": len(labels)})
        content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": counts})
        return Message(content, reply_to=message)

    return app


def run_on_flower(server_app: ServerApp, name: str, data: Any) -> None:
    with ray_runtime(cpus=ACTORS, object_store_bytes=10**9):
        shared = ray.put(data)
        run_simulation(
            server_app,
            make_client_app(name, lambda: ray.get(shared)),
            num_supernodes=workload.CLIENTS,
            backend_config={"client_resources": {"num_cpus": 1, "num_gpus": 0.0}},
        )


def measure(task: Task, run: Callable[[ServerApp, str, Any], None] = run_on_flower) -> Outcome:
    logging.getLogger("flwr").setLevel(logging.ERROR)
    inputs, labels, *test = workload.load_tensors(task.data)
    model = workload.first_model(task.workload)
    round_ends: list[float] = []
    server_app = ServerApp()

    @server_app.main()
    def serve(grid: Grid, context: Context) -> None:
        averaging = FedAvg(
            fraction_train=workload.COHORT / workload.CLIENTS,
            fraction_evaluate=0.0,
            min_train_nodes=workload.COHORT,
            min_available_nodes=workload.CLIENTS,
        )
        strategy = DifferentialPrivacyClientSideFixedClipping(
            averaging, workload.NOISE_MULTIPLIER, workload.CLIP_NORM, workload.COHORT
        )
        result = strategy.start(
            grid,
            ArrayRecord(model.state_dict()),
            num_rounds=task.rounds,
            evaluate_fn=lambda *_: round_ends.append(time.perf_counter()),
        )
        model.load_state_dict(result.arrays.to_torch_state_dict())

    run(server_app, task.workload, (inputs.numpy(), labels.numpy()))
    # Flower also calls the clock before its first round.
    return workload.peer_outcome(round_ends[1:], model, *test)


if __name__ == "__main__":
    workload.main(measure)
