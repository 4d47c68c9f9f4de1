"""The random choices inside training, such as dropout masks, for many units at once."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

from fedpriv.arrays import Doubles, Indices
from fedpriv.randomness import Randomness

# The units' keys go into the blocks, so one call of the cipher serves all of them.
_CIPHER = Cipher(algorithms.AES(bytes(16)), modes.ECB())
_SHORTS_IN_A_BLOCK = 8
_LEVELS = 2**16
_TORCHS_GENERATOR = threading.RLock()


@contextmanager
def torch_seeded_by(key: int) -> Iterator[None]:
    """Torch has one generator for all threads, so they take turns at code that draws from it."""
    with _TORCHS_GENERATOR, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(key)
        yield


class Coins:
    """One key for each unit. A unit's draws follow from its key, whichever others are beside it.

    Keys are worked out at the first draw, since most models draw nothing.
    """

    def __init__(self, find_keys: Callable[[], Indices]) -> None:
        self._find_keys = find_keys

    @classmethod
    def of_clients(cls, randomness: Randomness, clients: Sequence[int], round: int) -> "Coins":
        # No claim needs these to be secret, but in a secure run nobody needs to know them.
        source = randomness.secret if randomness.secure else randomness.public

        def find_keys() -> Indices:
            streams = (source("layers", client=client, round=round) for client in clients)
            return np.array([stream.below(2**63) for stream in streams], dtype=np.int64)

        return cls(find_keys)

    @cached_property
    def keys(self) -> Indices:
        return self._find_keys()

    def __getitem__(self, which: slice | Indices) -> "Coins":
        return Coins(lambda: self.keys[which])

    def at(self, place: int | Callable[[], Indices]) -> "Coins":
        """Returns independent coins for a step or a call, or for a place of each unit's own."""

        def find_keys() -> Indices:
            places = np.asarray(place() if callable(place) else place)
            return _encrypted(self.keys, places).view("<i8")[::2]

        return Coins(find_keys)

    def uniform(self, count: int) -> Doubles:
        """Returns [units, count] in [0, 1). A shorter draw is the start of a longer one."""
        return self._shorts(count) / _LEVELS

    def kept(self, count: int, dropped_share: float) -> NDArray[np.bool_]:
        return self._shorts(count) >= min(round(dropped_share * _LEVELS), _LEVELS - 1)

    def _shorts(self, count: int) -> NDArray[np.uint16]:
        counters = np.arange(-(-count // _SHORTS_IN_A_BLOCK))
        drawn = _encrypted(self.keys[:, None], counters).view("<u2")
        return drawn.reshape(len(self.keys), -1)[:, :count]


def _encrypted(keys: Indices, counters: NDArray[Any]) -> NDArray[np.uint8]:
    blocks = np.empty((*np.broadcast_shapes(keys.shape, counters.shape), 2), dtype="<i8")
    blocks[..., 0], blocks[..., 1] = keys, counters
    return np.frombuffer(_CIPHER.encryptor().update(blocks.data.cast("B")), dtype=np.uint8)
