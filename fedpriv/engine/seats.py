"""A seat is one client's place in one exchange. A node has one, or one for each client it hosts."""

from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any, TypeVar

from flwr.app import ArrayRecord, ConfigRecord, Context, Message

from fedpriv.arrays import State
from fedpriv.engine import wire

_Part = TypeVar("_Part")


@dataclass(slots=True, eq=False)
class Seat:
    client: int
    message: Message
    context: Context
    config: Mapping[str, Any]
    round: int
    # Keeps the state of clients that share a node apart.
    suffix: str = ""

    def read(self, name: str) -> State:
        record = self.context.state.get(name + self.suffix)
        return wire.unpack_state(record) if isinstance(record, ArrayRecord) else {}

    def write(self, name: str, state: State) -> None:
        if state or name + self.suffix in self.context.state:
            self.context.state[name + self.suffix] = wire.pack_state(state)

    def secrets(self, name: str) -> MutableMapping[str, Any]:
        return secrets_of(self.context, name + self.suffix)


def secrets_of(context: Context, name: str) -> MutableMapping[str, Any]:
    """They are kept in a ConfigRecord, and checkpoints take arrays alone, so none is stored."""
    if name not in context.state:
        context.state[name] = ConfigRecord()
    return context.state[name]


def seats_for(message: Message, context: Context, clients_per_node: int) -> list[Seat]:
    """Returns a seat for each client that the message names and that this node hosts."""
    node, config = int(context.node_config["partition-id"]), wire.config_of(message)
    round = int(config.get(wire.ROUND, -1))
    if clients_per_node == 1:
        return [Seat(node, message, context, config, round)]
    hosted = {client for client in wire.hosted_in(message) if client // clients_per_node == node}
    return [
        Seat(client, message, context, config, round, f" {client}") for client in sorted(hosted)
    ]


def read_once(seats: list[Seat], read: Callable[[Message], _Part]) -> list[_Part]:
    """Returns a part of each seat's message, and reads content that seats share only once."""
    keys = [id(seat.message.content) for seat in seats]
    parts = {key: read(seat.message) for key, seat in dict(zip(keys, seats, strict=True)).items()}
    return [parts[key] for key in keys]
