"""A small residual network for images. GroupNorm stands for BatchNorm, which mixes records."""

from itertools import pairwise
from typing import Annotated

from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from fedpriv.errors import InputError
from fedpriv.models.architectures import Model

_GROUPS = 4


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.norm1 = nn.GroupNorm(_GROUPS, outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.norm2 = nn.GroupNorm(_GROUPS, outputs)
        self.shortcut: nn.Module = nn.Identity()
        if stride > 1 or inputs != outputs:
            self.shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False)

    def forward(self, images: Tensor) -> Tensor:
        hidden = functional.relu(self.norm1(self.conv1(images)))
        return functional.relu(self.norm2(self.conv2(hidden)) + self.shortcut(images))


class ResidualNetwork(nn.Module):
    def __init__(self, channels: int, widths: list[int], classes: int) -> None:
        super().__init__()
        self.stem = nn.Conv2d(channels, widths[0], 3, 1, 1, bias=False)
        self.norm = nn.GroupNorm(_GROUPS, widths[0])
        self.blocks = nn.Sequential(
            ResidualBlock(widths[0], widths[0], 1),
            *(ResidualBlock(inputs, outputs, 2) for inputs, outputs in pairwise(widths)),
        )
        self.output = nn.Linear(widths[-1], classes)

    def forward(self, images: Tensor) -> Tensor:
        hidden = self.blocks(functional.relu(self.norm(self.stem(images))))
        return self.output(hidden.mean(dim=(2, 3)))


class ResNet(Model):
    """For images: a stem, residual blocks with GroupNorm, the mean of all places, and a head."""

    widths: list[Annotated[int, Field(ge=_GROUPS, le=2**11, multiple_of=_GROUPS)]] = Field(
        default=[16, 32, 64], min_length=1, max_length=50
    )
    """Each block's channels, a multiple of 4. Every block but the first halves the sides."""

    def build(self, input_shape: tuple[int, ...], classes: int) -> nn.Module:
        if len(input_shape) != 3:
            raise InputError(
                f'model.name = "resnet" takes images, and these rows have the shape '
                f'{list(input_shape)}. Set it to another, such as "mlp".'
            )
        return ResidualNetwork(input_shape[0], self.widths, classes)
