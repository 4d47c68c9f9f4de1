"""Simulated clients that fall silent part way through a round."""

from dataclasses import dataclass

from flwr.app import Message

from fedpriv.engine import flower, wire
from fedpriv.randomness import Randomness

_CHANCE_AT_EACH_QUERY = 1 / 3


@dataclass(frozen=True)
class Dropouts:
    """Who drops out depends on the seed, the client and the round, and not on the protocol."""

    rate: float
    randomness: Randomness

    def silences(self, message: Message) -> bool:
        """A client that drops out may answer a protocol's first steps, but never uploads."""
        round = wire.config_of(message).get(wire.ROUND)
        if not isinstance(round, int):
            return False

        def coin(purpose: str) -> float:
            client = flower.client_of(message.metadata.dst_node_id)
            return self.randomness.public(purpose, client=client, round=round).uniform(1)[0]

        return coin("dropout") <= self.rate and (
            not wire.is_query(message)
            or coin(f"dropout at {wire.phase_of(message)}") <= _CHANCE_AT_EACH_QUERY
        )
