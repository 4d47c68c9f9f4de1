"""Turns the mean update into a step. It runs after the noise, so it costs no privacy.

Adam and Yogi are those of Reddi et al., "Adaptive Federated Optimization", arXiv 2003.00295:
there is no bias correction, and the second moment starts at tau^2.
"""

import numpy as np

from fedpriv.arrays import Floats, State


def momentum_step(update: Floats, state: State, *, momentum: float) -> Floats:
    """v = momentum v + update; the step is v."""
    if momentum == 0:
        return update
    state["velocity"] = momentum * state.get("velocity", np.float32(0)) + update
    return state["velocity"]


def adaptive_step(
    update: Floats, state: State, *, yogi: bool, beta1: float, beta2: float, tau: float
) -> Floats:
    """The step is m / (sqrt(v) + tau), where m and v follow the update and its square."""
    # The square of a float32 can overflow.
    square = np.square(update, dtype=np.float64)
    first = beta1 * state.get("first_moment", np.float64(0)) + (1 - beta1) * update
    second = state.get("second_moment", np.float64(tau**2))
    excess = square * np.sign(second - square) if yogi else second - square
    second = second - (1 - beta2) * excess
    state.update(first_moment=first, second_moment=second)
    return (first / (np.sqrt(second) + tau)).astype(np.float32)
