"""A client's side of fetching and updating a table's rows: in the clear, or through two servers."""

import secrets
from contextlib import suppress

import numpy as np
from flwr.app import RecordDict

from fedpriv.arrays import Floats, Indices
from fedpriv.crypto import dpf, sealing, table_shares
from fedpriv.engine import row_table, wire
from fedpriv.engine.client_half import ClientHalf
from fedpriv.engine.row_table import SEED_BYTES, RowTable
from fedpriv.engine.seats import Seat
from fedpriv.engine.uplink import Query, Uplink, Upload
from fedpriv.privacy.policy import ClientPolicy

_MEMORY = "rows"


class RowUplink(Uplink):
    """Takes its rows from the whole model, and names them in its reply. It hides nothing."""

    def __init__(
        self, half: ClientHalf, policy: ClientPolicy, *, table: RowTable, run_id: str
    ) -> None:
        super().__init__(half, policy)
        self._table = table
        self._run_id = run_id

    def downloads(self, seats: list[Seat]) -> tuple[list[Floats], list[Indices]]:
        table, models, wanted = self._table, [], list(map(self._wanted, seats))
        for seat, rows in zip(seats, wanted, strict=True):
            whole, dense = np.split(wire.vector_of(seat.message), [table.rows * table.width])
            models.append(self._own_model(whole.reshape(-1, table.width)[rows], dense))
        return models, wanted

    def content(self, uploads: list[Upload]) -> RecordDict:
        (upload,), encoding = uploads, self.policy.encoding
        rows = self._wanted(upload.seat)
        sent = np.concatenate([part.reshape(-1) for part in self._parts(upload.update, len(rows))])
        vector = wire.pack(encoding.wrap(encoding.encode(sent)) if encoding else sent)
        named = wire.pack_state({"rows": rows.astype(np.int32)})
        return RecordDict({wire.ARRAYS: vector, wire.PROTOCOL: named})

    def _wanted(self, seat: Seat) -> Indices:
        """Returns distinct rows, ascending. With too many, each round takes a fresh choice."""
        rows, slots = np.unique(self.half.table_rows(seat.client)), self._table.slots
        if len(rows) <= slots:
            return rows
        stream = self.policy.randomness.public("slots", client=seat.client, round=seat.round)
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

    def queries(self) -> dict[str, Query]:
        return {row_table.ASK: self._ask}

    def admits(self, seat: Seat) -> bool:
        """Adds up the two servers' answers, which gives the rows' exact bits."""
        table, memory = self._table, seat.secrets(_MEMORY)
        if memory.get("round") != seat.round or "fetched" in memory:
            return False
        with suppress(sealing.RefusalError, wire.MalformedError):
            first = wire.part(seat.message, "answer", np.uint32, table.answer_words)
            sealed = wire.part(seat.message, "sealed", np.uint8, table.sealed_answer_bytes)
            context = row_table.answer_context(self._run_id, seat.round, seat.client)
            second = sealing.decrypt(sealed.tobytes(), memory["answer key"], context)
            rows = (first + np.frombuffer(second, "<u4")).reshape(-1, table.width)
            memory["fetched"] = rows[_indices(memory["keys"])].tobytes()
        return "fetched" in memory

    def downloads(self, seats: list[Seat]) -> tuple[list[Floats], list[Indices]]:
        memories = [seat.secrets(_MEMORY) for seat in seats]
        models = [
            self._own_model(np.frombuffer(memory["fetched"], "<f4"), wire.vector_of(seat.message))
            for seat, memory in zip(seats, memories, strict=True)
        ]
        return models, [_indices(memory["rows"]) for memory in memories]

    def content(self, uploads: list[Upload]) -> RecordDict:
        (upload,), table, encoding = uploads, self._table, self.policy.encoding
        assert encoding is not None
        kept = upload.seat.secrets(_MEMORY)
        memory = dict(kept)
        # Without its leaves a client cannot make a second final word for these trees.
        kept.clear()
        keys = _indices(memory["keys"])
        rows, dense = map(encoding.encode, self._parts(upload.update, len(keys)))
        payloads = np.zeros((table.bins.keys, table.width), dtype=np.uint32)
        payloads[keys] = encoding.wrap(rows)
        leaves = dpf.Leaves(np.frombuffer(memory["leaves"], "<u8").reshape(2, -1, 2), {"ret"})
        final = leaves.final_words("agg", payloads).reshape(-1)
        share = encoding.wrap(dense) - table.dense_share(memory["helper seed"])
        return RecordDict({wire.ARRAYS: wire.pack(np.concatenate([final, share]))})

    def _ask(self, seats: list[Seat]) -> list[RecordDict | None]:
        bins, wanted = self._table.bins, list(map(self._wanted, seats))
        placed = list(map(bins.place, wanted))
        # These cancel exactly, so they need not follow the experiment's seed, and never do.
        seeds = [(secrets.token_bytes(SEED_BYTES), secrets.token_bytes(SEED_BYTES)) for _ in seats]
        common, leaves = table_shares.make_keys(bins, [points for _, points in placed], seeds)
        replies: list[RecordDict | None] = []
        for place, seat in enumerate(seats):
            keys, (seed, helper_seed) = placed[place][0], seeds[place]
            answer_key, memory = secrets.token_bytes(SEED_BYTES), seat.secrets(_MEMORY)
            memory.clear()
            memory.update(
                {
                    "round": seat.round,
                    "rows": wanted[place][keys >= 0].tobytes(),
                    "keys": keys[keys >= 0].tobytes(),
                    "leaves": leaves[place].tobytes(),
                    "helper seed": helper_seed,
                    "answer key": answer_key,
                }
            )
            context = row_table.box_context(self._run_id, seat.round, seat.client, common[place])
            box = sealing.seal(helper_seed + answer_key, seat.config[row_table.HELPER_KEY], context)
            parts = {"common": common[place], "seed": wire.octets(seed), "box": wire.octets(box)}
            replies.append(RecordDict({wire.PROTOCOL: wire.pack_state(parts)}))
        return replies


def _indices(stored: bytes) -> Indices:
    return np.frombuffer(stored, dtype=np.int64)
