"""Newton steps whose curvature comes from a surrogate set, which the server holds.

The estimate is that of "A Certified Unlearning Approach without Access to Source Data" (arXiv
2506.06486). Its certificate is not used: `verified` measures what that one assumes.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from scipy.sparse import linalg

from fedpriv.arrays import Doubles
from fedpriv.forgetting.convex import ConvexLoss

# Past this many weights no Hessian is formed or sent.
MOST_DENSE = 1000
_REFINEMENTS = 3
_SOLVER_TOLERANCE = 1e-2
_SOLVER_STEPS = 100

# A move, and a change of gradient that goes with it.
_Secant = tuple[Doubles, Doubles]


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
