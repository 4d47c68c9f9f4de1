"""The client half of neural Private FedRep: a head of its own on the shared body."""

import numpy as np
import torch

from fedpriv.arrays import Doubles, Floats, Indices
from fedpriv.engine.client_half import Site, Turn
from fedpriv.errors import InputError
from fedpriv.models.heads import as_targets, ridge_heads
from fedpriv.models.network import load_weights

from .personal import PersonalHalf
from .pullback import client_gradients


class NeuralFedRep(PersonalHalf):
    """Refits its head, keeps it, and sends minus the body's gradient of the mean squared error."""

    keeps_state = True

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._body = site.network.module()

    @classmethod
    def check(cls, site: Site) -> None:
        if layers := site.network.batch_norm_layers():
            raise InputError(
                f"The model's layer {layers[0]} has running statistics, which cannot leave a "
                "client without escaping the clip. Replace it with GroupNorm or LayerNorm."
            )

    def group_updates(self, turn: Turn, places: Indices, rows: Indices) -> Floats:
        data, (for_head, for_body) = self.site.data, self.batches(turn, rows)
        load_weights(self._body, torch.tensor(turn.models[0]))
        features, targets = (
            self._features(for_head),
            as_targets(data.labels[for_head], data.classes),
        )
        nothing = np.zeros((features.shape[2], data.classes), dtype=np.float32)
        earlier = np.stack([turn.states[place].get("head", nothing) for place in places])
        earlier = turn.configs[0]["warm-start"] * np.nan_to_num(earlier, posinf=0, neginf=0)
        heads = earlier + ridge_heads(features, targets - features @ earlier, self.site.ridge)
        for place, head in zip(places, heads.astype(np.float32), strict=True):
            turn.states[place]["head"] = head
        errors = as_targets(data.labels[for_body], data.classes) - self._features(for_body) @ heads
        slopes = (2 / for_body.shape[1] * errors @ heads.swapaxes(1, 2)).astype(np.float32)
        inputs = torch.from_numpy(data.inputs[for_body])
        return client_gradients(self._body, inputs, torch.from_numpy(slopes)).numpy()

    @torch.no_grad()
    def _features(self, rows: Indices) -> Doubles:
        """vmap keeps the clients apart, even in a module that mixes the rows of a batch."""
        inputs = torch.from_numpy(self.site.data.inputs[rows])
        return torch.func.vmap(self._body)(inputs).double().numpy()
