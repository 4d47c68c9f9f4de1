"""The Merkle tree of RFC 6962, for a log that only grows."""

import hashlib
from functools import reduce


def leaf_of(content: bytes) -> bytes:
    return hashlib.sha256(b"\x00" + content).digest()


class MerkleTree:
    """A node's left part is the largest power of two below its count of leaves.

    It keeps only the roots of its full subtrees, so a new leaf or a root costs log(count) hashes.
    """

    def __init__(self) -> None:
        self.count = 0
        # One for each set bit of the count, the largest first.
        self._peaks: list[bytes] = []

    def add(self, leaf: bytes) -> None:
        node, full = leaf, self.count
        while full % 2:
            node, full = _joined(self._peaks.pop(), node), full // 2
        self._peaks.append(node)
        self.count += 1

    @property
    def root(self) -> bytes:
        """The tree must have a leaf."""
        return reduce(lambda right, left: _joined(left, right), reversed(self._peaks))


def _joined(left: bytes, right: bytes) -> bytes:
    return hashlib.sha256(b"\x01" + left + right).digest()
