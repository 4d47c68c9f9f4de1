"""Gathers, from what an experiment's parts declare, the facts on which its claim depends."""

from dataclasses import replace
from typing import TYPE_CHECKING

from fedpriv.privacy.protocol import Protocol
from fedpriv.privacy.randomizer import Randomizer
from fedpriv.privacy.samplers import Sampler
from fedpriv.robustness.poisoner import Poisoner

if TYPE_CHECKING:
    from fedpriv.engine.strategy import Strategy


def servers_protocol(
    strategy: "Strategy", sampler: Sampler, randomizer: Randomizer, *, clients: int, rounds: int
) -> Protocol:
    """Returns what holds whoever the clients are. The caller adds what it knows of them."""
    return Protocol(
        **vars(strategy.traits()),
        law=randomizer.law,
        sampling=sampler.scheme or "poisson",
        sampling_is_unanalysed=sampler.scheme is None,
        rate=sampler.inclusion_rate(clients),
        rounds=rounds,
        population=clients,
        exchanges_per_round=len(strategy.phases),
        reads_each_update=strategy.reads_each_update(),
        malicious=strategy.malicious or 0,
    )


def with_poisoners(protocol: Protocol, poisoner: Poisoner, count: int) -> Protocol:
    return replace(
        protocol,
        malicious=max(protocol.malicious, count),
        poisoners_read_replies=poisoner.reads_honest_replies,
        poisoners_forge=poisoner.forges,
    )
