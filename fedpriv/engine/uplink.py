"""A client's end of an aggregator: how requests reach it, and how its updates leave it."""

from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from numpy.typing import NDArray

from fedpriv.arrays import Floats, Indices, State
from fedpriv.engine import wire
from fedpriv.engine.client_half import ClientHalf, Turn
from fedpriv.privacy.encoder import encoded
from fedpriv.privacy.policy import ClientPolicy

_Part = TypeVar("_Part")


@dataclass(slots=True, eq=False)
class ClientRequest:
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


def requests_in(message: Message, context: Context, clients_per_node: int) -> list[ClientRequest]:
    """Returns a request for each client that the message names and that this node hosts."""
    node, config = int(context.node_config["partition-id"]), wire.config_of(message)
    round = int(config.get(wire.ROUND, -1))
    if clients_per_node == 1:
        return [ClientRequest(node, message, context, config, round)]
    hosted = {client for client in wire.hosted_in(message) if client // clients_per_node == node}
    return [
        ClientRequest(client, message, context, config, round, f" {client}")
        for client in sorted(hosted)
    ]


def read_once(requests: list[ClientRequest], read: Callable[[Message], _Part]) -> list[_Part]:
    """Returns a part of each request's message, and reads content that they share only once."""
    keys = [id(request.message.content) for request in requests]
    parts = {
        key: read(request.message)
        for key, request in dict(zip(keys, requests, strict=True)).items()
    }
    return [parts[key] for key in keys]


# Takes requests, and returns each one's reply, or None for a refusal.
Query = Callable[[list[ClientRequest]], list[RecordDict | None]]


@dataclass(slots=True)
class Upload:
    """An update that has been through the client's policy."""

    request: ClientRequest
    update: Floats
    # Whether it fitted the clip norm, as `clipping.vote` words it.
    vote: float


class Uplink:
    def __init__(self, half: ClientHalf, policy: ClientPolicy) -> None:
        self.half = half
        self.policy = policy

    def queries(self) -> dict[str, Query]:
        """Returns the protocol's exchanges beside training, by action. None may carry data."""
        return {}

    def admits(self, request: ClientRequest) -> bool:
        """Tells whether an update could now be sent as the protocol demands."""
        return True

    def downloads(self, requests: list[ClientRequest]) -> tuple[list[Floats], list[Indices]]:
        """Returns each client's model, and the rows in it where it holds only some."""
        return read_once(requests, wire.vector_of), []

    def masks(self, turn: Turn, requests: list[ClientRequest]) -> Floats | None:
        """Returns what each client adds to its protected update, to cancel in the sum."""
        assert self.policy.masking is None, "This uplink would leave out the policy's masks."
        return None

    def content(self, uploads: list[Upload]) -> RecordDict:
        """Returns one node's reply. It gets several uploads only if the node hosts several."""
        policy = self.policy.in_round(uploads[0].request.round)
        content = carrying(uploads, [_as_sent(upload, policy) for upload in uploads])
        if policy.clip_norm is None or policy.server_sets_clip_norm:
            key = wire.ROWS if policy.clip_norm is None else wire.FITTED
            values: Any = [self.metric(upload.request, upload.vote) for upload in uploads]
            values = values if uploads[0].request.suffix else values[0]
            content[wire.METRICS] = MetricRecord({key: values})
        return content

    def metric(self, request: ClientRequest, vote: float) -> float | None:
        """Returns the one number that may go beside an update: its rows, or its vote."""
        policy = self.policy.in_round(request.round)
        if policy.clip_norm is None:
            return len(self.half.site.partition.rows_of(request.client))
        return vote if policy.server_sets_clip_norm else None


def _as_sent(upload: Upload, policy: ClientPolicy) -> NDArray[Any]:
    if policy.encoder is None:
        return upload.update
    request = upload.request
    purpose = f"encoder {wire.phase_of(request.message)}"
    stream = policy.randomness.public(purpose, client=request.client, round=request.round)
    return encoded(policy.encoder, upload.update, stream)


def carrying(uploads: list[Upload], vectors: list[NDArray[Any]]) -> RecordDict:
    """A node that hosts several clients sends a row for each, and says whose they are."""
    if not uploads[0].request.suffix:
        return RecordDict({wire.ARRAYS: wire.pack(vectors[0])})
    hosted = ConfigRecord({wire.CLIENTS: [upload.request.client for upload in uploads]})
    return RecordDict({wire.ARRAYS: wire.pack(np.stack(vectors)), wire.HOSTED: hosted})
