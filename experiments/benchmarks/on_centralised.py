"""Plain SGD on the pooled examples, with no privacy: the limit for any simulator.

A round is as many examples as a cohort holds. The fastest of several batch sizes counts.
"""

import time

import torch
import workload
from workload import Outcome, Task

BATCH_SIZES = {"MLP": (500, 2000), "CNN": (100, 300)}


def train(task: Task, batch_size: int, tensors: tuple[torch.Tensor, ...]) -> Outcome:
    by_client, labels_by_client, *test = tensors
    inputs, labels = by_client.flatten(0, 1), labels_by_client.flatten()
    model = workload.first_model(task.workload).to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=workload.LEARNING_RATE)
    round_ends = [time.perf_counter()]
    for _ in range(task.rounds):
        drawn = torch.randint(len(labels), [workload.COHORT * by_client.shape[1]])
        for rows in drawn.split(batch_size):
            optimizer.zero_grad()
            outputs = model(inputs.index_select(0, rows))
            torch.nn.functional.cross_entropy(outputs, labels[rows]).backward()
            optimizer.step()
        round_ends.append(time.perf_counter())
    return workload.peer_outcome(round_ends, model, *test)


def measure(task: Task) -> Outcome:
    tensors = workload.load_tensors(task.data)
    outcomes = [train(task, size, tensors) for size in BATCH_SIZES[task.workload]]
    return max(outcomes, key=lambda outcome: outcome.rate)


if __name__ == "__main__":
    workload.main(measure)
