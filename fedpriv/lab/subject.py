"""A run under attack, or a copy of it. What was not kept of it is played when first needed."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from fedpriv.arrays import Floats
from fedpriv.attacks.views import OBSERVERS, Unit, Watch
from fedpriv.engine.chunks import Backend
from fedpriv.engine.client_half import Site
from fedpriv.engine.federation import Federation
from fedpriv.experiment.schema import Experiment
from fedpriv.lab.recorder import Recorder, Transcript
from fedpriv.privacy.ceilings import Ceiling
from fedpriv.privacy.claims import Claim, Spending, privacy_curve, state_claims
from fedpriv.privacy.ledger import Ledger
from fedpriv.watcher import Watcher


@dataclass
class Kept:
    """The views that exist already."""

    transcripts: dict[Watch, Transcript] = field(default_factory=dict)
    # The weights of the references, for each kind of candidate.
    references: dict[Unit, list[Floats]] = field(default_factory=dict)


@dataclass(kw_only=True)
class Subject:
    """Each federation that it plays has a ledger of its own, and shares no state with the run.

    All of them follow the seed, also where the run's own noise was secure.
    """

    experiment: Experiment
    site: Site
    backend: Backend
    watcher: Watcher
    label: str = "the run"
    run_id: str = "copy"
    spending: Spending | None = None
    weights: Floats | None = None
    kept: Kept = field(default_factory=Kept)
    # The watches of a secure run that a seeded copy had to serve. They are never stored as its own.
    copied: dict[Watch, Transcript] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self._is_secure = self.site.randomness.secure
        self.site = replace(self.site, randomness=replace(self.site.randomness, secure=False))

    def under(self, experiment: Experiment, label: str) -> "Subject":
        """Returns a copy with other defences. It has the same seed, and so the same rows."""
        if experiment is self.experiment:
            return self
        return Subject(
            experiment=experiment,
            site=self.site,
            backend=self.backend,
            watcher=self.watcher,
            label=label,
        )

    def final_weights(self) -> Floats:
        if self.weights is None:
            self.weights = self.train(self.site, f"Model of {self.label}")
        return self.weights

    def train(self, site: Site, stage: str) -> Floats:
        federation, rounds = self._federation(site), self.experiment.top.rounds
        self.watcher.stage_began(stage, rounds)
        while federation.goes_on():
            federation.play_round()
            self.watcher.round_ended({"round": federation.round})
        return federation.weights

    def transcript(self, watch: Watch) -> Transcript:
        if watch in self.kept.transcripts:
            return self.kept.transcripts[watch]
        played = self.copied if self._is_secure else self.kept.transcripts
        if watch not in played:
            played |= self.record(self.site, [watch]).transcripts
        return played[watch]

    def record(
        self,
        site: Site,
        watches: list[Watch],
        after_round: Callable[[Federation], None] = lambda federation: None,
    ) -> Recorder:
        """Plays from the start, until the watches have what they ask for."""
        federation = self._federation(site)
        recorder = Recorder(self.experiment, site, federation, watches)
        while not recorder.is_done and federation.goes_on():
            if recorder.play_round().diverged:
                break
            after_round(federation)
        return recorder

    def ceiling(self, view: str, secret: Unit) -> tuple[Ceiling | None, dict[str, Any] | None]:
        """Returns the ceiling for whoever holds the view, and the claim that it comes from."""
        for claim in self._claims:
            # A record is one person's, and a client may hold many persons.
            covers = claim.epsilon is not None and (claim.unit == "client" or secret == "record")
            if claim.observer == OBSERVERS[view] and covers and self._ceiling:
                return self._ceiling, vars(claim)
        return None, None

    @cached_property
    def _claims(self) -> list[Claim]:
        """The two answers to an attack's question differ by a swap of data, hence `replace`."""
        plan = self.experiment.plan
        terms = replace(plan.terms, adjacency=plan.terms.adjacency and "replace")
        return state_claims(terms, self.spending or plan.forecast()) if terms.adjacency else []

    @cached_property
    def _ceiling(self) -> Ceiling | None:
        plan = self.experiment.plan
        terms = replace(plan.terms, adjacency="replace")
        curve = privacy_curve(terms, self.spending or plan.forecast())
        return Ceiling.of(curve) if curve else None

    def _federation(self, site: Site) -> Federation:
        return Federation(self.experiment, site, Ledger(self.run_id), self.backend)
