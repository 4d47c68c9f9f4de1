"""One federation: a strategy, its clients and the Grids between them, played round by round."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, MetricRecord
from flwr.serverapp import Grid

from fedpriv.arrays import Doubles, Floats, State
from fedpriv.engine import wire
from fedpriv.engine.assembly import Parties, assemble
from fedpriv.engine.chunks import Backend
from fedpriv.engine.client_half import Site
from fedpriv.engine.state_forms import named_arrays, states_among
from fedpriv.engine.strategy import Facts, Strategy
from fedpriv.errors import RunError
from fedpriv.experiment.schema import Experiment
from fedpriv.privacy.events import OPENING_ROUND
from fedpriv.privacy.ledger import Ledger

_Play = Callable[[int, ArrayRecord, Grid], tuple[ArrayRecord | None, MetricRecord | None]]


@dataclass(frozen=True, kw_only=True)
class RoundResult:
    clip_norm: float | None
    # Before clipping. They are private: no message carries them, and no claim covers them.
    update_norms: Doubles
    diverged: bool
    strategy_metrics: dict[str, Any]
    warnings: list[str]
    # It was sent before a kill, and its result was not kept.
    is_lost: bool = False


class Federation:
    def __init__(
        self, experiment: Experiment, site: Site, ledger: Ledger, backend: Backend
    ) -> None:
        self.round = 0
        self.weights = site.network.first_weights()
        facts = Facts(
            plan=experiment.plan,
            shapes=site.network.shapes(),
            learning_rate=site.training.learning_rate,
            randomness=site.randomness.detached("strategy"),
        )
        self.strategy = experiment.strategy.plugin.started(facts)
        self._ledger = ledger
        self._is_secure = site.randomness.secure
        self._last_lost = 0
        self.app, self.clients, self.grid = self._parties(experiment, site, self.strategy, backend)

    def _parties(
        self, experiment: Experiment, site: Site, strategy: Strategy, backend: Backend
    ) -> Parties:
        """A deployment has real sites in place of the simulated ones."""
        return assemble(experiment, site, strategy, self._ledger, backend)

    @property
    def awaits_opening(self) -> bool:
        return self.grid.round < OPENING_ROUND

    def play_opening(self) -> None:
        self._play(OPENING_ROUND, self.strategy.play_opening)
        self.clients.update_norms.clear()

    def play_round(self) -> RoundResult:
        """Plays the next round. If it diverges or raises, the model stays as it was."""
        if self.awaits_opening:
            self.play_opening()
        clip_norm, is_lost = self.grid.clip_norm, self.round < self._last_lost
        if is_lost:
            self.round += 1
            diverged, metrics = False, None
        else:
            diverged, metrics = self._play(self.round + 1, self.strategy.play_round)
        norms = np.array(self.clients.update_norms)
        self.clients.update_norms.clear()
        return RoundResult(
            clip_norm=clip_norm,
            update_norms=norms,
            diverged=diverged,
            strategy_metrics=dict(metrics or {}),
            warnings=self.strategy.take_raised_warnings(),
            is_lost=is_lost,
        )

    def give_up_rounds(self, last: int) -> None:
        """Sends no round up to `last` again. Each will pass with the model as it is."""
        self._last_lost, self.grid.round = last, max(self.grid.round, last)

    def snapshot(self) -> State:
        """Returns all the state of server and clients, in memory. Call it between rounds."""
        return self.server_state() | named_arrays(self.clients.states)

    def server_state(self) -> State:
        state: State = {"round": np.array(self.round), "weights": self.weights}
        if self.round == 0 and self._ledger.last_round >= OPENING_ROUND:
            state["opened"] = np.array(not self.awaits_opening)
        if self.grid.clip_norm is not None:
            state["clip_norm"] = np.array(self.grid.clip_norm)
        state |= {f"strategy/{key}": value for key, value in self.strategy.state.items()}
        return state

    def restore(self, state: State) -> None:
        """Takes up a snapshot, in a federation that has not played yet."""
        self.round = int(state["round"])
        if self.round or state.get("opened"):
            self.grid.round = self.round
        self.weights = state["weights"]
        self.grid.clip_norm = float(state["clip_norm"]) if "clip_norm" in state else None
        for path, value in state.items():
            owner, _, key = path.partition("/")
            if owner == "strategy":
                self.strategy.state[key] = value
        self.clients.states.update(states_among(state))

    def _play(self, round: int, play: _Play) -> tuple[bool, MetricRecord | None]:
        """Returns whether the round diverged, and the strategy's numbers."""
        self.grid.open_round(round)
        if self._is_secure:
            self._ledger.open(round)
        with np.errstate(over="ignore", invalid="ignore"):
            arrays, metrics = play(round, wire.pack(self.weights), self.grid)
        if self.clients.failures:
            raise RunError(f"Round {round} failed. {self.clients.failures[0]}")
        weights = self.weights if arrays is None else self._checked(wire.unpack(arrays))
        diverged = not np.isfinite(weights).all()
        if not diverged:
            self._ledger.release(round, hashlib.sha256(weights.data).hexdigest())
            self.round, self.weights = round, weights
        return diverged, metrics

    def _checked(self, weights: Floats) -> Floats:
        if weights.shape != self.weights.shape:
            raise RunError(
                f"The strategy returned a model of shape {weights.shape}, not {self.weights.shape}."
            )
        with np.errstate(over="ignore"):
            return weights.astype(np.float32)
