"""Searches for inputs whose gradient is like the one that was seen."""

import torch
from torch import Tensor, nn

from fedpriv.models.network import trained_parameters

_SMOOTHING = 0.01
_FIRST_RATE = 0.1
_SLOWER_AFTER = (3 / 8, 5 / 8, 7 / 8)
_HISTORY = 20


def idlg(
    module: nn.Module, gradient: Tensor, labels: Tensor, start: Tensor, steps: int
) -> tuple[Tensor, float]:
    """Minimises the squared distance by L-BFGS. Returns the inputs and the loss that is left."""
    inputs = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS(
        [inputs], max_iter=steps, history_size=_HISTORY, line_search_fn="strong_wolfe"
    )

    def distance() -> Tensor:
        loss = (_gradient(module, inputs, labels) - gradient).square().sum()
        (inputs.grad,) = torch.autograd.grad(loss, [inputs], materialize_grads=True)
        return loss.detach()

    # Noise that overflows float32 leaves nothing to search for, and the line search would raise.
    if distance().isfinite():
        optimizer.step(distance)
    return inputs.detach(), float(distance())


def inverting_gradients(
    module: nn.Module,
    gradient: Tensor,
    labels: Tensor,
    start: Tensor,
    steps: int,
    bounds: tuple[float, float],
) -> tuple[Tensor, float]:
    """Minimises one minus the cosine, which a clip does not change, by Adam on the signs."""
    inputs = start.clone().requires_grad_()
    optimizer = torch.optim.Adam([inputs])
    direction = nn.functional.normalize(gradient.double(), dim=0).float()
    for step in range(steps):
        made = _gradient(module, inputs, labels)
        loss = 1 - nn.functional.normalize(made, dim=0) @ direction
        if inputs.dim() == 4:
            loss = loss + _SMOOTHING * sum(inputs.diff(dim=axis).abs().mean() for axis in (2, 3))
        inputs.grad = torch.autograd.grad(loss, [inputs], materialize_grads=True)[0].sign()
        slowdowns = sum(step >= share * steps for share in _SLOWER_AFTER)
        optimizer.param_groups[0]["lr"] = _FIRST_RATE * (bounds[1] - bounds[0]) * 0.1**slowdowns
        optimizer.step()
        inputs.data.clamp_(*bounds)
    return inputs.detach(), float(loss.detach())


def _gradient(module: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    loss = nn.functional.cross_entropy(module(inputs), labels)
    parameters = trained_parameters(module)
    parts = torch.autograd.grad(loss, parameters, create_graph=True, materialize_grads=True)
    return torch.cat([part.reshape(-1) for part in parts])
