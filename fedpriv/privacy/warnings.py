"""Privacy settings that are sound, but likely to disappoint."""

import math
from collections.abc import Iterator

from fedpriv.privacy.plan import PrivacyPlan
from fedpriv.privacy.settings import USUAL_DELTA

_MANY_MASKED_UPLOADS = 20_000


def plan_warnings(plan: PrivacyPlan) -> list[str]:
    """Returns a sentence for each setting that is sound but likely to disappoint."""
    return [*_of_the_budget(plan), *_of_the_cohorts(plan), *_of_the_claim(plan)]


def _of_the_budget(plan: PrivacyPlan) -> Iterator[str]:
    terms, units = plan.terms, plan.protocol.units
    if terms.mode != "none" and plan.noise_multiplier == 0:
        yield "privacy.noise_multiplier = 0 adds no noise: there is no DP guarantee."
    if terms.delta and units and terms.delta >= 1 / units:
        yield (
            f"privacy.delta = {terms.delta} is not below 1 / {units} {terms.unit}s, so even "
            f"publishing one {terms.unit}'s data outright would meet it. Set it to "
            f"{min(USUAL_DELTA, 0.1 / units):.2g} or less."
        )


def _of_the_cohorts(plan: PrivacyPlan) -> Iterator[str]:
    terms = plan.terms
    if (terms.max_participations or math.inf) < round(plan.protocol.rate * plan.protocol.rounds):
        yield (
            f"A client has a cap of {terms.max_participations} on its rounds, and would be drawn "
            f"about {plan.protocol.rate * plan.protocol.rounds:.0f} times, so the last rounds will "
            "have few clients. Raise privacy.max_participations, or the client's budget."
        )
    if plan.secure_sum and not plan.secure_sum.skips_masks:
        uploads = round(plan.protocol.sums * plan.protocol.cohort_size)
        if uploads > _MANY_MASKED_UPLOADS:
            yield (
                f"Secure aggregation will agree on keys for {uploads:,} uploads, at about a "
                'hundred a second. In a seeded run, privacy.masks = "simulated" gives the same '
                "bits sooner."
            )
    if correlation := plan.protocol.correlation:
        if correlation.separation == 1:
            yield (
                "privacy.server_noise gains nothing when a client may take part in every round. "
                'Sample at most half of the clients, or set it to "independent".'
            )
        if round(correlation.separation * plan.protocol.rate, 9) > 1:
            yield (
                f"A cap of {correlation.max_participations} rounds a client leaves too few clients "
                "to fill the cohorts. Raise privacy.max_participations, or sample fewer."
            )
    if plan.encoder and terms.mode == "correlated":
        yield (
            "privacy.encoder changes each upload after its masks, so they no longer cancel "
            "exactly. Privacy is unaffected, but the sum is noisier."
        )


def _of_the_claim(plan: PrivacyPlan) -> Iterator[str]:
    terms = plan.terms
    if terms.mode != "none" and plan.protocol.records and plan.protocol.records.splits_persons:
        yield (
            'privacy.unit = "record" protects one row, and some persons have several, which may '
            'lie among both the training and the test rows. Set it to "person" to protect them.'
        )
    if terms.clients_per_person > 1:
        yield (
            f"A person may be found at {terms.clients_per_person} clients, and is charged for "
            "each. Keeping each person's rows at one client would need less noise."
        )
    if terms.voided_by_poisoners:
        yield (
            "The poisoners read the honest updates, so one client can move the sum by more than "
            "the clip norm: there is no DP guarantee. The noise is that of a run without them."
        )
