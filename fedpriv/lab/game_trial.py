"""Plays an active attack's games. In each, a fresh copy of a client answers a real message."""

from dataclasses import replace

import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict

from fedpriv.arrays import Floats, Indices
from fedpriv.attacks.findings import Finding
from fedpriv.attacks.games import Arena, Play, Trap, deal
from fedpriv.attacks.interface import GameAttack, NotApplicableError
from fedpriv.attacks.truths import Truth
from fedpriv.data.partitions import Partition
from fedpriv.engine import flower, wire
from fedpriv.engine.assembly import client_policy
from fedpriv.engine.chunks import LocalBackend
from fedpriv.engine.client_app import BatchedClientApp
from fedpriv.engine.decoding import updates_in
from fedpriv.engine.simulation_grid import SimulationGrid
from fedpriv.errors import RunError
from fedpriv.experiment.tables import TrainingSettings
from fedpriv.lab.arenas import arena_for
from fedpriv.lab.recorder import why_hidden
from fedpriv.lab.subject import Subject
from fedpriv.models.network import Network
from fedpriv.privacy.ceilings import Ceiling
from fedpriv.privacy.policy import ClientPolicy
from fedpriv.settings import plugins

_MOST_GAMES_AT_ONCE = 250
_WEIGHTS_AT_ONCE = 4_000_000
# DP-SGD takes its scheduled steps whatever it is asked. Steps this small leave the trap as it is.
_STILL_LEARNING_RATE = 1e-12


def try_in_games(attack: GameAttack, subject: Subject, ceiling: Ceiling | None) -> Finding:
    """With an input randomizer, the ceiling is that of its true epsilon, and not the run's."""
    experiment, rules = subject.experiment, attack.rules()
    if experiment.task != "classification":
        raise NotApplicableError("Its traps need records with classes.")
    as_in_run = rules.randomizer is None and attack.view_name() == "client_update"
    if as_in_run and (reason := why_hidden("client_update", experiment.plan)):
        raise NotApplicableError(reason)
    if as_in_run and experiment.client_half.shares != "model":
        raise NotApplicableError("Clients fit heads of their own, and would not train the trap's.")
    is_noisy = as_in_run and experiment.plan.client_multiplier > 0
    arena, pool, labels = arena_for(rules, subject.site, is_noisy=is_noisy)
    trap = attack.trap(arena)
    games = rules.games + (0 if trap.threshold is not None else max(rules.games // 2, 100))
    stream = subject.site.randomness.public("games")
    # The games that are scored are dealt apart, so that they too are half and half.
    counts = filter(None, (rules.games, games - rules.games))
    dealt = [deal(len(pool), rules.records, count, stream) for count in counts]
    targets, batches, is_member = map(np.concatenate, zip(*dealt, strict=True))
    clients = _Copies(subject, arena, trap, as_in_run=as_in_run)
    scores: list[float] = []
    for start in range(0, games, clients.block):
        # The last block is filled up, since masks need a whole cohort.
        block = np.arange(start, start + clients.block) % games
        wanted = pool[targets[block]]
        replies = clients.answer(pool[batches[block]], labels[batches[block]], wanted, start + 1)
        scores += map(trap.read, replies, wanted)
    if rules.randomizer:
        ceiling = Ceiling.pure(rules.randomizer.true_epsilon(pool.shape[1]))
    play = Play(arena=arena, scores=np.nan_to_num(scores[:games]), threshold=trap.threshold)
    return attack.score(play, Truth(is_member=is_member, ceiling=ceiling))


class _Copies:
    """Clients with the run's own half and policy, or ones that send a bare gradient."""

    def __init__(self, subject: Subject, arena: Arena, trap: Trap, *, as_in_run: bool) -> None:
        self._subject, self._arena, self._trap, self._as_in_run = subject, arena, trap, as_in_run
        self._network = None if trap.module is None else Network(trap.module)
        fitting = _WEIGHTS_AT_ONCE // (self._network.size if self._network else 1)
        self.block = min(max(fitting, 1), _MOST_GAMES_AT_ONCE, arena.rules.games)
        terms = subject.experiment.plan.terms
        if as_in_run and terms.mode == "correlated":
            self.block = terms.min_cohort or 1

    def answer(self, records: Floats, labels: Indices, targets: Floats, round: int) -> list[Floats]:
        """`records` is [games, records, size]. Each `round` has randomness of its own."""
        randomness = self._subject.site.randomness.detached("copies")
        stream = randomness.secret("input noise", round=round)
        randomized = [self._arena.randomized(own, stream) for own in records]
        if self._network is None:
            return randomized
        app = self._app(np.stack(randomized), labels, self._network)
        config = ConfigRecord({wire.ROUND: round, wire.COHORT: list(range(len(records)))})
        if app.policy.clip_norm:
            config[wire.CLIP_NORM] = app.policy.clip_norm
        messages = [
            Message(
                RecordDict({wire.ARRAYS: wire.pack(self._trap.weights(t)), wire.CONFIG: config}),
                flower.node_of(client),
                wire.message_type(app.policy.phases[-1]),
            )
            for client, t in enumerate(targets)
        ]
        grid = SimulationGrid(app, len(records), LocalBackend())
        replies = grid.send_and_receive(messages)
        if grid.failures:
            raise RunError(f"A copy of a client failed on an attack's model. {grid.failures[0]}")
        encoder, size = app.policy.encoder, app.policy.update_size
        # The model's change comes first, where a strategy has its clients send more.
        return [updates_in(reply, encoder, size)[: app.half.site.network.size] for reply in replies]

    def _app(self, records: Floats, labels: Indices, network: Network) -> BatchedClientApp:
        experiment, rules = self._subject.experiment, self._arena.rules
        each = rules.records // rules.per_input
        total = each * len(records)
        by_records = self._as_in_run and experiment.plan.protocol.records
        site = replace(
            self._subject.site,
            data=replace(
                self._subject.site.data,
                inputs=records.reshape(total, -1),
                labels=labels[:, :: rules.per_input].reshape(-1),
                train_count=total,
                persons=np.arange(total),
            ),
            partition=Partition(np.arange(total), np.arange(0, total + 1, each)),
            network=network,
            training=TrainingSettings(
                learning_rate=_STILL_LEARNING_RATE if by_records else 1.0, batch_size=each, steps=1
            ),
            randomness=self._subject.site.randomness.detached("copies"),
        )
        if self._as_in_run:
            policy = client_policy(experiment, site, "copies")
            # One message's masks have the same law either way, and these need no keys.
            masking = policy.masking and replace(policy.masking, pairwise=False)
            return BatchedClientApp(experiment.client_half(site), replace(policy, masking=masking))
        bare = ClientPolicy(
            randomizer=experiment.randomizer,
            randomness=site.randomness,
            phases=(wire.DEFAULT_PHASE,),
            update_size=network.size,
            clip_norm=None,
        )
        return BatchedClientApp(plugins.find("client", "gradient", key="client")(site), bare)
