"""The one place that decides, before a run, which analysis its settings earn.

`decide_terms` says what the claim is about, unless `refusals` objects, and `charged_release` what
a round costs.
"""

import math
from dataclasses import replace

from fedpriv.errors import InputError
from fedpriv.privacy.claims import Terms
from fedpriv.privacy.events import Adjacency, NoiseLaw, Release, stacking_factor
from fedpriv.privacy.protocol import Protocol
from fedpriv.privacy.refusals import refuse_unsound
from fedpriv.privacy.settings import USUAL_DELTA, PrivacySettings


def decide_terms(privacy: PrivacySettings, protocol: Protocol) -> Terms:
    """Fills in the defaults, or raises InputError for a combination with no sound analysis."""
    if not protocol.exchanges_per_round:
        return Terms(mode="none", unit=privacy.unit, sends_nothing=True)
    refuse_unsound(privacy, protocol)
    simulated = bool(simulated_because(privacy, protocol))
    if privacy.mode == "none":
        return Terms(mode="none", unit=privacy.unit, simulated=simulated)
    against_server = privacy.mode != "central" or protocol.splits_central_noise
    rests_on_the_sum = privacy.mode == "distributed" or not against_server
    return Terms(
        mode=privacy.mode,
        unit=privacy.unit,
        adjacency=_adjacency(privacy, protocol, against_server),
        delta=_delta(privacy, protocol),
        max_participations=_cap(privacy, protocol) if against_server else None,
        min_cohort=_least_cohort(privacy, protocol) if privacy.mode == "correlated" else None,
        voided_by_poisoners=protocol.poisoners_read_replies and rests_on_the_sum,
        clients_per_person=privacy.clients_per_person
        or (protocol.records.clients_per_person if protocol.records else 1),
        simulated=simulated,
    )


def simulated_because(privacy: PrivacySettings, protocol: Protocol) -> list[str]:
    """Returns why a claim would describe only the mechanism, and not protect the user's files."""
    reasons = {"seeded": privacy.randomness == "seeded", "dealt": protocol.is_dealt_by_content}
    return [reason for reason, applies in reasons.items() if applies]


def charged_release(terms: Terms, protocol: Protocol, multiplier: float, rows: int) -> Release:
    """Returns what a round costs a client, or one of the `rows` records or persons that it has.

    `multiplier` is that of the noise which hides the unit in one exchange.
    """
    exchanges = protocol.exchanges_per_round
    law: NoiseLaw = protocol.law
    if terms.mode == "distributed" and not protocol.rows:
        law = "discrete-gaussian"
    # Where one noise covers all of a person's clients, they all move the same sum.
    sharing = 1 if terms.clients_run_apart else terms.clients_per_person
    if protocol.records and law != "discrete-gaussian":
        # One draw of a client covers all of its steps, so only the batches amplify. Each of a
        # person's clients is priced as if it were released apart, with its part of the variance.
        schedule = protocol.records.schedule
        return Release(
            law=law,
            noise_multiplier=multiplier / math.sqrt(sharing),
            sampling="poisson",
            rate=schedule.rate(rows),
            steps=schedule.steps_for(rows) * exchanges * sharing,
        )
    stacked = multiplier / (stacking_factor(law, exchanges) * sharing)
    release = Release(law=law, noise_multiplier=stacked)
    # When clients add the noise, the server sees the cohort and the variance shows its size.
    if terms.holds_against_server or _why_sampling_shows(protocol):
        return release
    return replace(release, sampling=protocol.sampling, rate=protocol.rate)


def _why_sampling_shows(protocol: Protocol) -> str | None:
    """Returns how drawing one client can change what the others contribute, if it can."""
    if protocol.correlation:
        return "with this privacy.server_noise, clients take turns in fixed groups"
    if protocol.sampling_is_unanalysed:
        return "the sampler follows no analysed scheme, so an added client may displace others"
    if protocol.sampling == "fixed" and protocol.clients_keep_state:
        return "in a fixed-size cohort an added client changes the state of those it displaces"
    if protocol.dropouts_can_lose_the_sum:
        return "one client more or fewer can decide whether dropouts lose the whole secure sum"
    return None


def _adjacency(privacy: PrivacySettings, protocol: Protocol, against_server: bool) -> Adjacency:
    default: Adjacency = "zero-out"
    if against_server and privacy.unit != "client":
        counted = "rows" if privacy.unit == "record" else "persons"
        reason = f"each client's number of {counted} sets its batches, and is public"
    elif against_server and protocol.rows:
        reason = "each of the two servers sees who takes part"
    elif against_server:
        default = "zero-out" if privacy.noise_is_on_the_sum else "replace"
        reason = "clients add the noise, so one client fewer shows in its variance"
    elif shows := _why_sampling_shows(protocol) or protocol.why_count_shows:
        default = "replace" if protocol.usual_adjacency == "replace" else default
        reason = shows
    else:
        return privacy.adjacency or protocol.usual_adjacency
    if privacy.adjacency == "add-remove":
        raise InputError(
            f'privacy.adjacency = "add-remove" does not hold here: {reason}. '
            'Set it to "replace" or "zero-out".'
        )
    return privacy.adjacency or default


def _delta(privacy: PrivacySettings, protocol: Protocol) -> float:
    if privacy.delta is None and protocol.law == "gumbel":
        return 0.0
    if privacy.delta is None:
        return min(USUAL_DELTA, 1 / (10 * (protocol.units or 1)))
    if privacy.delta == 0 and protocol.law == "gaussian":
        raise InputError(
            "privacy.delta = 0 is out of reach for Gaussian noise. Set it to a small number such "
            'as 1e-5, or privacy.randomizer to "laplace".'
        )
    return privacy.delta


def _cap(privacy: PrivacySettings, protocol: Protocol) -> int:
    """By default two deviations above the mean count, which turns away few messages."""
    mean = protocol.rate * protocol.rounds
    # Without the rounding, a product such as 16.000000000000004 would give 17.
    default = max(math.ceil(round(mean + 2 * math.sqrt(mean * (1 - protocol.rate)), 9)), 1)
    return min(privacy.max_participations or default, protocol.rounds)


def _least_cohort(privacy: PrivacySettings, protocol: Protocol) -> int:
    """Masks hide a client among the honest ones, so the claim is that of the smallest cohort."""
    mean, needed = protocol.cohort_size, 2 * protocol.malicious + 1
    spread = math.sqrt(mean * (1 - protocol.rate)) if protocol.sampling == "poisson" else 0
    # Clients at their cap thin out the late cohorts.
    default = math.floor(mean if protocol.rate == 1 else 0.85 * mean - 2 * spread)
    least = privacy.min_cohort or max(default, needed)
    if privacy.min_cohort and not needed <= least <= mean:
        raise InputError(
            f"privacy.min_cohort = {least} must leave the honest clients a majority, and be a size "
            f"that cohorts reach. Set it between {needed} and {math.floor(mean)}."
        )
    return least
