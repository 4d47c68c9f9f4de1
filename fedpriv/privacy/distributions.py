"""The privacy loss distribution of one release, built with dp-accounting.

The library gets noise scales and sensitivities only, never its own events. Its accountants
disagree on what `replace` does to the sensitivity, one of them ignores the count of some
events, and neither samples a composed event.
"""

import math
from functools import lru_cache

import numpy as np
from dp_accounting import NeighboringRelation
from dp_accounting.pld import pld_pmf, privacy_loss_distribution
from dp_accounting.pld.privacy_loss_distribution import PrivacyLossDistribution

from fedpriv.arrays import Doubles
from fedpriv.privacy import curves
from fedpriv.privacy.events import Adjacency, Release

# Gaussian losses beyond this many deviations have a probability below 1e-22.
_TAIL = 10.0
# Rounding to the grid is pessimistic. It adds about 1 / (6 * 30^2) to the loss's variance.
_POINTS_PER_DEVIATION = 30
_MOST_POINTS = 200_000
# A small sampling rate needs many points. A rough price gives some up, for 0.5% more variance.
_ROUGH_POINTS_PER_DEVIATION = 6
_ROUGH_POINTS = 10_000
# On a finer grid the differences between neighbouring deltas drown in rounding error.
_FINEST_GRID = 1e-6
_DEVIATION_AT_SCALE_ONE = {"laplace": math.sqrt(2), "gumbel": math.pi / math.sqrt(6)}


def shift(release: Release, adjacency: Adjacency) -> float:
    """Returns how far one client can move the sum, over the noise's scale."""
    # In a cohort of fixed size an added client displaces another, whose update may be opposite.
    radii = 2 if adjacency == "replace" or release.sampling == "fixed" else 1
    scale = release.noise_multiplier / _DEVIATION_AT_SCALE_ONE.get(release.law, 1)
    return radii / scale if scale else math.inf


def largest_loss(release: Release, adjacency: Adjacency) -> float:
    """Returns a bound on the unsampled release's loss, but for a negligible tail."""
    distance = shift(release, adjacency)
    return distance if release.law == "laplace" else distance * (distance / 2 + _TAIL)


def suitable_grid(release: Release, adjacency: Adjacency, *, rough: bool = False) -> float:
    """Returns a spacing of losses that is fine beside one round's spread, yet quick to compose."""
    distance = shift(release, adjacency)
    # Under Poisson sampling, a replaced client is two half shifts from the run without it.
    parts = 2 if adjacency == "replace" and release.sampling == "poisson" else 1
    sampled = parts * release.rate * math.sqrt(math.expm1(min((distance / parts) ** 2, 100)))
    deviation = min(distance, sampled)
    reach = curves.amplified_epsilon(largest_loss(release, adjacency), release.rate)
    fine = max(deviation / _POINTS_PER_DEVIATION, 2 * reach / _MOST_POINTS, _FINEST_GRID)
    coarse = min(deviation / _ROUGH_POINTS_PER_DEVIATION, 2 * reach / _ROUGH_POINTS)
    return max(fine, coarse) if rough else fine


@lru_cache(maxsize=8)
def one_round(release: Release, adjacency: Adjacency, grid: float) -> PrivacyLossDistribution:
    """Returns a pessimistic loss distribution for one release."""
    distance = shift(release, adjacency)
    common = {"value_discretization_interval": grid, "sampling_prob": release.rate}
    one_sided = (
        adjacency == "add-remove"
        or release.rate == 1
        or (adjacency == "zero-out" and release.sampling == "poisson")
    )
    if one_sided and release.law == "gaussian":
        return privacy_loss_distribution.from_gaussian_mechanism(1 / distance, **common)
    if one_sided:
        return privacy_loss_distribution.from_laplace_mechanism(1 / distance, **common)
    if release.sampling == "poisson" and release.law == "gaussian":
        # The library doubles the sensitivity itself, so it gets the plain multiplier.
        return privacy_loss_distribution.from_gaussian_mechanism(
            release.noise_multiplier, neighboring_relation=NeighboringRelation.REPLACE_ONE, **common
        )
    return _sampled_and_replaced(release, adjacency, grid)


def _sampled_and_replaced(
    release: Release, adjacency: Adjacency, grid: float
) -> PrivacyLossDistribution:
    """Returns the bound for any mechanism that sees a replaced client with probability q.

    For e >= 0, delta(e) = q delta_1(ln(1 + (e^e - 1) / q)), where delta_1 is the unsampled
    curve.
    """
    rate = release.rate
    points = math.ceil(curves.amplified_epsilon(largest_loss(release, adjacency), rate) / grid)
    epsilons = np.arange(points + 1) * grid
    unsampled = curves.gaussian_delta if release.law == "gaussian" else curves.laplace_delta
    upper = rate * unsampled(np.log1p(np.expm1(epsilons) / rate), shift(release, adjacency))
    return symmetric(upper, grid)


def symmetric(upper: Doubles, grid: float) -> PrivacyLossDistribution:
    """Takes delta at 0, grid, 2 grid and so on, for neighbours in either order.

    The relation is then symmetric, so delta(-e) = 1 - e^-e (1 - delta(e)).
    """
    points = len(upper) - 1
    epsilons = np.arange(points + 1) * grid
    lower = -np.expm1(-epsilons) + np.exp(-epsilons) * upper
    deltas = np.minimum(np.concatenate([lower[:0:-1], upper]), 1.0)
    return PrivacyLossDistribution(
        pld_pmf.create_pmf_pessimistic_connect_dots_fixed_gap(grid, -points, points, deltas)
    )
