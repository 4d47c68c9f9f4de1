"""The Grid that stands between a strategy and the clients: it samples, charges and checks."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from fedpriv.arrays import Indices
from fedpriv.engine import flower, wire
from fedpriv.engine.decoding import updates_in
from fedpriv.engine.masking import KeyDirectory
from fedpriv.engine.simulation_grid import SimulationGrid
from fedpriv.errors import RunError
from fedpriv.privacy.events import OPENING_ROUND, Release
from fedpriv.privacy.ledger import Ledger
from fedpriv.privacy.plan import PrivacyPlan
from fedpriv.privacy.randomizer import Randomizer
from fedpriv.privacy.samplers import Sampler
from fedpriv.randomness import Randomness


@dataclass(frozen=True, kw_only=True)
class ServerRules:
    """What the server holds itself to. A strategy has no say in it."""

    plan: PrivacyPlan
    sampler: Sampler
    randomizer: Randomizer
    randomness: Randomness
    ledger: Ledger
    # Each client's number of rows, or of persons. DP-SGD takes them as public; nothing else does.
    sizes: Indices
    pairwise_masks: bool
    phases: tuple[str, ...]
    update_size: int
    opening_size: int
    clients_per_node: int
    # The second server's number, where there is one. It comes after the clients' nodes.
    helper: int


class CohortGrid(flower.SynchronousGrid):
    """Wraps any Grid. A strategy sees the round's cohort as the nodes, and each checked reply.

    A malformed update reaches it as an error, and a client that declined or failed not at all.
    """

    def __init__(self, inner: Grid, rules: ServerRules) -> None:
        super().__init__()
        self._inner = inner
        self._rules = rules
        self._cohort: list[int] = []
        self._phases_left: tuple[str, ...] = ()
        self._directory = KeyDirectory(inner)
        self._public_keys: dict[int, bytes] = {}
        self.rounds_skipped = 0
        self.sums_lost = 0
        # Is shown each instruction that was answered, with its reply, to record what a server sees.
        self.listener: Callable[[Message, Message], None] | None = None
        # The newest sum that the server learnt, before any noise of its own.
        self.revealed_sum = np.zeros(0)
        self.round = OPENING_ROUND - 1 if rules.plan.opening else 0
        self.clip_norm = rules.plan.clip_norm

    def open_round(self, round: int) -> None:
        """Draws the cohort and charges the ledger, once for all of the round's exchanges."""
        if round == self.round:
            return
        rules, terms = self._rules, self._rules.plan.terms
        if not self.round < round <= rules.plan.protocol.rounds:
            raise RunError(
                f"The strategy asked for round {round} after round {self.round}. The privacy "
                f"plan covers rounds 1 to {rules.plan.protocol.rounds}, each once and in order."
            )
        cohort, previous = self._drawn(round), self.round
        if terms.max_participations is not None:
            taken = rules.ledger.spending.participations
            cohort = [client for client in cohort if taken[client] < terms.max_participations]
        if rules.pairwise_masks:
            self._public_keys = self._directory.keys_of(cohort)
            cohort = list(self._public_keys)
        self.round, self._cohort, self._phases_left = round, [], ()
        if len(cohort) < (terms.min_cohort or 0):
            self.rounds_skipped += bool(cohort)
            cohort = []
        elif terms.mode != "none" and self._bound is not None:
            named = cohort if terms.holds_against_server else None
            rules.ledger.charge(
                round, self._cost(cohort, previous), clip_norm=self._bound, clients=named
            )
        self._cohort = cohort
        self._phases_left = (wire.OPENING_PHASE,) if round == OPENING_ROUND else rules.phases

    def get_node_ids(self) -> Iterable[int]:
        return [flower.node_of(client) for client in self._cohort]

    def exchange(self, messages: list[Message], timeout: float | None) -> list[Message]:
        if not {message.metadata.dst_node_id for message in messages} <= set(self.get_node_ids()):
            raise RunError("The strategy wrote to a client that is not in this round's cohort.")
        self._use_phase(messages)
        for message in messages:
            message.content = self._stamped(message.content)
        asked = {message.metadata.dst_node_id: message for message in messages}
        replies = {}
        for reply in self._replies(messages, timeout):
            update = wire.checked_vector(reply, np.float32, self._update_size)
            node, bound = reply.metadata.src_node_id, self._bound_on_replies
            checked = None if update is None else update.copy()
            if checked is None or not math.isfinite(self._rules.randomizer.clip(checked, bound)):
                reply = flower.error_reply(asked[node], flower.SERVER_REJECTED, "It is malformed.")
            elif bound is not None:
                reply.content[wire.ARRAYS] = wire.pack(checked)
            replies[node] = reply
        return [replies[node] for node in sorted(replies)]

    @property
    def _plan(self) -> PrivacyPlan:
        return self._rules.plan.in_round(self.round)

    @property
    def _bound(self) -> float | None:
        """This round's clip norm."""
        return self._plan.clip_norm if self.round == OPENING_ROUND else self.clip_norm

    @property
    def _update_size(self) -> int:
        return self._rules.opening_size if self.round == OPENING_ROUND else self._rules.update_size

    @property
    def _bound_on_replies(self) -> float | None:
        """A reply that carries noise, or sums many records, is rightly past the clip norm."""
        terms = self._rules.plan.terms
        return None if terms.holds_against_server or terms.unit != "client" else self._bound

    def _drawn(self, round: int) -> list[int]:
        rules, protocol = self._rules, self._rules.plan.protocol
        population, stream = len(rules.sizes), rules.randomness.secret("cohort", round=round)
        if protocol.correlation is None:
            return rules.sampler.draw(population, stream)
        size = protocol.cohort_size
        return protocol.correlation.cohort(round, population=population, size=size, stream=stream)

    def _cost(self, cohort: list[int], previous: int) -> Release | dict[Release, list[int]]:
        plan, sizes = self._plan, self._rules.sizes
        if plan.protocol.correlation:
            # The noise of a round that was left out still shows in later ones.
            return plan.correlated_release(previous, self.round)
        if not (plan.protocol.records and plan.terms.holds_against_server):
            return plan.releases[0]
        # The costliest kinds are always listed, since the promise holds whoever is drawn.
        groups: dict[Release, list[int]] = {release: [] for release in plan.releases}
        for client in cohort:
            if sizes[client]:
                groups.setdefault(plan.release_for(int(sizes[client])), []).append(client)
        return groups

    def _use_phase(self, messages: list[Message]) -> str:
        """Refuses an exchange that the round's charge does not cover."""
        phase, *others = {wire.phase_of(message) for message in messages}
        if others or phase not in self._phases_left:
            raise RunError(
                f'The strategy sent "{phase}" in round {self.round}, but the round was charged '
                f"for the phases {list(self._rules.phases)}, each once and in order. "
                "Declare every exchange in the strategy's `phases`."
            )
        self._phases_left = self._phases_left[self._phases_left.index(phase) + 1 :]
        return phase

    def _stamped(self, content: RecordDict) -> RecordDict:
        config = ConfigRecord(dict(content.config_records.get(wire.CONFIG, {})))
        config[wire.ROUND] = self.round
        if self._plan.adaptive and self.clip_norm is not None:
            config[wire.CLIP_NORM] = self.clip_norm
        if self._plan.terms.mode == "correlated":
            config[wire.COHORT] = self._cohort
        if self._rules.pairwise_masks:
            config[wire.PUBLIC_KEYS] = [self._public_keys[client] for client in self._cohort]
        return RecordDict({**content, wire.CONFIG: config})

    def _replies(self, messages: list[Message], timeout: float | None) -> Iterator[Message]:
        """Yields at most one reply a node, in a fixed order, and none that is an error."""
        chunks: Iterable[Iterable[Message]]
        if isinstance(self._inner, SimulationGrid):
            chunks = self._inner.replies_by_chunk(messages)
        else:
            chunks = [self._inner.send_and_receive(messages, timeout=timeout)]
        awaited = {message.metadata.dst_node_id: message for message in messages}
        for chunk in chunks:
            for reply in sorted(chunk, key=lambda reply: reply.metadata.src_node_id):
                node = reply.metadata.src_node_id
                if node in awaited and reply.has_content():
                    asked = awaited.pop(node)
                    if (encoder := self._rules.plan.encoder) and not wire.is_query(asked):
                        updates = updates_in(reply, encoder, self._update_size)
                        reply.content[wire.ARRAYS] = wire.pack(updates)
                    if self.listener:
                        self.listener(asked, reply)
                    yield reply
