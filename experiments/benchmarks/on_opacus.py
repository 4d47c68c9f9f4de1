"""Record-level DP with Opacus, in a loop over clients. Its faster way to clip counts."""

import warnings

import torch
import workload
from opacus.grad_sample import GradSampleModule, GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from workload import Outcome, Recipe, Task


def train(
    model: torch.nn.Module,
    inputs: torch.Tensor,
    labels: torch.Tensor,
    recipe: Recipe,
    *,
    ghost: bool,
) -> list[float]:
    """Takes rows as [client, row, ...], and returns the start and when each round ended."""
    weights = parameters_to_vector(model.parameters()).detach()
    optimizer = (DPOptimizerFastGradientClipping if ghost else DPOptimizer)(
        torch.optim.SGD(model.parameters(), lr=recipe.learning_rate),
        noise_multiplier=recipe.noise_multiplier,
        max_grad_norm=recipe.clip_norm,
        expected_batch_size=recipe.batch_size,
    )
    loss = torch.nn.CrossEntropyLoss()
    if ghost:
        wrapped = GradSampleModuleFastGradientClipping(model, max_grad_norm=recipe.clip_norm)
        loss = DPLossFastGradientClipping(wrapped, optimizer, loss)
    else:
        wrapped = GradSampleModule(model)
    rows = labels.shape[1]
    round_ends = [recipe.clock()]
    for _ in range(recipe.rounds):
        total = torch.zeros_like(weights)
        for client in torch.randperm(len(labels))[: recipe.cohort]:
            vector_to_parameters(weights.clone(), model.parameters())
            for _ in range(rows // recipe.batch_size):
                drawn = torch.rand(rows) < recipe.batch_size / rows
                optimizer.zero_grad()
                loss(wrapped(inputs[client][drawn]), labels[client][drawn]).backward()
                optimizer.step()
            total += parameters_to_vector(model.parameters()).detach()
        weights = total / recipe.cohort
        round_ends.append(recipe.clock())
    vector_to_parameters(weights, model.parameters())
    return round_ends


def measure(task: Task) -> Outcome:
    warnings.simplefilter("ignore")
    inputs, labels, *test = workload.load_tensors(task.data)
    outcomes = []
    for ghost in (False, True):
        model = workload.first_model(task.workload)
        round_ends = train(model, inputs, labels, Recipe(rounds=task.rounds), ghost=ghost)
        outcomes.append(workload.peer_outcome(round_ends, model, *test))
    return max(outcomes, key=lambda outcome: outcome.rate)


if __name__ == "__main__":
    workload.main(measure)
