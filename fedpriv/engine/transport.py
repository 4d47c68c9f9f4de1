"""The transport: what carries the server's messages to the clients, simulated or real."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from flwr.app import ConfigRecord, Message, RecordDict

from fedpriv.engine import wire
from fedpriv.engine.aggregator import PartialSum, SumSpec
from fedpriv.engine.state import StateStore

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

    def __init__(self) -> None:
        super().__init__()
        self.traffic = Traffic()
        # What only a simulator can see. The server empties the norms after each round.
        self.states = StateStore()
        self.update_norms: list[float] = []
        self.failures: list[str] = []
        # The run's estimated preprocessing as JSON, once it is known
        self.estimates: str | None = None

    def for_a_real_node(self, instruction: Message) -> RecordDict:
        """Returns its content, with any estimates, since a node may have missed earlier ones."""
        content = RecordDict(dict(instruction.content))
        if self.estimates:
            content[wire.ESTIMATES] = ConfigRecord({wire.ESTIMATES: self.estimates})
        return content

    def deliver(
        self, messages: list[Message], spec: SumSpec | None = None
    ) -> Iterable[list[Message] | PartialSum]:
        """Yields the replies in chunks. Given a `spec`, it may sum a chunk where it was made."""
        return [self.exchange(messages)] if messages else []
