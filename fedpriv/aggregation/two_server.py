"""The two servers' sides of updates that touch some rows of a table."""

import secrets
from collections.abc import Callable, Collection, Iterator, MutableMapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from numpy.typing import DTypeLike, NDArray

from fedpriv.aggregation.rows import (
    ASK,
    BOX_BYTES,
    RETRIEVE,
    SEED_BYTES,
    SUM,
    RowTable,
    RowUplink,
    TwoServerUplink,
    answer_context,
    box_context,
)
from fedpriv.arrays import Doubles, Octets, State, Words
from fedpriv.crypto import sealing
from fedpriv.crypto.sealing import RefusalError
from fedpriv.crypto.table_shares import WORD_BYTES, ServerKeys
from fedpriv.engine import wire
from fedpriv.engine.aggregator import Aggregator, PartialSum, SumLostError, SumSpec, secrets_of
from fedpriv.engine.cohort import Cohort, addressed
from fedpriv.engine.transport import Traffic
from fedpriv.engine.wire import HELPER_KEY
from fedpriv.errors import RunError
from fedpriv.privacy.exact_noise import whole_noise
from fedpriv.privacy.plan import PrivacyPlan
from fedpriv.randomness import Randomness

_Memory = MutableMapping[str, Any]
_MEMORY = "helper"
KEY_QUERY = wire.query_type(HELPER_KEY)

# One client's common words, this server's seed, and the helper's box.
_Request = tuple[Octets, Octets, Octets]


@dataclass(frozen=True, kw_only=True)
class RowServerRules:
    """What each of the two servers holds itself to."""

    table: RowTable
    plan: PrivacyPlan
    randomness: Randomness
    run_id: str

    @property
    def min_cohort(self) -> int:
        # Under central DP a refusal would show the cohort's size to the public.
        return 1 if self.plan.guarantee.mode == "central" else self.table.exchange.min_cohort

    def with_noise(self, share: Words, *, server: int, round: int) -> Words:
        """Every number gets noise, whether or not a client touched its row."""
        encoding = self.plan.encoding(self.table.update_size)
        if not (encoding and self.plan.mechanism.shared_multiplier):
            return share
        stream = self.randomness.secret(f"noise of server {server}", round=round)
        std = self.plan.mechanism.shared_multiplier * encoding.sensitivity
        if self.plan.draws_exactly:
            return share + encoding.wrap(whole_noise(std, share.size, stream))
        return share + encoding.wrap(np.rint(std * stream.fine_normal(share.size)).astype(np.int64))


class HelperApp(ClientApp):
    """Answers one retrieval and one sum a round, in that order, and never an earlier round's."""

    def __init__(self, row_rules: RowServerRules) -> None:
        super().__init__()
        self._row_rules = row_rules
        for action, step in (
            (HELPER_KEY, self._public_key),
            (RETRIEVE, self._retrieve),
            (SUM, self._sum),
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
            return wire.error_reply(message, wire.CLIENT_DECLINED, str(refusal))
        return Message(RecordDict({wire.PROTOCOL: wire.pack_state(parts)}), reply_to=message)

    def _public_key(self, message: Message, memory: _Memory) -> State:
        return {"key": wire.octets(sealing.public_key(memory["key"]))}

    def _retrieve(self, message: Message, memory: _Memory) -> State:
        """Leaves out each client whose box does not open."""
        row_rules, table, round = self._row_rules, self._row_rules.table, _round_of(message)
        if not memory.get("round", 0) < round <= row_rules.plan.facts.rounds:
            raise RefusalError(f"Round {round} has been answered, or is not in the plan.")
        clients = _clients_in(message)
        weights = wire.part(message, "table", np.uint32, table.rows, table.width)
        common = wire.part(message, "common", np.uint8, len(clients), *table.common_shape)
        boxes = wire.part(message, "boxes", np.uint8, len(clients), BOX_BYTES)
        key, opened = X25519PrivateKey.from_private_bytes(memory["key"]), {}
        for place, client in enumerate(clients):
            context = box_context(row_rules.run_id, round, client, common[place])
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
                answer_context(row_rules.run_id, round, client),
            )
            for client, box, share in zip(clients, opened.values(), shares, strict=True)
        ]
        sealed = wire.octets(b"".join(answers)).reshape(len(answers), -1)
        return {"clients": np.array(clients, dtype=np.int32), "sealed": sealed}

    def _sum(self, message: Message, memory: _Memory) -> State:
        table, round, clients = self._row_rules.table, _round_of(message), _clients_in(message)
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
        return {"share": self._row_rules.with_noise(share, server=1, round=round)}

    def _require_cohort(self, clients: int) -> None:
        if clients < self._row_rules.min_cohort:
            raise RefusalError(
                f"A sum needs {self._row_rules.min_cohort} clients, and has {clients}."
            )


def give_key(state: RecordDict, private_key: bytes) -> None:
    """Has the helper use a key that the clients have pinned, and not make one."""
    state[_MEMORY] = ConfigRecord({"key": private_key})


def _round_of(message: Message) -> int:
    return int(wire.part(message, "round", np.int32))


def _clients_in(message: Message) -> list[int]:
    clients = wire.part(message, "clients", np.int32, None).tolist()
    if len(set(clients)) < len(clients):
        raise RefusalError("A client that counted twice would move the sum twice as far.")
    return clients


class RowAggregator(Aggregator):
    """Sees each client's rows. With an encoding it gives the two servers' bits, noise included."""

    def __init__(self, row_rules: RowServerRules) -> None:
        super().__init__()
        self._row_rules, self._table = row_rules, row_rules.table
        self.uplink = partial(RowUplink, table=self._table, run_id=row_rules.run_id)
        self.can_share_nodes = False

    def update_size(self, asked_for: int) -> int:
        return self._table.update_size

    def describe(self, traffic: Traffic) -> dict[str, Any]:
        described, updates = asdict(traffic), traffic.client_updates
        if by_formula := self._table.exchange.layout == "ideal":
            up, down = self._table.bytes_per_turn()
            described |= {"bytes_up": up * updates, "bytes_down": down * updates}
        if updates:
            described["per_user"] = {
                "bytes_up": described["bytes_up"] / updates,
                "bytes_down": described["bytes_down"] / updates,
                # The cheapest dense form: one share is a seed, and keys are not counted.
                "dense_bytes": WORD_BYTES * self._table.model_size,
                "counted_from": "formula" if by_formula else "messages",
            }
        return described

    def nothing(self, cohort: Cohort) -> PartialSum:
        return PartialSum(np.zeros(self._table.model_size))

    def total(self, cohort: Cohort, content: RecordDict, phase: str, spec: SumSpec) -> PartialSum:
        encoding, summed = cohort.stage.plan.encoding(self._table.update_size), self.nothing(cohort)
        if not cohort.clients:
            return summed
        if encoding is None:
            for client, places, values in self._named_rows(cohort, content, phase, np.float32):
                if spec.fits(values, cohort.noise.randomizer, update := np.empty(values.shape)):
                    summed.total[places] += update
                else:
                    cohort.reject([client])
            return summed
        if (words := self._sum_of_words(cohort, content, phase)) is None:
            raise SumLostError
        noisy = self._row_rules.with_noise(words, server=0, round=cohort.round)
        return PartialSum(encoding.decode(noisy))

    def seen_in(self, reply: Message, cohort: Cohort, servers: Collection[int]) -> NDArray[Any]:
        table = self._table
        named, values = wire.part(reply, "rows", np.int32, None), wire.vector_of(reply)
        sent, dense = np.split(values, [len(named) * table.width])
        rows = np.zeros((table.rows, table.width), dtype=np.float32)
        rows[named] = sent.reshape(-1, table.width)
        return np.concatenate([rows.reshape(-1), dense])

    def own_noise(self, cohort: Cohort) -> Doubles | float:
        encoding = cohort.stage.plan.encoding(self._table.update_size)
        if encoding is None:
            return 0.0
        nothing = np.zeros(self._table.model_size, dtype=np.uint32)
        return encoding.decode(self._row_rules.with_noise(nothing, server=0, round=cohort.round))

    def _sum_of_words(self, cohort: Cohort, content: RecordDict, phase: str) -> Words | None:
        """Returns the sum with the second server's noise, or None if it would refuse."""
        total, senders = np.zeros(self._table.model_size, dtype=np.uint32), 0
        for _, places, values in self._named_rows(cohort, content, phase, np.uint32):
            total[places] += values
            senders += 1
        if senders < self._row_rules.min_cohort:
            return None
        return self._row_rules.with_noise(total, server=1, round=cohort.round)

    def _named_rows(
        self, cohort: Cohort, content: RecordDict, phase: str, dtype: DTypeLike
    ) -> Iterator[tuple[int, NDArray[Any], NDArray[Any]]]:
        """Yields each well-formed update's sender, its places in the flat model, and its values."""
        table = self._table
        dense = np.arange(table.rows * table.width, table.model_size)
        for _, reply in cohort.replies(cohort.instructions(content, phase)):
            client = wire.sender_of(reply)
            try:
                rows = wire.part(reply, "rows", np.int32, None).astype(np.int64)
            except wire.MalformedError:
                cohort.reject([client])
                continue
            values = wire.checked_vector(reply, dtype, len(rows) * table.width + table.dense)
            if values is not None and (np.diff([-1, *rows, table.rows]) > 0).all():
                places = rows[:, None] * table.width + np.arange(table.width)
                yield client, np.concatenate([places.reshape(-1), dense]), values
            else:
                cohort.reject([client])


class TwoServerAggregator(RowAggregator):
    """Relays between the clients and the helper. What is private to those two is sealed."""

    def __init__(self, row_rules: RowServerRules, clients: int) -> None:
        super().__init__(row_rules)
        self.uplink = partial(TwoServerUplink, table=self._table, run_id=row_rules.run_id)
        self.helper, self._helpers_place = HelperApp(row_rules), clients
        self._key: bytes | None = None
        # Those of the newest round, by client.
        self._asked: dict[int, _Request] = {}

    def seen_in(self, reply: Message, cohort: Cohort, servers: Collection[int]) -> Doubles:
        table, client = self._table, wire.sender_of(reply)
        encoding = cohort.stage.plan.encoding(table.update_size)
        assert encoding is not None
        common, own_seed, _ = self._asked[client]
        # The second server's seeds came sealed, so they are taken from its own memory.
        helper: _Memory = cohort.transport.states[wire.node_of(self._helpers_place)][_MEMORY]
        seeds = own_seed.tobytes(), helper["seeds"][helper["clients"].index(client)]
        final, dense = np.split(wire.vector_of(reply).view(np.uint32), [table.answer_words])
        total = np.zeros(table.model_size, dtype=np.uint32)
        for server in servers:
            keys = ServerKeys(table.bins, server, common[None], [seeds[server]])
            rows = keys.share_of_sum(final.reshape(1, table.bins.keys, table.width))
            rest = table.dense_share(seeds[server]) if server else dense
            total += np.concatenate([rows.reshape(-1), rest])
        return encoding.decode(total)

    def _sum_of_words(self, cohort: Cohort, content: RecordDict, phase: str) -> Words | None:
        table, config = self._table, content.config_records[wire.CONFIG]
        model = wire.unpack(content.array_records[wire.ARRAYS])
        whole, dense = np.split(model, [table.rows * table.width])
        weights = whole.view(np.uint32).reshape(table.rows, table.width)

        config[HELPER_KEY] = self._helper_key(cohort)
        self._asked = requests = self._requests(cohort, RecordDict({wire.CONFIG: config}))
        if not requests:
            return None
        common, _, boxes = map(np.stack, zip(*requests.values(), strict=True))
        parts = {"table": weights, "common": common, "boxes": boxes}
        if not (reply := self._ask_helper(cohort, RETRIEVE, list(requests), parts)):
            return None
        clients = wire.part(reply, "clients", np.int32, None).tolist()
        sealed = wire.part(reply, "sealed", np.uint8, len(clients), table.sealed_answer_bytes)

        shares = self._keys([requests[client] for client in clients]).shares_of_rows(weights)
        answers = {
            client: wire.pack_state({"answer": ours.reshape(-1), "sealed": theirs})
            for client, ours, theirs in zip(clients, shares, sealed, strict=True)
        }
        public = RecordDict({wire.CONFIG: config, wire.ARRAYS: wire.pack(dense)})
        uploads = self._final_words(cohort, addressed(public, answers, wire.message_type(phase)))
        if not uploads:
            return None

        words, dense_shares = np.hsplit(np.stack(list(uploads.values())), [table.answer_words])
        final = words.reshape(len(uploads), table.bins.keys, table.width)
        if not (reply := self._ask_helper(cohort, SUM, list(uploads), {"final": final})):
            return None
        rows = self._keys([requests[client] for client in uploads]).share_of_sum(final)
        ours = np.concatenate([rows.reshape(-1), dense_shares.sum(axis=0, dtype=np.uint32)])
        return ours + wire.part(reply, "share", np.uint32, table.model_size)

    def _requests(self, cohort: Cohort, content: RecordDict) -> dict[int, _Request]:
        nothing = dict.fromkeys(cohort.clients, ArrayRecord())
        messages, requests = addressed(content, nothing, wire.query_type(ASK)), {}
        for _, reply in cohort.replies(messages):
            with cohort.reading(reply):
                requests[wire.sender_of(reply)] = (
                    wire.part(reply, "common", np.uint8, *self._table.common_shape),
                    wire.part(reply, "seed", np.uint8, SEED_BYTES),
                    wire.part(reply, "box", np.uint8, BOX_BYTES),
                )
        return requests

    def _final_words(self, cohort: Cohort, messages: list[Message]) -> dict[int, Words]:
        size, uploads = self._table.answer_words + self._table.dense, {}
        for _, reply in cohort.replies(messages):
            if (words := wire.checked_vector(reply, np.uint32, size)) is None:
                cohort.reject([wire.sender_of(reply)])
            else:
                uploads[wire.sender_of(reply)] = words
        return uploads

    def _keys(self, requests: list[_Request]) -> ServerKeys:
        common, seeds, _ = zip(*requests, strict=True)
        return ServerKeys(self._table.bins, 0, np.stack(common), [s.tobytes() for s in seeds])

    def _helper_key(self, cohort: Cohort) -> bytes:
        if self._key is None:
            if not (reply := self._ask_helper(cohort, HELPER_KEY, [], {})):
                raise RunError("The second server did not give its public key. Check that it runs.")
            self._key = wire.part(reply, "key", np.uint8, sealing.KEY_BYTES).tobytes()
        return self._key

    def _ask_helper(
        self, cohort: Cohort, action: str, clients: list[int], parts: State
    ) -> Message | None:
        named = {"round": np.array(cohort.round, np.int32), "clients": np.array(clients, np.int32)}
        asked = {self._helpers_place: wire.pack_state(parts | named)}
        messages = addressed(RecordDict(), asked, wire.query_type(action))
        return next((reply for _, reply in cohort.replies(messages)), None)
