"""Statistics that follow from counts in bins: histograms, quantiles and distributions."""

import math
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import pairwise
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from scipy import optimize, sparse

from fedpriv.arrays import Doubles, Flags, Indices
from fedpriv.privacy.events import NoiseLaw
from fedpriv.statistics.interface import (
    Domains,
    Estimate,
    GroupedSum,
    Place,
    Reading,
    Rows,
    Statistic,
    SumStatistic,
    said_of,
)
from fedpriv.statistics.moments import counts_estimate, ratio_interval
from fedpriv.statistics.query import CONFIDENCE, Ask, Asked, NoisySum, Query, one_hot

Bins = Annotated[int, Field(ge=1, le=1000)]

_USUAL_BINS = 10
# The tree of quantiles has this many branches, each with this many leaves.
_BRANCHES = 16
_LEAVES = _BRANCHES**2
# Sums travel as float32, so a count without noise is this far from whole, relatively.
_ROUNDING = 1e-6


class Histogram(SumStatistic):
    """Counts of a column's categories, or of its numbers in equal bins."""

    bins: Bins | None = None
    """For numbers: how many bins lie between the bounds, by default 10. Each holds its lower edge,
    and the outer two hold what lies beyond."""

    def reads(self) -> dict[str, Reading]:
        return {self.column: "number" if self.bins else "any"}

    def size(self, domains: Domains) -> int:
        domain = domains[self.column]
        return (self.bins or _USUAL_BINS) if domain.bounds else len(domain.names)

    def vectors(self, rows: Rows, domains: Domains) -> sparse.csr_array:
        domain, size, cells = domains[self.column], self.size(domains), rows[self.column]
        return one_hot(domain.bins_of(cells, size) if domain.bounds else cells, size)

    def estimate(self, noisy: NoisySum, domains: Domains) -> Estimate:
        domain = domains[self.column]
        if not domain.bounds:
            return Estimate(*counts_estimate(noisy), labels=domain.names)
        edges = domain.edges(self.size(domains))
        labels = [f"{domain.text(low)} to {domain.text(high)}" for low, high in pairwise(edges)]
        return Estimate(*counts_estimate(noisy), labels=labels, details={"edges": edges})


class Quantiles(SumStatistic):
    """Quantiles from a tree of 256 equal bins, whose noisy counts are made consistent."""

    levels: Annotated[
        list[Annotated[float, Field(gt=0, lt=1)]], Field(min_length=1, max_length=99)
    ] = [0.25, 0.5, 0.75]  # noqa: RUF012 - pydantic copies it
    """The shares of the values that lie below them."""

    def least_units(self, noise_std: float) -> float:
        return 24 * noise_std

    def size(self, domains: Domains) -> int:
        return _BRANCHES + _LEAVES

    def vectors(self, rows: Rows, domains: Domains) -> sparse.csr_array:
        leaves = domains[self.column].bins_of(rows[self.column], _LEAVES)
        return one_hot(leaves, _LEAVES) @ _tree().T

    def estimate(self, noisy: NoisySum, domains: Domains) -> Estimate:
        """An interval has every bin in which the noise leaves it open that the quantile lies."""
        edges, below = domains[self.column].edges(_LEAVES), _counts_below_edges() @ noisy.total
        rising = optimize.isotonic_regression(below).x
        values, intervals = [], []
        for level in self.levels:
            excess = below - level * below[-1]
            margins = noisy.margin * _noise_on_excess(level) + _ROUNDING * abs(below[-1])
            first = np.flatnonzero(excess[1:] + margins[1:] >= 0)
            last = np.flatnonzero(excess[:-1] - margins[:-1] <= 0)
            ends = [edges[0], edges[-1]]
            if below[-1] > 0:
                ends = [edges[first[0]], edges[last[-1] + 1]]
            values.append(np.clip(np.interp(level * below[-1], rising, edges), *ends))
            intervals.append(ends)
        labels = [f"{100 * level:g}%" for level in self.levels]
        details = {"levels": self.levels}
        return Estimate(values, intervals, labels=labels, is_of_column=True, details=details)


@cache
def _tree() -> sparse.csr_array:
    """Returns [nodes, leaves]. A leaf adds to its branch and to itself, with a norm of 1."""
    branches = np.eye(_BRANCHES).repeat(_BRANCHES, axis=1)
    return sparse.csr_array(np.vstack([branches, np.eye(_LEAVES)]) / math.sqrt(2))


@cache
def _counts_below_edges() -> Doubles:
    """Returns [edges, nodes]: how least squares reads each such count from the noisy nodes."""
    tree = _tree().toarray()
    return np.tri(_LEAVES + 1, _LEAVES, -1) @ np.linalg.solve(tree.T @ tree, tree.T)


@lru_cache
def _noise_on_excess(level: float) -> Doubles:
    """Returns the deviation of the count below each edge less that share of all, in a node's."""
    reading = _counts_below_edges()
    return np.linalg.norm(reading - level * reading[-1], axis=1)


class Distribution(Statistic):
    """The shares of many categories, most of them rare. Each share is above 0.

    Noisy counts find the rare ones, and a second sum counts those together, so that their total has
    one draw of noise (after arXiv 2505.23620). Both sums take every row: each is charged for every
    row anyway, so the paper's two halves would only add noise.
    """

    def reads(self) -> dict[str, Reading]:
        return {self.column: "category"}

    def least_units(self, noise_std: float) -> float:
        return 8 * noise_std

    def queries(self, place: Place) -> list[Query]:
        counts = Histogram(column=self.column, by=self.by)
        terms: dict[str, Any] = {"share": place.share / 2, "law": _law(place), "of": counts}
        return [
            GroupedSum(name=f"{place.name}, each", declared=place.declared, **terms),
            _RareTogether(name=f"{place.name}, the rare", declared=place.declared, **terms),
        ]

    def estimates(self, ask: Ask, place: Place, domains: Domains) -> list[Estimate] | None:
        names, law, said = domains[self.column].names, _law(place), said_of(domains, place.declared)
        if (each := ask(f"{place.name}, each", **said)) is None:
            return None
        first = each.total.reshape(-1, len(names))
        is_rare = first <= _rarest(each.std, len(names), law)
        # The rare ones of a group are all counted in the place of its first.
        places = np.arange(first.size).reshape(first.shape)
        pooled = np.where(is_rare, places[:, :1] + is_rare.argmax(axis=1)[:, None], places)
        if (again := ask(f"{place.name}, the rare", places=pooled.ravel(), **said)) is None:
            return None
        second = again.total.reshape(first.shape)
        found = (
            _shares(NoisySum(one, each.std), NoisySum(other, again.std), rare, law)
            for one, other, rare in zip(first, second, is_rare, strict=True)
        )
        return [replace(estimate, labels=names) for estimate in found]


@dataclass(frozen=True, kw_only=True)
class _RareTogether(GroupedSum):
    def size(self, asked: Asked) -> int:
        size, places = super().size(asked), np.asarray(asked["places"])
        # It is checked before any row is read, since whether a row failed would show it.
        if places.dtype.kind != "i" or places.shape != (size,) or (places // size).any():
            raise ValueError("The places of the rare categories do not fit the sum.")
        return size

    def placed(self, columns: Indices, asked: Asked) -> Indices:
        return np.asarray(asked["places"])[columns]


def _law(place: Place) -> NoiseLaw:
    """Laplace noise is the smaller for one count, and only a plain sum of clients can have it."""
    privacy = place.privacy
    is_plain = privacy.mode == "central" and privacy.unit == "client" and not privacy.sums_securely
    return "laplace" if is_plain else "gaussian"


def _floor(noise_std: float) -> float:
    return max(noise_std / math.sqrt(2), 1.0)


def _rarest(noise_std: float, categories: int, law: NoiseLaw) -> float:
    """Returns a count that noise alone passes in about one of the categories."""
    if law == "laplace" and noise_std:
        return _floor(noise_std) * math.log(categories)
    return noise_std * math.sqrt(2 * math.log(categories))


def _shares(first: NoisySum, second: NoisySum, is_rare: Flags, law: NoiseLaw) -> Estimate:
    floor = _floor(first.std)
    floored, is_counted = np.maximum(first.total, floor), ~is_rare
    counts = (floored + np.maximum(second.total, floor)) / 2
    if is_rare.any():
        is_counted[is_rare.argmax()] = True
        mass = max(second.total[is_rare.argmax()], floor)
        counts[is_rare] = mass * floored[is_rare] / floored[is_rare].sum()
    margin = first.margin
    if law == "laplace":
        margin = -math.log(1 - CONFIDENCE) * first.std / math.sqrt(2)
    total, spread = second.total[is_counted].sum(), margin * math.sqrt(is_counted.sum())
    ends = np.clip([ratio_interval(count, total, margin, spread) for count in first.total], 0, 1)
    shares = counts / counts.sum()
    return Estimate(
        shares, np.column_stack([np.fmin(ends[:, 0], shares), np.fmax(ends[:, 1], shares)])
    )
