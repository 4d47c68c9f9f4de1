"""Simulated clients that fall silent part way through a round, or that upload too late."""

from dataclasses import dataclass

from flwr.app import Message

from fedpriv.engine import flower, wire
from fedpriv.privacy.samplers import Sampler
from fedpriv.randomness import Randomness

_CHANCE_AT_EACH_QUERY = 1 / 3


@dataclass(frozen=True)
class Dropouts:
    """Who fails depends on the seed, the client and the round: not on the protocol or the data."""

    rate: float
    randomness: Randomness
    straggler_rate: float = 0.0

    @classmethod
    def of(cls, sampler: Sampler, randomness: Randomness) -> "Dropouts":
        return cls(sampler.dropout_rate or 0.0, randomness, sampler.straggler_rate or 0.0)

    def silences(self, message: Message) -> bool:
        """A client that drops out may answer a protocol's first steps, but never uploads."""
        return self._happens("dropout", self.rate, message) and (
            not wire.is_query(message)
            or self._happens(f"dropout at {wire.phase_of(message)}", _CHANCE_AT_EACH_QUERY, message)
        )

    def delays(self, message: Message) -> bool:
        """A straggler answers a protocol's small steps in time, and its training takes too long."""
        return not wire.is_query(message) and self._happens("late", self.straggler_rate, message)

    def _happens(self, event: str, chance: float, message: Message) -> bool:
        round = wire.config_of(message).get(wire.ROUND)
        if not (chance and isinstance(round, int)):
            return False
        client = flower.client_of(message.metadata.dst_node_id)
        return self.randomness.public(event, client=client, round=round).uniform(1)[0] <= chance
