"""Notices when the noise, the clip or the sampling in force is not what was admitted."""

from typing import Any

from fedpriv.privacy.plan import PrivacyPlan
from fedpriv.privacy.randomizer import Randomizer
from fedpriv.privacy.samplers import Sampler


class Drift:
    """Plugins hold the very objects that the server acts on, so it compares their values."""

    def __init__(self, plan: PrivacyPlan, sampler: Sampler, randomizer: Randomizer) -> None:
        self._parts = plan, sampler, randomizer
        self._sampler = sampler
        self._admitted = _settings(*self._parts, plan.clip_norm)
        # A setting that was put back in time has still been used.
        self._seen: set[str] = set()

    @property
    def names(self) -> str:
        return ", ".join(sorted(self._seen))

    def look(self, clip_norm: float | None) -> int:
        """Returns how many settings have drifted so far. `clip_norm` is the one in force."""
        now = _settings(*self._parts, clip_norm)
        self._seen.update(name for name, value in now.items() if value != self._admitted[name])
        return len(self._seen)

    def look_at_draw(self, population: int, drawn: int) -> None:
        """Only a sampler that promises a size is held to one, so this tells nothing of a secret."""
        is_sized = self._sampler.scheme in ("all", "fixed")
        if is_sized and drawn != round(self._sampler.inclusion_rate(population) * population):
            self._seen.add("sampling")


def _settings(
    plan: PrivacyPlan, sampler: Sampler, randomizer: Randomizer, clip_norm: float | None
) -> dict[str, Any]:
    count_std = plan.adaptive and plan.adaptive.count_std
    opening = plan.opening and (plan.opening.noise_multiplier, plan.opening.clip_norm)
    return {
        "noise": (plan.noise_multiplier, plan.correlated_multiplier, count_std, opening),
        "randomizer": (randomizer.law, vars(randomizer).copy()),
        # An adaptive clip norm moves by a noisy count, which is charged.
        "clip_norm": (plan.clip_norm, clip_norm is None if plan.adaptive else clip_norm),
        "sampling": (
            sampler.scheme,
            vars(sampler).copy(),
            plan.protocol.rate,
            plan.protocol.population,
        ),
    }
