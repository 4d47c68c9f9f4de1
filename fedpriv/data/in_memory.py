"""Data that is handed over from Python, and so cannot be written into an experiment file."""

from typing import Annotated, Any

from pydantic import PlainValidator, WithJsonSchema

from fedpriv.settings.base import Settings

_STAND_IN = "given from Python"


class Held(str):
    """Reads as a stand-in wherever the experiment is written, and carries the data elsewhere."""

    value: Any


def _held(given: Any) -> Held:
    if isinstance(given, Held):
        return given
    if isinstance(given, str):
        raise ValueError(
            "stands for data in memory. Pass that data under this key from Python, as with "
            "`overrides`, or name a file in data.path instead."
        )
    held = Held(_STAND_IN)
    held.value = given
    return held


InMemory = Annotated[str, PlainValidator(_held), WithJsonSchema({})]


def value_of(setting: str | None) -> Any:
    return setting.value if isinstance(setting, Held) else None


def held_in(settings: Settings) -> dict[str, Held]:
    """Returns the settings that carry data, which a dump would turn into plain text."""
    return {key: value for key, value in settings if isinstance(value, Held)}
