"""The transport: what carries the server's messages to the clients, simulated or real."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from flwr.app import ConfigRecord, Message, RecordDict

from fedpriv.engine import wire
from fedpriv.engine.aggregator import SumOrder, SumTree
from fedpriv.engine.state import StateStore
from fedpriv.privacy.plan import PrivacyPlan

if TYPE_CHECKING:
    from fedpriv.engine.client import BatchedClientApp


@dataclass
class Traffic:
    client_updates: int = 0
    bytes_up: int = 0
    bytes_down: int = 0
    bytes_between_servers: int = 0
    # Simulated failures: how often a client fell silent, and how many updates came too late.
    dropouts: int = 0
    late_updates: int = 0

    def add(self, other: "Traffic") -> None:
        for name, count in vars(other).items():
            setattr(self, name, getattr(self, name) + count)

    def count(self, *messages: Message, between_servers: bool) -> None:
        """Adds an instruction or a reply that crossed a real Grid."""
        for message in messages:
            size = 0
            # A node can name a type that does not exist. The engine then turns its reply down.
            with suppress(TypeError, ValueError):
                size = wire.payload_bytes(message)
            if between_servers:
                self.bytes_between_servers += size
            elif message.metadata.reply_to_message_id:
                self.bytes_up += size
                self.client_updates += wire.has_vector(message)
            else:
                self.bytes_down += size


class Transport(wire.SynchronousGrid):
    """A Grid whose nodes are the clients by id. Subclasses write `exchange` and `get_node_ids`."""

    # What the nodes run, where that is fedpriv's own app. Only a simulator calls this object.
    app: "BatchedClientApp"
    clients_per_node = 1
    # Whether a client answers each step once, and gives the same instruction the same reply again
    repeats_replies = False
    # Whether it has `summed`
    sums_in_chunks = False

    def __init__(self) -> None:
        super().__init__()
        self.traffic = Traffic()
        # What only a simulator can see. The server empties the norms after each round.
        self.states = StateStore()
        self.update_norms: list[float] = []
        self.failures: list[str] = []
        # The run's estimated preprocessing as JSON, once it is known
        self.estimates: str | None = None

    def may_ask_again(self, plan: PrivacyPlan, exchanges: int = 1) -> bool:
        """Tells whether a round that was charged, and gave no result, can finish on that charge.

        A server that adds the noise must not have shown any of it in a later exchange. Nor may it
        risk a secure sum, whose loss can cost more than was planned.
        """
        is_risky = plan.guarantee.trusts_server and (exchanges > 1 or plan.secure_sum is not None)
        return self.repeats_replies and not is_risky

    def note_lack_of_quorum(self) -> None:
        """Hears that the strategy found the newest exchange's replies too few."""

    def for_a_real_node(self, instruction: Message) -> RecordDict:
        """Returns its content, with any estimates, since a node may have missed earlier ones."""
        content = RecordDict(dict(instruction.content))
        if self.estimates:
            content[wire.ESTIMATES] = ConfigRecord({wire.ESTIMATES: self.estimates})
        return content

    def deliver(self, messages: list[Message]) -> Iterable[list[Message]]:
        """Yields the replies in chunks."""
        return [self.exchange(messages)] if messages else []

    def summed(self, clients: list[int], order: SumOrder) -> SumTree:
        """Returns the sum of the chunks that `deliver` would yield, taken where they are made."""
        raise NotImplementedError
