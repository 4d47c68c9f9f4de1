"""Canary clients inside a whole training run (Andrew et al., arXiv 2302.03098)."""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np
from flwr.app import Message

from fedpriv.arrays import Doubles, Floats
from fedpriv.auditing.canaries import CANARY_NORM
from fedpriv.engine import flower, wire
from fedpriv.engine.chunks import LocalBackend
from fedpriv.engine.client_half import ClientHalf, Site, Turn
from fedpriv.engine.federation import Federation
from fedpriv.experiment.schema import Experiment
from fedpriv.privacy.claims import Spending
from fedpriv.privacy.events import OPENING_ROUND
from fedpriv.privacy.ledger import Ledger
from fedpriv.randomness import Randomness
from fedpriv.watcher import Watcher

_MOST_CANARIES = 100
# With fewer, only luck or a fault that the trials show anyway could lift the bound above 0.
_LEAST_CLIENTS = 20
# In fewer dimensions an unused direction's cosine is too far from normal.
_LEAST_WEIGHTS = 1000


def obstacle(experiment: Experiment, site: Site) -> str | None:
    """Returns why canary clients would say nothing in this run, if they would not."""
    protocol, strategy = experiment.plan.protocol, experiment.strategy.plugin
    if protocol.records:
        return f"the claim is about {experiment.plan.terms.unit}s, and a canary is a client"
    size = strategy.update_size(site.network.shapes(), wire.DEFAULT_PHASE)
    if protocol.rows or protocol.law == "gumbel" or size != site.network.size:
        return "an update is not a direction in the whole model"
    if size < _LEAST_WEIGHTS:
        return f"the model has under {_LEAST_WEIGHTS:,} weights"
    if len(site.partition) < _LEAST_CLIENTS:
        return f"the run has under {_LEAST_CLIENTS} clients"
    return None


def canary_scores(experiment: Experiment, site: Site, watcher: Watcher) -> tuple[Doubles, Spending]:
    """Trains with some clients replaced by canaries. An unused one would score N(0, 1).

    A score is the cosine, times the root of the dimension, between a canary's direction and the
    model's change or, where the claim lets the server see them, the sum of its own messages.
    """
    plan, size = experiment.plan, site.network.size
    randomness = Randomness(experiment.top.seed).detached("audit in training")
    count = min(_MOST_CANARIES, math.ceil(len(site.partition) / 2))
    canaries = set(randomness.public("who").permutation(len(site.partition))[:count].tolist())
    half = _with_canaries(experiment.client_half, canaries, CANARY_NORM * (plan.clip_norm or 0))
    ledger, site = Ledger("audit"), replace(site, randomness=randomness)
    tried = replace(experiment, client_half=half, poisoning=None)
    federation = Federation(tried, site, ledger, LocalBackend())
    sent: defaultdict[int, Doubles] = defaultdict(lambda: np.zeros(size))

    def hear(asked: Message, reply: Message) -> None:
        if wire.has_vector(reply) and federation.grid.round != OPENING_ROUND:
            clients = wire.hosted_in(reply) or [flower.sender_of(reply)]
            for client, update in zip(
                clients, wire.vector_of(reply).reshape(-1, size), strict=True
            ):
                if client in canaries:
                    sent[client] += update

    sees_each = plan.terms.holds_against_server and not plan.hides_updates
    federation.grid.listener = hear if sees_each else None
    watcher.stage_began("Training with canary clients", experiment.top.rounds)
    while federation.goes_on():
        federation.play_round()
        watcher.round_ended({"round": federation.round})
    change = federation.weights.astype(np.float64) - site.network.first_weights()
    scores = []
    for client in sorted(canaries):
        seen = sent[client] if sees_each else change
        cosine = _direction(randomness, client, size) @ seen / (np.linalg.norm(seen) or 1)
        scores.append(math.sqrt(size) * cosine)
    return np.array(scores), ledger.spending


def _direction(randomness: Randomness, client: int, size: int) -> Floats:
    """It is made again from its seed whenever it is needed, so that none is kept in memory."""
    direction = randomness.public("canary", client=client).normal(size)
    return direction / np.linalg.norm(direction)


def _with_canaries(half: type[ClientHalf], canaries: set[int], norm: float) -> type[ClientHalf]:
    def updates(self: ClientHalf, turn: Turn) -> Floats:
        rows = np.array(half.updates(self, turn), dtype=np.float32)
        for row, client in zip(rows, turn.clients, strict=True):
            if client in canaries and turn.round != OPENING_ROUND:
                row[:] = norm * _direction(self.site.randomness, client, row.size)
        return rows

    return type(half.__name__, (half,), {"updates": updates})
