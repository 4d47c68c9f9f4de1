"""Each client's own gradient of a module that all of them share."""

import torch
from torch import Tensor, func, nn


def client_gradients(module: nn.Module, inputs: Tensor, slopes: Tensor) -> Tensor:
    """Takes k clients' inputs, [k, m, ...], and a loss's gradient at the outputs, [k, m, f].

    Returns each client's gradient of that loss at the trained weights, [k, d].
    """
    weights = {name: w.detach() for name, w in module.named_parameters() if w.requires_grad}

    def product(own: dict[str, Tensor], rows: Tensor, slope: Tensor) -> Tensor:
        return (func.functional_call(module, own, rows) * slope).sum()

    parts = func.vmap(func.grad(product), in_dims=(None, 0, 0))(weights, inputs, slopes)
    return torch.cat([part.reshape(len(inputs), -1) for part in parts.values()], dim=1)
