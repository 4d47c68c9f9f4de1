"""The first server's side of updates that touch some rows of a table, as SummingGrids."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Message, RecordDict
from flwr.serverapp import Grid
from numpy.typing import DTypeLike, NDArray

from fedpriv.arrays import Doubles, Octets, State, Words
from fedpriv.crypto import sealing
from fedpriv.crypto.table_shares import ServerKeys
from fedpriv.engine import flower, row_table, wire
from fedpriv.engine.cohort_grid import ServerRules
from fedpriv.engine.helper_app import ServerTerms
from fedpriv.engine.summing_grid import SummingGrid
from fedpriv.errors import RunError

# One client's common words, this server's seed, and the helper's box.
_Request = tuple[Octets, Octets, Octets]


class RowGrid(SummingGrid):
    """Sees each client's rows. With an encoding it gives the two servers' bits, noise included."""

    def __init__(self, inner: Grid, rules: ServerRules, terms: ServerTerms) -> None:
        super().__init__(inner, rules)
        self._terms = terms
        self._table = terms.table

    def _bounded_sum(self, content: RecordDict, phase: str, timeout: float | None) -> Doubles:
        encoding, total = self._plan.encoding(self._update_size), np.zeros(self._table.model_size)
        if not self._cohort:
            return total
        if encoding is None:
            for client, places, values in self._named_rows(content, phase, np.float32, timeout):
                if self._bounded(update := values.astype(np.float64)):
                    total[places] += update
                else:
                    self._reject([client])
        elif (words := self._sum_of_words(content, phase, timeout)) is None:
            self._lose_sum()
        else:
            total = encoding.decode(self._terms.with_noise(words, server=0, round=self.round))
        return total

    def _sum_of_words(self, content: RecordDict, phase: str, timeout: float | None) -> Words | None:
        """Returns the sum with the second server's noise, or None if it would refuse."""
        total, senders = np.zeros(self._table.model_size, dtype=np.uint32), 0
        for _, places, values in self._named_rows(content, phase, np.uint32, timeout):
            total[places] += values
            senders += 1
        if senders < self._terms.min_cohort:
            return None
        return self._terms.with_noise(total, server=1, round=self.round)

    def _named_rows(
        self, content: RecordDict, phase: str, dtype: DTypeLike, timeout: float | None
    ) -> Iterator[tuple[int, NDArray[Any], NDArray[Any]]]:
        """Yields each well-formed update's sender, its places in the flat model, and its values."""
        table = self._table
        dense = np.arange(table.rows * table.width, table.model_size)
        for reply in self._replies(self._instructions(content, phase), timeout):
            client = flower.sender_of(reply)
            try:
                rows = wire.part(reply, "rows", np.int32, None).astype(np.int64)
            except wire.MalformedError:
                self._reject([client])
                continue
            values = wire.checked_vector(reply, dtype, len(rows) * table.width + table.dense)
            if values is not None and (np.diff([-1, *rows, table.rows]) > 0).all():
                places = rows[:, None] * table.width + np.arange(table.width)
                yield client, np.concatenate([places.reshape(-1), dense]), values
            else:
                self._reject([client])


class TwoServerGrid(RowGrid):
    """Relays between the clients and the helper. What is private to those two is sealed."""

    def _sum_of_words(self, content: RecordDict, phase: str, timeout: float | None) -> Words | None:
        table, config = self._table, content.config_records[wire.CONFIG]
        model = wire.unpack(content.array_records[wire.ARRAYS])
        whole, dense = np.split(model, [table.rows * table.width])
        weights = whole.view(np.uint32).reshape(table.rows, table.width)

        config[row_table.HELPER_KEY] = self._helper_key
        requests = self._requests(RecordDict({wire.CONFIG: config}), timeout)
        if not requests:
            return None
        common, _, boxes = map(np.stack, zip(*requests.values(), strict=True))
        parts = {"table": weights, "common": common, "boxes": boxes}
        if not (reply := self._ask_helper(row_table.RETRIEVE, list(requests), parts, timeout)):
            return None
        clients = wire.part(reply, "clients", np.int32, None).tolist()
        sealed = wire.part(reply, "sealed", np.uint8, len(clients), table.sealed_answer_bytes)

        shares = self._keys([requests[client] for client in clients]).shares_of_rows(weights)
        answers = {
            client: wire.pack_state({"answer": ours.reshape(-1), "sealed": theirs})
            for client, ours, theirs in zip(clients, shares, sealed, strict=True)
        }
        public = RecordDict({wire.CONFIG: config, wire.ARRAYS: wire.pack(dense)})
        uploads = self._final_words(
            self._addressed(public, answers, wire.message_type(phase)), timeout
        )
        if not uploads:
            return None

        words, dense_shares = np.hsplit(np.stack(list(uploads.values())), [table.answer_words])
        final = words.reshape(len(uploads), table.bins.keys, table.width)
        if not (reply := self._ask_helper(row_table.SUM, list(uploads), {"final": final}, timeout)):
            return None
        rows = self._keys([requests[client] for client in uploads]).share_of_sum(final)
        ours = np.concatenate([rows.reshape(-1), dense_shares.sum(axis=0, dtype=np.uint32)])
        return ours + wire.part(reply, "share", np.uint32, table.model_size)

    def _requests(self, content: RecordDict, timeout: float | None) -> dict[int, _Request]:
        nothing = dict.fromkeys(self._cohort, ArrayRecord())
        messages, requests = self._addressed(content, nothing, wire.query_type(row_table.ASK)), {}
        for reply in self._replies(messages, timeout):
            with self.sensor.reading(reply):
                requests[flower.sender_of(reply)] = (
                    wire.part(reply, "common", np.uint8, *self._table.common_shape),
                    wire.part(reply, "seed", np.uint8, row_table.SEED_BYTES),
                    wire.part(reply, "box", np.uint8, row_table.BOX_BYTES),
                )
        return requests

    def _final_words(self, messages: list[Message], timeout: float | None) -> dict[int, Words]:
        size, uploads = self._table.answer_words + self._table.dense, {}
        for reply in self._replies(messages, timeout):
            if (words := wire.checked_vector(reply, np.uint32, size)) is None:
                self._reject([flower.sender_of(reply)])
            else:
                uploads[flower.sender_of(reply)] = words
        return uploads

    def _keys(self, requests: list[_Request]) -> ServerKeys:
        common, seeds, _ = zip(*requests, strict=True)
        return ServerKeys(self._table.bins, 0, np.stack(common), [s.tobytes() for s in seeds])

    @cached_property
    def _helper_key(self) -> bytes:
        if not (reply := self._ask_helper(row_table.HELPER_KEY, [], {}, None)):
            raise RunError("The second server did not give its public key. Check that it runs.")
        return wire.part(reply, "key", np.uint8, sealing.KEY_BYTES).tobytes()

    def _ask_helper(
        self, action: str, clients: list[int], parts: State, timeout: float | None
    ) -> Message | None:
        named = {"round": np.array(self.round, np.int32), "clients": np.array(clients, np.int32)}
        asked = {self._rules.helper: wire.pack_state(parts | named)}
        messages = self._addressed(RecordDict(), asked, wire.query_type(action))
        return next(self._replies(messages, timeout), None)
