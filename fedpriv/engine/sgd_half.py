"""A client half that is built around fedpriv's own batched local training."""

from typing import Any

import numpy as np

from fedpriv.arrays import Floats, Indices, State
from fedpriv.engine.client_half import ClientHalf, Site, Turn
from fedpriv.settings import plugins


class SgdHalf(ClientHalf):
    """Write `updates`, and call `train` in it.

    It cannot run DP-SGD: nothing bounds one record's part in what a subclass adds to the steps.
    """

    tasks = ("classification", "regression")

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._sgd: Any = plugins.find("client", "local-sgd", key="client")(site)
        self.chunk_size, self.kernel_note = self._sgd.chunk_size, self._sgd.kernel_note
        self.device = self._sgd.device

    def train(self, turn: Turn, corrections: Floats | None = None) -> Floats:
        """Returns [k, d]: each client's change in the weights, trained as `[training]` says.

        `corrections`, [k, d], is added to the gradient in every step.
        """
        if corrections is not None:
            shape = (len(turn.clients), self.site.network.size)
            corrections = np.broadcast_to(corrections, shape).astype(np.float32)
        return self._sgd.train(turn, corrections)

    def steps(self, turn: Turn) -> Floats:
        """Returns [k, 1]: how many steps each client takes. One without rows takes none."""
        counts = [[self._sgd.steps(client, turn.round)] for client in turn.clients]
        return np.array(counts, dtype=np.float32)

    def stacked(self, states: list[State], name: str) -> Floats:
        """Returns [k, d]: the vector of that name in each of `states`, or zeros if it has none."""
        zeros = np.zeros(self.site.network.size, dtype=np.float32)
        return np.stack([state.get(name, zeros) for state in states])

    def work(self, client: int, round: int) -> tuple[Indices, float]:
        return self._sgd.work(client, round)
