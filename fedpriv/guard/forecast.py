"""Tells on which side of a threshold a run's epsilon lies, without pricing every round.

Epsilon grows with the rounds that are charged. So while the charges are the planned ones, one
bisection finds where it crosses a threshold, and each round compares two whole numbers.
"""

import bisect
import math
from collections import Counter
from collections.abc import Sequence

from fedpriv.privacy.claims import Spending, privacy_curve
from fedpriv.privacy.events import Release, costliest
from fedpriv.privacy.plan import PrivacyPlan

_ROUNDING = 1e-9


class Forecast:
    def __init__(self, plan: PrivacyPlan, target: float | None) -> None:
        """`target` is the epsilon under which calibration has put the whole plan."""
        self._plan = plan
        self._prices: dict[int, float] = {}
        # For each threshold, the fewest rounds that reach it and the fewest that pass it.
        self._crossings: dict[float, tuple[int, int]] = {}
        if target is not None:
            self._crossings[target] = (plan.protocol.rounds + 1,) * 2

    def after(self, rounds: int) -> float:
        """Returns epsilon after that many planned rounds, and the opening if there is one."""
        if rounds not in self._prices:
            opening = Spending(opening=self._plan.forecast(1).opening)
            self._prices[rounds] = self._price(self._plan.forecast(rounds) if rounds else opening)
        return self._prices[rounds]

    def side(self, rounds: int, threshold: float) -> int:
        """Returns the sign of `after(rounds) - threshold`."""
        if threshold not in self._crossings:
            counts = range(self._plan.protocol.rounds + 1)
            reaches = passes = len(counts)
            if self.after(counts[-1]) >= threshold:
                reaches = bisect.bisect_left(counts, threshold, key=self.after)
                passes = bisect.bisect_right(counts, threshold, key=self.after)
            self._crossings[threshold] = reaches, passes
        reaches, passes = self._crossings[threshold]
        return (rounds >= passes) - (rounds < reaches)

    def planned_rounds(self, spending: Spending, charged: int, ahead: int | None) -> int | None:
        """Returns how many planned rounds cover the charges, or None if they left the plan.

        `charged` is the newest round that was sent, and `ahead` one more to count, if any.
        """
        plan = self._plan
        if plan.protocol.correlation:
            shift = _squared_shift(spending.releases)
            allowed = _squared_shift(plan.forecast(charged).releases) if charged > 0 else 0
            return (ahead or max(charged, 0)) if shift <= allowed * (1 + _ROUNDING) else None
        opened = _rounds_of(spending.opening, plan.opening.releases if plan.opening else ())
        rounds = _rounds_of(spending.releases, plan.releases)
        if rounds is None or opened not in (0, 1) or rounds + bool(ahead) > plan.protocol.rounds:
            return None
        return rounds + bool(ahead)

    def priced(self, spending: Spending, charged: int, ahead: int | None) -> float:
        """Returns epsilon for any charges at all. It takes as long as several small rounds."""
        if (rounds := self.planned_rounds(spending, charged, ahead)) is not None:
            return self.after(rounds)
        plan, more = self._plan, Counter(self._plan.releases if ahead else ())
        if ahead and plan.protocol.correlation:
            more = Counter([plan.correlated_release(max(charged, 0), ahead)])
        return self._price(Spending(spending.releases + more, opening=spending.opening))

    def _price(self, spending: Spending) -> float:
        curve = privacy_curve(self._plan.terms, spending)
        return self._plan.terms.epsilon_of(curve) if curve else 0.0


def _rounds_of(charges: Counter[Release], planned: Sequence[Release]) -> int | None:
    """Under record-level DP a round also lists the cheaper releases of other clients."""
    if charges.keys() - planned and set(costliest([*planned, *charges])) != set(planned):
        return None
    return max(charges.values(), default=0)


def _squared_shift(charges: Counter[Release]) -> float:
    """Gaussian releases add up in this."""
    return sum(
        count / release.noise_multiplier**2 if release.noise_multiplier else math.inf
        for release, count in charges.items()
    )
