"""Statistics that are curves over time: survival, and running sums."""

import math
from dataclasses import replace
from functools import cache
from typing import Annotated

import numpy as np
from pydantic import Field
from scipy import linalg, optimize, sparse

from fedpriv.arrays import Doubles, Indices
from fedpriv.data.tables.cells import as_cell, spelled
from fedpriv.errors import InputError
from fedpriv.settings.base import one_of, show
from fedpriv.statistics.histograms import Bins
from fedpriv.statistics.interface import (
    ColumnName,
    Domain,
    Domains,
    Estimate,
    Place,
    Reading,
    Rows,
    SumStatistic,
)
from fedpriv.statistics.query import NoisySum, one_hot

# With fewer at risk than this many margins, the noise is no longer small beside their number.
_LEAST_AT_RISK = 1.5


def _steps_of(times: Doubles, domain: Domain, steps: int) -> Indices:
    """A step holds its end, and the first all that came before. Later times get `steps`."""
    return np.searchsorted(domain.edges(steps)[1:], times, side="left")


def _curve(values: Doubles, ends: Doubles, time: str, domain: Domain) -> Estimate:
    times = domain.edges(len(values))[1:]
    labels, details = list(map(domain.text, times)), {"along": time, "times": times}
    return Estimate(values, ends, labels=labels, is_curve=True, details=details)


class Survival(SumStatistic):
    """The Kaplan-Meier curve, from counts of events and censorings. `column` is the time."""

    event: ColumnName
    """The column that tells whether the time ended in the event."""
    event_value: str | int | bool
    """The value of `event` that means so. With any other, the time was censored."""
    bins: Bins = 20
    """How many equal intervals lie between the time's bounds. A time counts at the end of its
    interval, and one past the bounds as censored there."""

    def reads(self) -> dict[str, Reading]:
        return {self.column: "number", self.event: "text"}

    def check(self, place: Place) -> None:
        column = place.declared[self.event].declared
        known = map(column.key_of, column.categories or [self.event_value])
        if column.key_of(self.event_value) not in known:
            raise InputError(
                f"event_value = {show(self.event_value)} is not a category of {show(self.event)}. "
                f"Set it to {one_of(column.categories or ())}."
            )

    def least_units(self, noise_std: float) -> float:
        return 4 * math.sqrt(2 * self.bins) * noise_std

    def size(self, domains: Domains) -> int:
        return 2 * self.bins

    def vectors(self, rows: Rows, domains: Domains) -> sparse.csr_array:
        events = replace(domains[self.event], categories=(spelled(as_cell(self.event_value)),))
        steps = _steps_of(rows[self.column], domains[self.column], self.bins)
        is_censored = (events.numbers_of(rows[self.event]) < 0) | (steps == self.bins)
        return one_hot(steps.clip(max=self.bins - 1) + self.bins * is_censored, 2 * self.bins)

    def estimate(self, noisy: NoisySum, domains: Domains) -> Estimate:
        """The interval is the delta method's, until so few are at risk that it may have hit 0."""
        survival, slopes = 1.0, np.zeros(2 * self.bins)
        values, ends = np.ones(self.bins), np.tile([0.0, 1.0], (self.bins, 1))
        for step in range(self.bins):
            stays = np.tile(np.arange(self.bins) >= step, 2)
            at_risk = noisy.total[stays].sum()
            if at_risk <= _LEAST_AT_RISK * noisy.margin * math.sqrt(stays.sum()):
                ends[step:, 0] = 0 if noisy.std else survival
                break
            hazard = noisy.total[step] / at_risk
            own = (np.arange(2 * self.bins) == step) - hazard * stays
            slopes = slopes * (1 - hazard) - survival * own / at_risk
            survival *= 1 - hazard
            margin = noisy.margin * np.linalg.norm(slopes)
            values[step:], ends[step:] = survival, (survival - margin, survival + margin)
        falling = optimize.isotonic_regression(values, increasing=False).x.clip(0, 1)
        ends = np.column_stack([np.fmin(ends[:, 0], falling), np.fmax(ends[:, 1], falling)])
        return _curve(falling, ends.clip(0, 1), self.column, domains[self.column])


class RunningSum(SumStatistic):
    """The sum of `column` up to each of some times, or without a column the count.

    The matrix that sums is R R, with R its square root. Each row sends its time's column of R, and
    the server multiplies the noisy sum by R. So the noise grows only with the steps' logarithm.
    """

    column: ColumnName | None = None  # type: ignore[assignment]
    time: ColumnName
    """The column of numbers or dates that says when a row counts."""
    steps: Annotated[int, Field(ge=1, le=1024)] = 50
    """The horizon: how many equal steps lie between the time's bounds. Later rows are left out."""

    def reads(self) -> dict[str, Reading]:
        return dict.fromkeys(filter(None, [self.time, self.column]), "number")

    def least_units(self, noise_std: float) -> float:
        return 4 * noise_std * float(np.sum(square_root(self.steps)[:, 0] ** 2))

    def size(self, domains: Domains) -> int:
        return self.steps

    def vectors(self, rows: Rows, domains: Domains) -> Doubles:
        steps = _steps_of(rows[self.time], domains[self.time], self.steps)
        amounts = (steps < self.steps) / self._scale(domains)
        if self.column:
            domain = domains[self.column]
            amounts *= rows[self.column].clip(domain.low, domain.high)
        return amounts[:, None] * square_root(self.steps).T[steps.clip(max=self.steps - 1)]

    def estimate(self, noisy: NoisySum, domains: Domains) -> Estimate:
        root = self._scale(domains) * square_root(self.steps)
        sums, margins = root @ noisy.total, noisy.margin * np.linalg.norm(root, axis=1)
        ends = np.column_stack([sums - margins, sums + margins])
        return _curve(sums, ends, self.time, domains[self.time])

    def _scale(self, domains: Domains) -> float:
        """The largest amount times the norm of R's longest column, which is its first."""
        bounds = domains[self.column].bounds if self.column else None
        return max(map(abs, bounds or [1])) * float(np.linalg.norm(square_root(self.steps)[:, 0]))


@cache
def square_root(steps: int) -> Doubles:
    """Returns the lower triangular Toeplitz matrix whose square has only ones in that triangle."""
    first = np.cumprod([1.0, *(1 - 1 / (2 * np.arange(1, steps)))])
    return linalg.toeplitz(first, np.zeros(steps))
