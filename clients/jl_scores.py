"""The client half of the Johnson-Lindenstrauss classifier: a score for each candidate basis."""

import math

import numpy as np

from fedpriv.arrays import Doubles, Floats, Indices
from fedpriv.engine.client_half import Site, Turn
from fedpriv.errors import InputError
from fedpriv.randomness import Stream

from .personal import SplitHalf

_DIRECTIONS = 32


class CandidateScores(SplitHalf):
    """Scores each candidate by its least margin loss over the heads of length 1."""

    kernel_note = "a search over heads, for many clients at once"

    @classmethod
    def check(cls, site: Site) -> None:
        (shape, *others), dimensions = (
            site.network.shapes().values(),
            math.prod(site.data.input_shape),
        )
        if site.data.classes != 2 or others or shape[1:] != (dimensions,):
            raise InputError(
                "This strategy finds a linear basis for two classes. Set model.name to "
                '"subspace", and data.name to a set with two classes, such as "synthetic-margin".'
            )

    @classmethod
    def final_heads(cls, features: Doubles, targets: Doubles, ridge: float) -> Doubles:
        """Takes the direction that makes the fewest errors. The ridge plays no part."""
        directions, signs = _directions(features.shape[2]), targets[..., 1:] - targets[..., :1]
        best = directions[np.sum(signs * (features @ directions.T) > 0, axis=1).argmax(axis=1)]
        return np.stack([-best, best], axis=2)

    def group_updates(self, turn: Turn, places: Indices, rows: Indices) -> Floats:
        data, rows, config = self.site.data, self.shared_rows(rows), turn.configs[0]
        inputs, sides = data.inputs[rows].reshape(*rows.shape, -1), config["projected-dimensions"]
        projection, candidates = np.split(turn.models[0], [sides * inputs.shape[2]])
        signs = (2 * data.labels[rows][..., None] - 1).astype(np.float32)
        signed = signs * inputs @ projection.reshape(sides, -1).T
        bases = candidates.reshape(turn.update_size, sides, -1)
        right = np.zeros((len(rows), turn.update_size), dtype=np.int64)
        for head in _directions(bases.shape[2]).astype(np.float32):
            cleared = np.sum(signed @ (bases @ head).T > config["margin"], axis=1)
            np.maximum(right, cleared, out=right)
        # From -1 to 1, so that the scores fill the range that the noise is sized for.
        return (config["score-bound"] * (2 * right / rows.shape[1] - 1)).astype(np.float32)


def _directions(rank: int) -> Doubles:
    """Returns unit vectors that stand in for all: exactly so at rank 1, evenly at rank 2."""
    if rank == 1:
        return np.array([[1.0], [-1.0]])
    if rank == 2:
        angles = np.arange(_DIRECTIONS) * 2 * np.pi / _DIRECTIONS
        return np.stack([np.cos(angles), np.sin(angles)], axis=1)
    drawn = Stream(bytes(32)).fine_normal(rank * _DIRECTIONS * rank).reshape(-1, rank)
    return drawn / np.linalg.norm(drawn, axis=1, keepdims=True)
