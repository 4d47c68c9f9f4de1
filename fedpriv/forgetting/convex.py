"""A linear model's mean loss on some rows, plus ridge/2 |w|^2 on every weight, the bias too.

Weights are flat, in torch's order: the matrix [outputs, features], and then the bias.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import special

from fedpriv.arrays import Doubles, Indices

_NUMBERS_AT_ONCE = 2**21


@dataclass(frozen=True, kw_only=True)
class ConvexLoss:
    """Cross-entropy for whole labels, and otherwise half the squared error. It is in float64.

    Each is convex in the weights, so the sum is strongly convex with the constant `ridge`.
    """

    features: NDArray[Any]
    labels: NDArray[Any]
    rows: Indices
    outputs: int
    ridge: float
    has_bias: bool = True
    class_weights: tuple[float, ...] | None = None

    def on(self, rows: Indices) -> Self:
        return replace(self, rows=rows)

    def gradient(self, weights: Doubles) -> Doubles:
        total = np.zeros_like(self._matrix(weights))
        for inputs, labels, shares in self._blocks():
            errors = self._predictions(weights, inputs)
            if self._is_regression:
                errors -= labels[:, None]
            else:
                errors[np.arange(len(labels)), labels] -= 1
            total += (shares * errors).T @ inputs
        return self._flat(total) + self.ridge * weights

    def hessian(self, weights: Doubles) -> Doubles:
        places = self._matrix(np.arange(len(weights)))
        total = self.ridge * np.eye(len(weights))
        for inputs, _, shares in self._blocks():
            chances = self._predictions(weights, inputs)
            for output, unit in enumerate(np.eye(self.outputs)):
                bends = shares * self._bent(chances, np.broadcast_to(unit, chances.shape))
                for other in range(self.outputs):
                    block = (inputs * bends[:, other, None]).T @ inputs
                    total[np.ix_(places[output], places[other])] += block
        return total

    def hessian_times(self, weights: Doubles, vector: Doubles) -> Doubles:
        total = np.zeros_like(self._matrix(weights))
        for inputs, _, shares in self._blocks():
            moves = inputs @ self._matrix(vector).T
            total += (shares * self._bent(self._predictions(weights, inputs), moves)).T @ inputs
        return self._flat(total) + self.ridge * vector

    @property
    def _is_regression(self) -> bool:
        return self.labels.dtype.kind == "f"

    def _predictions(self, weights: Doubles, inputs: Doubles) -> Doubles:
        outputs = inputs @ self._matrix(weights).T
        return outputs if self._is_regression else special.softmax(outputs, axis=1)

    def _bent(self, chances: Doubles, moves: Doubles) -> Doubles:
        """Returns each row's Hessian in its outputs, times its move."""
        if self._is_regression:
            return moves
        return chances * (moves - np.sum(chances * moves, axis=1, keepdims=True))

    def _blocks(self) -> Iterator[tuple[Doubles, NDArray[Any], Doubles]]:
        """Yields inputs with a 1 for the bias, labels, and each row's share of the mean."""
        width = self.features.shape[1]
        step = max(_NUMBERS_AT_ONCE // width, 1)
        for start in range(0, len(self.rows), step):
            rows = self.rows[start : start + step]
            inputs, labels = np.ones((len(rows), width + self.has_bias)), self.labels[rows]
            inputs[:, :width] = self.features[rows]
            shares = np.full(len(rows), 1 / len(self.rows))
            if self.class_weights:
                shares *= np.array(self.class_weights)[labels]
            yield inputs, labels, shares[:, None]

    def _matrix(self, flat: NDArray[Any]) -> NDArray[Any]:
        matrix, bias = np.split(flat, [self.outputs * self.features.shape[1]])
        return np.hstack([matrix.reshape(self.outputs, -1), bias.reshape(self.outputs, -1)])

    def _flat(self, matrix: Doubles) -> Doubles:
        width = self.features.shape[1]
        return np.concatenate([matrix[:, :width].ravel(), matrix[:, width:].ravel()])
