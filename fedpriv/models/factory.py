"""A model made by the user's own function or class."""

import inspect
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import PrivateAttr
from torch import nn

from fedpriv.errors import InputError
from fedpriv.models.networks import Model
from fedpriv.settings.validation import show


class FactoryModel(Model):
    """Calls a function, with `input_shape` and `classes` if it has parameters of those names."""

    _make: Callable[..., nn.Module] = PrivateAttr()

    def build(self, input_shape: tuple[int, ...], classes: int) -> nn.Module:
        offered = {"input_shape": input_shape, "classes": classes}
        wanted = inspect.signature(self._make).parameters
        return self._make(**{name: value for name, value in offered.items() if name in wanted})


def factory_model(source: str | Callable[..., Any], folder: Path) -> tuple[str, FactoryModel]:
    """Takes a function or "module:function". Returns the name to record, and the model."""
    make = _imported(source, folder) if isinstance(source, str) else source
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


def _imported(name: str, folder: Path) -> Any:
    # These stay on the path, for the module's own later imports and for Ray's workers.
    for place in (str(folder), str(Path.cwd())):
        if place not in sys.path:
            sys.path.append(place)
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:
        raise InputError(
            f"model.name = {show(name)} cannot be imported: {error!r}. Write it as "
            '"module:function", with the module installed, in the working directory or beside '
            "the experiment file."
        ) from error
