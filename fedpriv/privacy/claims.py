"""The one place that decides which claim a combination of settings earns.

Before a run, `decide_terms` and `charged_release` choose the analysis, unless `refusals` objects.
Afterwards, `state_claims` turns the ledger's charges into one statement for each observer.
"""

import math
from collections import Counter
from dataclasses import dataclass, field, replace

from fedpriv.errors import InputError
from fedpriv.privacy.accountant import Accountant, PrivacyCurve, SeveralOf, WorstOf
from fedpriv.privacy.events import Adjacency, NoiseLaw, Release, costliest, stacking_factor
from fedpriv.privacy.protocol import Protocol
from fedpriv.privacy.refusals import refuse_unsound
from fedpriv.privacy.settings import Mode, PrivacySettings

_USUAL_DELTA = 1e-5
_WITHOUT_POISONERS = "public, were there no poisoners"


@dataclass(frozen=True, kw_only=True)
class Terms:
    """What a run's claims are about. The ledger's first entry records them."""

    mode: Mode
    unit: str
    adjacency: Adjacency | None = None
    delta: float | None = None
    # Set wherever the server does not add all the noise. It still sees the cohort.
    max_participations: int | None = None
    min_cohort: int | None = None
    # The claim rests on the sum, but one client can move the poisoners' rows as well as its own.
    voided_by_poisoners: bool = False
    # Further observers, each with the factor by which the noise that hides a client differs.
    side_claims: dict[str, float] = field(default_factory=dict)
    # The chance that secure aggregation fails to hide an update. It is taken out of `delta`.
    breach_probability: float = 0.0
    # The strategy has no exchanges, and the Grid allows it none.
    sends_nothing: bool = False
    # The claim is for a person who is found at no more clients than this.
    clients_per_person: int = 1

    @property
    def holds_against_server(self) -> bool:
        return self.max_participations is not None

    @property
    def clients_run_apart(self) -> bool:
        """Tells whether each client is hidden by noise of its own, and not by that on a sum."""
        return self.holds_against_server and self.mode != "distributed"

    def epsilon_of(self, curve: PrivacyCurve) -> float:
        return curve.epsilon(self.delta - self.breach_probability if self.delta else 0)


@dataclass
class Spending:
    """The charges so far: rounds by kind of release, and where clients add noise also by client."""

    releases: Counter[Release] = field(default_factory=Counter)
    participations: Counter[int] = field(default_factory=Counter)
    # Under record-level DP, what a round costs each client that has rows.
    own_release: dict[int, Release] = field(default_factory=dict)
    # The exchange before the first round. Every client is charged for it, outside its cap.
    opening: Counter[Release] = field(default_factory=Counter)


@dataclass(frozen=True, kw_only=True)
class Claim:
    """One observer's guarantee. An epsilon of None means that there is none."""

    observer: str
    unit: str
    adjacency: Adjacency | None
    epsilon: float | None = None
    delta: float | None = None


def decide_terms(privacy: PrivacySettings, protocol: Protocol) -> Terms:
    """Fills in the defaults, or raises InputError for a combination with no sound analysis."""
    if not protocol.exchanges_per_round:
        return Terms(mode="none", unit=privacy.unit, sends_nothing=True)
    refuse_unsound(privacy, protocol)
    if privacy.mode == "none":
        return Terms(mode="none", unit=privacy.unit)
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
    )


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


def privacy_curve(terms: Terms, spending: Spending, factor: float = 1.0) -> PrivacyCurve | None:
    """Returns the curve that the noise earns, scaled by `factor`; None in a run without any."""
    if terms.adjacency is None:
        return None
    # The promise holds at the cap, whoever was drawn. A count above it would be a bug in the
    # client, and is still priced.
    most = max([terms.max_participations or math.inf, *spending.participations.values()])
    counts = {
        replace(release, noise_multiplier=factor * release.noise_multiplier): int(min(count, most))
        for release, count in spending.releases.items()
    }
    for release in spending.opening.elements():
        scaled = replace(release, noise_multiplier=factor * release.noise_multiplier)
        counts[scaled] = counts.get(scaled, 0) + 1
    if terms.unit == "client" or not terms.holds_against_server:
        return Accountant(counts, terms.adjacency)
    # Only the releases of a unit's own clients add up, and any client may be one of those.
    kinds, clients = costliest(counts), terms.clients_per_person if terms.clients_run_apart else 1
    if len(kinds) == 1:
        return Accountant({kinds[0]: counts[kinds[0]] * clients}, terms.adjacency)
    worst = WorstOf([Accountant({kind: counts[kind]}, terms.adjacency) for kind in kinds])
    return worst if clients == 1 else SeveralOf(worst, clients)


def state_claims(terms: Terms, spending: Spending) -> list[Claim]:
    """Returns the claim against the public, the one against the server, and then any others."""

    def claim(observer: str, factor: float | None) -> Claim:
        nothing = Claim(observer=observer, unit=terms.unit, adjacency=terms.adjacency)
        curve = None if factor is None else privacy_curve(terms, spending, factor)
        if curve is None or terms.delta is None:
            return nothing
        epsilon = terms.epsilon_of(curve)
        return (
            replace(nothing, epsilon=epsilon, delta=terms.delta) if epsilon < math.inf else nothing
        )

    if terms.sends_nothing:
        perfect = Claim(observer="public", unit="client", adjacency="replace", epsilon=0, delta=0)
        return [perfect, replace(perfect, observer="server")]
    if terms.voided_by_poisoners:
        return [claim("public", None), claim("server", None), claim(_WITHOUT_POISONERS, 1.0)]
    public = claim("public", 1.0)
    # A server that adds the noise has seen the updates without it.
    server = (
        replace(public, observer="server") if terms.holds_against_server else claim("server", None)
    )
    return [public, server, *(claim(*side) for side in terms.side_claims.items())]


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
    elif shows := _why_sampling_shows(protocol):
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
        return min(_USUAL_DELTA, 1 / (10 * (protocol.units or 1)))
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
