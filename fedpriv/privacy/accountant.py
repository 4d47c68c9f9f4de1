"""Prices releases: epsilon for a delta, or delta for an epsilon. Every figure is an upper bound."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property, reduce

import numpy as np
from dp_accounting.pld.privacy_loss_distribution import PrivacyLossDistribution
from scipy import optimize

from fedpriv.arrays import Doubles
from fedpriv.privacy import curves, distributions
from fedpriv.privacy.events import Adjacency, NoiseLaw, Release

# Past this loss in one round the library's exponentials overflow. Sampling is then ignored,
# which is sound, and the epsilon is too large to matter.
_LARGEST_PRICED_LOSS = 500.0
# Under the exponential mechanism the winner's score can fall while all the others rise.
_PURE_LOSS_PER_SHIFT = {"laplace": 1, "gumbel": 2}
# An envelope is drawn until delta is this small. The rest counts as an infinite loss.
_ENVELOPE_TAIL = 1e-13
_ENVELOPE_POINTS = 1000
_ENVELOPE_LEAST_REACH = 1e-3


class Accountant:
    """The privacy curve of some releases, each with the number of times that it was made."""

    def __init__(
        self, counts: Mapping[Release, int], adjacency: Adjacency, *, rough: bool = False
    ) -> None:
        """With `rough`, a very small sampling rate is priced faster, and a little too high."""
        # The library raises on a count of zero.
        self._counts = {r: count * r.steps for r, count in counts.items() if count > 0}
        self._adjacency = adjacency
        self._rough = rough

    def epsilon(self, delta: float) -> float:
        """Returns infinity where there is no guarantee."""
        if not self._counts:
            return 0.0
        bound = self._pure_epsilon
        if self._rho > 0:
            # As one figure, since two would each spend the whole of delta.
            bound += curves.concentrated_epsilon(delta, self._rho + self._mu * self._mu / 2)
        elif self._mu > 0:
            bound += curves.gaussian_epsilon(delta, self._mu)
        if delta > 0 and self._distribution is not None:
            return _tightened(bound, self._distribution, delta)
        return bound

    def deltas(self, epsilons: Doubles) -> Doubles:
        """Returns delta at each of some ascending epsilons."""
        if not self._counts:
            return np.zeros_like(epsilons)
        if self._distribution is not None:
            return np.clip(self._distribution.get_delta_for_epsilon(list(epsilons)), 0.0, 1.0)
        if self._laws == {"gaussian"} and math.isfinite(self._mu * self._mu):
            return curves.gaussian_delta(epsilons, self._mu)
        if self._laws == {"discrete-gaussian"} and self._rho < _LARGEST_PRICED_LOSS:
            return curves.concentrated_delta(epsilons, self._rho)
        if self._laws == {"gumbel"}:
            return curves.pure_delta(epsilons, self._pure_epsilon)
        return np.ones_like(epsilons)

    @cached_property
    def _laws(self) -> set[NoiseLaw]:
        return {release.law for release in self._counts}

    @cached_property
    def _mu(self) -> float:
        """The Gaussian releases as one, with no credit for sampling. They compose exactly."""
        return self._joint_shift("gaussian")

    @cached_property
    def _rho(self) -> float:
        """Discrete Gaussians have the Renyi divergences of continuous ones, but not their curve."""
        shift = self._joint_shift("discrete-gaussian")
        return shift * shift / 2

    def _joint_shift(self, law: NoiseLaw) -> float:
        return math.hypot(
            *(
                distributions.shift(release, self._adjacency) * math.sqrt(count)
                for release, count in self._counts.items()
                if release.law == law
            )
        )

    @cached_property
    def _pure_epsilon(self) -> float:
        """The epsilon at delta 0 of the releases that have one. It adds up."""
        return sum(
            count
            * curves.amplified_epsilon(
                _PURE_LOSS_PER_SHIFT[release.law] * distributions.shift(release, self._adjacency),
                release.rate,
            )
            for release, count in self._counts.items()
            if release.law in _PURE_LOSS_PER_SHIFT
        )

    @cached_property
    def _distribution(self) -> PrivacyLossDistribution | None:
        """The composed losses; None where the closed forms are exact or are all there is."""
        if self._laws == {"gaussian"} and all(release.rate == 1 for release in self._counts):
            return None
        if not self._laws <= {"gaussian", "laplace"}:
            return None
        adjacency = self._adjacency
        largest = max(distributions.largest_loss(release, adjacency) for release in self._counts)
        if largest > _LARGEST_PRICED_LOSS:
            return None
        grid = max(
            distributions.suitable_grid(r, adjacency, rough=self._rough) for r in self._counts
        )
        # One composition with a count is a hundred times faster than one for each round.
        parts = (
            distributions.one_round(release, adjacency, grid).self_compose(count)
            for release, count in self._counts.items()
        )
        return reduce(PrivacyLossDistribution.compose, parts)


class WorstOf:
    """The curve that covers each of several groups, where no unit is in two of them."""

    def __init__(self, groups: Sequence[Accountant]) -> None:
        self._groups = groups

    def epsilon(self, delta: float) -> float:
        return max((group.epsilon(delta) for group in self._groups), default=0.0)

    def deltas(self, epsilons: Doubles) -> Doubles:
        curves = (group.deltas(epsilons) for group in self._groups)
        return reduce(np.maximum, curves, np.zeros_like(epsilons))


class SeveralOf:
    """The curve of a unit that is in `count` groups, each of which `worst` covers.

    Different groups may be the worst at different epsilons, so it composes their envelope.
    """

    def __init__(self, worst: WorstOf, count: int) -> None:
        self._worst = worst
        self._count = count

    def epsilon(self, delta: float) -> float:
        bound = self._count * self._worst.epsilon(delta / self._count)
        if self._distribution is None or not math.isfinite(bound):
            return bound
        return _tightened(bound, self._distribution, delta)

    def deltas(self, epsilons: Doubles) -> Doubles:
        if self._distribution is None:
            return np.minimum(self._count * self._worst.deltas(epsilons / self._count), 1.0)
        return np.clip(self._distribution.get_delta_for_epsilon(list(epsilons)), 0.0, 1.0)

    @cached_property
    def _distribution(self) -> PrivacyLossDistribution | None:
        reach = self._worst.epsilon(_ENVELOPE_TAIL)
        if not _ENVELOPE_LEAST_REACH < reach < _LARGEST_PRICED_LOSS:
            return None
        grid = reach / _ENVELOPE_POINTS
        deltas = self._worst.deltas(np.arange(_ENVELOPE_POINTS + 1, dtype=np.float64) * grid)
        return distributions.symmetric(deltas, grid).self_compose(self._count)


PrivacyCurve = Accountant | WorstOf | SeveralOf


def _tightened(bound: float, distribution: PrivacyLossDistribution, delta: float) -> float:
    """Returns the least epsilon up to `bound` that the distribution allows at `delta`.

    The library's own inverse underflows, and answers infinity, for epsilons near 700.
    """

    def excess(epsilon: float) -> float:
        return float(distribution.get_delta_for_epsilon(epsilon)) - delta

    if excess(0.0) <= 0:
        return 0.0
    if excess(bound) >= 0:
        return bound
    tolerance = 1e-9
    root = optimize.brentq(excess, 0.0, bound, xtol=tolerance, rtol=tolerance, maxiter=500)
    return min(float(root + 2 * tolerance * (1 + root)), bound)
