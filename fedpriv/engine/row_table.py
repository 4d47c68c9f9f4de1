"""What clients and both servers agree on when a model's first tensor travels row by row."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fedpriv.arrays import Octets, Words
from fedpriv.crypto import dpf, sealing, table_shares
from fedpriv.crypto.bins import Bins, cuckoo_bins, flat_bins
from fedpriv.crypto.table_shares import WORD_BYTES
from fedpriv.privacy.protocol import RowExchange
from fedpriv.randomness import Stream

# Actions: the first goes to clients, and the others to the helper, the second server.
ASK, HELPER_KEY, RETRIEVE, SUM = "ask", "helper_key", "retrieve", "sum"

SEED_BYTES = dpf.BLOCK_BYTES
# A box holds the helper's seed, and the key for its answer.
BOX_BYTES = 2 * SEED_BYTES + sealing.SEAL_BYTES


@dataclass(frozen=True, kw_only=True)
class RowTable:
    """A client's model and update are `slots` rows of the table, and then the dense weights."""

    exchange: RowExchange
    rows: int
    width: int
    dense: int

    @classmethod
    def of(cls, exchange: RowExchange, shapes: Mapping[str, tuple[int, ...]]) -> "RowTable":
        (rows, width), *others = shapes.values()
        return cls(exchange=exchange, rows=rows, width=width, dense=sum(map(math.prod, others)))

    @property
    def slots(self) -> int:
        return min(self.exchange.slots, self.rows)

    @property
    def bins(self) -> Bins:
        return (flat_bins if self.exchange.layout == "flat" else cuckoo_bins)(self.rows, self.slots)

    @property
    def update_size(self) -> int:
        return self.slots * self.width + self.dense

    @property
    def model_size(self) -> int:
        return self.rows * self.width + self.dense

    @property
    def common_shape(self) -> tuple[int, int]:
        return self.bins.keys, table_shares.common_bytes(self.bins)

    @property
    def answer_words(self) -> int:
        """The size of one server's answer, and also of a client's final words."""
        return self.bins.keys * self.width

    @property
    def sealed_answer_bytes(self) -> int:
        return WORD_BYTES * self.answer_words + sealing.ENCRYPTION_BYTES

    def bytes_per_turn(self) -> tuple[int, int]:
        """Returns what one client sends and receives in a round of the two-server protocol."""
        words = WORD_BYTES * (self.answer_words + self.dense)
        asking = math.prod(self.common_shape) + SEED_BYTES + BOX_BYTES
        return asking + words, words + self.sealed_answer_bytes

    def dense_share(self, helper_seed: bytes) -> Words:
        stream = Stream(hashlib.sha256(b"fedpriv/dense/v1/" + helper_seed).digest())
        return np.frombuffer(stream.read(WORD_BYTES * self.dense), dtype="<u4")


def box_context(run_id: str, round: int, client: int, common: Octets) -> bytes:
    """Binds a box to its use, so that it opens in no other run or round, and for no other keys."""
    return answer_context(run_id, round, client) + hashlib.sha256(common.tobytes()).digest()


def answer_context(run_id: str, round: int, client: int) -> bytes:
    return f"{run_id} {round} {client} ".encode()
