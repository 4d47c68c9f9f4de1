"""A federation that is played in this process, with a watch on its client half."""

from dataclasses import replace
from typing import Any

import numpy as np
from safetensors import numpy as safetensors_numpy

from fedpriv.arrays import Floats, State
from fedpriv.contract.candidate import BreachError
from fedpriv.engine.chunks import LocalBackend
from fedpriv.engine.client_half import Site, Turn
from fedpriv.engine.federation import Federation
from fedpriv.errors import RunError
from fedpriv.experiment.schema import Experiment
from fedpriv.guard.admission import NO_PROGRESS
from fedpriv.privacy.ledger import Ledger
from fedpriv.report.guarding import ending_sentence
from fedpriv.runs.preparation import prepare_site


class Trial:
    """With `singly` the half gets one client at a time, as it does at a real site."""

    def __init__(
        self, experiment: Experiment, *, site: Site | None = None, singly: bool = False
    ) -> None:
        self.half = experiment.client_half
        # By round, phase and client, before any clip or noise.
        self.updates: dict[tuple[int, str, int], Floats] = {}
        self.models: dict[int, Floats] = {}
        self._rounds = experiment.top.rounds
        self._raised: list[Exception] = []
        watched = replace(experiment, client_half=self._watched_half(singly))
        site = site or prepare_site(experiment)
        self.federation = Federation(watched, site, Ledger("contract"), LocalBackend())

    def play(self, until: int | None = None, *, when: str = "") -> "Trial":
        """Raises what the half raised, which the engine would keep from the server."""
        while (round := self.federation.round + 1) <= (until or self._rounds):
            try:
                result = self.federation.play_round()
            except RunError as error:
                raise (self._raised[0] if self._raised else error) from None
            if result.diverged:
                raise BreachError(f"The model is not finite after round {round}{when}.")
            # Clients that stay away are no fault of the plugin's, as a drifted setting is.
            if (ending := self.federation.guard.memory.ending) and ending.rule != NO_PROGRESS:
                raise BreachError(ending_sentence(vars(ending)))
            self.models[round] = self.federation.weights
        return self

    def _watched_half(self, singly: bool) -> Any:
        trial, half = self, self.half

        class Watched(half):  # type: ignore[valid-type,misc]
            def __init__(self, site: Site) -> None:
                super().__init__(site)
                if singly:
                    self.chunk_size = 1

            def updates(self, turn: Turn) -> Floats:
                try:
                    return trial._noted(turn, super().updates(turn))
                except Exception as error:
                    trial._raised.append(error)
                    raise

        return Watched

    def _noted(self, turn: Turn, updates: Floats) -> Floats:
        expected = (len(turn.clients), turn.update_size)
        if np.shape(updates) != expected:
            message = f"updates returned the shape {np.shape(updates)}, and must return {expected}."
            raise BreachError(message, "updates", owner=self.half)
        if any(turn.states) and not self.half.keeps_state:
            message = "updates writes to turn.states, which is then lost. Set keeps_state = True."
            raise BreachError(message, "updates", owner=self.half)
        for client, update, state in zip(turn.clients, updates, turn.states, strict=True):
            reloaded(state, "updates", owner=self.half)
            self.updates[turn.round, turn.phase, client] = np.array(update)
        return updates


def reloaded(state: State, *members: str, owner: type | None = None) -> State:
    """Returns the state as a checkpoint would give it back."""
    for name, value in state.items():
        if not isinstance(name, str) or np.asarray(value).dtype.kind not in "biuf":
            message = f"A state may hold only arrays of numbers under text keys, unlike {name!r}."
            raise BreachError(message, *members, owner=owner)
    arrays = {name: np.asarray(value, order="C") for name, value in state.items()}
    return safetensors_numpy.load(safetensors_numpy.save(arrays))
