"""The built-in robust rules, and the mixing that may come before any of them."""

import math
from itertools import combinations
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedpriv.arrays import Doubles, Indices, State
from fedpriv.errors import InputError
from fedpriv.robustness import (
    Rule,
    Verdict,
    gram_matrix,
    pairwise_bytes,
    principal_spread,
    squared_distances,
    weighted_sum,
)
from fedpriv.settings.base import Positive

from .operators import filter_by_covariance

_Steps = Annotated[int, Field(ge=1, le=10_000)]
_MOST_SUBSETS = 20_000
_COLUMNS_AT_ONCE = 2048


class Mean(Rule):
    """The plain mean, which is not robust. It needs only the sum."""

    def aggregate(self, updates: NDArray[Any], malicious: int, state: State) -> Verdict:
        return _mean_of(updates, np.arange(len(updates)))


class _Pairwise(Rule):
    """Works on the updates' Gram matrix, which in a large cohort outgrows the updates."""

    def working_bytes(self, count: int, size: int) -> int:
        return pairwise_bytes(count)


class Caf(_Pairwise):
    """Fades out the updates that stick out along the direction of greatest variance."""

    def aggregate(self, updates: NDArray[Any], malicious: int, state: State) -> Verdict:
        return filter_by_covariance(updates, malicious)


class TrimmedMean(Rule):
    """In each coordinate, the mean without the f smallest and the f largest values."""

    def aggregate(self, updates: NDArray[Any], malicious: int, state: State) -> Verdict:
        return _trimmed(updates, malicious)


class Median(Rule):
    """The median in each coordinate."""

    def aggregate(self, updates: NDArray[Any], malicious: int, state: State) -> Verdict:
        return _trimmed(updates, (len(updates) - 1) // 2)


class GeometricMedian(Rule):
    """Weiszfeld's steps, from zero, towards the point with the least sum of distances."""

    steps: _Steps = 3
    """How many steps to take."""
    smoothing: Positive = 0.1
    """Distances count as at least this. Set it by the length of your updates."""

    def aggregate(self, updates: NDArray[Any], malicious: int, state: State) -> Verdict:
        centre = np.zeros(updates.shape[1])
        for _ in range(self.steps):
            weights = 1 / np.maximum(_distances(updates, centre), self.smoothing)
            weights /= weights.sum()
            centre = weighted_sum(updates, weights)
        return Verdict(centre, weights)


class Krum(_Pairwise):
    """The one update that is closest to its n - f - 1 nearest neighbours."""

    def aggregate(self, updates: NDArray[Any], malicious: int, state: State) -> Verdict:
        return _mean_of(updates, _by_krum_score(updates, malicious)[:1])


class MultiKrum(_Pairwise):
    """The mean of the n - f updates with the best Krum scores."""

    def aggregate(self, updates: NDArray[Any], malicious: int, state: State) -> Verdict:
        return _mean_of(updates, _by_krum_score(updates, malicious)[: len(updates) - malicious])


class CenteredClipping(Rule):
    """Moves its last result by the mean of the updates' offsets, each clipped to `radius`."""

    steps: _Steps = 1
    """How many times to move in a round."""
    radius: Positive = 100.0
    """The bound on each offset. Set it by the length of your updates."""

    def aggregate(self, updates: NDArray[Any], malicious: int, state: State) -> Verdict:
        centre = state.get("centre", np.zeros(updates.shape[1]))
        for _ in range(self.steps):
            pulls = self.radius / np.maximum(_distances(updates, centre), self.radius)
            centre = centre * (1 - pulls.mean()) + weighted_sum(updates, pulls / len(updates))
        state["centre"] = centre
        return Verdict(centre, pulls / pulls.sum())


class Smea(_Pairwise):
    """The mean of the n - f updates with the least top eigenvalue. For small cohorts only."""

    def check(self, cohort_size: int, malicious: int) -> None:
        # The first test spares computing a number with millions of digits.
        if malicious > 20 or math.comb(cohort_size, malicious) > _MOST_SUBSETS:
            raise InputError(
                f'strategy.rule = "smea" tries every way to leave {malicious} of {cohort_size} '
                f'updates out, which is more than {_MOST_SUBSETS:,} ways. Use "caf".'
            )

    def aggregate(self, updates: NDArray[Any], malicious: int, state: State) -> Verdict:
        gram, kept = gram_matrix(updates), len(updates) - malicious
        even = np.full(kept, 1 / kept)
        spread, subset = min(
            (principal_spread(gram[np.ix_(subset, subset)], even)[0], subset)
            for subset in combinations(range(len(updates)), kept)
        )
        mean = _mean_of(updates, np.array(subset))
        return Verdict(mean.update, mean.weights, spread)


def after_mixing(rule: Rule, updates: NDArray[Any], malicious: int, state: State) -> Verdict:
    """First replaces each update by the mean of its n - f nearest, itself included."""
    count = len(updates) - malicious
    nearest = np.argsort(squared_distances(gram_matrix(updates)), axis=1, kind="stable")[:, :count]
    mixing = np.zeros((len(updates), len(updates)))
    np.put_along_axis(mixing, nearest, 1 / count, axis=1)
    verdict = rule.aggregate(mixing @ updates, malicious, state)
    return Verdict(verdict.update, None if verdict.weights is None else verdict.weights @ mixing)


def _mean_of(updates: NDArray[Any], chosen: Indices) -> Verdict:
    weights = np.zeros(len(updates))
    weights[chosen] = 1 / len(chosen)
    return Verdict(weighted_sum(updates, weights), weights)


def _trimmed(updates: NDArray[Any], trim: int) -> Verdict:
    """Sorts some columns at a time, since the order of all would be twice the updates' size."""
    means, counts = [], np.zeros(len(updates), dtype=np.int64)
    for block in np.array_split(updates, math.ceil(updates.shape[1] / _COLUMNS_AT_ONCE), axis=1):
        kept = np.argsort(block, axis=0, kind="stable")[trim : len(updates) - trim]
        means.append(np.take_along_axis(block, kept, axis=0).mean(axis=0, dtype=np.float64))
        counts += np.bincount(kept.ravel(), minlength=len(updates))
    return Verdict(np.concatenate(means), counts / counts.sum())


def _distances(updates: NDArray[Any], centre: Doubles) -> Doubles:
    return np.array([np.linalg.norm(update - centre) for update in updates])


def _by_krum_score(updates: NDArray[Any], malicious: int) -> Indices:
    # The nearest "neighbour" is the update itself, at distance 0.
    nearest = np.sort(squared_distances(gram_matrix(updates)), axis=1)[
        :, : len(updates) - malicious
    ]
    return np.argsort(nearest.sum(axis=1), kind="stable")
