"""The round loop, with the scores, prices and checkpoints that go with it."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from fedpriv.arrays import Floats
from fedpriv.engine import wire
from fedpriv.engine.client_half import Site
from fedpriv.engine.federation import Federation
from fedpriv.experiment.schema import Experiment
from fedpriv.lab.laboratory import watches_of
from fedpriv.lab.recorder import Recorder
from fedpriv.privacy.claims import state_claims
from fedpriv.privacy.ledger import Ledger, ReplayDiffersError
from fedpriv.report.guarding import guard_warnings
from fedpriv.runs.diagnostics import round_diagnostics
from fedpriv.runs.estimates import estimator_for
from fedpriv.runs.folder import RunFolder
from fedpriv.runs.scorers import Utility
from fedpriv.runs.standing import Standing
from fedpriv.watcher import Warnings, Watcher

# Pricing and checkpoints cost as much as a small round, so neither happens in every round.
_PRICES_PER_RUN = 10
_SECONDS_BETWEEN_CHECKPOINTS = 30.0


class Training:
    """Keeps what the rounds have yielded so far, also if one of them raises."""

    def __init__(
        self,
        experiment: Experiment,
        site: Site,
        federation: Federation,
        ledger: Ledger,
        warnings: Warnings,
        score: Callable[[Floats], Utility],
    ) -> None:
        self.recorder = Recorder(experiment, site, federation, watches_of(experiment.attacks))
        self._experiment = experiment
        self._score = score
        self._estimate = estimator_for(experiment, site)
        self._scored: tuple[Floats, Utility] | None = None
        self._ledger = ledger
        self._warnings = warnings
        self.federation = federation
        self.standing = Standing()
        self.metrics: list[dict[str, Any]] = []
        # The warnings that the rounds have given.
        self.raised: list[str] = []
        self.seconds = 0.0

    @property
    def status(self) -> str:
        """How the rounds ended, once they have."""
        return self.federation.guard.status

    @property
    def is_aborted(self) -> bool:
        return self.federation.guard.is_aborted

    def replay(self, watcher: Watcher) -> None:
        """Plays again the rounds that the ledger holds past the checkpoint, and writes nothing.

        Raises ReplayDiffersError at the first entry that does not come out the same.
        """
        started = time.perf_counter()
        if self._ledger.is_ahead:
            watcher.stage_began("Playing again", self._experiment.top.rounds)
        while self._ledger.is_ahead and self.federation.goes_on():
            self.metrics.append(self._play_round())
            watcher.round_ended(self.metrics[-1])
        if self._ledger.is_ahead:
            raise ReplayDiffersError
        self.seconds += time.perf_counter() - started

    def play(self, folder: RunFolder | None, watcher: Watcher, save: Callable[[], None]) -> None:
        """Plays the rounds that are left. `save` writes a checkpoint."""
        rounds = self._experiment.top.rounds
        watcher.stage_began("Training", rounds)
        # A secure round cannot be played again, so its budget is lost unless it is saved at once.
        is_secure = self._experiment.privacy.is_secure
        if is_secure and self.federation.awaits_opening:
            save()
            self.federation.play_opening()
        started, next_save = time.perf_counter() - self.seconds, -math.inf
        while self.federation.goes_on():
            if (now := time.perf_counter()) > next_save or is_secure:
                save()
                # Saving much client state is slow, and must stay a small share of the time.
                took = time.perf_counter() - now
                next_save = now + took + _SECONDS_BETWEEN_CHECKPOINTS * max(1, took)
            self.metrics.append(self._play_round())
            if folder:
                folder.append_metrics(self.metrics[-1])
            self.seconds = time.perf_counter() - started
            watcher.round_ended(self.metrics[-1])
        if skipped := self.federation.grid.rounds_skipped:
            self._warnings.tell(
                f"{skipped} of the rounds drew fewer clients than privacy.min_cohort = "
                f"{self._experiment.privacy.min_cohort}, and were skipped."
            )
        if lost := self.federation.grid.sums_lost:
            rules = self._experiment.plan.secure_sum
            limit = "privacy.dropout_share" if rules else "strategy.min_cohort"
            self._warnings.tell(
                f"{lost} of the sums were never unmasked, because fewer clients were left than "
                f"{limit} allows. They were charged, and taught the model nothing."
            )
        charged, planned = self._ledger.spending.releases, self._experiment.plan.noise_multiplier
        if lost and planned and not all(release.noise_multiplier for release in charged):
            self._warnings.tell(
                "One client more or fewer can decide whether a secure sum is lost, which this "
                "run's analysis does not cover, so it has no guarantee. Where sites can fail, "
                'sample all of them and set privacy.adjacency to "zero-out".'
            )
        self._warnings.tell(*guard_warnings(self.federation.guard.describe()))
        if not self.is_aborted:
            save()

    def warn(self, *sentences: str) -> None:
        self.raised = list(dict.fromkeys([*self.raised, *sentences]))
        self._warnings.tell(*sentences)

    def utility(self) -> Utility:
        """Scores the present model, unless that has been done."""
        weights = self.federation.weights
        if self._scored is None or self._scored[0] is not weights:
            self._scored = weights, self._score(weights)
        return self._scored[1]

    def _play_round(self) -> dict[str, Any]:
        experiment, round = self._experiment, self.federation.round + 1
        result = self.recorder.play_round()
        is_last = not self.federation.goes_on()
        every = experiment.evaluation.every
        line: dict[str, Any] = {"round": round}
        if result.is_lost:
            line["lost"] = True
        if result.is_withheld:
            line["withheld"] = True
        if not result.diverged and (is_last or (every and round % every == 0)):
            estimate = None if is_last else self._estimate
            line |= estimate(self.federation.weights) if estimate else self.utility()
        if is_last or round % math.ceil(experiment.top.rounds / _PRICES_PER_RUN) == 0:
            claims = state_claims(experiment.plan.terms, self._ledger.spending, rough=not is_last)
            line["epsilon"] = claims[0].epsilon
        if result.clip_norm is not None:
            line["clip_norm"] = result.clip_norm
        numbers = dict(result.strategy_metrics)
        self.standing.add(numbers.pop(wire.JUDGED, []), numbers.pop(wire.WEIGHTS, []))
        if kept := {name: value for name, value in numbers.items() if np.isfinite(value).all()}:
            line["strategy"] = kept
        self.warn(*result.warnings)
        diagnostics = round_diagnostics(result, clips_updates=experiment.privacy.unit == "client")
        return line | {"not_private": diagnostics}
