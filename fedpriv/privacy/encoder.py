"""The interface of encoders, which compress an update after the client's policy protects it."""

from abc import abstractmethod

import numpy as np

from fedpriv.arrays import Floats, Octets
from fedpriv.errors import InputError
from fedpriv.randomness import Randomness, Stream
from fedpriv.settings.base import Settings
from fedpriv.settings.plugin_code import with_place


class Encoder(Settings):
    """A plugin whose fields are `privacy.encoder_options`. It keeps nothing between calls."""

    @abstractmethod
    def payload_bytes(self, size: int) -> int:
        """Returns the length of every message for an update of `size` numbers."""

    @abstractmethod
    def encode(self, update: Floats, stream: Stream) -> bytes:
        """Runs on the client. `stream` is for its coins, and shares nothing with the noise."""

    @abstractmethod
    def decode(self, payload: bytes, size: int) -> Floats:
        """Runs on the server, on any bytes of that length. It may raise ValueError for bad ones."""


def encoded(encoder: Encoder, update: Floats, stream: Stream) -> Octets:
    """Raises ValueError if the encoder breaks its word on the length."""
    with np.errstate(all="ignore"):
        payload = np.frombuffer(encoder.encode(update, stream), dtype=np.uint8)
    if payload.size != (length := encoder.payload_bytes(update.size)):
        raise ValueError(f"encode gave {payload.size} bytes, and payload_bytes says {length}")
    return payload


def decoded(encoder: Encoder, payload: Octets, size: int) -> Floats:
    """Bad bytes give an update that is not finite, which every server then discards."""
    try:
        return _decoded(encoder, payload, size)
    except (ValueError, IndexError):
        return np.full(size, np.nan, dtype=np.float32)


def require_round_trip(encoder: Encoder, size: int, name: str) -> None:
    """Raises InputError for an encoder whose every message the server would discard."""
    stream = Randomness(0).public("trial of the encoder")
    try:
        update = _decoded(encoder, encoded(encoder, stream.normal(size), stream), size)
        if not np.isfinite(update).all():
            raise ValueError("decode gave numbers that are not finite")
    except Exception as error:
        raise InputError(
            f'privacy.encoder = "{name}" fails on an update of {size:,} numbers: '
            f"{with_place(error, [type(encoder).__module__])}. Repair it."
        ) from error


def _decoded(encoder: Encoder, payload: Octets, size: int) -> Floats:
    with np.errstate(all="ignore"):
        update = np.asarray(encoder.decode(payload.tobytes(), size), dtype=np.float32)
    if update.shape != (size,):
        raise ValueError(f"decode gave the shape {update.shape}, not {(size,)}")
    return update
