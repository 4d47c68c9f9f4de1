"""The client half for ratings: it fits the user's vector, and sends updates of the rated rows."""

from typing import ClassVar

import numpy as np
import torch

from fedpriv.arrays import Doubles, Floats, Indices
from fedpriv.engine.client_half import TRAINERS_KEYS, ClientHalf, Site, Turn
from fedpriv.models.architectures import fit_user
from fedpriv.models.network import flatten, load_weights, trained_parameters


class Recommending(ClientHalf):
    """Sends minus the gradient of half the summed squared error. The user's vector stays here."""

    tasks = ("ratings",)
    takes_one_step = True
    ignores: ClassVar[tuple[str, ...]] = ("learning_rate", "batch_size", "class_weights", "loss")
    ignores += TRAINERS_KEYS
    kernel_note = "closed-form user vectors"

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        module = site.network.module()
        self._tower, self._width = (
            module.get_submodule("tower"),
            module.get_parameter("table").shape[1],
        )
        self._dense = trained_parameters(self._tower)
        self._dense_size = sum(weights.numel() for weights in self._dense)
        # A client holds only its own rows, so the size of the table does not matter.
        self.chunk_size = 32

    def table_rows(self, client: int) -> Indices:
        return self.site.data.inputs[self.site.partition.rows_of(client)]

    def updates(self, turn: Turn) -> Floats:
        updates = np.zeros((len(turn.clients), turn.update_size), dtype=np.float32)
        dense = slice(turn.update_size - self._dense_size, None)
        for update, client, model, items in zip(
            updates, turn.clients, turn.models, turn.table_rows, strict=True
        ):
            if len(items):
                used = slice(len(items) * self._width)
                rows, ratings = model[used].reshape(len(items), -1), self._ratings(client, items)
                at_rows, update[dense] = self._descents(rows, model[dense], ratings)
                update[used] = (at_rows - self.site.training.weight_decay * rows).reshape(-1)
        return updates

    def _ratings(self, client: int, items: Indices) -> Doubles:
        """A user's rows are in ascending order of item."""
        own = self.site.partition.rows_of(client)
        return self.site.data.labels[own[np.searchsorted(self.site.data.inputs[own], items)]]

    def _descents(self, rows: Floats, dense: Floats, ratings: Doubles) -> tuple[Floats, Floats]:
        if not self._dense:
            return self._descent_at(rows, ratings), dense
        load_weights(self._tower, torch.tensor(dense))
        inputs = torch.tensor(rows, requires_grad=True)
        vectors = self._tower(inputs)
        slopes = torch.from_numpy(self._descent_at(vectors.detach().numpy(), ratings))
        at_rows, *at_dense = torch.autograd.grad(vectors, [inputs, *self._dense], slopes)
        # Every rating moves the dense weights, but only one moves a row, so these take the mean.
        return at_rows.numpy(), flatten(at_dense).numpy() / len(rows)

    def _descent_at(self, vectors: Floats, ratings: Doubles) -> Floats:
        weights, offset = fit_user(vectors.astype(np.float64), ratings, self.site.ridge)
        return np.outer(ratings - vectors @ weights - offset, weights).astype(np.float32)
