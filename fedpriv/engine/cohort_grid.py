"""The Grid that stands between a strategy and the clients: it samples, charges and checks."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from fedpriv.aggregation.pairwise import KeyDirectory
from fedpriv.arrays import Indices
from fedpriv.engine import wire
from fedpriv.engine.sensor import Sensor
from fedpriv.engine.wire import updates_in
from fedpriv.errors import RunError
from fedpriv.guard.admission import SMALL_COHORT, Rulebook
from fedpriv.guard.guard import Drift, Guard
from fedpriv.guard.rules import cohort_is_secret
from fedpriv.ledger.entries import Ledger
from fedpriv.privacy.clipping import Randomizer
from fedpriv.privacy.events import OPENING_ROUND, DpEvent
from fedpriv.privacy.plan import PrivacyPlan
from fedpriv.privacy.samplers import Sampler
from fedpriv.randomness import Randomness
from fedpriv.simulation.transport import SimulationGrid


@dataclass(frozen=True, kw_only=True)
class ServerRules:
    """What the server holds itself to. A strategy has no say in it."""

    plan: PrivacyPlan
    rulebook: Rulebook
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


class CohortGrid(wire.SynchronousGrid):
    """Wraps any Grid. A strategy sees the round's cohort as the nodes, and each checked reply.

    A malformed update reaches it as an error, and a client that declined or failed not at all.
    It reports what it sees to the guard, which decides what follows.
    """

    def __init__(self, inner: Grid, rules: ServerRules) -> None:
        super().__init__()
        self._inner = inner
        self._rules = rules
        self._cohort: list[int] = []
        # Those who were drawn, but are isolated. Nothing is sent to them.
        self._barred: list[int] = []
        # Those with whom the cohort shares masks.
        self._peers: list[int] = []
        self._phases_left: tuple[str, ...] = ()
        self.guard = Guard(rules.rulebook, rules.ledger)
        self._drift = Drift(rules.plan, rules.sampler, rules.randomizer)
        self.sensor = Sensor(self.guard, self._drift, lambda: self.clip_norm)
        self._directory = KeyDirectory(inner)
        self._public_keys: dict[int, bytes] = {}
        self.rounds_skipped = 0
        self.sums_lost = 0
        # The newest round that was sent before a kill, and is never sent again.
        self.last_lost = 0
        # Is shown each instruction that was answered, with its reply, to record what a server sees.
        self.listener: Callable[[Message, Message], None] | None = None
        # The newest sum that the server learnt, before any noise of its own.
        self.revealed_sum = np.zeros(0)
        # Likewise the newest count of adaptive clipping.
        self.revealed_count = 0.0
        self.round = OPENING_ROUND - 1 if rules.plan.opening else 0
        self.clip_norm = rules.plan.clip_norm

    def open_round(self, round: int) -> None:
        """Draws the cohort and charges the ledger, once for all of the round's exchanges."""
        if round == self.round:
            return
        rules, guard = self._rules, self.guard
        if not self.round < round <= rules.plan.facts.rounds:
            raise RunError(
                f"The strategy asked for round {round} after round {self.round}. The privacy "
                f"plan covers rounds 1 to {rules.plan.facts.rounds}, each once and in order."
            )
        previous, self.round = self.round, round
        self._cohort, self._barred, self._peers, self._phases_left = [], [], [], ()
        if not guard.allows(round):
            return
        due, isolated = guard.without_retired(round, self._drawn(round)), guard.memory.isolated
        peers = self._peers_among(due)
        self.sensor = Sensor(guard, self._drift, lambda: self.clip_norm, len(due))
        if SMALL_COHORT in self.sensor.before(round, len(peers)):
            self.rounds_skipped += bool(peers)
        elif guard.is_collecting:
            cohort = [client for client in peers if client not in isolated]
            if rules.plan.guarantee.mode != "none":
                self._charge(cohort, self._cost(cohort, previous))
            self._cohort, self._peers = cohort, peers
            self._barred = [client for client in due if client in isolated]
        self._phases_left = (wire.OPENING_PHASE,) if round == OPENING_ROUND else rules.phases

    def get_node_ids(self) -> Iterable[int]:
        return [wire.node_of(client) for client in sorted(self._cohort + self._barred)]

    def exchange(self, messages: list[Message], timeout: float | None) -> list[Message]:
        if not {message.metadata.dst_node_id for message in messages} <= set(self.get_node_ids()):
            raise RunError("The strategy wrote to a client that is not in this round's cohort.")
        self._use_phase(messages)
        for message in messages:
            message.content = self._stamped(message.content)
        asked = {message.metadata.dst_node_id: message for message in messages}
        # A robust rule counts an isolated client as one of the malicious that it allows for.
        replies = {
            node: wire.error_reply(asked.pop(node), wire.SERVER_REJECTED, "It is isolated.")
            for node in asked.keys() & map(wire.node_of, self._barred)
        }
        for reply in self._replies(list(asked.values()), timeout):
            update = wire.checked_vector(reply, np.float32, self._update_size)
            node, bound = reply.metadata.src_node_id, self._bound_on_replies
            checked = None if update is None else update.copy()
            if checked is None or not math.isfinite(self._rules.randomizer.clip(checked, bound)):
                self._reject([wire.client_of(node)])
                reply = wire.error_reply(asked[node], wire.SERVER_REJECTED, "It is malformed.")
            elif bound is not None:
                reply.content[wire.ARRAYS] = wire.pack(checked)
            replies[node] = reply
        return [replies[node] for node in sorted(replies)]

    def _peers_among(self, due: list[int]) -> list[int]:
        guarantee = self._rules.plan.guarantee
        peers = [client for client in due if client not in self.guard.memory.isolated]
        if guarantee.mode == "correlated" and len(peers) < (guarantee.min_cohort or 0):
            # The claim allows for silent peers. Their masks do not cancel, which only adds noise.
            peers = due
        if not self._rules.pairwise_masks:
            return peers
        self._public_keys = self._directory.keys_of(peers)
        return list(self._public_keys)

    def _reject(self, clients: Iterable[int]) -> None:
        """Tells the guard of clients whose update was dropped as malformed."""
        self.sensor.reject(clients)

    def _lose_sum(self) -> None:
        """Tells the guard that too few clients were left for a hidden sum to be revealed."""
        self.sums_lost += 1
        self.sensor.lacks_quorum = True
        if not cohort_is_secret(plan := self._plan):
            return
        if (event := plan.events[0]).rate < 1 or plan.guarantee.adjacency == "add-remove":
            # One client more or fewer may have decided the fate of all the others' updates. No
            # noise covers that, so it is charged as a release without any.
            self._charge([], replace(event, noise_multiplier=0.0, sampling="all", rate=1.0))

    def _charge(self, cohort: list[int], cost: DpEvent | dict[DpEvent, list[int]]) -> None:
        if self._bound is not None:
            named = cohort if self._rules.plan.guarantee.holds_against_server else None
            self._rules.ledger.charge(self.round, cost, clip_norm=self._bound, clients=named)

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
        guarantee = self._rules.plan.guarantee
        return None if guarantee.holds_against_server or guarantee.unit != "client" else self._bound

    def _drawn(self, round: int) -> list[int]:
        rules, facts = self._rules, self._rules.plan.facts
        population, stream = len(rules.sizes), rules.randomness.secret("cohort", round=round)
        if correlation := facts.correlation:
            group = correlation.group(round, population, rules.randomness)
            return correlation.cohort(group, size=facts.cohort_size, stream=stream)
        if facts.hides_roster and rules.sampler.scheme == "poisson":
            # With a coin for each name, one client more changes no other's turns.
            coins = stream.uniform_for(rules.randomness.ids_of(np.arange(population)))
            return np.flatnonzero(coins <= facts.rate).tolist()
        drawn = rules.sampler.draw(population, stream)
        self._drift.look_at_draw(population, len(drawn))
        return drawn

    def _cost(self, cohort: list[int], previous: int) -> DpEvent | dict[DpEvent, list[int]]:
        plan, sizes = self._plan, self._rules.sizes
        if plan.facts.correlation:
            # The noise of a round that was left out still shows in later ones.
            return plan.correlated_event(previous, self.round)
        if not (plan.facts.records and plan.guarantee.holds_against_server):
            return plan.events[0]
        # The costliest kinds are always listed, since the promise holds whoever is drawn.
        groups: dict[DpEvent, list[int]] = {event: [] for event in plan.events}
        for client in cohort:
            if sizes[client]:
                groups.setdefault(plan.event_for(int(sizes[client])), []).append(client)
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
        self.sensor.exchange_begins()
        return phase

    def _stamped(self, content: RecordDict) -> RecordDict:
        config = ConfigRecord(dict(content.config_records.get(wire.CONFIG, {})))
        config[wire.ROUND] = self.round
        if self._plan.adaptive and self.clip_norm is not None:
            config[wire.CLIP_NORM] = self.clip_norm
        if self._plan.guarantee.mode == "correlated":
            config[wire.COHORT] = self._peers
        if self._rules.pairwise_masks:
            config[wire.PUBLIC_KEYS] = [self._public_keys[client] for client in self._peers]
        return RecordDict({**content, wire.CONFIG: config})

    def _replies(self, messages: list[Message], timeout: float | None) -> Iterator[Message]:
        """Yields at most one reply a node, in a fixed order, and none that is an error."""
        return chain.from_iterable(self._replies_by_chunk(messages, timeout))

    def _replies_by_chunk(
        self, messages: list[Message], timeout: float | None
    ) -> Iterator[Iterable[Message]]:
        """Yields the replies of each simulated chunk. Those of a real Grid are one chunk."""
        chunks: Iterable[Iterable[Message]]
        if isinstance(self._inner, SimulationGrid):
            chunks = self._inner.replies_by_chunk(messages)
        else:
            chunks = [self._inner.send_and_receive(messages, timeout=timeout)]
        sent = {message.metadata.dst_node_id: message for message in messages}
        answered: set[int] = set()
        return (self._accepted(chunk, sent, answered) for chunk in chunks)

    def _accepted(
        self, chunk: Iterable[Message], sent: dict[int, Message], answered: set[int]
    ) -> Iterator[Message]:
        for reply in sorted(chunk, key=lambda reply: reply.metadata.src_node_id):
            node = reply.metadata.src_node_id
            # A message in the name of a node that was not asked is held against nobody.
            if node not in sent or not reply.has_content():
                continue
            asked = sent[node]
            if node in answered or reply.metadata.reply_to_message_id != asked.metadata.message_id:
                if node != wire.node_of(self._rules.helper):
                    self.guard.strike(wire.hosted_in(asked) or [wire.client_of(node)])
                continue
            answered.add(node)
            if not wire.is_query(asked):
                # Only a simulator's reply is believed to speak for several clients.
                is_simulated = isinstance(self._inner, SimulationGrid)
                self.sensor.arrived(max(is_simulated * wire.update_count(reply), 1))
                if encoder := self._rules.plan.encoder:
                    updates = updates_in(reply, encoder, self._update_size)
                    reply.content[wire.ARRAYS] = wire.pack(updates)
            if self.listener:
                self.listener(asked, reply)
            yield reply
