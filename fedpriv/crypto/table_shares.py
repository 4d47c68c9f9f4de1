"""Fetching and updating a table's rows through two servers: bins, keys and shares."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from fedpriv.arrays import Doubles, Indices, Octets, Words
from fedpriv.crypto import point_functions
from fedpriv.randomness import Stream

_COPIES = 3
WORD_BYTES = 4
# About 256 kB of seeds, which stay in the processor's cache while they are hashed again and again.
_LEAVES_PER_TILE = 2**14
# With fewer keys side by side, NumPy spends its time starting loops.
_LEAST_KEYS_EXPANDED = 64
_MOST_LEAVES_EXPANDED = 2**21


@dataclass(frozen=True, eq=False)
class Bins:
    """A key points into one bin. Key `j` of a user belongs to bin `j` modulo the bins."""

    # [bins, length]: the row at each place. Numbers from `table_rows` up stand for zero rows.
    rows: Indices
    table_rows: int
    copies: int
    keys_per_bin: int

    @property
    def keys(self) -> int:
        return len(self.rows) * self.keys_per_bin

    @property
    def length(self) -> int:
        return self.rows.shape[1]

    @property
    def depth(self) -> int:
        return point_functions.depth_for(self.length)

    def place(self, wanted: Indices) -> tuple[Indices, Indices]:
        """Returns the key that each wanted row gets, and every key's point.

        A row that finds no free bin gets -1. It must be skipped in silence: a retry would show.
        """
        points = np.zeros(self.keys, dtype=np.int64)
        if self.copies == 1 or not len(wanted):
            points[: len(wanted)] = wanted
            return np.arange(len(wanted)), points
        bins, offsets = np.divmod(self._places[wanted], self.length)
        choices = sparse.csr_array(
            (np.ones(bins.size, np.int8), bins.reshape(-1), np.arange(0, bins.size + 1, _COPIES)),
            shape=(len(wanted), self.keys),
        )
        keys = csgraph.maximum_bipartite_matching(choices, perm_type="column").astype(np.int64)
        chosen = bins == keys[:, None]
        points[bins[chosen]] = offsets[chosen]
        return keys, points

    @cached_property
    def _places(self) -> Indices:
        """[rows, copies]: where each row lies, counting through all the bins."""
        copies = self.rows.reshape(self.copies, -1)
        return np.argsort(copies, axis=1).T + np.arange(self.copies) * copies.shape[1]


@lru_cache(maxsize=4)
def flat_bins(table_rows: int, slots: int) -> Bins:
    """The layout of arXiv 2505.12453: each key ranges over the whole table."""
    return Bins(np.arange(table_rows)[None], table_rows, copies=1, keys_per_bin=slots)


@lru_cache(maxsize=4)
def cuckoo_bins(table_rows: int, slots: int) -> Bins:
    """Puts each row into three small bins, so a server does 3 / `slots` of the flat work."""
    bins = math.ceil(slots / 2)
    length = math.ceil(table_rows / bins)
    keys = (hashlib.sha256(f"fedpriv/bins/v1/{copy}".encode()).digest() for copy in range(_COPIES))
    rows = np.concatenate([Stream(key).permutation(bins * length) for key in keys])
    return Bins(rows.reshape(-1, length), table_rows, copies=_COPIES, keys_per_bin=1)


def common_bytes(bins: Bins) -> int:
    """Returns the size of what both servers get for one key: its tree and its retrieval word."""
    return point_functions.Trees.bytes_per_key(bins.depth) + WORD_BYTES


def make_keys(
    bins: Bins, points: Sequence[Indices], seeds: Sequence[tuple[bytes, bytes]]
) -> tuple[Octets, point_functions.Blocks]:
    """Returns the users' common words, [users, keys, bytes], and leaves, [users, 2, keys, 2]."""
    roots = [
        [point_functions.roots_from(pair[server], bins.keys) for pair in seeds] for server in (0, 1)
    ]
    trees, leaves = point_functions.grow(
        np.concatenate(points), bins.depth, np.array(roots).reshape(2, -1, 2)
    )
    retrieval = leaves.final_words("ret", np.ones((len(seeds) * bins.keys, 1), dtype=np.uint32))
    common = np.hstack([trees.packed(), np.ascontiguousarray(retrieval).view(np.uint8)])
    by_user = leaves.nodes.reshape(2, len(seeds), bins.keys, 2).swapaxes(0, 1)
    return common.reshape(len(seeds), bins.keys, -1), by_user


@dataclass(frozen=True)
class _Tile:
    """Some keys of some bins, expanded: `seeds` is [keys, bins, length, 2]."""

    keys: slice
    bins: slice
    seeds: point_functions.Blocks
    controls: Words


class ServerKeys:
    """One server's keys for a round's users. Trees are expanded afresh for each use."""

    def __init__(self, bins: Bins, server: int, common: Octets, seeds: Sequence[bytes]) -> None:
        self._bins = bins
        self._server = server
        self._users = len(seeds)
        shape = (self._users * bins.keys_per_bin, len(bins.rows), -1)
        trees, retrieval = np.split(common.reshape(shape), [-WORD_BYTES], axis=2)
        self._trees = trees
        self._retrieval = retrieval.copy().view("<u4")
        self._roots = np.reshape(
            [point_functions.roots_from(seed, bins.keys) for seed in seeds], shape
        )

    def shares_of_rows(self, table: Words) -> Words:
        """Returns [users, keys, width]. Added to the other server's, they give the rows' bits."""
        spare = self._bins.rows.size // self._bins.copies - len(table)
        padded = np.pad(table, ((0, spare), (0, 0)))
        shares = np.empty((*self._roots.shape[:2], table.shape[1]), dtype=np.uint32)
        held = None
        for tile in self._tiles():
            if held != tile.bins:
                held, rows = tile.bins, _halves(padded[self._bins.rows[tile.bins]])
            outputs = tile.controls * self._retrieval[tile.keys, tile.bins]
            outputs += point_functions.convert("ret", tile.seeds, 1)[..., 0]
            product = _product(_halves(outputs.swapaxes(0, 1)), rows)
            shares[tile.keys, tile.bins] = product.swapaxes(0, 1)
        return point_functions.signed(shares, self._server).reshape(
            self._users, self._bins.keys, -1
        )

    def share_of_sum(self, final_words: Words) -> Words:
        """Takes [users, keys, width], and returns a share of the table of summed updates."""
        bins, width = self._bins, final_words.shape[2]
        words = final_words.reshape(*self._roots.shape[:2], width)
        placed = np.zeros((*bins.rows.shape, width), dtype=np.uint32)
        for tile in self._tiles():
            # Under 2^21 terms of 32 bits each, a product in float64 is exact.
            controls = tile.controls.transpose(1, 2, 0).astype(np.float64)
            corrections = controls @ words[tile.keys, tile.bins].swapaxes(0, 1).astype(np.float64)
            placed[tile.bins] += _wrapped(corrections)
            step = max(_LEAVES_PER_TILE // len(tile.seeds), 1)
            seeds = tile.seeds.reshape(len(tile.seeds), -1, 2)
            sums = placed[tile.bins].reshape(-1, width)
            for start in range(0, len(sums), step):
                part = slice(start, start + step)
                sums[part] += point_functions.converted_sum("agg", seeds[:, part], width)
        total = np.zeros((bins.rows.size // bins.copies, width), dtype=np.uint32)
        for rows, copy in zip(
            bins.rows.reshape(bins.copies, -1), placed.reshape(bins.copies, -1, width), strict=True
        ):
            total[rows] += copy
        return point_functions.signed(total[: bins.table_rows], self._server)

    def _tiles(self) -> Iterator[_Tile]:
        (keys, bins, _), length = self._roots.shape, self._bins.length
        together = max(
            _LEAVES_PER_TILE // length,
            min(_LEAST_KEYS_EXPANDED, _MOST_LEAVES_EXPANDED // length),
            1,
        )
        key_step, bin_step = min(together, keys), max(together // keys, 1)
        for first_bin in range(0, bins, bin_step):
            for first_key in range(0, keys, key_step):
                yield self._expanded(
                    slice(first_key, first_key + key_step), slice(first_bin, first_bin + bin_step)
                )

    def _expanded(self, keys: slice, bins: slice) -> _Tile:
        roots, packed = self._roots[keys, bins], self._trees[keys, bins]
        trees = point_functions.Trees.unpacked(
            packed.reshape(-1, packed.shape[2]), self._bins.depth
        )
        seeds, controls = point_functions.expand(
            trees, roots.reshape(-1, 2), self._server, self._bins.length
        )
        by_key = np.ascontiguousarray(seeds.view(np.complex128)[..., 0].T).view(np.uint64)
        shape = (*roots.shape[:2], self._bins.length)
        return _Tile(keys, bins, by_key.reshape(*shape, 2), controls.T.reshape(shape))


def _halves(words: Words) -> tuple[Doubles, Doubles]:
    return (words & 0xFFFF).astype(np.float64), (words >> 16).astype(np.float64)


def _product(left: tuple[Doubles, Doubles], right: tuple[Doubles, Doubles]) -> Words:
    """A matrix product modulo 2^32. BLAS on 16-bit halves is exact, and beats NumPy's integers."""
    terms = left[0].shape[-1]
    total = np.zeros((*left[0].shape[:-1], right[0].shape[-1]), dtype=np.uint32)
    for start in range(0, terms, 2**20):
        low, high = (half[..., start : start + 2**20] for half in left)
        other_low, other_high = (half[..., start : start + 2**20, :] for half in right)
        total += _wrapped(low @ other_low)
        total += _wrapped(low @ other_high + high @ other_low) << 16
    return total


def _wrapped(whole_numbers: Doubles) -> Words:
    return whole_numbers.astype(np.int64).astype(np.uint32)
