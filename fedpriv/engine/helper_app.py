"""The second server, as a Flower node. It holds no data, and keeps to rules of its own."""

import secrets
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedpriv.arrays import State, Words
from fedpriv.crypto import sealing
from fedpriv.crypto.sealing import RefusalError
from fedpriv.crypto.table_shares import ServerKeys
from fedpriv.engine import flower, row_table, wire
from fedpriv.engine.row_table import BOX_BYTES, SEED_BYTES, RowTable
from fedpriv.engine.seats import secrets_of
from fedpriv.privacy.exact import whole_noise
from fedpriv.privacy.plan import PrivacyPlan
from fedpriv.randomness import Randomness

_Memory = MutableMapping[str, Any]
_MEMORY = "helper"
KEY_QUERY = wire.query_type(row_table.HELPER_KEY)


@dataclass(frozen=True, kw_only=True)
class ServerTerms:
    """What each of the two servers holds itself to."""

    table: RowTable
    plan: PrivacyPlan
    randomness: Randomness
    run_id: str

    @property
    def min_cohort(self) -> int:
        # Under central DP a refusal would show the cohort's size to the public.
        return 1 if self.plan.terms.mode == "central" else self.table.exchange.min_cohort

    def with_noise(self, share: Words, *, server: int, round: int) -> Words:
        """Every number gets noise, whether or not a client touched its row."""
        encoding = self.plan.encoding(self.table.update_size)
        if not (encoding and self.plan.distributed_multiplier):
            return share
        stream = self.randomness.secret(f"noise of server {server}", round=round)
        std = self.plan.distributed_multiplier * encoding.sensitivity
        if self.plan.draws_exactly:
            return share + encoding.wrap(whole_noise(std, share.size, stream))
        return share + encoding.wrap(np.rint(std * stream.fine_normal(share.size)).astype(np.int64))


class HelperApp(ClientApp):
    """Answers one retrieval and one sum a round, in that order, and never an earlier round's."""

    def __init__(self, terms: ServerTerms) -> None:
        super().__init__()
        self._terms = terms
        for action, step in (
            (row_table.HELPER_KEY, self._public_key),
            (row_table.RETRIEVE, self._retrieve),
            (row_table.SUM, self._sum),
        ):
            self.query(action)(partial(self._answer, step))

    def _answer(
        self, step: Callable[[Message, _Memory], State], message: Message, context: Context
    ) -> Message:
        memory = secrets_of(context, _MEMORY)
        memory.setdefault("key", secrets.token_bytes(sealing.KEY_BYTES))
        try:
            parts = step(message, memory)
        except (RefusalError, wire.MalformedError) as refusal:
            return flower.error_reply(message, flower.CLIENT_DECLINED, str(refusal))
        return Message(RecordDict({wire.PROTOCOL: wire.pack_state(parts)}), reply_to=message)

    def _public_key(self, message: Message, memory: _Memory) -> State:
        return {"key": wire.octets(sealing.public_key(memory["key"]))}

    def _retrieve(self, message: Message, memory: _Memory) -> State:
        """Leaves out each client whose box does not open."""
        terms, table, round = self._terms, self._terms.table, _round_of(message)
        if not memory.get("round", 0) < round <= terms.plan.protocol.rounds:
            raise RefusalError(f"Round {round} has been answered, or is not in the plan.")
        clients = _clients_in(message)
        weights = wire.part(message, "table", np.uint32, table.rows, table.width)
        common = wire.part(message, "common", np.uint8, len(clients), *table.common_shape)
        boxes = wire.part(message, "boxes", np.uint8, len(clients), BOX_BYTES)
        key, opened = X25519PrivateKey.from_private_bytes(memory["key"]), {}
        for place, client in enumerate(clients):
            context = row_table.box_context(terms.run_id, round, client, common[place])
            with suppress(RefusalError):
                opened[place] = sealing.unseal(boxes[place].tobytes(), key, context)
        self._require_cohort(len(opened))
        clients, seeds = [clients[p] for p in opened], [box[:SEED_BYTES] for box in opened.values()]
        common = common[list(opened)]
        memory.update(round=round, clients=clients, seeds=seeds, common=common.tobytes())
        shares = ServerKeys(table.bins, 1, common, seeds).shares_of_rows(weights)
        answers = [
            sealing.encrypt(
                share.tobytes(),
                box[SEED_BYTES:],
                row_table.answer_context(terms.run_id, round, client),
            )
            for client, box, share in zip(clients, opened.values(), shares, strict=True)
        ]
        sealed = wire.octets(b"".join(answers)).reshape(len(answers), -1)
        return {"clients": np.array(clients, dtype=np.int32), "sealed": sealed}

    def _sum(self, message: Message, memory: _Memory) -> State:
        table, round, clients = self._terms.table, _round_of(message), _clients_in(message)
        place_of = {client: place for place, client in enumerate(memory.get("clients", ()))}
        if memory.get("round") != round or not place_of.keys() >= set(clients):
            raise RefusalError(f"Round {round} has had its sum, or had no such clients.")
        self._require_cohort(len(clients))
        final = wire.part(message, "final", np.uint32, len(clients), table.bins.keys, table.width)
        places = [place_of[client] for client in clients]
        common = wire.octets(memory.pop("common")).reshape(-1, *table.common_shape)[places]
        seeds = [memory["seeds"][place] for place in places]
        # Two sums over different clients would give away their difference.
        del memory["clients"], memory["seeds"]
        rows = ServerKeys(table.bins, 1, common, seeds).share_of_sum(final)
        dense = np.sum(list(map(table.dense_share, seeds)), axis=0, dtype=np.uint32)
        share = np.concatenate([rows.reshape(-1), dense])
        return {"share": self._terms.with_noise(share, server=1, round=round)}

    def _require_cohort(self, clients: int) -> None:
        if clients < self._terms.min_cohort:
            raise RefusalError(f"A sum needs {self._terms.min_cohort} clients, and has {clients}.")


def give_key(state: RecordDict, private_key: bytes) -> None:
    """Has the helper use a key that the clients have pinned, and not make one."""
    state[_MEMORY] = ConfigRecord({"key": private_key})


def seeds_in(state: RecordDict) -> dict[int, bytes]:
    """Returns each client's seed, from the helper's own state between a retrieval and its sum."""
    memory: _Memory = state[_MEMORY]
    return dict(zip(memory["clients"], memory["seeds"], strict=True))


def _round_of(message: Message) -> int:
    return int(wire.part(message, "round", np.int32))


def _clients_in(message: Message) -> list[int]:
    clients = wire.part(message, "clients", np.int32, None).tolist()
    if len(set(clients)) < len(clients):
        raise RefusalError("A client that counted twice would move the sum twice as far.")
    return clients
