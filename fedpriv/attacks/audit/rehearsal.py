"""Plays an experiment's first rounds, and takes each contribution out just before its noise.

The server then gets noise alone. So whatever was released earlier is equal on two inputs, and
whatever still differs in the models has got there past the mechanism.
"""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from pydantic import PrivateAttr

from fedpriv.arrays import Doubles, Floats, Indices
from fedpriv.assembly import server_for
from fedpriv.engine.client_half import Site
from fedpriv.engine.server import AfterRound, Server
from fedpriv.experiment.schema import Experiment
from fedpriv.experiment.sections import Named
from fedpriv.ledger.entries import Ledger
from fedpriv.privacy.dp_sgd import DpSgdSampler
from fedpriv.privacy.plan import PrivacyPlan
from fedpriv.privacy.policy import ClientPolicy
from fedpriv.privacy.samplers import Sampler
from fedpriv.randomness import Stream

# The second round shows what a client's state carries over.
_ROUNDS = 2
_STEPS_NOTED = 3
_SKETCH = 32
# An adaptive clip norm can end up anywhere. At this share of the first, no update fits.
_TIGHT_CLIP = 1e-9

# A round, a phase, and a step of DP-SGD or else 0.
Moment = tuple[int, str, int]


@dataclass
class Rehearsal:
    """Contributions are in clip norms. Of a client that is not `watched`, a sketch is kept."""

    # By client: the places on its roll, or the persons, that are in each of its batches.
    watched: dict[int, Collection[int]]
    sums: dict[Moment, Doubles] = field(default_factory=dict)
    sketches: dict[int, dict[Moment, Doubles]] = field(default_factory=dict)
    counts: list[float] = field(default_factory=list)
    models: list[Floats] = field(default_factory=list)
    charges: list[Any] = field(default_factory=list)

    def take(self, values: Floats, client: int, moment: Moment, clip_norm: float) -> None:
        """Notes a contribution, and leaves zeros in its place."""
        if moment[2] < _STEPS_NOTED:
            scaled = values.astype(np.float64) / clip_norm
            if client in self.watched:
                self.sums[moment] = self.sums.get(moment, 0) + scaled
            else:
                self.sketches.setdefault(client, {})[moment] = _sketch(scaled)
        values[:] = 0


def rehearse(
    experiment: Experiment, site: Site, cohort: list[int], watched: dict[int, Collection[int]]
) -> Rehearsal:
    """Every round has that cohort. The noise follows the seed, and is the same on both inputs."""
    found, ledger = Rehearsal(watched), Ledger("neighbours")
    site = replace(site, randomness=replace(site.randomness, secure=False))
    server = server_for(_staged(experiment, cohort), site, ledger)
    for uplink in server.transport.app.uplinks.values():
        uplink.policy = _TappedPolicy(**vars(uplink.policy), rehearsal=found)

    def note(server: Server) -> None:
        found.counts.append(server.cohort.revealed_count)
        found.models.append(server.weights - site.task.first_weights())
        if experiment.plan.adaptive and server.noise.clip_norm:
            server.noise.clip_norm *= _TIGHT_CLIP

    server.run(AfterRound(note), until=lambda: server.round >= _ROUNDS)
    found.charges = [ledger.spending.events, ledger.spending.uncapped]
    return found


class _GivenCohort(Sampler):
    _clients: list[int] = PrivateAttr()

    def inclusion_rate(self, population: int) -> float:
        return 1.0

    def draw(self, population: int, stream: Stream) -> list[int]:
        return self._clients


def _staged(experiment: Experiment, cohort: list[int]) -> Experiment:
    given, unmasked = _GivenCohort(), {"epsilon": None, "masks": "auto", "randomness": "seeded"}
    given._clients = cohort
    return replace(
        experiment,
        plan=experiment.plan.in_each_stage(_without_masks),
        privacy=experiment.privacy.model_copy(update=unmasked),
        sampling=Named("given", given),
        poisoning=None,
        guard=None,
    )


def _without_masks(plan: PrivacyPlan) -> PrivacyPlan:
    """Masks and shares depend on no data, and take long. The clip norm stays where it is put."""
    rows = plan.facts.rows
    if rows and rows.has_two_servers:
        rows = replace(rows, layout="ideal")
    return replace(
        plan,
        facts=replace(plan.facts, rows=rows, correlation=None, hides_roster=False),
        correlated_multiplier=0.0,
        adaptive=plan.adaptive and replace(plan.adaptive, learning_rate=0.0),
        secure_sum=plan.secure_sum and replace(plan.secure_sum, skips_masks=True),
    )


@dataclass(frozen=True, kw_only=True)
class _TappedPolicy(ClientPolicy):
    rehearsal: Rehearsal

    @property
    def only_clips_l2(self) -> bool:
        return False

    def dp_sgd(self, rows: Indices, *, client: int, **turn: Any) -> DpSgdSampler | None:
        sampler = super().dp_sgd(rows, client=client, **turn)
        return sampler and _TappedSampler(
            sampler, self.rehearsal, client, turn["round"], turn["phase"]
        )

    def protect(
        self, update: Floats, *, clip_norm: float | None, client: int, **turn: Any
    ) -> float:
        if self.records or clip_norm is None:
            return super().protect(update, clip_norm=clip_norm, client=client, **turn)
        norm = self.randomizer.clip(update, clip_norm)
        self.rehearsal.take(update, client, (turn["round"], turn["phase"], 0), clip_norm)
        super().protect(update, clip_norm=clip_norm, client=client, **turn)
        return norm


class _TappedSampler(DpSgdSampler):
    def __init__(
        self, sampler: DpSgdSampler, rehearsal: Rehearsal, client: int, round: int, phase: str
    ) -> None:
        vars(self).update(vars(sampler))
        self._rehearsal, self._client, self._turn = rehearsal, client, (round, phase)

    def add_noise(self, clipped_sum: Floats) -> None:
        moment = (*self._turn, self.noises_drawn)
        self._rehearsal.take(clipped_sum, self._client, moment, self.clip_norm)
        super().add_noise(clipped_sum)

    def _drawn(self) -> Indices:
        units = self._person_ids if self.by_person else np.arange(len(self._rows))
        watched = np.isin(units, list(self._rehearsal.watched.get(self._client, ())))
        return np.union1d(super()._drawn(), np.flatnonzero(watched))


def _sketch(vector: Doubles) -> Doubles:
    """Returns a count sketch: a short linear image whose length is about the vector's."""
    coins = np.frombuffer(Stream(bytes(32)).read(vector.size), dtype=np.uint8)
    signed = np.where(coins < 128, vector, -vector)
    return np.bincount(coins % _SKETCH, signed, _SKETCH).astype(np.float64)
