"""Records messages that reach the server, for attacks to read, within a limit on their size."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from flwr.app import Message

from fedpriv.aggregation.rows import ASK, RETRIEVE, RowTable
from fedpriv.aggregation.two_server import seeds_in
from fedpriv.arrays import Doubles, Floats, Indices, Octets, Words
from fedpriv.assembly import row_table_of
from fedpriv.attacks.interface import SHARE_VIEWS, Sighting, Watch
from fedpriv.crypto.table_shares import ServerKeys
from fedpriv.engine import wire
from fedpriv.engine.client_half import ClientHalf, Site
from fedpriv.engine.server import Callback, RoundResult, Server
from fedpriv.engine.transport import Transport
from fedpriv.experiment.schema import Experiment
from fedpriv.privacy.plan import PrivacyPlan

_SERVERS = {"first_server": (0,), "second_server": (1,), "both_servers": (0, 1)}


def whole_update(reply: Message, table: RowTable) -> Floats:
    """Returns a plain upload with its rows in their places."""
    named, values = wire.part(reply, "rows", np.int32, None), wire.vector_of(reply)
    rows = np.zeros((table.rows, table.width), dtype=np.float32)
    rows[named] = values[: len(named) * table.width].reshape(-1, table.width)
    return np.concatenate([rows.reshape(-1), values[len(named) * table.width :]])


class ShareReader:
    """Follows one round of the two-server protocol, with the seeds that each server holds."""

    def __init__(self, table: RowTable, plan: PrivacyPlan, nodes: Transport) -> None:
        encoding = plan.encoding(table.update_size)
        assert encoding is not None
        self._table, self._encoding, self._nodes = table, encoding, nodes
        self._common: dict[int, Octets] = {}
        self._seeds: tuple[dict[int, bytes], dict[int, bytes]] = ({}, {})

    def hear(self, asked: Message, reply: Message) -> None:
        if wire.phase_of(asked) == ASK:
            client = wire.sender_of(reply)
            self._common[client] = wire.part(reply, "common", np.uint8, *self._table.common_shape)
            self._seeds[0][client] = wire.part(reply, "seed", np.uint8, None).tobytes()
        elif wire.phase_of(asked) == RETRIEVE:
            # The second server's seeds came sealed, so they are taken from its own memory.
            self._seeds[1].update(seeds_in(self._nodes.states[reply.metadata.src_node_id]))

    def update(self, view: str, reply: Message) -> Doubles:
        shares = [self._share(server, reply) for server in _SERVERS[view]]
        return self._encoding.decode(np.sum(shares, axis=0, dtype=np.uint32))

    def _share(self, server: int, reply: Message) -> Words:
        table, client = self._table, wire.sender_of(reply)
        final, dense = np.split(wire.vector_of(reply).view(np.uint32), [table.answer_words])
        seed = self._seeds[server][client]
        keys = ServerKeys(table.bins, server, self._common[client][None], [seed])
        rows = keys.share_of_sum(final.reshape(1, table.bins.keys, table.width))
        return np.concatenate([rows.reshape(-1), table.dense_share(seed) if server else dense])


def why_hidden(view: str, plan: PrivacyPlan) -> str | None:
    """Returns why nobody in such a run holds that view of its messages, if nobody does."""
    if plan.guarantee.sends_nothing:
        return "Nothing leaves a client."
    if view in SHARE_VIEWS and not plan.facts.has_two_servers:
        return "The run sends no shares to two servers."
    if view == "client_update" and plan.hides_updates:
        return "No server sees a single client's update. The sum may still give it away."
    return None


def work_of(
    experiment: Experiment, half: ClientHalf, client: int, round: int
) -> tuple[Indices, float]:
    rows, step = half.work(client, round)
    # The batches of DP-SGD are secret draws from all of a client's rows.
    return half.site.partition.rows_of(client) if experiment.plan.facts.records else rows, step


@dataclass
class Transcript:
    sightings: list[Sighting] = field(default_factory=list)
    # Whether the limit on size ended it early.
    is_cut: bool = False

    @property
    def clients(self) -> set[int]:
        return {client for sighting in self.sightings for client in sighting.clients}


class Recorder(Callback):
    """Listens to the rounds that are watched. It changes no message and draws no randomness."""

    def __init__(self, experiment: Experiment, site: Site, watches: Iterable[Watch]) -> None:
        self._experiment, self._site = experiment, site
        self.transcripts = {
            watch: Transcript() for watch in watches if not why_hidden(watch.view, experiment.plan)
        }
        self.bytes_left = experiment.evaluation.view_bytes
        # One of each round's instructions, in the rounds that are watched.
        self.instructions: dict[int, Message] = {}
        self._seen: dict[Watch, set[int]] = {watch: set() for watch in self.transcripts}
        self._table = row_table_of(experiment, site)
        self._poisoners = set(experiment.poisoners)
        # By their hashes, so that each is kept once.
        self._models: dict[bytes, Floats] = {}

    def is_done(self, played: int) -> bool:
        return not any(self._wants(watch, played + 1) for watch in self.transcripts)

    def restore(
        self, played: int, transcripts: Mapping[Watch, Transcript], cut: Iterable[Watch]
    ) -> None:
        """Takes up what was recorded in the rounds that count as played."""
        for watch in self.transcripts.keys() & transcripts.keys():
            for seen in transcripts[watch].sightings:
                if seen.round <= played:
                    self._add(watch, seen)
        for watch in self.transcripts.keys() & cut:
            self.transcripts[watch].is_cut = True

    def before_round(self, server: Server) -> None:
        round = server.round + 1
        self._open = [
            w for w in self.transcripts if w.first_round <= round and self._wants(w, round)
        ]
        server.listener = self._hear if self._open else None
        self._server, self._round, self._model = server, round, server.weights
        self._senders: list[int] = []
        self._sum = np.zeros(0)
        self._config: Mapping[str, Any] = {}
        self._shares = None
        if self._table and any(watch.view in SHARE_VIEWS for watch in self._open):
            self._shares = ShareReader(self._table, self._experiment.plan, server.transport)

    def after_round(self, server: Server, result: RoundResult) -> None:
        for watch in () if result.is_lost else self._open:
            if watch.view == "all_models":
                self._keep(watch, [], self._model, server.weights - self._model)
            elif watch.view == "aggregate":
                hidden = self._experiment.plan.hides_updates
                total = server.cohort.revealed_sum if hidden else self._sum
                if senders := list(filter(self._is_target, self._senders)):
                    self._keep(watch, senders, self._model, total)

    def _wants(self, watch: Watch, round: int) -> bool:
        is_full = len(self._seen[watch]) >= min(watch.clients, len(self._site.partition))
        is_over = round >= watch.first_round + watch.rounds or self.transcripts[watch].is_cut
        return not is_over and (watch.repeats or not is_full)

    def _hear(self, asked: Message, reply: Message) -> None:
        if wire.is_query(asked):
            if self._shares:
                self._shares.hear(asked, reply)
            return
        if wire.phase_of(asked) != self._server.strategy.phases[-1]:
            return
        hosts = wire.HOSTED in reply.content
        clients = wire.hosted_in(reply) if hosts else [wire.sender_of(reply)]
        model = self._model_in(asked)
        self._config = wire.config_of(asked)
        self.instructions.setdefault(self._round, asked)
        self._senders += clients
        updates = self._updates_in(reply, len(clients))
        for watch in self._open:
            for client, update in zip(clients, updates, strict=True):
                if watch.view == "client_update" and self._takes(watch, client):
                    self._keep(watch, [client], model, update)
                elif self._shares and watch.view in SHARE_VIEWS and self._takes(watch, client):
                    self._keep(watch, [client], model, self._shares.update(watch.view, reply))

    def _updates_in(self, reply: Message, clients: int) -> Sequence[Floats | None]:
        """Also adds them to the round's sum. Each is None where the server cannot see it."""
        if self._experiment.plan.hides_updates:
            return [None] * clients
        flat = whole_update(reply, self._table) if self._table else wire.vector_of(reply)
        rows = flat.reshape(clients, -1)
        if any(watch.view == "aggregate" for watch in self._open):
            total = rows[np.isfinite(rows).all(axis=1)].sum(axis=0, dtype=np.float64)
            self._sum = self._sum + total if self._sum.size else total
        return list(rows)

    def _model_in(self, asked: Message) -> Floats:
        """A strategy may send each client a model of its own. Most send one, which is kept once."""
        sent = wire.vector_of(asked)
        if sent.shape != self._model.shape or np.array_equal(sent, self._model):
            return self._model
        if not self._senders:
            self._model = sent
        return sent

    def _is_target(self, client: int) -> bool:
        return client not in self._poisoners and len(self._site.partition.rows_of(client)) > 0

    def _takes(self, watch: Watch, client: int) -> bool:
        seen = self._seen[watch]
        has_room = watch.repeats if client in seen else len(seen) < watch.clients
        return has_room and self._is_target(client) and not self.transcripts[watch].is_cut

    def _keep(self, watch: Watch, clients: list[int], model: Floats, update: Any) -> None:
        size = 4 * update.size + (0 if _key(model) in self._models else model.nbytes)
        if size > self.bytes_left:
            self.transcripts[watch].is_cut = True
            return
        app, config = self._server.transport.app, self._config
        work = [work_of(self._experiment, app.half, client, self._round) for client in clients]
        damping = 1 - config.get(wire.MOMENTUM, 0) if app.policy.allows_momentum else 1
        with np.errstate(over="ignore"):
            finite = np.nan_to_num(update.astype(np.float32))
        self._add(
            watch,
            Sighting(
                round=self._round,
                model=model,
                clients=tuple(clients),
                update=finite,
                rows=sum(len(rows) for rows, _ in work),
                step=damping * float(np.mean([step for _, step in work])) if work else 1.0,
            ),
        )

    def _add(self, watch: Watch, seen: Sighting) -> None:
        key = _key(seen.model)
        self.bytes_left -= seen.update.nbytes + (0 if key in self._models else seen.model.nbytes)
        model = self._models.setdefault(key, seen.model)
        self._seen[watch].update(seen.clients)
        self.transcripts[watch].sightings.append(replace(seen, model=model))


def _key(model: Floats) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(model).data).digest()
