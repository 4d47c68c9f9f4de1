"""Which counts of a run's data are public, and whether its claim is about that data at all.

Noise that is divided by a count shows that count in the spread of the weights. So `add-remove`,
whose neighbours differ in the number of units, needs that number to be a setting.
"""

from dataclasses import replace

from fedpriv.data.pooled import PooledSource
from fedpriv.data.population import Population
from fedpriv.data.splits import Splitter
from fedpriv.errors import InputError
from fedpriv.privacy.analysis import simulated_because
from fedpriv.privacy.plan import PrivacyPlan
from fedpriv.privacy.protocol import Protocol
from fedpriv.privacy.samplers import Sampler
from fedpriv.privacy.settings import PrivacySettings

_DEALT_BY_PLACE = ("iid", "quantity")


def splitter_for(privacy: PrivacySettings) -> Splitter:
    return Splitter(
        unit=privacy.unit,
        has_claim=privacy.mode != "none",
        hides_roster=privacy.population is not None,
    )


def with_public_counts(
    protocol: Protocol,
    privacy: PrivacySettings,
    population: Population,
    sampler: Sampler,
    *,
    is_poisoned: bool,
) -> Protocol:
    """Adds what the claim must know about the data's counts, and about how it was dealt out."""
    protocol = replace(protocol, is_dealt_by_content=_is_dealt_by_content(privacy, population))
    if privacy.population and privacy.unit == "client":
        _require_fixed_rate(sampler, population.clients, privacy.population)
        protocol = replace(protocol, population=privacy.population, hides_roster=True)
    if privacy.mode != "central" or population.source.splitter.is_admitted:
        return protocol
    if privacy.population:
        reason = _why_coins_shift(privacy, population, is_poisoned=is_poisoned)
        return replace(protocol, why_count_shows=reason)
    is_simulated = bool(simulated_because(privacy, protocol))
    if privacy.unit == "client" and population.states_clients(is_simulated=is_simulated):
        return protocol
    reason = (
        f"the sum is divided by the data's own number of {privacy.unit}s, which the weights then "
        "show, unless privacy.population gives a public one"
    )
    return replace(protocol, why_count_shows=reason)


def require_room_for_all(
    privacy: PrivacySettings, plan: PrivacyPlan, population: Population
) -> None:
    """A sum in whole numbers is sized for `privacy.population`, and would overflow past it."""
    if not (privacy.population and plan.words):
        return
    records = plan.protocol.records
    units = population.clients
    if records:
        units = max(records.persons_at or population.partition.roll.sizes.tolist())
    if units > privacy.population:
        raise InputError(
            f"privacy.population = {privacy.population} is below the data's number of "
            f"{privacy.unit}s, and a hidden sum of more could overflow. Raise it to a public upper "
            "bound."
        )


def _is_dealt_by_content(privacy: PrivacySettings, population: Population) -> bool:
    """A client that is made of dealt rows is nobody, and dealing by labels moves others' rows."""
    source = population.source
    if source.is_public or not (isinstance(source, PooledSource) and population.is_dealt):
        return False
    return privacy.unit == "client" or source.partition not in _DEALT_BY_PLACE


def _require_fixed_rate(sampler: Sampler, clients: int, population: int) -> None:
    if len({sampler.inclusion_rate(count) for count in (clients, clients + 1, population)}) > 1:
        raise InputError(
            f"privacy.population = {population} hides the number of clients, but this sampler's "
            'rate follows from it. Set sampling.name to "poisson" or "all", or remove '
            "privacy.population."
        )


def _why_coins_shift(
    privacy: PrivacySettings, population: Population, *, is_poisoned: bool
) -> str | None:
    """Returns how one unit more would change what the others contribute, if it would."""
    source, unit = population.source, privacy.unit
    if source.is_public or (unit == "client" and population.is_dealt):
        return None
    if unit == "record":
        return 'a record has no id, so one more shifts the others\' places; with ids, use "person"'
    if not source.has_stable_ids:
        return f"this data.name numbers its {unit}s, so one more would renumber the others"
    if unit == "person":
        return _why_persons_shift(privacy, population)
    if is_poisoned or (source.holdout and isinstance(source.holdout.clients, list)):
        return "[poisoning] or data.holdout picks clients by number, which one more would shift"
    return None


def _why_persons_shift(privacy: PrivacySettings, population: Population) -> str | None:
    source = population.source
    if isinstance(source, PooledSource) and population.is_dealt:
        return None if source.partition == "iid" else 'only data.partition = "iid" deals by id'
    if source.client_count() is None:
        return "a client's only person would take it away, unless its column lists its categories"
    if privacy.clients_per_person is None:
        return "privacy.clients_per_person is missing, and would be counted in the data"
    return None
