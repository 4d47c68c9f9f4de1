"""Counts, sums, means and variances."""

import math
from functools import cache

import numpy as np

from fedpriv.arrays import Doubles
from fedpriv.statistics.interface import (
    ColumnName,
    Domains,
    Estimate,
    Reading,
    Rows,
    SumStatistic,
)
from fedpriv.statistics.query import NoisySum

_DIRECTIONS = 4000


def ratio_interval(
    top: float, bottom: float, top_margin: float, bottom_margin: float
) -> tuple[float, float]:
    """Fieller's interval for a ratio of two sums with independent noise.

    It holds each r for which top - r bottom is within its own margin of 0. It is unbounded where
    the divisor may be 0.
    """
    if bottom <= bottom_margin:
        return -math.inf, math.inf
    room = bottom**2 - bottom_margin**2
    spread = math.sqrt((top * bottom_margin) ** 2 + room * top_margin**2)
    return (top * bottom - spread) / room, (top * bottom + spread) / room


def counts_estimate(noisy: NoisySum) -> tuple[Doubles, Doubles]:
    """Returns counts and their intervals, none of which is negative."""
    ends = noisy.total[:, None] + np.array([-noisy.margin, noisy.margin])
    return noisy.total.clip(0), ends.clip(0)


class Count(SumStatistic):
    """How many units there are, or how many have a value in `column`."""

    column: ColumnName | None = None  # type: ignore[assignment]

    def reads(self) -> dict[str, Reading]:
        return {self.column: "text"} if self.column else {}

    def size(self, domains: Domains) -> int:
        return 1

    def vectors(self, rows: Rows, domains: Domains) -> Doubles:
        return np.ones((len(rows), 1))

    def estimate(self, noisy: NoisySum, domains: Domains) -> Estimate:
        counts, intervals = counts_estimate(noisy)
        return Estimate(counts[0], intervals[0])


class Sum(SumStatistic):
    """The sum of a column's values, each clipped to its bounds."""

    def size(self, domains: Domains) -> int:
        return 1

    def vectors(self, rows: Rows, domains: Domains) -> Doubles:
        # Centring would need a noisy count to undo, which adds more noise than it saves.
        domain = domains[self.column]
        return rows[self.column].clip(domain.low, domain.high)[:, None] / self._largest(domains)

    def estimate(self, noisy: NoisySum, domains: Domains) -> Estimate:
        total, margin = (self._largest(domains) * one for one in (noisy.total[0], noisy.margin))
        return Estimate(total, (total - margin, total + margin))

    def _largest(self, domains: Domains) -> float:
        return max(abs(domains[self.column].low), abs(domains[self.column].high))


class Mean(SumStatistic):
    """The mean of a column's values, each clipped to its bounds. Its divisor is a noisy count."""

    def least_units(self, noise_std: float) -> float:
        return 8 * noise_std

    def size(self, domains: Domains) -> int:
        return 2

    def vectors(self, rows: Rows, domains: Domains) -> Doubles:
        values = domains[self.column].scaled(rows[self.column])
        return np.column_stack([values, np.ones(len(rows))]) / math.sqrt(2)

    def estimate(self, noisy: NoisySum, domains: Domains) -> Estimate:
        total, count = noisy.total
        ends = ratio_interval(total, count, noisy.margin, noisy.margin)
        scaled = np.clip([total / count if count > 0 else 0, *ends], -1, 1)
        mean, *interval = map(domains[self.column].unscaled, scaled)
        return Estimate(mean, interval, is_of_column=True)


class Variance(SumStatistic):
    """The variance of a column's values, each clipped to its bounds. Its divisor is their count."""

    def least_units(self, noise_std: float) -> float:
        return 16 * noise_std

    def size(self, domains: Domains) -> int:
        return 3

    def vectors(self, rows: Rows, domains: Domains) -> Doubles:
        values = domains[self.column].scaled(rows[self.column])
        # The square is centred too, so that it uses the whole range from -1 to 1.
        return np.column_stack([np.ones(len(rows)), values, 2 * values**2 - 1]) / math.sqrt(3)

    def estimate(self, noisy: NoisySum, domains: Domains) -> Estimate:
        """The interval is the profile likelihood's: the extremes within a margin of the sums."""
        domain, count = domains[self.column], noisy.total[0]
        value, ends = _variance(noisy.total) if count > 0 else 0.5, [0.0, 1.0]
        if count > noisy.margin:
            near = _variance(noisy.total[:, None] + noisy.margin * _sphere())
            ends = [near.min(), near.max()]
        value, *interval = np.clip([value, *ends], 0, 1) * ((domain.high - domain.low) / 2) ** 2
        return Estimate(value, interval)


def _variance(sums: Doubles) -> Doubles:
    count, total, squares = sums
    return (squares / count + 1) / 2 - (total / count) ** 2


@cache
def _sphere() -> Doubles:
    """Returns [3, n] directions, spread evenly by the golden angle."""
    heights = np.linspace(-1, 1, _DIRECTIONS)
    angles, radii = math.pi * (3 - math.sqrt(5)) * np.arange(_DIRECTIONS), np.sqrt(1 - heights**2)
    return np.stack([radii * np.cos(angles), radii * np.sin(angles), heights])
