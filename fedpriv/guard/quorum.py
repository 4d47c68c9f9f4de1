"""How many skipped rounds in a row show that a federation is broken, and not just unlucky."""

import math

import numpy as np
from scipy import stats

from fedpriv.privacy.plan import PrivacyPlan
from fedpriv.privacy.samplers import Sampler

USUAL_SKIPS = 3
_FALSE_ALARM = 1e-6
# A run that loses more of its rounds than this spends its budget on nothing.
_HOPELESS = 0.9


def skips_to_abort(plan: PrivacyPlan, sampler: Sampler) -> int:
    """Failures that the experiment itself simulates are no fault, while it can still learn."""
    chance = _chance_of_a_skip(plan, sampler) if sampler.loses_updates else 0
    if not 0 < chance < _HOPELESS:
        return USUAL_SKIPS
    return max(math.ceil(math.log(_FALSE_ALARM / plan.protocol.rounds, chance)), USUAL_SKIPS)


def _chance_of_a_skip(plan: PrivacyPlan, sampler: Sampler) -> float:
    protocol, size = plan.protocol, max(round(plan.protocol.cohort_size), 1)
    sizes, shares = np.array([size]), np.ones(1)
    if protocol.sampling == "poisson":
        sizes = np.arange(protocol.largest_cohort + 1)
        shares = stats.binom.pmf(sizes, protocol.population or 1, protocol.rate)
    needed = [_replies_needed(plan, int(size)) for size in sizes]
    arrives = (1 - (sampler.dropout_rate or 0)) * (1 - (sampler.straggler_rate or 0))
    missed = float(shares @ stats.binom.cdf(np.array(needed) - 1, sizes, arrives))
    return 1 - (1 - missed) ** protocol.exchanges_per_round


def _replies_needed(plan: PrivacyPlan, cohort: int) -> int:
    protocol = plan.protocol
    if plan.secure_sum:
        return plan.secure_sum.tolerance.least_survivors(cohort)
    if protocol.rows and protocol.rows.is_encoded:
        return protocol.rows.min_cohort
    return 2 * protocol.malicious + 1 if protocol.reads_each_update else 0
