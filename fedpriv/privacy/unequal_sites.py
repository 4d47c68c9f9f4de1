"""Local DP-SGD at clients of unequal size: the least noise for each, and the weight of its update.

Both follow from the clients' numbers of records or persons, which are public there.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from fedpriv.arrays import Doubles
from fedpriv.privacy.accountant import calibrate
from fedpriv.privacy.dp_sgd import NoiseBySize
from fedpriv.privacy.facts import Records

if TYPE_CHECKING:
    from fedpriv.privacy.plan import PrivacyPlan

# Each level of noise is calibrated, and priced in the ledger, by itself.
MOST_LEVELS = 8
# Records' gradients vary along about so many directions. Noise along others matters little.
_DIRECTIONS = 200
_NUDGE = 1.002


def with_least_noise(
    with_noise: "Callable[[float], PrivacyPlan]",
    price: "Callable[[PrivacyPlan], float]",
    target: float,
) -> "PrivacyPlan":
    """Returns the plan in which each client alone just meets the `target`, an epsilon."""
    records = with_noise(1.0).facts.records
    assert records is not None

    def least(sizes: Sequence[int]) -> float:
        only = replace(records, sizes=tuple(sizes))

        def price_alone(noise: float) -> float:
            plan = with_noise(noise)
            return price(replace(plan, facts=replace(plan.facts, records=only)))

        return calibrate(price_alone, target)

    levels = [(sizes[0], least(sizes)) for sizes in _bands(records)]
    while True:
        plan = with_noise(max(noise for _, noise in levels))
        if len(levels) == 1:
            return plan
        # A person at several clients can cost more than at as many of any one kind.
        if price(plan := replace(plan, noise_by_size=NoiseBySize(levels))) <= target:
            return plan
        levels = [(size, noise * _NUDGE) for size, noise in levels]


def _bands(records: Records) -> list[list[int]]:
    """Groups the sizes, in ascending order: by what a round costs, or else by their ratio."""
    schedule, alike = records.schedule, defaultdict(list)
    for size in filter(None, records.sizes):
        alike[schedule.rate(size), schedule.steps_for(size)].append(size)
    groups = list(alike.values()) or [[1]]
    if len(groups) <= MOST_LEVELS:
        return groups
    least, most, bands = groups[0][-1], groups[-1][-1], defaultdict[int, list[int]](list)
    for group in groups:
        place = math.log(group[-1] / least) / math.log(most / least)
        bands[min(int(place * MOST_LEVELS), MOST_LEVELS - 1)] += group
    return list(bands.values())


def precision(units: Doubles, noise_std: Doubles) -> Doubles:
    """Returns the inverse variance of mean gradients, each over so many `units` and with noise.

    `noise_std` is in clip norms. Without noise a client counts by its units.
    """
    return 1 / (1 / units + _DIRECTIONS * noise_std**2)
