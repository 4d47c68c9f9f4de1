"""Random changes to a batch's inputs, drawn from each unit's own coins."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedpriv.arrays import Indices
from fedpriv.data.dataset import Dataset
from fedpriv.errors import InputError
from fedpriv.settings import plugins
from fedpriv.settings.base import show

from .coins import Coins, torch_seeded_by

# Takes inputs [units, width, ...], how many rows of each unit are real, and the units' coins.
Augmentation = Callable[[Tensor, Indices, Coins], Tensor]

_SHIFTS_IN_A_SIDE = 8


def augmentation_for(given: Any, data: Dataset) -> Augmentation | None:
    """Takes `training.augmentation`. Raises InputError if it does not fit the data."""
    if not given:
        return None
    if data.inputs.dtype.names:
        raise InputError("training.augmentation changes one input, and this data has several.")
    if isinstance(given, list):
        if len(data.input_shape) != 3:
            raise InputError(
                f"training.augmentation = {show(given)} is for images, and a row of this data has "
                f"the shape {list(data.input_shape)}. Remove it, or give a function of your own."
            )
        return partial(_shifted, crops="crop" in given, flips="flip" in given)
    if isinstance(given, str) and given.startswith(plugins.OBJECT_PREFIX):
        raise InputError(
            f'training.augmentation = "{given}" was given from Python, and a run folder holds no '
            'code. Give it again, or save it in a file and name it as "file.py:function".'
        )
    found = (
        given if callable(given) else plugins.lookup("model", given, key="training.augmentation")
    )
    augment = partial(_by_function, found() if isinstance(found, type) else found)
    ones = torch.from_numpy(np.ones((1, 2, *data.input_shape), dtype=data.inputs.dtype))
    try:
        augment(ones, np.array([2]), Coins(lambda: np.zeros(1, dtype=np.int64)))
    except Exception as error:
        raise InputError(
            f"training.augmentation does not work: {error!r}. It must take a tensor of shape "
            f"{list(ones.shape[1:])}, the inputs of a batch, and return one of the same shape."
        ) from error
    return augment


def _shifted(inputs: Tensor, _: Indices, coins: Coins, *, crops: bool, flips: bool) -> Tensor:
    images, (height, width) = inputs.flatten(0, 1), inputs.shape[3:]
    draws = torch.from_numpy(coins.uniform(3 * inputs.shape[1]).reshape(-1, 3))
    if crops:
        tall, wide = (max(side // _SHIFTS_IN_A_SIDE, 1) for side in (height, width))
        padded = functional.pad(images, (wide, wide, tall, tall))
        top, left = (draws[:, 0] * (2 * tall + 1)).long(), (draws[:, 1] * (2 * wide + 1)).long()
        windows = padded.unfold(2, height, 1).unfold(3, width, 1)
        images = windows[torch.arange(len(images)), :, top, left]
    if flips:
        images = torch.where(draws[:, 2].view(-1, 1, 1, 1) < 0.5, images.flip(3), images)
    return images.reshape(inputs.shape)


def _by_function(function: Any, inputs: Tensor, lengths: Indices, coins: Coins) -> Tensor:
    """It sees one unit's rows at a time, so it cannot mix two records or two clients."""
    for rows, length, key in zip(inputs, lengths.tolist(), coins.keys.tolist(), strict=True):
        with torch_seeded_by(key), torch.no_grad():
            changed = torch.as_tensor(function(rows[:length]))
        if changed.shape != rows[:length].shape:
            raise ValueError(f"it returned the shape {list(changed.shape)}")
        rows[:length] = changed
    return inputs
