"""Secure aggregation on Flower messages, at the clients and at the server."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Message, RecordDict

from fedpriv.arrays import Words
from fedpriv.crypto import secure_sum
from fedpriv.crypto.neighbours import Graph
from fedpriv.crypto.sealing import RefusalError
from fedpriv.engine import wire
from fedpriv.engine.aggregator import (
    Aggregator,
    ClientRequest,
    Exchange,
    PartialSum,
    SumLostError,
    SumSpec,
    Uplink,
    Upload,
    carrying,
)
from fedpriv.engine.client_half import ClientHalf
from fedpriv.engine.cohort import Cohort, addressed
from fedpriv.privacy.fixed_point import Encoding
from fedpriv.privacy.hidden_sums import SecureSum
from fedpriv.privacy.policy import ClientPolicy

ADVERTISE, SHARE, CONFIRM, REVEAL = "advertise", "share", "confirm", "reveal"
SURVIVORS = "survivors"

ByClient = dict[int, bytes]


class Members:
    """One sum's clients, as the server named them in a config."""

    def __init__(self, config: Mapping[str, Any], rules: SecureSum, run_id: str) -> None:
        self.config = config
        self.members = frozenset(config.get(wire.COHORT, ()))
        self.honest = rules.tolerance.honest_survivors(len(self.members))
        self._tolerance = rules.tolerance
        self._label = f"{run_id} {config.get(wire.ROUND)} {config.get(wire.PHASE)}"

    @cached_property
    def graph(self) -> Graph:
        return Graph(sorted(self.members), self._label, self._tolerance)


class SecureUplink(Uplink):
    """Sends whole numbers, under masks unless a simulation skips them."""

    def __init__(
        self, half: ClientHalf, policy: ClientPolicy, *, rules: SecureSum, run_id: str
    ) -> None:
        super().__init__(half, policy)
        self._rules = rules
        self._run_id = run_id
        self._newest = Members({}, rules, run_id)

    def queries(self) -> dict[str, Exchange]:
        steps = {
            ADVERTISE: self._advertise,
            SHARE: self._share,
            CONFIRM: self._confirm,
            REVEAL: self._reveal,
        }
        return {action: partial(self._each, step) for action, step in steps.items()}

    def admits(self, request: ClientRequest) -> bool:
        # A client uploads once in each phase, and so can sign only one list for each label.
        if request.config.get(wire.PHASE) != wire.phase_of(request.message):
            return False
        try:
            if self._rules.skips_masks:
                self._members(request)
            else:
                self._member(request).accept(wire.by_client(request.message, secure_sum.BOX_BYTES))
        except (RefusalError, wire.MalformedError):
            return False
        return True

    def content(self, uploads: list[Upload]) -> RecordDict:
        vectors = []
        for upload in uploads:
            request = upload.request
            words = self.policy.encode(
                upload.update,
                honest=self._members(request).honest,
                client=request.client,
                round=request.round,
                phase=wire.phase_of(request.message),
            )
            vectors.append(words if self._rules.skips_masks else self._member(request).mask(words))
        return carrying(uploads, vectors)

    def _each(
        self, step: Callable[[ClientRequest], Mapping[int, bytes]], requests: list[ClientRequest]
    ) -> list[RecordDict | None]:
        replies: list[RecordDict | None] = []
        for request in requests:
            try:
                replies.append(RecordDict({wire.PROTOCOL: wire.pack_by_client(step(request))}))
            except (RefusalError, wire.MalformedError):
                replies.append(None)
        return replies

    def _advertise(self, request: ClientRequest) -> dict[int, bytes]:
        return {request.client: self._member(request).advertise()}

    def _share(self, request: ClientRequest) -> dict[int, bytes]:
        return self._member(request).share(wire.by_client(request.message, secure_sum.PUBLIC_BYTES))

    def _confirm(self, request: ClientRequest) -> dict[int, bytes]:
        survivors = wire.part(request.message, SURVIVORS, np.int32, None)
        return {request.client: self._member(request).confirm(survivors.tolist())}

    def _reveal(self, request: ClientRequest) -> dict[int, bytes]:
        return self._member(request).reveal(
            wire.by_client(request.message, secure_sum.SIGNATURE_BYTES)
        )

    def _member(self, request: ClientRequest) -> secure_sum.Member:
        return secure_sum.Member(
            request.client, self._members(request).graph, request.secrets("secure sum")
        )

    def _members(self, request: ClientRequest) -> Members:
        # The messages of a chunk share one config, and a cohort can be long.
        if request.config is not self._newest.config:
            self._newest = Members(request.config, self._rules, self._run_id)
        members = self._newest.members
        if request.client not in members or len(members) < self._rules.min_cohort:
            raise RefusalError("The cohort is too small, or this client is not in it.")
        return self._newest


class SecureAggregator(Aggregator):
    """The server cannot check what it cannot see, so here only the clients clip."""

    def __init__(self, rules: SecureSum, run_id: str) -> None:
        super().__init__()
        self.uplink = partial(SecureUplink, rules=rules, run_id=run_id)
        self.can_share_nodes = rules.skips_masks
        self._rules, self._run_id = rules, run_id

    def total(self, cohort: Cohort, content: RecordDict, phase: str, spec: SumSpec) -> PartialSum:
        rules, encoding = self._rules, cohort.stage.plan.encoding(cohort.stage.update_size)
        assert encoding is not None
        if not cohort.clients:
            return self.nothing(cohort)
        config = content.config_records[wire.CONFIG]
        config[wire.COHORT], config[wire.PHASE] = cohort.clients, phase
        total: Words | None
        if rules.skips_masks:
            total, senders = _added(cohort, cohort.instructions(content, phase), encoding)
            if len(senders) < rules.tolerance.least_survivors(len(cohort.clients)):
                total = None
        else:
            graph = Members(config, rules, self._run_id).graph
            total = self._unmasked_sum(cohort, content, phase, graph, encoding)
        if total is None:
            raise SumLostError
        return PartialSum(encoding.decode(total))

    def _unmasked_sum(
        self, cohort: Cohort, content: RecordDict, phase: str, graph: Graph, encoding: Encoding
    ) -> Words | None:
        """Returns None as soon as fewer clients are left than may be unmasked."""

        def ask(
            action: str,
            parts: Mapping[int, ArrayRecord],
            width: int,
            is_sound: Callable[[int, ByClient], bool] = lambda client, answer: True,
        ) -> dict[int, ByClient]:
            only_config = RecordDict({wire.CONFIG: content[wire.CONFIG]})
            messages = addressed(only_config, parts, wire.query_type(action))
            answers = {}
            for _, reply in cohort.replies(messages):
                client = wire.sender_of(reply)
                with cohort.reading(reply):
                    if not is_sound(client, answer := wire.by_client(reply, width)):
                        raise wire.MalformedError("It is not for the peers that it should be.")
                    answers[client] = answer
            return answers

        def has_keys(client: int, answer: ByClient) -> bool:
            return client in answer and secure_sum.are_usable(answer[client])

        nothing = dict.fromkeys(cohort.clients, ArrayRecord())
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
        instructions = addressed(content, deliveries, wire.message_type(phase))
        total, survivors = _added(cohort, instructions, encoding)
        if len(survivors) < graph.least_survivors:
            return None

        roll = wire.pack_state({SURVIVORS: np.array(survivors, dtype=np.int32)})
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
    cohort: Cohort, instructions: list[Message], encoding: Encoding
) -> tuple[Words, list[int]]:
    """Returns the sum of the well-formed uploads, and who sent them."""
    total, senders = np.zeros(cohort.stage.update_size, dtype=encoding.word), []
    for asked, reply in cohort.replies(instructions):
        if upload := cohort.rows_in(asked, reply, encoding.word):
            senders += upload[0]
            total += upload[1].sum(axis=0, dtype=encoding.word)
    return total, sorted(senders)
