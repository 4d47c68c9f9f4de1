"""The client halves of linear Private FedRep and of its baseline, Priv-AltMin."""

from abc import abstractmethod

import numpy as np

from fedpriv.arrays import Doubles, Floats, Indices
from fedpriv.engine import wire
from fedpriv.engine.client_half import Site, Turn
from fedpriv.errors import InputError
from fedpriv.models.heads import ridge_heads
from fedpriv.models.symmetric import packed

from .personal import SplitHalf


class _Regression(SplitHalf):
    tasks = ("regression",)

    @classmethod
    def check(cls, site: Site) -> None:
        super().check(site)
        if [shape[1:] for shape in site.network.shapes().values()] != [site.data.input_shape]:
            raise InputError(
                "For regression this strategy learns one linear basis of flat inputs, so set "
                'model.name to "subspace".'
            )

    def group_updates(self, turn: Turn, places: Indices, rows: Indices) -> Doubles | Floats:
        data, rows = self.site.data, self.shared_rows(rows)
        if turn.phase == wire.OPENING_PHASE:
            return pair_moments(data.inputs[rows], data.labels[rows])
        return self.round_updates(turn, rows)

    @abstractmethod
    def round_updates(self, turn: Turn, rows: Indices) -> Doubles | Floats: ...

    def heads(self, turn: Turn, rows: Indices) -> Doubles:
        """Returns [k, rank]."""
        labels = self.site.data.labels[rows][..., None]
        return ridge_heads(self.features(turn, rows), labels, self.site.ridge)[..., 0]

    def features(self, turn: Turn, rows: Indices) -> Doubles:
        inputs = self.site.data.inputs[rows]
        return inputs @ turn.models[0].reshape(-1, inputs.shape[2]).T.astype(np.float64)


class LinearFedRep(_Regression):
    """Fits its head, and sends minus the basis's gradient of the mean squared error."""

    def round_updates(self, turn: Turn, rows: Indices) -> Doubles:
        data, (for_head, for_basis) = self.site.data, self.batches(turn, rows)
        heads = self.heads(turn, for_head)
        predicted = np.einsum("kmr,kr->km", self.features(turn, for_basis), heads)
        errors = (data.labels[for_basis] - predicted) * (2 / for_basis.shape[1])
        descents = np.einsum("km,kmd->kd", errors, data.inputs[for_basis])
        return (heads[:, :, None] * descents[:, None, :]).reshape(len(rows), -1)


def pair_moments(inputs: Floats, labels: Doubles) -> Floats:
    """Returns the packed mean of a b^T over pairs of different rows, where a = label x input.

    A row is never paired with itself, so the mean is an unbiased w w^T for the user's rule w.
    """
    count = inputs.shape[1]
    scaled = inputs * labels[..., None].astype(np.float32)
    others = scaled.sum(axis=1, keepdims=True) - scaled
    return packed(scaled.swapaxes(1, 2) @ others) / np.float32(max(count * (count - 1), 1))


class AltMin(_Regression):
    """Sends both sides of the basis's normal equations, scaled to a length of at most 1."""

    def round_updates(self, turn: Turn, rows: Indices) -> Floats:
        data, config = self.site.data, turn.configs[0]
        heads = self.heads(turn, rows)
        products = (heads[:, None, :, None] * data.inputs[rows][:, :, None, :]).reshape(
            *rows.shape, -1
        )
        lengths = np.linalg.norm(products, axis=2, keepdims=True)
        features = (products / np.maximum(lengths, config["feature-clip"])).astype(np.float32)
        labels = np.clip(data.labels[rows] / config["label-clip"], -1, 1).astype(np.float32)
        matrices = packed(features.swapaxes(1, 2) @ features)
        vectors = np.einsum("km,kmf->kf", labels, features)
        scales = np.sqrt([config["matrix-share"], 1 - config["matrix-share"]]) / rows.shape[1]
        return np.hstack([matrices * np.float32(scales[0]), vectors * np.float32(scales[1])])
