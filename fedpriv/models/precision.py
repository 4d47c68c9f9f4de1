"""Mixed precision: weights of another type are kept as float32, and cast for each forward pass.

A step or a noise that is small beside a bfloat16 weight would otherwise be lost to rounding.
"""

from typing import Any

import torch
from torch import Tensor, nn


class _Cast:
    """A module's two hooks. Between them its weights have the types that it was written for."""

    def __init__(self, types: dict[str, torch.dtype], of_inputs: torch.dtype | None) -> None:
        self._types, self._of_inputs = types, of_inputs
        self._kept: list[tuple[dict[str, Any], str, Tensor]] = []

    def before(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        for name, dtype in self._types.items():
            owner, _, key = name.rpartition(".")
            held: dict[str, Any] = module.get_submodule(owner)._parameters
            self._kept.append((held, key, held[key]))
            held[key] = held[key].to(dtype)
        return tuple(map(self._input, args)), {k: self._input(v) for k, v in kwargs.items()}

    def after(self, module: nn.Module, args: Any, output: Any) -> None:
        # A layer that has two names was cast twice, and its first value must be put back last.
        while self._kept:
            held, key, weight = self._kept.pop()
            held[key] = weight

    def _input(self, given: Any) -> Any:
        is_real = isinstance(given, Tensor) and given.is_floating_point()
        return given.to(self._of_inputs) if is_real and self._of_inputs else given


def keep_as_float32(module: nn.Module) -> None:
    """Changes the module in place. Where all its weights had one type, real inputs get it too."""
    real = [
        (n, p) for n, p in module.named_parameters(remove_duplicate=False) if p.is_floating_point()
    ]
    types = {n: p.dtype for n, p in real if p.requires_grad and p.dtype != torch.float32}
    if not types:
        return
    used = {parameter.dtype for _, parameter in real}
    cast = _Cast(types, used.pop() if len(used) == 1 else None)
    for parameter in map(module.get_parameter, types):
        parameter.data = parameter.data.float()
    module.register_forward_pre_hook(cast.before, with_kwargs=True)
    module.register_forward_hook(cast.after, always_call=True)


def casts_weights(module: nn.Module) -> bool:
    hooks = module._forward_pre_hooks.values()
    return any(isinstance(getattr(hook, "__self__", None), _Cast) for hook in hooks)
