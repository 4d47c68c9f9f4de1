"""What each tracker must be able to do with one run."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any, Protocol

from fedpriv.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Heading:
    # From the widest to the run's own, such as a study, a variant and a repeat
    names: tuple[str, ...]
    # The same each time that the run resumes. It tells nothing of the seed or the data.
    key: str
    is_resumed: bool
    settings: dict[str, Any]
    note: str


class Log(Protocol):
    """It checks its place when it is made, and then takes one run after another."""

    setting: str

    def begin(self, heading: Heading) -> None: ...

    def add(self, round: int, numbers: Mapping[str, float]) -> None:
        """A run that resumes adds its earlier rounds again."""

    def end(self, round: int, numbers: Mapping[str, float], *, status: str, note: str) -> None: ...


def library(module: str, *, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError:
        raise InputError(
            f"tracking.{extra} needs the package {module}. Install the project with its extra, as "
            f'in pip install "PATH[{extra}]", where PATH is the project\'s folder.'
        ) from None
