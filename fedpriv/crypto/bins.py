"""Where a table's rows lie, for the keys that fetch and update them. All of it is public."""

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from fedpriv.arrays import Indices
from fedpriv.crypto import dpf
from fedpriv.randomness import Stream

_COPIES = 3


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
        return dpf.depth_for(self.length)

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
