"""Record-level DP with Opacus, in a loop over clients. Its faster way to clip counts."""

import time
import warnings

import torch
import workload
from opacus.grad_sample import GradSampleModule, GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from workload import Outcome, Task


def train(task: Task, tensors: tuple[torch.Tensor, ...], *, ghost: bool) -> Outcome:
    inputs, labels, *test = tensors
    model = workload.first_model(task.workload)
    weights = parameters_to_vector(model.parameters()).detach()
    optimizer = (DPOptimizerFastGradientClipping if ghost else DPOptimizer)(
        torch.optim.SGD(model.parameters(), lr=workload.LEARNING_RATE),
        noise_multiplier=workload.NOISE_MULTIPLIER,
        max_grad_norm=workload.CLIP_NORM,
        expected_batch_size=workload.BATCH_SIZE,
    )
    loss = torch.nn.CrossEntropyLoss()
    if ghost:
        wrapped = GradSampleModuleFastGradientClipping(model, max_grad_norm=workload.CLIP_NORM)
        loss = DPLossFastGradientClipping(wrapped, optimizer, loss)
    else:
        wrapped = GradSampleModule(model)
    rows = labels.shape[1]
    round_ends = [time.perf_counter()]
    for _ in range(task.rounds):
        total = torch.zeros_like(weights)
        for client in torch.randperm(workload.CLIENTS)[: workload.COHORT]:
            vector_to_parameters(weights.clone(), model.parameters())
            for _ in range(rows // workload.BATCH_SIZE):
                drawn = torch.rand(rows) < workload.BATCH_SIZE / rows
                optimizer.zero_grad()
                loss(wrapped(inputs[client][drawn]), labels[client][drawn]).backward()
                optimizer.step()
            total += parameters_to_vector(model.parameters()).detach()
        weights = total / workload.COHORT
        round_ends.append(time.perf_counter())
    vector_to_parameters(weights, model.parameters())
    return workload.peer_outcome(round_ends, model.eval(), *test)


def measure(task: Task) -> Outcome:
    warnings.simplefilter("ignore")
    tensors = workload.load_tensors(task.data)
    outcomes = [train(task, tensors, ghost=ghost) for ghost in (False, True)]
    return max(outcomes, key=lambda outcome: outcome.rate)


if __name__ == "__main__":
    workload.main(measure)
