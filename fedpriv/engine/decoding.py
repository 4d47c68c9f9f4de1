"""The server's side of an encoder: it turns a reply's bytes back into updates."""

import numpy as np
from flwr.app import Message

from fedpriv.arrays import Floats
from fedpriv.engine import wire
from fedpriv.privacy.encoder import Encoder, decoded


def updates_in(reply: Message, encoder: Encoder | None, size: int) -> Floats:
    """Returns the reply's update, or a row for each client that it hosts.

    Bytes that cannot be decoded give an update that is not finite.
    """
    if encoder is None:
        return wire.vector_of(reply)
    rows = [len(wire.hosted_in(reply))] if wire.HOSTED in reply.content else []
    length = encoder.payload_bytes(size)
    payloads = wire.checked_vector(reply, np.uint8, *rows, length)
    if payloads is None:
        return np.full(size, np.nan, dtype=np.float32)
    updates = [decoded(encoder, payload, size) for payload in payloads.reshape(-1, length)]
    return np.array(updates, dtype=np.float32).reshape(*rows, size)
