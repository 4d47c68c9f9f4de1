"""The server's side of secure aggregation: a SummingGrid that is shown the sum and nothing else."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
from flwr.app import ArrayRecord, Message, RecordDict

from fedpriv.arrays import Doubles, Words
from fedpriv.crypto import secure_sum
from fedpriv.crypto.neighbours import Graph
from fedpriv.engine import flower, secure_uplink, wire
from fedpriv.engine.secure_uplink import ADVERTISE, CONFIRM, REVEAL, SHARE
from fedpriv.engine.summing_grid import SummingGrid
from fedpriv.privacy.encoding import Encoding

ByClient = dict[int, bytes]


class SecureGrid(SummingGrid):
    """The server cannot check what it cannot see, so here only the clients clip."""

    def _bounded_sum(self, content: RecordDict, phase: str, timeout: float | None) -> Doubles:
        rules, encoding = self._plan.secure_sum, self._plan.encoding(self._update_size)
        assert rules is not None and encoding is not None
        if not self._cohort:
            return np.zeros(self._update_size)
        config = content.config_records[wire.CONFIG]
        config[wire.COHORT], config[wire.PHASE] = self._cohort, phase
        total: Words | None
        if rules.skips_masks:
            total, senders = self._added(self._instructions(content, phase), encoding, timeout)
            if len(senders) < rules.tolerance.least_survivors(len(self._cohort)):
                total = None
        else:
            graph = secure_uplink.Cohort(config, rules, self._rules.ledger.run_id).graph
            total = self._unmasked_sum(content, phase, graph, encoding, timeout)
        if total is None:
            self._lose_sum()
            return np.zeros(self._update_size)
        return encoding.decode(total)

    def _unmasked_sum(
        self,
        content: RecordDict,
        phase: str,
        graph: Graph,
        encoding: Encoding,
        timeout: float | None,
    ) -> Words | None:
        """Returns None as soon as fewer clients are left than may be unmasked."""

        def ask(
            action: str,
            parts: Mapping[int, ArrayRecord],
            width: int,
            is_sound: Callable[[int, ByClient], bool] = lambda client, answer: True,
        ) -> dict[int, ByClient]:
            only_config = RecordDict({wire.CONFIG: content[wire.CONFIG]})
            messages = self._addressed(only_config, parts, wire.query_type(action))
            answers = {}
            for reply in self._replies(messages, timeout):
                client = flower.sender_of(reply)
                with self.sensor.reading(reply):
                    if not is_sound(client, answer := wire.by_client(reply, width)):
                        raise wire.MalformedError("It is not for the peers that it should be.")
                    answers[client] = answer
            return answers

        def has_keys(client: int, answer: ByClient) -> bool:
            return client in answer and secure_sum.are_usable(answer[client])

        nothing = dict.fromkeys(self._cohort, ArrayRecord())
        advertised = ask(ADVERTISE, nothing, secure_sum.PUBLIC_BYTES, has_keys)
        keys = {client: answer[client] for client, answer in advertised.items()}
        if len(keys) < graph.least_survivors:
            return None

        peers = {client: [p for p in graph.neighbours(client) if p in keys] for client in keys}

        def passed_on(parts: ByClient) -> dict[int, ArrayRecord]:
            """Gives each client that sent a part those of its neighbours."""
            return {
                client: wire.pack_by_client({p: parts[p] for p in peers[client] if p in parts})
                for client in parts
            }

        boxes = ask(
            SHARE, passed_on(keys), secure_sum.BOX_BYTES, lambda c, to: sorted(to) == peers[c]
        )
        if len(boxes) < graph.least_survivors:
            return None

        deliveries = {
            client: wire.pack_by_client({p: boxes[p][client] for p in peers[client] if p in boxes})
            for client in boxes
        }
        instructions = self._addressed(content, deliveries, wire.message_type(phase))
        total, survivors = self._added(instructions, encoding, timeout)
        if len(survivors) < graph.least_survivors:
            return None

        roll = wire.pack_state({secure_uplink.SURVIVORS: np.array(survivors, dtype=np.int32)})
        statement = secure_sum.statement(graph, survivors)

        def has_signed(client: int, answer: ByClient) -> bool:
            return secure_sum.has_signed(keys[client], answer.get(client, b""), statement)

        rolls = dict.fromkeys(survivors, roll)
        confirmed = ask(CONFIRM, rolls, secure_sum.SIGNATURE_BYTES, has_signed)
        if len(confirmed) < graph.least_survivors:
            return None

        signatures = {client: answer[client] for client, answer in confirmed.items()}
        revealed = ask(REVEAL, passed_on(signatures), secure_sum.SHARE_BYTES)
        return secure_sum.unmask(
            total,
            graph,
            public_keys=keys,
            shared=boxes,
            survivors=set(survivors),
            revealed=revealed,
        )

    def _added(
        self, instructions: Iterable[Message], encoding: Encoding, timeout: float | None
    ) -> tuple[Words, list[int]]:
        """Returns the sum of the well-formed uploads, and who sent them."""
        total, senders = np.zeros(self._update_size, dtype=encoding.word), []
        for _, clients, rows in self._uploads(list(instructions), encoding.word, timeout):
            total += rows.sum(axis=0, dtype=encoding.word)
            senders += clients
        return total, sorted(senders)
