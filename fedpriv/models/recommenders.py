"""Recommenders: a table with a row for each item, and a vector that each user fits and keeps."""

from collections import OrderedDict
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from fedpriv.arrays import Doubles
from fedpriv.errors import InputError
from fedpriv.models.heads import ridge_heads
from fedpriv.models.networks import Model

_FIRST_SPREAD = 0.01
_MOST_TABLE_WEIGHTS = 10**9
_Width = Annotated[int, Field(ge=1, le=2**12)]


class Recommender(nn.Module):
    """Maps items' numbers to their vectors. A vector's first entry is the item's bias."""

    def __init__(self, items: int, width: int, tower: nn.Module) -> None:
        super().__init__()
        if items * width > _MOST_TABLE_WEIGHTS:
            raise InputError(
                f"{items:,} items of model.width = {width} make a table past the limit of "
                f"{_MOST_TABLE_WEIGHTS:,} weights. Lower it."
            )
        self.table = nn.Parameter(_FIRST_SPREAD * torch.randn(items, width))
        self.tower = tower

    def forward(self, items: Tensor) -> Tensor:
        return self.tower(self.table[items])


class _Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


class MatrixFactorisation(Model):
    """For ratings: an item's vector is its row of the table."""

    tasks = ("ratings",)

    width: _Width = 64
    """The numbers in an item's row. The first is its bias."""

    def build(self, input_shape: tuple[int, ...], classes: int) -> nn.Module:
        return Recommender(input_shape[0], self.width, nn.Identity())


class NeuralRecommender(Model):
    """For ratings: an item's vector is its row, plus what dense layers make of that row."""

    tasks = ("ratings",)

    width: _Width = 64
    """The numbers in an item's row. The first is its bias."""
    hidden: list[_Width] = Field(default=[32], min_length=1, max_length=100)
    """The widths of the tanh layers."""

    def build(self, input_shape: tuple[int, ...], classes: int) -> nn.Module:
        layers, inputs = OrderedDict[str, nn.Module](), self.width
        for number, outputs in enumerate(self.hidden, start=1):
            layers[f"hidden{number}"] = nn.Linear(inputs, outputs, bias=False)
            layers[f"tanh{number}"], inputs = nn.Tanh(), outputs
        layers["output"] = nn.Linear(inputs, self.width, bias=False)
        return Recommender(input_shape[0], self.width, _Residual(layers))


def fit_user(vectors: Doubles, ratings: Doubles, ridge: float) -> tuple[Doubles, float]:
    """Returns weights and an offset, such that `vectors @ weights + offset` predicts ratings.

    The item's bias counts with weight 1, and the offset starts from the user's mean rating.
    """
    mean, features = float(ratings.mean()), vectors.copy()
    features[:, 0] = 1
    weights = ridge_heads(features, (ratings - mean - vectors[:, 0])[:, None], ridge)[:, 0]
    return np.concatenate([[1.0], weights[1:]]), mean + weights[0]
