"""The built-in encoders."""

import math
from typing import Annotated

import numpy as np
from pydantic import Field

from fedpriv.arrays import Floats
from fedpriv.privacy.encoder import Encoder
from fedpriv.randomness import Stream
from fedpriv.settings.base import Rate

_FLOAT, _PLACE = np.dtype("<f4"), np.dtype("<u4")


class Quantise(Encoder):
    """Rounds each number at random to one of 2^bits levels, so that it is right on average."""

    bits: Annotated[int, Field(ge=1, le=16)] = 8
    """Bits for each number. The levels span the update's largest magnitude, and d numbers take
    ceil(d bits / 8) + 4 bytes."""

    def payload_bytes(self, size: int) -> int:
        return _FLOAT.itemsize + math.ceil(size * self.bits / 8)

    def encode(self, update: Floats, stream: Stream) -> bytes:
        reach, top = np.abs(update).max(), 2**self.bits - 1
        places = (update / np.float64(reach or 1) + 1) * (top / 2)
        levels = np.ceil(places - stream.uniform(update.size)).clip(0, top).astype("<u2")
        bits = np.unpackbits(levels.view(np.uint8), bitorder="little").reshape(-1, 16)
        packed = np.packbits(bits[:, : self.bits], bitorder="little")
        return reach.astype(_FLOAT).tobytes() + packed.tobytes()

    def decode(self, payload: bytes, size: int) -> Floats:
        reach = float(np.frombuffer(payload, _FLOAT, count=1)[0])
        packed = np.frombuffer(payload, np.uint8, offset=_FLOAT.itemsize)
        bits = np.zeros((size, 16), dtype=np.uint8)
        sent = np.unpackbits(packed, count=size * self.bits, bitorder="little")
        bits[:, : self.bits] = sent.reshape(size, -1)
        levels = np.packbits(bits, bitorder="little").view("<u2")
        return (reach * (levels / (2**self.bits - 1) * 2 - 1)).astype(np.float32)


class TopK(Encoder):
    """Sends the largest numbers and their places. The server takes the others as zero."""

    share: Rate = 0.1
    """The share of the numbers to send, at 8 bytes each."""

    def payload_bytes(self, size: int) -> int:
        return self._kept(size) * (_PLACE.itemsize + _FLOAT.itemsize)

    def encode(self, update: Floats, stream: Stream) -> bytes:
        largest = np.argpartition(np.abs(update), -self._kept(update.size))
        places = np.sort(largest[-self._kept(update.size) :])
        return places.astype(_PLACE).tobytes() + update[places].astype(_FLOAT).tobytes()

    def decode(self, payload: bytes, size: int) -> Floats:
        places = np.frombuffer(payload, _PLACE, count=self._kept(size))
        if places.max() >= size:
            raise ValueError("A place lies outside the update.")
        update = np.zeros(size, dtype=np.float32)
        update[places] = np.frombuffer(payload, _FLOAT, offset=places.nbytes)
        return update

    def _kept(self, size: int) -> int:
        return max(round(self.share * size), 1)
