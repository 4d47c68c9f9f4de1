"""Updates that touch some rows of a table: their layout, and a client's side of sending them."""

import hashlib
import math
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from flwr.app import RecordDict

from fedpriv.arrays import Floats, Indices, Octets, Words
from fedpriv.crypto import point_functions, sealing, table_shares
from fedpriv.crypto.table_shares import WORD_BYTES, Bins, cuckoo_bins, flat_bins
from fedpriv.engine import wire
from fedpriv.engine.aggregator import ClientRequest, Exchange, Uplink, Upload
from fedpriv.engine.client_half import ClientHalf
from fedpriv.privacy.facts import RowExchange
from fedpriv.privacy.policy import ClientPolicy
from fedpriv.randomness import Stream

# Actions: the first goes to clients, and the others to the helper, the second server.
ASK, RETRIEVE, SUM = "ask", "retrieve", "sum"

SEED_BYTES = point_functions.BLOCK_BYTES
# A box holds the helper's seed, and the key for its answer.
BOX_BYTES = 2 * SEED_BYTES + sealing.SEAL_BYTES

_MEMORY = "rows"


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


class RowUplink(Uplink):
    """Takes its rows from the whole model, and names them in its reply. It hides nothing."""

    def __init__(
        self, half: ClientHalf, policy: ClientPolicy, *, table: RowTable, run_id: str
    ) -> None:
        super().__init__(half, policy)
        self._table = table
        self._run_id = run_id

    def downloads(self, requests: list[ClientRequest]) -> tuple[list[Floats], list[Indices]]:
        table, models, wanted = self._table, [], list(map(self._wanted, requests))
        for request, rows in zip(requests, wanted, strict=True):
            whole, dense = np.split(wire.vector_of(request.message), [table.rows * table.width])
            models.append(self._own_model(whole.reshape(-1, table.width)[rows], dense))
        return models, wanted

    def content(self, uploads: list[Upload]) -> RecordDict:
        (upload,), encoding = uploads, self.policy.encoding
        rows = self._wanted(upload.request)
        sent = np.concatenate([part.reshape(-1) for part in self._parts(upload.update, len(rows))])
        vector = wire.pack(encoding.wrap(encoding.encode(sent)) if encoding else sent)
        named = wire.pack_state({"rows": rows.astype(np.int32)})
        return RecordDict({wire.ARRAYS: vector, wire.PROTOCOL: named})

    def _wanted(self, request: ClientRequest) -> Indices:
        """Returns distinct rows, ascending. With too many, each round takes a fresh choice."""
        rows, slots = np.unique(self.half.table_rows(request.client)), self._table.slots
        if len(rows) <= slots:
            return rows
        stream = self.policy.randomness.public("slots", client=request.client, round=request.round)
        return np.sort(rows[stream.permutation(len(rows))[:slots]])

    def _own_model(self, rows: Floats, dense: Floats) -> Floats:
        padding = np.zeros(self._table.slots * self._table.width - rows.size, dtype=np.float32)
        return np.concatenate([rows.reshape(-1), padding, dense])

    def _parts(self, update: Floats, used: int) -> tuple[Floats, Floats]:
        """Returns the rows in use and the dense part. Whatever is in the padding is dropped."""
        rows, dense = np.split(update, [self._table.slots * self._table.width])
        return rows.reshape(-1, self._table.width)[:used], dense


class TwoServerUplink(RowUplink):
    """Every message has one length, whatever the rows and however many they are."""

    def queries(self) -> dict[str, Exchange]:
        return {ASK: self._ask}

    def admits(self, request: ClientRequest) -> bool:
        """Adds up the two servers' answers, which gives the rows' exact bits."""
        table, memory = self._table, request.secrets(_MEMORY)
        if memory.get("round") != request.round or "fetched" in memory:
            return False
        with suppress(sealing.RefusalError, wire.MalformedError):
            first = wire.part(request.message, "answer", np.uint32, table.answer_words)
            sealed = wire.part(request.message, "sealed", np.uint8, table.sealed_answer_bytes)
            context = answer_context(self._run_id, request.round, request.client)
            second = sealing.decrypt(sealed.tobytes(), memory["answer key"], context)
            rows = (first + np.frombuffer(second, "<u4")).reshape(-1, table.width)
            memory["fetched"] = rows[_indices(memory["keys"])].tobytes()
        return "fetched" in memory

    def downloads(self, requests: list[ClientRequest]) -> tuple[list[Floats], list[Indices]]:
        memories = [request.secrets(_MEMORY) for request in requests]
        models = [
            self._own_model(
                np.frombuffer(memory["fetched"], "<f4"), wire.vector_of(request.message)
            )
            for request, memory in zip(requests, memories, strict=True)
        ]
        return models, [_indices(memory["rows"]) for memory in memories]

    def content(self, uploads: list[Upload]) -> RecordDict:
        (upload,), table, encoding = uploads, self._table, self.policy.encoding
        assert encoding is not None
        kept = upload.request.secrets(_MEMORY)
        memory = dict(kept)
        # Without its leaves a client cannot make a second final word for these trees.
        kept.clear()
        keys = _indices(memory["keys"])
        rows, dense = map(encoding.encode, self._parts(upload.update, len(keys)))
        payloads = np.zeros((table.bins.keys, table.width), dtype=np.uint32)
        payloads[keys] = encoding.wrap(rows)
        leaves = point_functions.Leaves(
            np.frombuffer(memory["leaves"], "<u8").reshape(2, -1, 2), {"ret"}
        )
        final = leaves.final_words("agg", payloads).reshape(-1)
        share = encoding.wrap(dense) - table.dense_share(memory["helper seed"])
        return RecordDict({wire.ARRAYS: wire.pack(np.concatenate([final, share]))})

    def _ask(self, requests: list[ClientRequest]) -> list[RecordDict | None]:
        bins, wanted = self._table.bins, list(map(self._wanted, requests))
        placed = list(map(bins.place, wanted))
        # These cancel exactly, so they need not follow the experiment's seed, and never do.
        seeds = [
            (secrets.token_bytes(SEED_BYTES), secrets.token_bytes(SEED_BYTES)) for _ in requests
        ]
        common, leaves = table_shares.make_keys(bins, [points for _, points in placed], seeds)
        replies: list[RecordDict | None] = []
        for place, request in enumerate(requests):
            keys, (seed, helper_seed) = placed[place][0], seeds[place]
            answer_key, memory = secrets.token_bytes(SEED_BYTES), request.secrets(_MEMORY)
            memory.clear()
            memory.update(
                {
                    "round": request.round,
                    "rows": wanted[place][keys >= 0].tobytes(),
                    "keys": keys[keys >= 0].tobytes(),
                    "leaves": leaves[place].tobytes(),
                    "helper seed": helper_seed,
                    "answer key": answer_key,
                }
            )
            context = box_context(self._run_id, request.round, request.client, common[place])
            box = sealing.seal(helper_seed + answer_key, request.config[wire.HELPER_KEY], context)
            parts = {"common": common[place], "seed": wire.octets(seed), "box": wire.octets(box)}
            replies.append(RecordDict({wire.PROTOCOL: wire.pack_state(parts)}))
        return replies


def _indices(stored: bytes) -> Indices:
    return np.frombuffer(stored, dtype=np.int64)
