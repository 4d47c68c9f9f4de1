"""The workload on pfl: federated averaging with its central Gaussian mechanism."""

from typing import Any

import torch
import workload
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from pfl.privacy import CentrallyAppliedPrivacyMechanism, GaussianMechanism
from torch import nn
from workload import Outcome, Recipe, Task


class Classifier(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def loss(self, inputs: torch.Tensor, labels: torch.Tensor, eval: bool = False) -> torch.Tensor:
        return nn.functional.cross_entropy(self.network(inputs), labels)

    def metrics(self, inputs: torch.Tensor, labels: torch.Tensor, eval: bool = True) -> Any:
        # pfl scores each user in its first round; the workload has no scoring.
        return {}


class Clock(TrainingProcessCallback):
    def __init__(self, recipe: Recipe) -> None:
        self._now = recipe.clock
        self.round_ends: list[float] = []

    def after_central_iteration(self, *_: Any, **__: Any) -> tuple[bool, Metrics]:
        self.round_ends.append(self._now())
        return False, Metrics()


def train(
    network: nn.Module, inputs: torch.Tensor, labels: torch.Tensor, recipe: Recipe
) -> list[float]:
    """Takes rows as [client, row, ...], and returns when each round ended."""
    classifier = Classifier(network)
    model = PyTorchModel(
        classifier,
        local_optimizer_create=torch.optim.SGD,
        central_optimizer=torch.optim.SGD(classifier.parameters(), lr=1.0),
    )
    users = FederatedDataset(
        lambda user: Dataset((inputs[user], labels[user])),
        get_user_sampler("random", list(range(len(labels)))),
    )
    noise = GaussianMechanism(recipe.clip_norm, recipe.noise_multiplier)
    clock = Clock(recipe)
    FederatedAveraging().run(
        algorithm_params=NNAlgorithmParams(
            central_num_iterations=recipe.rounds,
            evaluation_frequency=10**9,
            train_cohort_size=recipe.cohort,
            val_cohort_size=None,
        ),
        backend=SimulatedBackend(users, None, [CentrallyAppliedPrivacyMechanism(noise)]),
        model=model,
        model_train_params=NNTrainHyperParams(
            local_num_epochs=1,
            local_learning_rate=recipe.learning_rate,
            local_batch_size=recipe.batch_size,
        ),
        callbacks=[clock],
        send_metrics_to_platform=False,
    )
    return clock.round_ends


def measure(task: Task) -> Outcome:
    inputs, labels, *test = workload.load_tensors(task.data)
    model = workload.first_model(task.workload)
    round_ends = train(model, inputs, labels, Recipe(rounds=task.rounds))
    return workload.peer_outcome(round_ends, model, *test)


if __name__ == "__main__":
    workload.main(measure)
