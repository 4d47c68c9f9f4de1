"""The tables of an experiment: which class checks each, and which of their keys name a plugin.

The options of the second sort stand beside it, in the table `<kind>_options`.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from fedpriv.data.dataset import Dealing
from fedpriv.data.files import usual_name
from fedpriv.errors import InputError
from fedpriv.experiment.settings import (
    EngineSettings,
    EvaluationSettings,
    TopSettings,
    TrainingSettings,
    metric_name,
)
from fedpriv.guard.rules import GuardSettings
from fedpriv.privacy.settings import PrivacySettings
from fedpriv.settings import plugin_code, plugins
from fedpriv.settings.base import Settings, nearest, one_of, show, validate
from fedpriv.settings.plugins import OBJECT_PREFIX
from fedpriv.tracking.settings import TrackingSettings

if TYPE_CHECKING:
    from fedpriv.models.architectures import Model


FIXED: dict[str, type[Settings]] = {
    "training": TrainingSettings,
    "privacy": PrivacySettings,
    "guard": GuardSettings,
    "evaluation": EvaluationSettings,
    "engine": EngineSettings,
    "tracking": TrackingSettings,
}
# In these tables `name` picks a plugin of some kind, and the other keys are its options.
PLUGIN_KINDS = {
    "data": "dataset",
    "model": "model",
    "sampling": "sampler",
    "strategy": "strategy",
    "poisoning": "poisoner",
    "attacks": "attack",
    "statistics": "statistic",
}
# Each of these is a list of tables. The value is a name that one of them may have.
LISTS = {"attacks": "membership", "statistics": "count"}
NAMES = (*FIXED, *PLUGIN_KINDS)
# The core names no other strategy.
DEFAULT_STRATEGY = "fedavg"

_SettingsT = TypeVar("_SettingsT", bound=Settings)

# Each with the key of its options.
_NAMED_BY_KEY = {
    **{kind: f"{kind}_options" for kind in ("rule", "randomizer", "server_noise", "encoder")},
    "input_randomizer": "input_options",
}


def plugin_name(section: str, table: Mapping[str, Any]) -> Any:
    """Returns the table's `name`, or its default."""
    if "name" in table:
        return table["name"]
    if section == "sampling":
        if "clients_per_round" in table:
            return "fixed"
        return "poisson" if table.keys() - {"dropout_rate", "straggler_rate"} else "all"
    if section == "data":
        return usual_name(table)
    return {"model": "linear", "strategy": DEFAULT_STRATEGY}.get(section)


def names_a_factory(section: str, name: Any) -> bool:
    """Tells whether a model is given as a function or a module, and not as a plugin."""
    if section != "model" or not (callable(name) or (isinstance(name, str) and ":" in name)):
        return False
    try:
        found = plugins.lookup("model", name, key="model.name") if isinstance(name, str) else name
    except InputError:
        return True
    return not (isinstance(found, type) and issubclass(found, plugins.interface("model")))


def settings_class(section: str, table: Mapping[str, Any]) -> type[Settings]:
    """Raises InputError if the table names a plugin that is not installed."""
    if section in FIXED:
        return FIXED[section]
    name = plugin_name(section, table)
    if names_a_factory(section, name):
        return Settings
    return plugins.find(PLUGIN_KINDS[section], name, key=f"{section}.name")


@dataclass(frozen=True)
class Named(Generic[_SettingsT]):
    name: str
    plugin: _SettingsT

    def table(self) -> dict[str, Any]:
        return {"name": self.name, **self.plugin.table()}


def read_model_table(table: Mapping[str, Any], folder: Path) -> "Named[Model]":
    """Reads a `[model]` table. `folder` is where a module that it names may lie."""
    name = plugin_name("model", table)
    if isinstance(name, str) and ":" in name and not plugin_code.split(name):
        # These stay on the path, for the module's own later imports and for Ray's workers.
        sys.path += [place for place in (str(folder), str(Path.cwd())) if place not in sys.path]
    if not names_a_factory("model", name):
        return read_named("model", table)
    from fedpriv.models.building import factory_model

    model = Named(*factory_model(name))
    validate(Settings, _options(table), "model")
    return model


def read_top(content: Mapping[str, Any]) -> TopSettings:
    table = {key: value for key, value in content.items() if key not in NAMES}
    hints = _homes()
    for key in table:
        if key not in hints and (match := nearest(key, NAMES)):
            hints[key] = f"Did you mean the table [{match}]?"
    return validate(TopSettings, table, hints=hints)


def read_fixed(kind: type[_SettingsT], section: str, content: Mapping[str, Any]) -> _SettingsT:
    return validate(kind, read_table(section, content), section, hints=_homes())


def read_named(section: str, table: Mapping[str, Any]) -> Named[Any]:
    kind, options = settings_class(section, table), _options(table)
    hints = _homes()
    if unknown := set(options) - set(kind.model_fields):
        hints |= _options_of_other_plugins(section, unknown)
    return Named(plugin_name(section, table), validate(kind, options, section, hints=hints))


def _options(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key != "name"}


def read_table(section: str, content: Mapping[str, Any]) -> dict[str, Any]:
    table = content.get(section, {})
    if not isinstance(table, dict):
        example = "mode" if section == "privacy" else "name"
        keyed = section in ("privacy", *PLUGIN_KINDS) and isinstance(table, str)
        fix = f"Set {section}.{example} instead." if keyed else f"Put its keys under [{section}]."
        raise InputError(f"{section} = {show(table)} is not a table. {fix}")
    return table


def read_tables(section: str, content: Mapping[str, Any]) -> list[dict[str, Any]]:
    tables = content.get(section, [])
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise InputError(
            f"{section} = {show(tables)} is not a list of tables. Start each "
            f"{PLUGIN_KINDS[section]} with [[{section}]] and give it a name, as in "
            f'{section} = [{{name = "{LISTS[section]}"}}].'
        )
    return tables


def _homes() -> dict[str, str]:
    """Returns advice for each key that may have been put in the wrong table."""
    homes = dict.fromkeys(TopSettings.model_fields, "Move it above the file's first table.")
    for section, kind in (FIXED | {"data": Dealing}).items():
        homes |= {key: f"Did you mean {section}.{key}?" for key in kind.model_fields}
    return homes


def _options_of_other_plugins(section: str, keys: set[str]) -> dict[str, str]:
    owners: defaultdict[str, list[str]] = defaultdict(list)
    for name in plugins.installed(PLUGIN_KINDS[section]):
        try:
            fields = settings_class(section, {"name": name}).model_fields
        except InputError:
            continue
        for key in keys & set(fields):
            owners[key].append(name)
    return {
        key: f"It is an option of {one_of(names)}: remove it, or change {section}.name."
        for key, names in owners.items()
    }


@dataclass(frozen=True)
class Slot:
    # The table's dotted path, such as "strategy" or "attacks.0".
    home: str
    # It may be a list of metrics, and then `field` is a place in it.
    table: Any
    field: Any
    kind: str

    @property
    def is_function(self) -> bool:
        return self.home in ("training", "evaluation.metrics")

    @property
    def key(self) -> str:
        """A metric in a list has the key that it has in the table which a run records."""
        return (
            f"{self.home}.{metric_name(self.name) if isinstance(self.field, int) else self.field}"
        )

    @property
    def name(self) -> Any:
        return self.table[self.field]


def slots(content: Mapping[str, Any]) -> Iterator[Slot]:
    for section in NAMES:
        given = content.get(section)
        numbered = enumerate(given) if isinstance(given, list) else ()
        for home, table in [(section, given), *((f"{section}.{n}", item) for n, item in numbered)]:
            if not isinstance(table, dict):
                continue
            if "name" in table and section in PLUGIN_KINDS:
                yield Slot(home, table, "name", PLUGIN_KINDS[section])
            if section == "training":
                code = (key for key in ("loss", "augmentation") if key in table)
                yield from (
                    Slot(home, table, k, "model") for k in code if not isinstance(table[k], list)
                )
            if section == "evaluation" and isinstance(asked := table.get("metrics"), list | dict):
                for key, own in asked.items() if isinstance(asked, dict) else enumerate(asked):
                    if callable(own) or ":" in str(own):
                        yield Slot("evaluation.metrics", asked, key, "model")
            if section in ("strategy", "privacy", "attacks"):
                yield from (Slot(home, table, key, key) for key in _NAMED_BY_KEY if key in table)


def expand_bare_classes(content: dict[str, Any]) -> None:
    """Lets a dict give a class, or a model's function, in place of a table that names it."""

    def table(given: Any) -> Any:
        return {"name": given} if callable(given) or isinstance(given, Settings) else given

    for section in PLUGIN_KINDS.keys() & content.keys():
        given = content[section]
        content[section] = list(map(table, given)) if isinstance(given, list) else table(given)


def anchor_files(content: dict[str, Any], folder: Path) -> None:
    for slot in slots(content):
        slot.table[slot.field] = plugins.anchored(slot.name, folder)


def name_classes(content: dict[str, Any]) -> None:
    """Replaces each class by a name, since tables hold text."""
    for slot in (slot for slot in slots(content) if not slot.is_function):
        if isinstance(slot.name, Settings):
            options = "beside it" if slot.field == "name" else f"in {slot.key}_options"
            raise InputError(
                f"{slot.key} is an instance of {type(slot.name).__name__}. Give the class itself, "
                f"and its options {options}."
            )
        if isinstance(slot.name, type) and not names_a_factory(slot.home, slot.name):
            found = plugins.find(slot.kind, slot.name, key=slot.key)
            slot.table[slot.field] = plugins.name_of(found)


def fill_in_options(content: dict[str, Any]) -> None:
    """Writes out each `<kind>_options` with its defaults, which a later version may change."""
    for slot in filter(_names_a_part, slots(content)):
        if slot.is_function:
            continue
        key = f"{slot.field}_options"
        given = slot.table.get(key, {})
        if slot.field in ("name", "input_randomizer") or not isinstance(given, dict):
            continue
        if options := plugins.build(slot.kind, slot.name, given, key=slot.key).table():
            slot.table[key] = options


def named_parts(content: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Returns, by setting, each name and the class or function that it stands for."""
    return {slot.key: (slot.name, _found(slot)) for slot in filter(_names_a_part, slots(content))}


def _names_a_part(slot: Slot) -> bool:
    """A plugin may have an option that only happens to be called after a kind."""
    if slot.is_function:
        return not str(slot.name).startswith(OBJECT_PREFIX)
    if slot.field == "name":
        return True
    owner = settings_class(slot.home.partition(".")[0], slot.table)
    return _NAMED_BY_KEY[slot.field] in owner.model_fields


def _found(slot: Slot) -> Any:
    if not isinstance(slot.name, str):
        return slot.name
    load = plugins.lookup if slot.kind == "model" else plugins.find
    return load(slot.kind, slot.name, key=slot.key)
