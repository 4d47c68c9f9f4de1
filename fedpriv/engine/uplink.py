"""A client's side of how models reach it and protected updates leave it: here, in the clear."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, MetricRecord, RecordDict
from numpy.typing import NDArray

from fedpriv.arrays import Floats, Indices
from fedpriv.engine import wire
from fedpriv.engine.client_half import ClientHalf
from fedpriv.engine.seats import Seat, read_once
from fedpriv.privacy.encoder import encoded
from fedpriv.privacy.policy import ClientPolicy

# Takes seats, and returns each one's reply, or None for a refusal.
Query = Callable[[list[Seat]], list[RecordDict | None]]


@dataclass(slots=True)
class Upload:
    """An update that has been through the client's policy."""

    seat: Seat
    update: Floats
    # Whether it fitted the clip norm, as `adaptive.vote` words it.
    vote: float


class Uplink:
    def __init__(self, half: ClientHalf, policy: ClientPolicy) -> None:
        self.half = half
        self.policy = policy

    def queries(self) -> dict[str, Query]:
        """Returns the protocol's exchanges beside training, by action. None may carry data."""
        return {}

    def admits(self, seat: Seat) -> bool:
        """Tells whether an update could now be sent as the protocol demands."""
        return True

    def downloads(self, seats: list[Seat]) -> tuple[list[Floats], list[Indices]]:
        """Returns each client's model, and the rows in it where it holds only some."""
        return read_once(seats, wire.vector_of), []

    def content(self, uploads: list[Upload]) -> RecordDict:
        """Returns one node's reply. It gets several uploads only if the node hosts several."""
        policy = self.policy.in_round(uploads[0].seat.round)
        content = carrying(uploads, [_as_sent(upload, policy) for upload in uploads])
        if policy.clip_norm is None or policy.server_sets_clip_norm:
            key = wire.ROWS if policy.clip_norm is None else wire.FITTED
            values: Any = [self.metric(upload.seat, upload.vote) for upload in uploads]
            values = values if uploads[0].seat.suffix else values[0]
            content[wire.METRICS] = MetricRecord({key: values})
        return content

    def metric(self, seat: Seat, vote: float) -> float | None:
        """Returns the one number that may go beside an update: its rows, or its vote."""
        policy = self.policy.in_round(seat.round)
        if policy.clip_norm is None:
            return len(self.half.site.partition.rows_of(seat.client))
        return vote if policy.server_sets_clip_norm else None


def _as_sent(upload: Upload, policy: ClientPolicy) -> NDArray[Any]:
    if policy.encoder is None:
        return upload.update
    seat = upload.seat
    purpose = f"encoder {wire.phase_of(seat.message)}"
    stream = policy.randomness.public(purpose, client=seat.client, round=seat.round)
    return encoded(policy.encoder, upload.update, stream)


def carrying(uploads: list[Upload], vectors: list[NDArray[Any]]) -> RecordDict:
    """A node that hosts several clients sends a row for each, and says whose they are."""
    if not uploads[0].seat.suffix:
        return RecordDict({wire.ARRAYS: wire.pack(vectors[0])})
    hosted = ConfigRecord({wire.CLIENTS: [upload.seat.client for upload in uploads]})
    return RecordDict({wire.ARRAYS: wire.pack(np.stack(vectors)), wire.HOSTED: hosted})
