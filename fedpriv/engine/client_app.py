"""The ClientApp: a client half, behind the client's own privacy policy."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedpriv.arrays import Floats
from fedpriv.data.partitions import persons_on
from fedpriv.engine import device_sums, flower, masking, wire
from fedpriv.engine.adding import Adding, Entry, Tally
from fedpriv.engine.client_half import ClientHalf, Turn
from fedpriv.engine.seats import Seat, read_once, seats_for
from fedpriv.engine.uplink import Uplink, Upload
from fedpriv.privacy import adaptive
from fedpriv.privacy.policy import ClientPolicy
from fedpriv.privacy.records import RecordGuard

_HALF_STATE = "half"
_POLICY_STATE = "policy"
_MOMENTUM_STATE = "momentum"
_DECLINED = "This client has answered this round, has spent its budget, or has too few peers."


@dataclass
class Answers:
    """Replies in the order asked. `norms` is private, and reaches a simulator alone."""

    replies: list[Message]
    norms: list[float] = field(default_factory=list)


class BatchedClientApp(ClientApp):
    """Answers one message, as Flower calls it, or many at once, as our Grid does."""

    def __init__(
        self,
        half: ClientHalf,
        policy: ClientPolicy,
        make_uplink: Callable[[ClientHalf, ClientPolicy], Uplink] = Uplink,
        clients_per_node: int = 1,
    ) -> None:
        super().__init__()
        self.half = half
        self.policy = policy
        self.clients_per_node = clients_per_node
        self._make_uplink = make_uplink
        self._uplink = make_uplink(half, policy)
        self._queries = self._uplink.queries()
        for action in self._queries:
            self.query(action)(self._answer_one)
        for phase in (*policy.phases, *(policy.opening.phases if policy.opening else ())):
            register = self.train() if phase == wire.DEFAULT_PHASE else self.train(phase)
            register(self._answer_one)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.half, self.policy, self._make_uplink, self.clients_per_node)

    def chunks(self, nodes: list[int]) -> list[list[int]]:
        """Groups clients of like size. The groups follow from model, data and cohort alone."""
        if self.clients_per_node > 1:
            return [[node] for node in sorted(nodes)]
        by_size = self.half.site.partition.largest_first(nodes)
        parts = np.array_split(by_size, math.ceil(len(nodes) / self.half.chunk_size))
        return [sorted(part.tolist()) for part in parts]

    def answer(self, messages: list[Message], contexts: list[Context]) -> Answers:
        """Answers instructions of one phase and round."""
        asked = zip(messages, contexts, strict=True)
        seats = [seat for pair in asked for seat in seats_for(*pair, self.clients_per_node)]
        action, norms = wire.phase_of(messages[0]), []
        if wire.is_query(messages[0]):
            contents = self._queries[action](seats)
        else:
            willing = [seat for seat in seats if self._takes_turn(seat, action)]
            if adding := self._adding(willing):
                return self._summed(willing, action, adding)
            uploads: defaultdict[int, list[Upload]] = defaultdict(list)
            for upload, norm in self._train(willing, action) if willing else ():
                uploads[id(upload.seat.message)].append(upload)
                norms.append(norm)
            carried = (uploads[id(message)] for message in messages)
            contents = [self._uplink.content(some) if some else None for some in carried]
        return Answers(list(map(_reply, messages, contents)), norms)

    def _answer_one(self, message: Message, context: Context) -> Message:
        return self.answer([message], [context]).replies[0]

    def _takes_turn(self, seat: Seat, phase: str) -> bool:
        policy = self.policy.in_round(seat.round)
        if phase not in policy.phases:
            return False
        if policy.masking and not policy.masking.accepts(
            seat.client, seat.config.get(wire.COHORT, [])
        ):
            return False
        if not self._uplink.admits(seat):
            return False
        if policy.max_participations is None:
            return True
        record = seat.read(_POLICY_STATE)
        takes = self.policy.take_turn(record, seat.round, phase)
        seat.write(_POLICY_STATE, record)
        return takes

    def _adding(self, seats: list[Seat]) -> Adding | None:
        """Returns how to sum the updates here, if that was asked for and skips no protocol."""
        if not seats or type(self._uplink) is not Uplink:
            return None
        asked = wire.config_of(seats[0].message, wire.SUMMED)
        is_worth_it = len(seats) > 1 or self.half.device != "cpu"
        return Adding(**asked) if asked and is_worth_it else None

    def _summed(self, seats: list[Seat], phase: str, adding: Adding) -> Answers:
        """Returns one reply for all. A client that declined has none."""
        policy = self.policy.in_round(seats[0].round)
        tally, norms = self._summed_on_device(seats, phase, adding) or (None, [])
        if tally is None:
            trained, metric = self._train(seats, phase), self._uplink.metric
            entries = [Entry(u.seat.client, u.update, metric(u.seat, u.vote)) for u, _ in trained]
            tally = Tally(np.zeros(policy.update_size)).add(entries, adding, policy.randomizer)
            norms = [norm for _, norm in trained]
        return Answers([Message(tally.content(), reply_to=seats[0].message)], norms)

    def _summed_on_device(
        self, seats: list[Seat], phase: str, adding: Adding
    ) -> tuple[Tally, list[float]] | None:
        """Returns None where more than an L2 clip must happen to each update."""
        policy, config = self.policy.in_round(seats[0].round), seats[0].config
        if not self.half.leaves_updates_on_device or adding.on_grid or config.get(wire.MOMENTUM):
            return None
        if not policy.only_clips_l2:
            return None
        updates = self.half.updates_on_device(self._turn(seats, phase, policy))
        clip_norm, metric = _clip_norm(policy, seats[0]), self._uplink.metric
        weights = [(metric(seat, 1) or 0) if adding.by_rows else 1.0 for seat in seats]
        total, norms = device_sums.clipped_sum(updates, clip_norm, weights)
        votes = (adaptive.vote(norm, clip_norm or math.inf) for norm in norms)
        count = sum(map(adding.count_for, map(metric, seats, votes)))
        return Tally(total, count, [seat.client for seat in seats]), norms

    def _train(self, seats: list[Seat], phase: str) -> list[tuple[Upload, float]]:
        policy = self.policy.in_round(seats[0].round)
        turn = self._turn(seats, phase, policy)
        updates = self._updates(turn, policy)
        masks = self._masks(turn, seats, policy)
        trained = []
        for row, (seat, update) in enumerate(zip(seats, updates, strict=True)):
            clip_norm = _clip_norm(policy, seat)
            norm = policy.protect(
                update, clip_norm=clip_norm, client=seat.client, round=turn.round, phase=phase
            )
            if masks is not None:
                update += masks[row]
            if policy.allows_momentum and seat.config.get(wire.MOMENTUM):
                update = _with_momentum(update, phase, seat)
            if self.half.keeps_state:
                seat.write(_HALF_STATE, turn.states[row])
            trained.append((Upload(seat, update, adaptive.vote(norm, clip_norm or math.inf)), norm))
        return trained

    def _turn(self, seats: list[Seat], phase: str, policy: ClientPolicy) -> Turn:
        round, clients = seats[0].round, [seat.client for seat in seats]
        guards = (self._guard(policy, c, round, phase) for c in (clients if policy.records else ()))
        models, table_rows = self._uplink.downloads(seats)
        return Turn(
            phase=phase,
            round=round,
            update_size=policy.update_size,
            clients=clients,
            models=models,
            table_rows=table_rows,
            configs=[seat.config for seat in seats],
            states=[seat.read(_HALF_STATE) if self.half.keeps_state else {} for seat in seats],
            received=list(map(dict, read_once(seats, wire.beside))),
            guards=[guard for guard in guards if guard],
        )

    def _guard(
        self, policy: ClientPolicy, client: int, round: int, phase: str
    ) -> RecordGuard | None:
        rows, persons = self.half.site.partition.roll.rows_of(client), self.half.site.data.persons
        persons = None if persons is None else persons_on(rows, persons)
        return policy.guard(rows, client=client, round=round, phase=phase, persons=persons)

    def _updates(self, turn: Turn, policy: ClientPolicy) -> Floats:
        with np.errstate(over="ignore"):
            updates = np.asarray(self.half.updates(turn), dtype=np.float32)
        expected = (len(turn.clients), policy.update_size)
        if updates.shape != expected:
            raise ValueError(f"The client half returned shape {updates.shape}, not {expected}.")
        for guard in turn.guards:
            guard.confirm()
        # Clipping works in place, and a half may have put its rows in the states.
        shared = self.half.keeps_state or not updates.flags.writeable
        return updates.copy() if shared else updates

    def _masks(self, turn: Turn, seats: list[Seat], policy: ClientPolicy) -> Floats | None:
        if not (policy.masking and policy.masking.multiplier and policy.clip_norm):
            return None
        masks = masking.unit_masks(turn, seats, policy, self.half.site.partition)
        return masks * np.float32(policy.masking.multiplier * policy.clip_norm)


def _clip_norm(policy: ClientPolicy, seat: Seat) -> float | None:
    return float(seat.config[wire.CLIP_NORM]) if policy.server_sets_clip_norm else policy.clip_norm


def _reply(instruction: Message, content: RecordDict | None) -> Message:
    if content is None:
        return flower.error_reply(instruction, flower.CLIENT_DECLINED, _DECLINED)
    return Message(content, reply_to=instruction)


def _with_momentum(noisy: Floats, phase: str, seat: Seat) -> Floats:
    """It comes after the noise, so it costs no privacy."""
    state, momentum = seat.read(_MOMENTUM_STATE), seat.config[wire.MOMENTUM]
    state[phase] = momentum * state.get(phase, np.float32(0)) + (1 - momentum) * noisy
    seat.write(_MOMENTUM_STATE, state)
    return state[phase]
