"""The centres and scales of number columns, found from noisy sums in a few steps.

    scales = Scales(prefix="bounds", columns=("age", "pay"), share=0.1)
    queries += scales.queries()                     # when the run is planned
    low, high = scales.estimate(ask)["age"].bounds()

A number x is taken as u = asinh(x), so that one start suits any unit. Each step clips
v = (u - centre) / scale to [-1, 1], moves the centre by the mean of v, and sizes the scale so that
the mean of |v| nears a half. That is about 1.5 standard deviations of a bell curve.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedpriv.arrays import Doubles, Indices
from fedpriv.data.dataset import Dataset
from fedpriv.data.preprocessing import FIRST_SCALES
from fedpriv.privacy.events import NoiseLaw
from fedpriv.statistics.query import Ask, Asked, SumQuery

USUAL_STEPS = 6
# A mean with more noise than this would mislead more often than it helps.
MOST_NOISE = 0.4
_LEAST_FACTOR, _MOST_FACTOR = 0.02, 2.0
# Below this share of its centre, a scale would magnify the rounding of a constant column.
_FINEST = 1e-12
# sinh overflows a little past this.
_FARTHEST = 230.0


class Scale(NamedTuple):
    """Where a column's asinh lies, or with `is_linear` the column itself, as for dates."""

    centre: float
    scale: float
    is_linear: bool = False

    def bounds(self, scales: float = 2.0) -> tuple[float, float]:
        """Returns the values, in the column's own unit, so many scales from the centre."""
        ends = self.centre + scales * self.scale * np.array([-1.0, 1.0])
        low, high = ends if self.is_linear else np.sinh(ends.clip(-_FARTHEST, _FARTHEST))
        return float(low), float(high)

    def linear(self) -> "Scale":
        """Returns the centre and scale in the column's own unit."""
        low, high = self.bounds(1)
        return Scale(self.bounds(0)[0], (high - low) / 2 or 1.0, is_linear=True)


@dataclass(frozen=True, kw_only=True)
class _Step(SumQuery):
    """For each column v, |v| - 1 and a mark for a missing cell, and then a 1 that counts the rows.

    A column's three numbers have a norm of at most 1, in L1 as in L2. With |v| it would be twice
    that in L1, and its square twice that in L2.
    """

    columns: tuple[str, ...]
    dates: frozenset[str]

    @property
    def norm(self) -> float:
        return norm_of(len(self.columns), self.law)

    def size(self, asked: Asked) -> int:
        return 3 * len(self.columns) + 1

    def vectors(self, data: Dataset, rows: Indices, asked: Asked) -> Doubles:
        cells = np.stack([data.columns[name][rows] for name in self.columns], axis=1)
        curved = np.where([name in self.dates for name in self.columns], cells, np.arcsinh(cells))
        with np.errstate(all="ignore"):
            near = ((curved - np.array(asked["centres"])) / np.array(asked["scales"])).clip(-1, 1)
        parts = near, np.abs(near) - 1, np.isnan(near), np.ones((len(rows), 1))
        return np.nan_to_num(np.concatenate(parts, axis=1)) / self.norm


def norm_of(columns: int, law: NoiseLaw) -> float:
    """Returns the factor by which the noise on a step's means grows with the number of columns."""
    return columns + 1 if law == "laplace" else math.sqrt(columns + 1)


@dataclass(frozen=True, kw_only=True)
class Scales:
    """`columns` name numbers in `Dataset.columns`, and `dates` those of them that are days."""

    prefix: str
    columns: tuple[str, ...]
    share: float
    steps: int = USUAL_STEPS
    dates: frozenset[str] = frozenset()
    law: NoiseLaw = "gaussian"

    def queries(self) -> list[SumQuery]:
        return [
            _Step(
                name=f"{self.prefix} {step + 1}",
                share=self.share / self.steps,
                law=self.law,
                columns=self.columns,
                dates=self.dates,
            )
            for step in range(self.steps if self.columns else 0)
        ]

    def estimate(self, ask: Ask) -> dict[str, Scale]:
        """A step whose answer is lost changes nothing, and nor does one that is mostly noise."""
        first = [FIRST_SCALES["date" if name in self.dates else "number"] for name in self.columns]
        centres, scales = np.array(first).reshape(-1, 2).T
        norm, counts = norm_of(len(self.columns), self.law), []
        for query in self.queries():
            answer = ask(query.name, centres=centres.tolist(), scales=scales.tolist())
            if answer is None:
                continue
            sums, sizes, gaps = (norm * answer.total[:-1]).reshape(3, -1)
            # Every step counts the same cells.
            counts.append(norm * answer.total[-1] - gaps)
            filled = np.maximum(np.mean(counts, axis=0), 0.5)
            noise = norm * answer.std / filled
            mean, size = (sums / filled).clip(-1, 1), (1 + sizes / filled).clip(0, 1)
            # Where nearly all cells are clipped at one end, the centre is still far away.
            factors = 2 * (size - 0.7 * np.abs(mean) + noise) + 0.9 * mean**8
            factors = factors.clip(np.clip(2 * noise, _LEAST_FACTOR, 1), _MOST_FACTOR)
            is_clear = (noise <= MOST_NOISE) & (filled > 0.5)
            centres = np.where(is_clear, centres + scales * mean, centres)
            scales = np.where(is_clear, scales * factors, scales)
            scales = np.maximum(scales, _FINEST * np.abs(centres))
        found = zip(self.columns, centres.tolist(), scales.tolist(), strict=True)
        return {name: Scale(centre, scale, name in self.dates) for name, centre, scale in found}
