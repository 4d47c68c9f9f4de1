"""Private set union: the values of a column that so many units hold that none of them shows.

    query = frequent_values("drugs", "drug", privacy, facts, share=0.05)
    queries.append(query)                           # when the run is planned
    values = ask("drugs")                           # a sorted list, or None if it was lost

Whoever thresholds the values sees them. That is a trusted server or, where the unit is a record or
a person, each site for its own rows.
"""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from fedpriv.arrays import Doubles, Indices
from fedpriv.data.dataset import Dataset
from fedpriv.data.tables.cells import natural_order
from fedpriv.errors import InputError
from fedpriv.privacy.analysis import decide_guarantee
from fedpriv.privacy.facts import RunFacts
from fedpriv.privacy.settings import PrivacySettings
from fedpriv.statistics.query import Asked, Noise, ReportQuery

USUAL_MOST_VALUES = 100
# exp overflows a little past this, and the chances have long been 0 or 1.
_LARGEST_EPSILON = 700.0


def release_chances(epsilon: float, delta: float, most_holders: int) -> Doubles:
    """Returns the highest chance with which a value of n holders may be released, for each n.

    It is for units with one value each (Desfontaines et al., 2022), and ends where it reaches 1.
    """
    growth, chances = math.exp(min(epsilon, _LARGEST_EPSILON)), [0.0]
    while len(chances) <= most_holders and (last := chances[-1]) < 1:
        chances.append(min(growth * last + delta, 1 - (1 - last - delta) / growth, 1.0))
    return np.array(chances)


def gaussian_threshold(std: float, delta: float, most_values: int) -> float:
    """Returns the count that any of one unit's own values passes with a chance of at most `delta`.

    A unit with t values gives each the weight 1 / sqrt(t) (Gopi et al., 2020).
    """
    kept = np.arange(1, most_values + 1)
    tails = -np.expm1(np.log1p(-delta) / kept)
    return float(np.max(kept**-0.5 - std * special.ndtri(tails)))


@dataclass(frozen=True, kw_only=True)
class FrequentValues(ReportQuery):
    """Under the law "pure" it follows `release_chances`, and otherwise thresholds noisy counts."""

    column: str
    # Otherwise each site thresholds its own counts, and the server joins what they release.
    at_server: bool
    # A unit with more keeps a random choice of them.
    most_values: int = 1
    # How many counts a change of one unit can move, which the law "pure" must allow for.
    steps: int = 1
    may_fail: bool = True
    # A column of groups. Each value then counts apart in each, as the pair that `paired` spells.
    within: str | None = None

    def report(self, data: Dataset, units: list[Indices], asked: Asked, noise: Noise) -> Any:
        cells, counts = data.columns[self.column], dict[str, float]()
        if self.within:
            cells = np.array(list(map(paired, data.columns[self.within], cells)), dtype=object)
        for rows in units:
            values = sorted(set(cells[rows].tolist()) - {""})
            if noise.multiplier and len(values) > self.most_values:
                kept = noise.stream.permutation(len(values))[: self.most_values]
                values = [values[place] for place in kept]
            for value in values:
                counts[value] = counts.get(value, 0) + len(values) ** -0.5
        return counts if self.at_server else self.released(counts, noise)

    def collect(
        self,
        reports_of: Callable[[Mapping[int, Asked]], dict[int, Any]],
        clients: int,
        asked: Asked,
        noise: Noise,
    ) -> Any:
        reports = reports_of(dict.fromkeys(range(clients), asked)).values()
        if not self.at_server:
            lists = (report for report in reports if isinstance(report, list))
            return _in_order({v for values in lists for v in values if v and isinstance(v, str)})
        counts = Counter[str]()
        for report in (report for report in reports if isinstance(report, dict)):
            counts.update({v: n for v, n in report.items() if v and type(n) is float and n > 0})
        return self.released(counts, noise)

    def released(self, counts: Mapping[str, float], noise: Noise) -> list[str]:
        values = _in_order(counts)
        if not (noise.multiplier and values):
            return values
        totals = np.array([counts[value] for value in values])
        if self.law == "pure":
            epsilon, holders = 1 / noise.multiplier, totals.clip(0, 2**53).astype(np.int64)
            chances = release_chances(epsilon / self.steps, noise.delta / self.steps, holders.max())
            passes = noise.stream.uniform(len(values)) <= chances.take(holders, mode="clip")
        else:
            noisy = totals + noise.multiplier * noise.stream.fine_normal(len(values))
            passes = noisy > gaussian_threshold(noise.multiplier, noise.delta, self.most_values)
        return [value for value, is_frequent in zip(values, passes, strict=True) if is_frequent]


def paired(group: str, value: str) -> str:
    """Returns the two as a JSON list, or "" if either is missing."""
    return json.dumps([group, value]) if group and value else ""


def frequent_values(
    name: str,
    column: str,
    privacy: PrivacySettings,
    facts: RunFacts,
    *,
    share: float,
    most_values: int = USUAL_MOST_VALUES,
    is_alone: bool = False,
    remedy: str = "Declare its categories under [data.columns].",
) -> FrequentValues:
    """Returns the query for a category in `Dataset.columns`, or raises InputError with `remedy`.

    `is_alone` says that nothing else spends the budget. Only then does the rule for one value find
    more, since Gaussian noise composes far better with other releases.
    """
    guarantee = decide_guarantee(privacy, facts)
    hides_updates = privacy.sums_securely or facts.has_two_servers
    at_server = not guarantee.is_charged or (guarantee.trusts_server and not hides_updates)
    if not at_server and privacy.unit == "client":
        raise InputError(
            'Under privacy.unit = "client" only a trusted server, which sees them all, can find '
            f"the values that many clients hold, and this run has none. {remedy}"
        )
    most_values = 1 if privacy.unit == "record" else most_values
    return FrequentValues(
        name=name,
        share=share,
        law="pure" if is_alone and most_values == 1 else "gaussian",
        column=column,
        at_server=at_server,
        most_values=most_values,
        steps=2 if guarantee.adjacency == "replace" else 1,
    )


def _in_order(values: Iterable[str]) -> list[str]:
    return sorted(values, key=natural_order)
