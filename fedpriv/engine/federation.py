"""One federation: a strategy, its clients and the Grids between them, played round by round."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, MetricRecord
from flwr.serverapp import Grid

from fedpriv.arrays import Doubles, State
from fedpriv.engine.assembly import Parties, assemble
from fedpriv.engine.client_half import Site
from fedpriv.engine.guarded_round import Play, Played, play_guarded
from fedpriv.engine.state import named_arrays, states_among
from fedpriv.engine.strategy import Facts, Strategy
from fedpriv.errors import RunError
from fedpriv.experiment.schema import Experiment
from fedpriv.guard.guard import Memory
from fedpriv.ledger.entries import Ledger
from fedpriv.privacy.events import OPENING_ROUND
from fedpriv.simulation.chunks import Backend


@dataclass(frozen=True, kw_only=True)
class RoundResult:
    clip_norm: float | None
    # Before clipping. They are private: no message carries them, and no claim covers them.
    update_norms: Doubles
    diverged: bool
    # A rule kept the round's model back, or the round from being sent.
    is_withheld: bool
    strategy_metrics: dict[str, Any]
    warnings: list[str]
    # It was sent before a kill, and its result was not kept.
    is_lost: bool = False


class Federation:
    def __init__(
        self, experiment: Experiment, site: Site, ledger: Ledger, backend: Backend
    ) -> None:
        self.round = 0
        self.weights = site.task.first_weights()
        known = Facts(
            plan=experiment.plan,
            shapes=site.task.shapes(),
            learning_rate=site.training.learning_rate,
            randomness=site.randomness.detached("strategy"),
        )
        self.strategy = experiment.strategy.plugin.started(known)
        self._ledger = ledger
        self._is_secure = site.randomness.secure
        self.app, self.clients, self.grid = self._parties(experiment, site, self.strategy, backend)
        self.guard = self.grid.guard

    def _parties(
        self, experiment: Experiment, site: Site, strategy: Strategy, backend: Backend
    ) -> Parties:
        """A deployment has real sites in place of the simulated ones."""
        return assemble(experiment, site, strategy, self._ledger, backend)

    @property
    def awaits_opening(self) -> bool:
        return self.grid.round < OPENING_ROUND

    def goes_on(self) -> bool:
        """Tells whether there is a round left that the guard allows."""
        return self.round < self.grid.last_lost or self.guard.allows(self.round + 1)

    def play_opening(self) -> None:
        self._play(OPENING_ROUND, self.strategy.play_opening)
        self.clients.update_norms.clear()

    def play_round(self) -> RoundResult:
        """Plays the next round. If a rule withholds it, or it raises, the model stays as it was."""
        if self.awaits_opening:
            self.play_opening()
        clip_norm, is_lost = self.grid.clip_norm, self.round < self.grid.last_lost
        if is_lost:
            self.round += 1
            played = Played(self.weights)
        else:
            played = self._play(self.round + 1, self.strategy.play_round)
        norms = np.array(self.clients.update_norms)
        self.clients.update_norms.clear()
        return RoundResult(
            clip_norm=clip_norm,
            update_norms=norms,
            diverged=self.guard.status == "diverged",
            is_withheld=played.weights is None,
            strategy_metrics=played.metrics,
            warnings=self.strategy.take_raised_warnings(),
            is_lost=is_lost,
        )

    def give_up_rounds(self, last: int) -> None:
        """Sends no round up to `last` again. Each will pass with the model as it is."""
        last = max(last, self.guard.catch_up(after=self.grid.round))
        self._pass_over(last)

    def snapshot(self) -> State:
        """Returns all the state of server and clients, in memory. Call it between rounds."""
        return self.server_state() | named_arrays(self.clients.states)

    def server_state(self) -> State:
        state: State = {"round": np.array(self.round), "weights": self.weights}
        if self.round == 0 and self._ledger.last_round >= OPENING_ROUND:
            state["opened"] = np.array(not self.awaits_opening)
        if self.grid.last_lost:
            state["last_lost"] = np.array(self.grid.last_lost)
        if self.grid.clip_norm is not None:
            state["clip_norm"] = np.array(self.grid.clip_norm)
        state |= {f"strategy/{key}": value for key, value in self.strategy.state.items()}
        return state | {f"guard/{k}": value for k, value in self.guard.memory.as_state().items()}

    def restore(self, state: State) -> None:
        """Takes up a snapshot, in a federation that has not played yet."""
        self.round = int(state["round"])
        if self.round or state.get("opened"):
            self.grid.round = self.round
        if "last_lost" in state:
            self._pass_over(int(state["last_lost"]))
        self.weights = state["weights"]
        self.grid.clip_norm = float(state["clip_norm"]) if "clip_norm" in state else None
        self.strategy.state.update(_part_of(state, "strategy/"))
        self.guard.restore(Memory.of(_part_of(state, "guard/")))
        self.clients.states.update(states_among(state))

    def _pass_over(self, last: int) -> None:
        self.grid.last_lost, self.grid.round = max(last, 0), max(self.grid.round, last)

    def _play(self, round: int, play: Play) -> Played:
        def sent(
            round: int, arrays: ArrayRecord, grid: Grid
        ) -> tuple[ArrayRecord | None, MetricRecord | None]:
            if self._is_secure:
                self._ledger.open(round)
            result = play(round, arrays, grid)
            if self.clients.failures:
                raise RunError(f"Round {round} failed. {self.clients.failures[0]}")
            return result

        played = play_guarded(round, sent, self.weights, self.strategy, self.grid)
        self.round = round
        if played.weights is not None:
            self.weights = played.weights
        return played


def _part_of(state: State, prefix: str) -> State:
    return {key.removeprefix(prefix): v for key, v in state.items() if key.startswith(prefix)}
