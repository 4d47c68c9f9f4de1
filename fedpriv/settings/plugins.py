"""Finds parts by name. Built-in parts are entry points like anyone's: `fedpriv.<kind>`."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from fedpriv.errors import InputError
from fedpriv.settings.validation import did_you_mean, one_of, show

KINDS = (
    "strategy",
    "rule",
    "client",
    "randomizer",
    "input_randomizer",
    "sampler",
    "model",
    "dataset",
    "poisoner",
    "attack",
)


@cache
def installed(kind: str) -> dict[str, EntryPoint]:
    points = sorted(entry_points(group=f"fedpriv.{kind}"), key=lambda point: point.name)
    return {point.name: point for point in points}


def find(kind: str, name: Any, *, key: str) -> Any:
    """Returns the class of that kind and name. `key` is the setting that asked for it."""
    known = installed(kind)
    if not known:
        raise InputError(
            f"No {kind} is installed, not even fedpriv's own. Install the project with pip; "
            "a copy of its folders is not enough."
        )
    if name is None:
        raise InputError(f"{key} is missing. Set it to {one_of(known)}.")
    if not isinstance(name, str) or name not in known:
        raise InputError(
            f"{key} = {show(name)} is not a known {kind}. {did_you_mean(name, known)}"
            f"Set it to {one_of(known)}."
        )
    try:
        return known[name].load()
    except Exception as error:
        raise InputError(
            f"{key} = {show(name)} cannot be loaded from {known[name].value}: {error!r}. "
            "Repair or reinstall the package that provides it."
        ) from error
