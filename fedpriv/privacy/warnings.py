"""Privacy settings that are sound, but likely to disappoint."""

import math

from fedpriv.privacy.plan import PrivacyPlan

_MANY_MASKED_UPLOADS = 20_000


def plan_warnings(plan: PrivacyPlan) -> list[str]:
    """Returns a sentence for each setting that is sound but likely to disappoint."""
    terms, units = plan.terms, plan.protocol.units
    warnings = []
    if terms.mode != "none" and plan.noise_multiplier == 0:
        warnings.append("privacy.noise_multiplier = 0 adds no noise: there is no DP guarantee.")
    if terms.delta and units and terms.delta >= 1 / units:
        warnings.append(
            f"privacy.delta = {terms.delta} is not below 1 / {units} {terms.unit}s, so even "
            f"publishing one {terms.unit}'s data outright would meet it. Set it to "
            f"{min(1e-5, 0.1 / units):.2g} or less."
        )
    if (terms.max_participations or math.inf) < round(plan.protocol.rate * plan.protocol.rounds):
        warnings.append(
            f"A client has a cap of {terms.max_participations} on its rounds, and would be drawn "
            f"about {plan.protocol.rate * plan.protocol.rounds:.0f} times, so the last rounds will "
            "have few clients. Raise privacy.max_participations, or the client's budget."
        )
    if plan.secure_sum and not plan.secure_sum.skips_masks:
        uploads = round(plan.protocol.sums * plan.protocol.cohort_size)
        if uploads > _MANY_MASKED_UPLOADS:
            warnings.append(
                f"Secure aggregation will agree on keys for {uploads:,} uploads, at a few "
                'hundred a second. In a seeded run, privacy.masks = "simulated" gives the same '
                "bits sooner."
            )
    if terms.voided_by_poisoners:
        warnings.append(
            "The poisoners read the honest updates, so one client can move the sum by more than "
            "the clip norm: there is no DP guarantee. The noise is that of a run without them."
        )
    return warnings
