"""Distributed point functions, after Boyle, Gilboa and Ishai (2016), for many keys at a time.

Two keys each look random, and their outputs add up, modulo 2^32, to a payload at one point and
to zero elsewhere. A block is two little-endian 64-bit words, on an array's last axis. A node's
control bit is bit 0 of its block, and its seed is the other 127 bits.
"""

import hashlib
import math
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, TypeAlias

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

from fedpriv.arrays import Indices, Octets, Words

Blocks: TypeAlias = NDArray[np.uint64]
# A final word pads its payload with a hash of the leaf, so each use of a tree needs its own hash.
Use = Literal["ret", "agg"]

BLOCK_BYTES = 16
_WORDS_PER_BLOCK = 4
_SIDES = ("L", "R")
_ONE = np.uint64(1)


def depth_for(size: int) -> int:
    return max((size - 1).bit_length(), 1)


def roots_from(seed: bytes, keys: int) -> Blocks:
    """Returns one server's root seeds, [keys, 2]: the AES-CTR stream of a 16-byte seed."""
    stream = Cipher(algorithms.AES(seed), modes.CTR(bytes(BLOCK_BYTES))).encryptor()
    roots = np.frombuffer(stream.update(bytes(keys * BLOCK_BYTES)), "<u8").reshape(keys, 2)
    return _seeds(roots.copy())


@dataclass(frozen=True)
class Trees:
    """The part of some keys that both servers get. Alone it shows nothing."""

    # [keys, depth, 2]: a block for each level, and then a bit for each side.
    seed_corrections: Blocks
    control_corrections: Octets

    @staticmethod
    def bytes_per_key(depth: int) -> int:
        return BLOCK_BYTES * depth + math.ceil(depth / 4)

    def packed(self) -> Octets:
        keys = len(self.seed_corrections)
        seeds = np.ascontiguousarray(self.seed_corrections).view(np.uint8).reshape(keys, -1)
        return np.hstack([seeds, np.packbits(self.control_corrections.reshape(keys, -1), axis=1)])

    @classmethod
    def unpacked(cls, packed: Octets, depth: int) -> "Trees":
        seeds, bits = np.hsplit(packed, [BLOCK_BYTES * depth])
        controls = np.unpackbits(bits, axis=1, count=2 * depth)
        return cls(
            _seeds(seeds.copy().view("<u8").reshape(-1, depth, 2)), controls.reshape(-1, depth, 2)
        )


@dataclass(frozen=True)
class Leaves:
    """What the keys' maker keeps: each server's node at each key's point, [2, keys, 2]."""

    nodes: Blocks
    spent: set[Use] = field(default_factory=set)

    def final_words(self, use: Use, payloads: Words) -> Words:
        """Returns the words that make the outputs add up to the [keys, width] payloads."""
        if use in self.spent:
            raise ValueError(
                f'These trees already have a final word for "{use}". A second one would give '
                "away the difference of the two payloads."
            )
        self.spent.add(use)
        first, second = convert(use, _seeds(self.nodes.copy()), payloads.shape[1])
        second -= first
        second += payloads
        second *= _signs(self.nodes[1, :, :1] & _ONE)
        return second


def grow(points: Indices, depth: int, roots: Blocks) -> tuple[Trees, Leaves]:
    """Makes a pair of keys for each point, from both servers' roots, [2, keys, 2]."""
    nodes = roots.copy()
    nodes[1, :, 0] |= _ONE
    seed_corrections = np.empty((len(points), depth, 2), dtype=np.uint64)
    control_corrections = np.empty((len(points), depth, 2), dtype=np.uint8)
    for level in range(depth):
        goes_right = ((points >> (depth - 1 - level)) & 1).astype(np.uint64)
        corrected = _spread(nodes[..., 0] & _ONE)
        left, right = (_hash(side, _seeds(nodes)) for side in _SIDES)
        left_bit = (left[0, :, 0] ^ left[1, :, 0] ^ goes_right ^ _ONE) & _ONE
        right_bit = (right[0, :, 0] ^ right[1, :, 0] ^ goes_right) & _ONE
        control_corrections[:, level, 0], control_corrections[:, level, 1] = left_bit, right_bit
        swap = (left ^ right) & _spread(goes_right)
        nodes, lost = left ^ swap, right ^ swap
        seed_corrections[:, level] = correction = _seeds(lost[0] ^ lost[1])
        correction[:, 0] |= np.where(goes_right, right_bit, left_bit)
        nodes ^= corrected & correction
    return Trees(seed_corrections, control_corrections), Leaves(nodes)


def expand(trees: Trees, roots: Blocks, server: int, size: int) -> tuple[Blocks, Words]:
    """Returns a server's seeds, [size, keys, 2], and control bits at the first `size` points."""
    keys, depth, _ = trees.seed_corrections.shape
    seeds, controls = roots[None], np.full((1, keys), server, dtype=np.uint64)
    for level in range(depth):
        corrected = _spread(controls)
        children = np.empty((len(seeds), 2, keys, 2), dtype=np.uint64)
        for side, tag in enumerate(_SIDES):
            correction = trees.seed_corrections[:, level].copy()
            correction[:, 0] |= trees.control_corrections[:, level, side]
            np.bitwise_xor(_hash(tag, seeds), corrected & correction, out=children[:, side])
        seeds = children.reshape(-1, keys, 2)[: math.ceil(size / 2 ** (depth - 1 - level))]
        controls = seeds[..., 0] & _ONE
        seeds[..., 0] ^= controls
    return seeds, controls.astype(np.uint32)


def convert(use: Use, seeds: Blocks, width: int) -> Words:
    """Stretches each seed to `width` pseudorandom words."""
    if width <= _WORDS_PER_BLOCK:
        return _hash(use, seeds).view("<u4")[..., :width]
    counters = np.zeros((math.ceil(width / _WORDS_PER_BLOCK), 2), dtype=np.uint64)
    counters[:, 1] = np.arange(len(counters))
    # A block as one complex number is copied in one piece, which is several times faster.
    blocks = np.repeat(np.ascontiguousarray(seeds).view(np.complex128), len(counters), axis=-1)
    counted = blocks.view(np.uint64)
    counted ^= counters.reshape(-1)
    return _hash(use, counted).view("<u4")[..., :width]


def converted_sum(use: Use, seeds: Blocks, width: int) -> Words:
    """Returns `convert` summed over the first axis, without ever holding all of it."""
    counted, hashed = seeds.copy(), np.empty(seeds.size + 2, dtype=np.uint64)
    high, words = counted[..., 1], hashed[:-2].view("<u4").reshape(len(seeds), -1)
    sums = np.empty((math.ceil(width / _WORDS_PER_BLOCK), words.shape[1]), dtype=np.uint32)
    for counter, total in enumerate(sums):
        if counter:
            high ^= np.uint64(counter ^ (counter - 1))
        _hash(use, counted, hashed)
        words.sum(axis=0, dtype=np.uint32, out=total)
    by_seed = sums.reshape(len(sums), -1, _WORDS_PER_BLOCK).swapaxes(0, 1)
    return by_seed.reshape(*seeds.shape[1:-1], -1)[..., :width]


def signed(shares: Words, server: int) -> Words:
    """Server 1's outputs count negatively."""
    return -shares if server else shares


def aes_key(tag: str) -> bytes:
    return hashlib.sha256(f"fedpriv/dpf/v1/{tag}".encode()).digest()[:BLOCK_BYTES]


@cache
def _permutation(tag: str) -> Any:
    # ECB keeps no state between blocks. The keys are public: AES serves as a fixed permutation.
    return Cipher(algorithms.AES(aes_key(tag)), modes.ECB()).encryptor()


def _hash(tag: str, blocks: Blocks, buffer: Blocks | None = None) -> Blocks:
    """AES(x) XOR x. Without the XOR anyone could invert it. `buffer` needs a spare block."""
    blocks = np.ascontiguousarray(blocks)
    if buffer is None:
        buffer = np.empty(blocks.size + 2, dtype=np.uint64)
    _permutation(tag).update_into(blocks.reshape(-1).view(np.uint8), buffer.view(np.uint8))
    hashed = buffer[:-2].reshape(blocks.shape)
    hashed ^= blocks
    return hashed


def _seeds(nodes: Blocks) -> Blocks:
    """Clears the control bits, in place."""
    nodes[..., 0] &= ~_ONE
    return nodes


def _spread(bits: NDArray[np.uint64]) -> Blocks:
    """Returns a block of 128 copies of each bit."""
    blocks = np.empty((*bits.shape, 2), dtype=np.uint64)
    blocks[..., 0] = blocks[..., 1] = -bits
    return blocks


def _signs(bits: NDArray[np.uint64]) -> Words:
    return np.uint32(1) - np.uint32(2) * bits.astype(np.uint32)
