"""Passes canaries through a plan's own clipping, noise, encoding and Grids, in a small federation.

Each client has a block of coordinates to itself, so one round is a trial for every client.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import cast

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from pydantic import PrivateAttr

from fedpriv.arrays import Doubles, Flags
from fedpriv.auditing.canaries import CANARY_NORM, CanaryHalf, canary_site
from fedpriv.auditing.observers import Observer
from fedpriv.engine.chunks import LocalBackend
from fedpriv.engine.federation import Federation
from fedpriv.engine.strategy import Strategy
from fedpriv.experiment.checking import Named
from fedpriv.experiment.schema import Experiment
from fedpriv.privacy.events import Release
from fedpriv.privacy.ledger import Ledger
from fedpriv.privacy.plan import PrivacyPlan
from fedpriv.privacy.protocol import Records
from fedpriv.privacy.samplers import Everyone
from fedpriv.privacy.settings import MOST_ROUNDS
from fedpriv.randomness import Randomness

_USUAL_COHORT = 64


class _Asking(Strategy):
    """Asks for updates, and leaves the model as it is."""

    each: bool
    _replies: list[Message] = PrivateAttr()

    @property
    def replies(self) -> list[Message]:
        return self._replies

    def reads_each_update(self) -> bool:
        return self.each

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self.instructions(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        self._replies = list(replies)
        return None, None


class Bench:
    """One exchange of `plan`, with the canary sure to take part. `width` is a canary's block."""

    def __init__(self, experiment: Experiment, plan: PrivacyPlan, width: int) -> None:
        self.plan = plan = _for_trials(plan)
        self.clients = _cohort(plan)
        self._shape = _shape(plan, width)
        self._randomness = Randomness(experiment.top.seed).detached(f"audit {width}")
        self._site = canary_site(plan, self.clients, len(self._shape), self._randomness)
        records = plan.protocol.records
        self._experiment = replace(
            experiment,
            plan=plan,
            privacy=experiment.privacy.model_copy(update={"masks": "pairwise"}),
            sampling=Named("all", Everyone()),
            strategy=Named("audit", _Asking(each=plan.protocol.reads_each_update)),
            # A record's clip is inside the half, so there the run's own half takes the step.
            client_half=experiment.client_half if records else CanaryHalf,
            poisoning=None,
            guard=None,
        )

    @property
    def release(self) -> Release:
        """What the ledger charges for this exchange, less any credit for sampling."""
        return replace(self.plan.releases[0], sampling="all", rate=1.0)

    def trials(self, count: int) -> tuple[Doubles, Flags]:
        """Returns at least `count` scores for each reading, and the coins that put canaries in.

        A score is about 1 for a canary that is in and 0 for one that is out. Under `replace`, out
        is the opposite canary; otherwise it is zero.
        """
        plan, inputs = self.plan, self._site.data.inputs
        federation = Federation(self._experiment, self._site, Ledger("audit"), LocalBackend())
        observer = Observer(self._experiment, self._site, federation)
        out = -1.0 if plan.terms.adjacency == "replace" else 0.0
        canary = CANARY_NORM * (plan.clip_norm or 0) * self._shape
        own, scores, coins = np.arange(self.clients), [], []
        for round in range(1, math.ceil(count / observer.honest) + 1):
            is_in = self._randomness.public("coins", round=round).uniform(self.clients) <= 0.5
            blocks = inputs.reshape(self.clients, self.clients, -1)
            blocks[own, own] = np.where(is_in, 1.0, out)[:, None] * canary
            # Adaptive clipping would move it.
            federation.grid.clip_norm = plan.clip_norm
            federation.play_round()
            seen = np.array(observer.blocks(cast(_Asking, federation.strategy).replies))
            scores.append((seen @ self._shape / (self._shape @ self._shape) - out) / (1 - out))
            coins.append(is_in[: observer.honest])
        return np.concatenate(scores, axis=1), np.concatenate(coins)


def _for_trials(plan: PrivacyPlan) -> PrivacyPlan:
    """Keeps every multiplier, bound and word size. It lifts the limits on rounds alone."""
    # The first round of correlated server noise is one independent draw.
    protocol = replace(
        plan.protocol, rounds=MOST_ROUNDS, exchanges_per_round=1, opening=None, correlation=None
    )
    if protocol.records:
        schedule = protocol.records.schedule
        on_sum = schedule.common_rows and 1.0
        one_row = replace(schedule, batch_size=1, epochs=None, steps=1, common_rows=on_sum)
        records = Records(schedule=one_row, sizes=(1,), total=1, step_size=1.0)
        protocol = replace(protocol, records=records)
    if protocol.rows:
        protocol = replace(protocol, rows=replace(protocol.rows, slots=1))
    cap = plan.terms.max_participations and MOST_ROUNDS
    return replace(
        plan,
        protocol=protocol,
        terms=replace(plan.terms, max_participations=cap, clients_per_person=1),
        # The masks of a secure sum cancel exactly, and the colluders' words must be told apart.
        secure_sum=plan.secure_sum and replace(plan.secure_sum, skips_masks=True),
        opening=None,
    )


def _cohort(plan: PrivacyPlan) -> int:
    least = max(
        plan.terms.min_cohort or 1, plan.protocol.rows.min_cohort if plan.protocol.rows else 1
    )
    if plan.protocol.law == "gumbel" or plan.terms.mode == "correlated":
        # A selection has one winner, and masks hide least in the smallest cohort.
        return least
    return max(
        least, min(_USUAL_COHORT, round(plan.protocol.cohort_size)) if plan.words else _USUAL_COHORT
    )


def _shape(plan: PrivacyPlan, width: int) -> Doubles:
    """Returns a canary of length 1, in the norm of the declared law and not of the plugin."""
    if plan.protocol.law == "gumbel":
        return np.array([1.0, -1.0])
    return np.full(width, 1 / (width if plan.protocol.law == "laplace" else math.sqrt(width)))
