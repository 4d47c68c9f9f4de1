"""Newton steps on a linear model's convex loss, with the curvature of a surrogate set.

Weights are flat, in torch's order: the matrix [outputs, features], and then the bias.

The estimate is that of "A Certified Unlearning Approach without Access to Source Data" (arXiv
2506.06486). Its certificate is not used: `verified` measures what that one assumes.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import special
from scipy.sparse import linalg

from fedpriv.arrays import Doubles, Indices

_NUMBERS_AT_ONCE = 2**21
# Past this many weights no Hessian is formed or sent.
MOST_DENSE = 1000
_REFINEMENTS = 3
_SOLVER_TOLERANCE = 1e-2
_SOLVER_STEPS = 100

# A move, and a change of gradient that goes with it.
_Secant = tuple[Doubles, Doubles]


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


def estimate(weights: Doubles, *, leaving: ConvexLoss, surrogate: ConvexLoss, rows: int) -> Doubles:
    """Returns w + m/(n - m) H^-1 g, with g the gradient on the m leaving rows of all n `rows`.

    H = (n H_surrogate - m H_leaving) / (n - m), with no eigenvalue below the ridge. For a large
    model it is H_surrogate. The step assumes that `weights` minimise the loss on all the rows.
    """
    if not (gone := len(leaving.rows)):
        return weights
    push = gone / (rows - gone) * leaving.gradient(weights)
    if len(weights) > MOST_DENSE:
        return weights + _solve(surrogate, weights, push)
    hessian = (rows * surrogate.hessian(weights) - gone * leaving.hessian(weights)) / (rows - gone)
    values, axes = np.linalg.eigh(hessian)
    return weights + axes @ (axes.T @ push / np.maximum(values, surrogate.ridge))


def descent(
    start: Doubles, ask: Callable[[Doubles], Doubles], surrogate: ConvexLoss
) -> Iterator[tuple[Doubles, float]]:
    """Yields, for each round of `ask`, the weights and a bound on their distance from the optimum.

    `ask` returns the remaining clients' gradient g, and strong convexity gives |g| / ridge. So a
    poor surrogate costs rounds, and never makes a bound wrong.
    """
    weights, gradient = start, ask(start)
    yield weights, _length(gradient) / surrogate.ridge
    # By how much more than the surrogate's gradient each move changed the clients'.
    surprises: list[_Secant] = []
    move = None
    while True:
        if move is None:
            secants = _secants_at(weights, surprises, surrogate)
            move = -_corrected(gradient, secants, partial(_surrogate_step, surrogate, weights))
        found = ask(weights + move)
        yield weights + move, _length(found) / surrogate.ridge
        before, after = float(gradient @ move), float(found @ move)
        # A convex loss has fallen if it still falls at the move's end.
        if after <= 0 or _length(found) < _length(gradient):
            foreseen = surrogate.gradient(weights + move) - surrogate.gradient(weights)
            surprises.append((move, found - gradient - foreseen))
            weights, gradient, move = weights + move, found, None
        elif before < 0:
            move = move * min(before / (before - after), 0.5)
        else:
            surprises, move = [], -_solve(surrogate, weights, gradient)


def _secants_at(
    weights: Doubles, surprises: Sequence[_Secant], surrogate: ConvexLoss
) -> list[_Secant]:
    """Returns what each earlier move would do to the clients' gradient here.

    What it really did would mislead: a run that ended far from the optimum makes the first move
    long, and the curvature changes along it.
    """
    here = ((move, surrogate.hessian_times(weights, move) + more) for move, more in surprises)
    return [(move, change) for move, change in here if move @ change > 0]


def _corrected(
    gradient: Doubles, secants: Sequence[_Secant], solve: Callable[[Doubles], Doubles]
) -> Doubles:
    """The two loops of L-BFGS: earlier rounds show where the surrogate's curvature is wrong."""
    shares = []
    for move, change in reversed(secants):
        shares.append(move @ gradient / (move @ change))
        gradient = gradient - shares[-1] * change
    step = solve(gradient)
    for (move, change), share in zip(secants, reversed(shares), strict=True):
        step = step + (share - change @ step / (move @ change)) * move
    return step


def _surrogate_step(surrogate: ConvexLoss, weights: Doubles, gradient: Doubles) -> Doubles:
    """Returns the step back that takes `gradient` off the surrogate's own gradient.

    Newton's step is the first guess. Refining it costs the server time, and the clients nothing.
    """
    step = _solve(surrogate, weights, gradient)
    if len(weights) > MOST_DENSE:
        return step
    aim = surrogate.gradient(weights) - gradient
    miss = surrogate.gradient(weights - step) - aim
    for _ in range(_REFINEMENTS):
        further = step + _solve(surrogate, weights - step, miss)
        if _length(left := surrogate.gradient(weights - further) - aim) >= _length(miss):
            break
        step, miss = further, left
    return step


def _solve(loss: ConvexLoss, weights: Doubles, vector: Doubles) -> Doubles:
    """Returns H^-1 `vector`, for the Hessian H at `weights`."""
    if (size := len(weights)) <= MOST_DENSE:
        return np.linalg.solve(loss.hessian(weights), vector).astype(np.float64)
    times = partial(loss.hessian_times, weights)
    hessian = linalg.LinearOperator((size, size), matvec=times, dtype=np.float64)
    solved: Doubles = linalg.cg(hessian, vector, rtol=_SOLVER_TOLERANCE, maxiter=_SOLVER_STEPS)[0]
    return solved


def _length(vector: Doubles) -> float:
    return float(np.linalg.norm(vector))
