"""Which rows each client trains on, step by step."""

import math

import numpy as np

from fedpriv.arrays import Indices
from fedpriv.experiment.tables import TrainingSettings
from fedpriv.randomness import Randomness


def client_batches(
    rows: Indices, training: TrainingSettings, randomness: Randomness, client: int, round: int
) -> list[Indices]:
    """Shuffles for each pass over the rows. A pass's last batch may be short."""
    size = training.batch_size
    per_pass = math.ceil(len(rows) / size)
    if per_pass == 0:
        return []
    steps = training.steps or per_pass * (training.epochs or 1)
    if per_pass == 1:
        return [rows] * steps
    stream = randomness.public("batches", client=client, round=round)
    batches: list[Indices] = []
    while len(batches) < steps:
        shuffled = rows[stream.permutation(len(rows))]
        batches += [shuffled[start : start + size] for start in range(0, len(rows), size)]
    return batches[:steps]


def pad(batches: list[Indices]) -> tuple[Indices, Indices]:
    """Returns the batches as one [k, longest] matrix, and their true lengths.

    A short batch repeats its own first row, so no client's arithmetic sees another's data.
    """
    lengths = np.array([len(batch) for batch in batches])
    if (longest := lengths.max()) == lengths.min():
        return np.array(batches, dtype=np.int64), lengths
    matrix = np.empty((len(batches), longest), dtype=np.int64)
    for padded, batch in zip(matrix, batches, strict=True):
        padded[: len(batch)] = batch
        padded[len(batch) :] = batch[0]
    return matrix, lengths


def side_by_side(steps: list[Indices]) -> Indices:
    """Joins each step's padded batches. A client whose steps have ended repeats its first row."""
    filler = steps[0][:, :1]
    return np.hstack(
        [np.vstack([rows, filler[len(rows) :].repeat(rows.shape[1], axis=1)]) for rows in steps]
    )
