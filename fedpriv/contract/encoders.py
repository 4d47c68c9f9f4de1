"""The clause for encoders. They come after the noise, so none can weaken a claim."""

from contextlib import suppress

import numpy as np

from fedpriv.contract.candidate import Candidate, require
from fedpriv.randomness import Randomness, Stream


def round_trip(candidate: Candidate) -> None:
    encoder = candidate.make()
    for size in (1000, 7, 1):
        length = encoder.payload_bytes(size)
        for scale in (1, 0):
            update = scale * _stream("update").normal(size)
            payload = encoder.encode(given := update.copy(), _stream("coins"))
            require(
                isinstance(payload, bytes) and len(payload) == length,
                f"encode must give the {length} bytes that payload_bytes says for {size} numbers.",
            )
            require(np.array_equal(given, update), "encode changes its update. Work on a copy.")
            require(
                payload == candidate.make().encode(update.copy(), _stream("coins")),
                "The same update and stream give other bytes. Draw from `stream` alone.",
            )
            decoded = np.asarray(candidate.make().decode(payload, size))
            require(
                decoded.shape == (size,) and np.isfinite(decoded).all(),
                f"decode must give back {size} finite numbers, also for an update of zeros.",
                "decode",
            )
        for payload in (_stream("bytes").read(length), bytes(length), b"\xff" * length):
            with suppress(ValueError, IndexError), np.errstate(all="ignore"):
                shape = np.shape(encoder.decode(payload, size))
                require(
                    shape == (size,), f"decode gives the shape {shape} for odd bytes.", "decode"
                )


def _stream(purpose: str) -> Stream:
    return Randomness(0).public(purpose)
