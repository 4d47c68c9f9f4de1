"""The settings that name a part: a table's `name`, and any key that is called after a kind.

The options of the second sort stand beside it, in the table `<kind>_options`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedpriv.errors import InputError
from fedpriv.experiment import sections
from fedpriv.settings import plugins
from fedpriv.settings.base import Settings
from fedpriv.settings.plugins import OBJECT_PREFIX

# Each with the key of its options.
_NAMED_BY_KEY = {
    **{kind: f"{kind}_options" for kind in ("rule", "randomizer", "server_noise", "encoder")},
    "input_randomizer": "input_options",
}


@dataclass(frozen=True)
class Slot:
    # The table's dotted path, such as "strategy" or "attacks.0".
    home: str
    table: dict[str, Any]
    field: str
    kind: str

    @property
    def key(self) -> str:
        return f"{self.home}.{self.field}"

    @property
    def name(self) -> Any:
        return self.table[self.field]


def slots(content: Mapping[str, Any]) -> Iterator[Slot]:
    for section in sections.NAMES:
        given = content.get(section)
        numbered = enumerate(given) if isinstance(given, list) else ()
        for home, table in [(section, given), *((f"{section}.{n}", item) for n, item in numbered)]:
            if not isinstance(table, dict):
                continue
            if "name" in table and section in sections.PLUGIN_KINDS:
                yield Slot(home, table, "name", sections.PLUGIN_KINDS[section])
            if section == "training" and "loss" in table:
                yield Slot(home, table, "loss", "model")
            if section in ("strategy", "privacy", "attacks"):
                yield from (Slot(home, table, key, key) for key in _NAMED_BY_KEY if key in table)


def expand_bare_classes(content: dict[str, Any]) -> None:
    """Lets a dict give a class, or a model's function, in place of a table that names it."""

    def table(given: Any) -> Any:
        return {"name": given} if callable(given) or isinstance(given, Settings) else given

    for section in sections.PLUGIN_KINDS.keys() & content.keys():
        given = content[section]
        content[section] = list(map(table, given)) if isinstance(given, list) else table(given)


def anchor_files(content: dict[str, Any], folder: Path) -> None:
    for slot in slots(content):
        slot.table[slot.field] = plugins.anchored(slot.name, folder)


def name_classes(content: dict[str, Any]) -> None:
    """Replaces each class by a name, since tables hold text."""
    for slot in (slot for slot in slots(content) if slot.field != "loss"):
        if isinstance(slot.name, Settings):
            options = "beside it" if slot.field == "name" else f"in {slot.key}_options"
            raise InputError(
                f"{slot.key} is an instance of {type(slot.name).__name__}. Give the class itself, "
                f"and its options {options}."
            )
        if isinstance(slot.name, type) and not sections.names_a_factory(slot.home, slot.name):
            found = plugins.find(slot.kind, slot.name, key=slot.key)
            slot.table[slot.field] = plugins.name_of(found)


def fill_in_options(content: dict[str, Any]) -> None:
    """Writes out each `<kind>_options` with its defaults, which a later version may change."""
    for slot in filter(_names_a_part, slots(content)):
        key = f"{slot.field}_options"
        given = slot.table.get(key, {})
        if slot.field in ("name", "loss", "input_randomizer") or not isinstance(given, dict):
            continue
        if options := plugins.build(slot.kind, slot.name, given, key=slot.key).table():
            slot.table[key] = options


def named_parts(content: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Returns, by setting, each name and the class or function that it stands for."""
    return {slot.key: (slot.name, _found(slot)) for slot in filter(_names_a_part, slots(content))}


def _names_a_part(slot: Slot) -> bool:
    """A plugin may have an option that only happens to be called after a kind."""
    if slot.field == "name":
        return True
    if slot.field == "loss":
        return not str(slot.name).startswith(OBJECT_PREFIX)
    owner = sections.settings_class(slot.home.partition(".")[0], slot.table)
    return _NAMED_BY_KEY[slot.field] in owner.model_fields


def _found(slot: Slot) -> Any:
    if not isinstance(slot.name, str):
        return slot.name
    load = plugins.lookup if slot.kind == "model" else plugins.find
    return load(slot.kind, slot.name, key=slot.key)
