"""What the client halves with a personal head share, and the half that trains alone."""

from abc import abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv.arrays import Floats, Indices
from fedpriv.engine.client_half import ClientHalf, Turn


class PersonalHalf(ClientHalf):
    """Works on groups of clients with equally many rows. One with no rows sends zeros."""

    shares = "body"
    shares_nodes = True
    takes_one_step = True
    ignores = ("learning_rate", "weight_decay", "batch_size", "class_weights", "loss")
    kernel_note = "closed-form heads, for many clients at once"

    def updates(self, turn: Turn) -> Floats:
        updates = np.zeros((len(turn.clients), turn.update_size), dtype=np.float32)
        for places, rows in self.site.partition.groups(turn.clients):
            updates[places] = self.group_updates(turn, places, rows)
        return updates

    @abstractmethod
    def group_updates(self, turn: Turn, places: Indices, rows: Indices) -> NDArray[Any]:
        """Returns the updates of the turn's clients at `places`, whose rows are [k, m]."""

    def batches(self, turn: Turn, rows: Indices) -> tuple[Indices, Indices]:
        """Returns the rows for the head, and those for the body."""
        count = rows.shape[1]
        if turn.configs[0].get("batches") == "same" or count == 1:
            return rows, rows
        # Rows are in no special order, so one shuffle serves all clients of a size.
        shuffled = rows[
            :, self.site.randomness.public("split", round=turn.round).permutation(count)
        ]
        return shuffled[:, : (count + 1) // 2], shuffled[:, (count + 1) // 2 :]


class SplitHalf(PersonalHalf):
    """Trains the body on the first half of its rows, and fits its last head on the second."""

    @classmethod
    def final_rows(cls, rows: Indices) -> Indices:
        return rows[:, rows.shape[1] // 2 :]

    @classmethod
    def shared_rows(cls, rows: Indices) -> Indices:
        return rows[:, : max(rows.shape[1] // 2, 1)]


class Alone(ClientHalf):
    """Sends nothing, and fits a head on its bare inputs."""

    tasks = ("classification", "regression", "ratings")
    shares = "nothing"
    ignores = PersonalHalf.ignores
    kernel_note = "closed-form heads"

    def updates(self, turn: Turn) -> Floats:
        raise ValueError("A client that trains alone has no update to send.")
