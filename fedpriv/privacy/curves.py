"""Closed forms of delta as a function of epsilon, for releases without sampling."""

import math

import numpy as np
from dp_accounting.rdp import rdp_privacy_accountant
from numpy.typing import ArrayLike
from scipy import optimize, special

from fedpriv.arrays import Doubles

# The orders of Renyi divergence that are tried. The library ignores those under 1.01.
_ORDERS = 1 + np.geomspace(0.011, 1e6, 600)


def gaussian_delta(epsilon: ArrayLike, mu: float) -> Doubles:
    """Returns delta for Gaussian noise, where `mu` is the sensitivity over its deviation."""
    ratio = np.asarray(epsilon, dtype=np.float64) / mu
    # The second term, e^epsilon Phi(-mu/2 - ratio), in a form that neither overflows nor cancels.
    tail = special.erfcx((mu / 2 + ratio) / math.sqrt(2)) * np.exp(-((mu / 2 - ratio) ** 2) / 2) / 2
    return np.maximum(special.ndtr(mu / 2 - ratio) - tail, 0.0)


def gaussian_epsilon(delta: float, mu: float) -> float:
    """Inverts `gaussian_delta`, erring upwards."""
    if delta == 0 or not math.isfinite(mu * mu):
        return math.inf
    if gaussian_delta(0.0, mu) <= delta:
        return 0.0
    tolerance = 1e-10
    # Here the first term alone is below delta.
    ceiling = mu * (mu / 2 - special.ndtri(delta) + 1) * (1 + tolerance)
    root = optimize.brentq(
        lambda epsilon: gaussian_delta(epsilon, mu) - delta,
        0.0,
        ceiling,
        xtol=tolerance * ceiling,
        maxiter=500,
    )
    return float(root + 2 * tolerance * ceiling)


def laplace_delta(epsilon: ArrayLike, pure_epsilon: float) -> Doubles:
    """Returns delta for Laplace noise, where `pure_epsilon` is the sensitivity over its scale."""
    gap = np.minimum(np.asarray(epsilon, dtype=np.float64) - pure_epsilon, 0.0)
    return -np.expm1(gap / 2)


def pure_delta(epsilon: ArrayLike, pure_epsilon: float) -> Doubles:
    """Returns the largest delta that any mechanism with `pure_epsilon` at delta 0 can have."""
    gap = np.minimum(np.asarray(epsilon, dtype=np.float64) - pure_epsilon, 0.0)
    return -np.expm1(gap) / (1 + math.exp(-pure_epsilon))


def concentrated_epsilon(delta: float, rho: float) -> float:
    """Returns epsilon under rho-zCDP, where the Renyi divergence of order a is at most a rho."""
    if delta == 0 or not math.isfinite(rho * float(_ORDERS[-1])):
        return math.inf
    return float(rdp_privacy_accountant.compute_epsilon(_ORDERS, rho * _ORDERS, delta)[0])


def concentrated_delta(epsilons: Doubles, rho: float) -> Doubles:
    """The inverse, by the library's own bound. Its function takes one epsilon, and is slow."""
    logs = (_ORDERS - 1) * (rho * _ORDERS - epsilons[:, None] + np.log1p(-1 / _ORDERS))
    return np.exp(np.minimum((logs - np.log(_ORDERS)).min(axis=1), 0.0))


def amplified_epsilon(epsilon: float, rate: float) -> float:
    """Returns ln(1 + rate (e^epsilon - 1)): what is left of epsilon under secret sampling."""
    if epsilon < 1:
        return math.log1p(rate * math.expm1(epsilon))
    return epsilon + math.log(rate + (1 - rate) * math.exp(-epsilon))
