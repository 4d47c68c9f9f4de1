"""A model made by the user's own function or class."""

import inspect
from collections.abc import Callable
from typing import Any

from pydantic import PrivateAttr
from torch import nn

from fedpriv.errors import InputError
from fedpriv.models.given import given_model, refuse_stored_object
from fedpriv.models.networks import Model
from fedpriv.settings import plugins
from fedpriv.settings.validation import show


class FactoryModel(Model):
    """Calls a function, with `input_shape` and `classes` if it has parameters of those names."""

    _make: Callable[..., nn.Module] = PrivateAttr()

    def build(self, input_shape: tuple[int, ...], classes: int) -> nn.Module:
        offered = {"input_shape": input_shape, "classes": classes}
        wanted = inspect.signature(self._make).parameters
        return self._make(**{name: value for name, value in offered.items() if name in wanted})


def factory_model(source: str | Callable[..., Any]) -> tuple[str, Model]:
    """Takes a function, its name or a module. Returns the name to record, and the model."""
    if isinstance(source, nn.Module):
        return given_model(source)
    if isinstance(source, str):
        refuse_stored_object(source)
    make = plugins.lookup("model", source, key="model.name") if isinstance(source, str) else source
    if isinstance(make, nn.Module) or not callable(make):
        raise InputError(
            f"model.name = {show(source)} is a {type(make).__name__}. Give a function or a class "
            "that makes the module, so that the seed decides its first weights."
        )
    model = FactoryModel()
    model._make = make
    if isinstance(source, str):
        return source, model
    return f"{make.__module__}:{getattr(make, '__qualname__', type(make).__qualname__)}", model
