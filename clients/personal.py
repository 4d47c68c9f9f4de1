"""The client halves that keep a head of their own: Private FedRep's and its baselines'."""

import math
from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, func, nn

from fedpriv.arrays import Doubles, Floats, Indices
from fedpriv.engine.client_half import TRAINERS_KEYS, ClientHalf, Site, Turn
from fedpriv.errors import InputError
from fedpriv.models.heads import as_targets, packed, ridge_heads
from fedpriv.models.network import load_weights
from fedpriv.randomness import Stream

_DIRECTIONS = 32


def client_gradients(module: nn.Module, inputs: Tensor, slopes: Tensor) -> Tensor:
    """Takes k clients' inputs, [k, m, ...], and a loss's gradient at the outputs, [k, m, f].

    Returns each client's gradient of that loss at the trained weights, [k, d].
    """
    weights = {name: w.detach() for name, w in module.named_parameters() if w.requires_grad}

    def product(own: dict[str, Tensor], rows: Tensor, slope: Tensor) -> Tensor:
        return (func.functional_call(module, own, rows) * slope).sum()

    parts = func.vmap(func.grad(product), in_dims=(None, 0, 0))(weights, inputs, slopes)
    return torch.cat([part.reshape(len(inputs), -1) for part in parts.values()], dim=1)


class PersonalHalf(ClientHalf):
    """Works on groups of clients with equally many rows. One with no rows sends zeros."""

    shares = "body"
    shares_nodes = True
    takes_one_step = True
    ignores: ClassVar[tuple[str, ...]] = (
        "learning_rate",
        "weight_decay",
        "batch_size",
        "class_weights",
        "loss",
    )
    ignores += TRAINERS_KEYS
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
        if turn.phase == "start":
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


class CandidateScores(SplitHalf):
    """Scores each candidate by its least margin loss over the heads of length 1."""

    kernel_note = "a search over heads, for many clients at once"

    @classmethod
    def check(cls, site: Site) -> None:
        (shape, *others), dimensions = (
            site.network.shapes().values(),
            math.prod(site.data.input_shape),
        )
        if site.data.classes != 2 or others or shape[1:] != (dimensions,):
            raise InputError(
                "This strategy finds a linear basis for two classes. Set model.name to "
                '"subspace", and data.name to a set with two classes, such as "synthetic-margin".'
            )

    @classmethod
    def final_heads(cls, features: Doubles, targets: Doubles, ridge: float) -> Doubles:
        """Takes the direction that makes the fewest errors. The ridge plays no part."""
        directions, signs = _directions(features.shape[2]), targets[..., 1:] - targets[..., :1]
        best = directions[np.sum(signs * (features @ directions.T) > 0, axis=1).argmax(axis=1)]
        return np.stack([-best, best], axis=2)

    def group_updates(self, turn: Turn, places: Indices, rows: Indices) -> Floats:
        data, rows, config = self.site.data, self.shared_rows(rows), turn.configs[0]
        inputs, sides = data.inputs[rows].reshape(*rows.shape, -1), config["projected-dimensions"]
        projection, candidates = np.split(turn.models[0], [sides * inputs.shape[2]])
        signs = (2 * data.labels[rows][..., None] - 1).astype(np.float32)
        signed = signs * inputs @ projection.reshape(sides, -1).T
        bases = candidates.reshape(turn.update_size, sides, -1)
        right = np.zeros((len(rows), turn.update_size), dtype=np.int64)
        for head in _directions(bases.shape[2]).astype(np.float32):
            cleared = np.sum(signed @ (bases @ head).T > config["margin"], axis=1)
            np.maximum(right, cleared, out=right)
        # From -1 to 1, so that the scores fill the range that the noise is sized for.
        return (config["score-bound"] * (2 * right / rows.shape[1] - 1)).astype(np.float32)


def _directions(rank: int) -> Doubles:
    """Returns unit vectors that stand in for all: exactly so at rank 1, evenly at rank 2."""
    if rank == 1:
        return np.array([[1.0], [-1.0]])
    if rank == 2:
        angles = np.arange(_DIRECTIONS) * 2 * np.pi / _DIRECTIONS
        return np.stack([np.cos(angles), np.sin(angles)], axis=1)
    drawn = Stream(bytes(32)).fine_normal(rank * _DIRECTIONS * rank).reshape(-1, rank)
    return drawn / np.linalg.norm(drawn, axis=1, keepdims=True)
