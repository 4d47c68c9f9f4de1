"""The imprint layer of "Robbing the Fed", which sorts a batch's inputs into bins."""

import copy

import numpy as np
import torch
from torch import Tensor, nn

from fedpriv.arrays import Floats
from fedpriv.models.network import trained_parameters


class Imprinted(nn.Module):
    """A model behind a layer whose unit i fires for each input past the i-th quantile."""

    def __init__(self, model: nn.Module, samples: Floats, bins: int) -> None:
        super().__init__()
        flat = samples.reshape(len(samples), -1)
        measure = _measure(flat)
        values = flat @ measure
        cuts = np.quantile(values, np.arange(bins) / bins)
        cuts[0] -= np.ptp(values)
        self.weight = nn.Parameter(torch.tensor(np.tile(measure, (bins, 1)), dtype=torch.float32))
        self.bias = nn.Parameter(torch.tensor(-cuts, dtype=torch.float32))
        self.model = copy.deepcopy(model)
        for parameter in trained_parameters(self.model):
            # A layer of zeros would pass no gradient back.
            if parameter.dim() > 1 and not parameter.any():
                nn.init.kaiming_uniform_(parameter)
            # So the whole clip norm goes to the imprint layer.
            parameter.requires_grad = False

    def forward(self, inputs: Tensor) -> Tensor:
        fired = nn.functional.linear(inputs.flatten(1), self.weight, self.bias).relu()
        # The mean gives every unit the same gradient from above.
        return self.model(inputs + fired.mean(dim=1).view(-1, *[1] * (inputs.dim() - 1)))


def _measure(flat: Floats) -> Floats:
    """Returns the mean brightness, or half of the inputs' mean where all are equally bright."""
    measure = np.full(flat.shape[1], 1 / flat.shape[1], dtype=np.float32)
    if np.std(flat @ measure) < 1e-3 * np.std(flat):
        measure[len(measure) // 2 :] = 0
    return measure
