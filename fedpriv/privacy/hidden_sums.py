"""Plans a sum whose parts the server does not see: whom it tolerates, and its words' width."""

import itertools
import math
from dataclasses import dataclass, replace

from fedpriv.crypto.neighbours import Tolerance
from fedpriv.errors import InputError
from fedpriv.privacy.facts import RunFacts
from fedpriv.privacy.fixed_point import NOISE_TAIL, WordSize, fit_words
from fedpriv.privacy.settings import PrivacySettings

# Under "distributed" each tolerated client costs noise. Elsewhere it costs only neighbours.
_DROPOUT_SHARE_WITH_NOISE, _DROPOUT_SHARE = 0.1, 0.3
_COLLUDING_SHARE = 0.05
_MOST_TOLERATED = 0.9
# From here up, a sum of discrete Gaussians differs from a single one by under 1e-67 a client, so
# the term tau of Kairouz, Liu and Steinke (arXiv 2102.06387) vanishes in floating point.
_LEAST_SHARE_STEPS = 4


@dataclass(frozen=True, kw_only=True)
class SecureSum:
    tolerance: Tolerance
    min_cohort: int
    # Masks cancel exactly, so a simulation gets the same bits without them.
    skips_masks: bool


def plan_secure_sum(privacy: PrivacySettings, facts: RunFacts, delta: float) -> SecureSum:
    """`delta` is the claim's. Where the claim needs the masks, a breach must be far less likely."""
    distributed = privacy.mode == "distributed"
    usual_share = _DROPOUT_SHARE_WITH_NOISE if distributed else _DROPOUT_SHARE
    dropouts = usual_share if privacy.dropout_share is None else privacy.dropout_share
    colluders = _COLLUDING_SHARE if privacy.colluding_share is None else privacy.colluding_share
    _require_threshold(dropout_share=dropouts, colluding_share=colluders)
    tolerance = Tolerance(
        dropout_share=dropouts, colluding_share=colluders, trusts_server=not facts.is_deployed
    )
    if privacy.mode != "central":
        # No site can check the server's draw, so any cohort may hold all the sites that collude.
        packed = tolerance.colluders(facts.population or 0) if facts.is_deployed else 0
        tolerance = replace(tolerance, malicious=max(facts.malicious, packed))
    if distributed:
        chance = min(tolerance.breach_probability, delta / (1000 * max(facts.sums, 1)))
        tolerance = replace(tolerance, breach_probability=chance)
    skips = privacy.masks == "simulated" or (
        privacy.masks == "auto" and not privacy.is_secure and (distributed or facts.poisoners_forge)
    )
    if facts.poisoners_forge and not skips:
        raise InputError(
            "A poisoner that forges replies is simulated on updates without their masks. Set "
            'privacy.masks to "simulated" and privacy.randomness to "seeded", or remove it.'
        )
    least = _least_cohort(privacy, facts, tolerance)
    return SecureSum(tolerance=tolerance, min_cohort=least, skips_masks=skips)


def plan_words(
    privacy: PrivacySettings, facts: RunFacts, secure_sum: SecureSum | None, noise: float
) -> WordSize:
    """Raises InputError if the sum could overflow, or its noise be lost between whole numbers."""
    distributed = privacy.mode == "distributed"
    reach = float(max(facts.records.sizes)) if facts.records else 1.0
    if privacy.mode == "local":
        reach += NOISE_TAIL * noise
    if secure_sum is None:
        return fit_words(
            modulus_bits=32,
            value_bits=facts.rows.value_bits if facts.rows else None,
            clients=facts.largest_cohort,
            reach=reach,
            noise_multiplier=math.sqrt(2) * noise if distributed else 0.0,
            key="strategy.value_bits",
            remedy="sample fewer clients a round",
        )
    tolerance, clients = secure_sum.tolerance, facts.largest_cohort
    sizes = (secure_sum.min_cohort, max(clients, secure_sum.min_cohort))
    # A cohort's noise is largest where the fewest of its clients are counted on.
    excess = max(
        1 / (1 - tolerance.dropout_share - tolerance.colluding_share),
        *(size / tolerance.honest_survivors(size) for size in sizes),
    )
    narrow = privacy.modulus_bits == 32
    words = fit_words(
        modulus_bits=privacy.modulus_bits,
        value_bits=privacy.value_bits,
        clients=clients,
        reach=reach,
        noise_multiplier=noise * math.sqrt(excess) if distributed else 0.0,
        key="privacy.value_bits",
        remedy="set privacy.modulus_bits to 64" if narrow else "sample fewer clients a round",
    )
    if distributed and 0 < noise * words.sensitivity < _LEAST_SHARE_STEPS * math.sqrt(clients):
        raise InputError(
            f"With values of {words.value_bits} bits, a client's share of the noise is under "
            f"{_LEAST_SHARE_STEPS} steps, too little for its analysis. Raise the noise or "
            f"{words.key}, or {words.remedy}."
        )
    return words


def _require_threshold(*, dropout_share: float, colluding_share: float) -> None:
    given = (
        f"privacy.dropout_share = {dropout_share} and privacy.colluding_share = {colluding_share}"
    )
    if round(2 * dropout_share + colluding_share, 9) >= 1:
        raise InputError(
            f"{given} leave too few honest clients: a server could have two halves of a cohort "
            "unmask each other. Lower them, so that twice the first plus the second is below 1."
        )
    if dropout_share + colluding_share > _MOST_TOLERATED:
        raise InputError(
            f"{given} leave too few honest clients. Lower them, so that they add up to at most "
            f"{_MOST_TOLERATED}."
        )


def _least_cohort(privacy: PrivacySettings, facts: RunFacts, tolerance: Tolerance) -> int:
    if privacy.mode == "central":
        if privacy.min_cohort:
            raise InputError(
                f"privacy.min_cohort = {privacy.min_cohort} would skip small cohorts, and so show "
                'their size to the public, from whom "central" must hide it. Remove it.'
            )
        return 1
    sizes = itertools.count(tolerance.malicious + 2)
    needed = next(size for size in sizes if tolerance.honest_survivors(size) >= 2)
    least = privacy.min_cohort or needed
    # A plan without data has no cohort to compare with.
    if least < needed or (facts.population and least > facts.cohort_size):
        raise InputError(
            f"A secure sum hides a client only among other honest ones, which takes a cohort of "
            f"{needed} here. privacy.min_cohort is {least}, and a round has "
            f"{facts.cohort_size:g} clients. Sample more, lower privacy.colluding_share, or "
            "set privacy.min_cohort between the two."
        )
    return least
