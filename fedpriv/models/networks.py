"""The model interface and the built-in networks."""

import math
from abc import abstractmethod
from collections import OrderedDict
from itertools import pairwise
from typing import Annotated, ClassVar, Literal

from pydantic import Field
from torch import nn

from fedpriv.data.dataset import Features, Task
from fedpriv.errors import InputError
from fedpriv.settings.base import Settings


class Model(Settings):
    """A plugin whose fields are the options of the `[model]` table."""

    tasks: ClassVar[tuple[Task, ...]] = ("classification", "regression")
    default_features: ClassVar[Features] = "pixels"

    @abstractmethod
    def build(self, input_shape: tuple[int, ...], classes: int) -> nn.Module:
        """Returns a module from a batch of inputs to `classes` outputs, 1 for regression.

        torch's generator is seeded.
        """


class Linear(Model):
    """Softmax or linear regression, starting from zero."""

    default_features = "normalised"

    def build(self, input_shape: tuple[int, ...], classes: int) -> nn.Module:
        output = nn.Linear(math.prod(input_shape), classes)
        nn.init.zeros_(output.weight)
        nn.init.zeros_(output.bias)
        return nn.Sequential(OrderedDict(flatten=nn.Flatten(), output=output))


class Subspace(Model):
    """A linear map to a few features, with orthonormal rows at first, and a linear head."""

    default_features = "normalised"

    rank: Annotated[int, Field(ge=1, le=2**14)] = 2
    """How many features."""

    def build(self, input_shape: tuple[int, ...], classes: int) -> nn.Module:
        if self.rank > (inputs := math.prod(input_shape)):
            raise InputError(f"model.rank = {self.rank} is above the {inputs} inputs. Lower it.")
        basis, output = nn.Linear(inputs, self.rank, False), nn.Linear(self.rank, classes, False)
        nn.init.orthogonal_(basis.weight)
        return nn.Sequential(OrderedDict(flatten=nn.Flatten(), basis=basis, output=output))


class Mlp(Model):
    """Fully connected layers with ReLU or tanh between them."""

    hidden: list[Annotated[int, Field(ge=1, le=2**14)]] = Field(default=[64], max_length=100)
    """The widths of the hidden layers."""
    bias: bool = True
    """Whether the layers have biases."""
    activation: Literal["relu", "tanh"] = "relu"
    """The function between the layers."""

    def build(self, input_shape: tuple[int, ...], classes: int) -> nn.Module:
        widths = [math.prod(input_shape), *self.hidden]
        layers = OrderedDict[str, nn.Module](flatten=nn.Flatten())
        for number, (inputs, outputs) in enumerate(pairwise(widths), start=1):
            layers[f"hidden{number}"] = nn.Linear(inputs, outputs, self.bias)
            layers[f"{self.activation}{number}"] = (
                nn.ReLU() if self.activation == "relu" else nn.Tanh()
            )
        layers["output"] = nn.Linear(widths[-1], classes, self.bias)
        return nn.Sequential(layers)


class Cnn(Model):
    """Two 5 x 5 convolutions of 16 and 32 channels, each pooled, then 64 hidden units."""

    def build(self, input_shape: tuple[int, ...], classes: int) -> nn.Module:
        channels, *sides = input_shape
        positions = math.prod(((side - 4) // 2 - 4) // 2 for side in sides)
        # Pooling before ReLU gives the same function for a quarter of ReLU's work.
        return nn.Sequential(
            OrderedDict(
                conv1=nn.Conv2d(channels, 16, 5),
                pool1=nn.MaxPool2d(2),
                relu1=nn.ReLU(),
                conv2=nn.Conv2d(16, 32, 5),
                pool2=nn.MaxPool2d(2),
                relu2=nn.ReLU(),
                flatten=nn.Flatten(),
                hidden=nn.Linear(32 * positions, 64),
                relu3=nn.ReLU(),
                output=nn.Linear(64, classes),
            )
        )
