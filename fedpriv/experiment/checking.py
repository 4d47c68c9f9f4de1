"""Turns each table of an experiment into checked settings, with advice for misplaced keys."""

import sys
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from fedpriv.data.pooled import Dealing
from fedpriv.errors import InputError
from fedpriv.experiment import sections
from fedpriv.experiment.tables import TopSettings
from fedpriv.settings import plugin_files, plugins
from fedpriv.settings.base import Settings
from fedpriv.settings.validation import nearest, one_of, show, validate

if TYPE_CHECKING:
    from fedpriv.models.networks import Model

_SettingsT = TypeVar("_SettingsT", bound=Settings)


@dataclass(frozen=True)
class Named(Generic[_SettingsT]):
    name: str
    plugin: _SettingsT

    def table(self) -> dict[str, Any]:
        return {"name": self.name, **self.plugin.table()}


def read_model_table(table: Mapping[str, Any], folder: Path) -> "Named[Model]":
    """Reads a `[model]` table. `folder` is where a module that it names may lie."""
    name = sections.plugin_name("model", table)
    if isinstance(name, str) and ":" in name and not plugin_files.split(name):
        # These stay on the path, for the module's own later imports and for Ray's workers.
        sys.path += [place for place in (str(folder), str(Path.cwd())) if place not in sys.path]
    if not sections.names_a_factory("model", name):
        return read_named("model", table)
    from fedpriv.models.factory import factory_model

    model = Named(*factory_model(name))
    validate(Settings, _options(table), "model")
    return model


def read_top(content: Mapping[str, Any]) -> TopSettings:
    table = {key: value for key, value in content.items() if key not in sections.NAMES}
    hints = _homes()
    for key in table:
        if key not in hints and (match := nearest(key, sections.NAMES)):
            hints[key] = f"Did you mean the table [{match}]?"
    return validate(TopSettings, table, hints=hints)


def read_fixed(kind: type[_SettingsT], section: str, content: Mapping[str, Any]) -> _SettingsT:
    return validate(kind, read_table(section, content), section, hints=_homes())


def read_named(section: str, table: Mapping[str, Any]) -> Named[Any]:
    kind, options = sections.settings_class(section, table), _options(table)
    hints = _homes()
    if unknown := set(options) - set(kind.model_fields):
        hints |= _options_of_other_plugins(section, unknown)
    return Named(
        sections.plugin_name(section, table), validate(kind, options, section, hints=hints)
    )


def _options(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key != "name"}


def read_table(section: str, content: Mapping[str, Any]) -> dict[str, Any]:
    table = content.get(section, {})
    if not isinstance(table, dict):
        example = "mode" if section == "privacy" else "name"
        keyed = section in ("privacy", *sections.PLUGIN_KINDS) and isinstance(table, str)
        fix = f"Set {section}.{example} instead." if keyed else f"Put its keys under [{section}]."
        raise InputError(f"{section} = {show(table)} is not a table. {fix}")
    return table


def read_attack_tables(content: Mapping[str, Any]) -> list[dict[str, Any]]:
    tables = content.get("attacks", [])
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise InputError(
            f"attacks = {show(tables)} is not a list of tables. Start each attack with [[attacks]] "
            'and give it a name, as in attacks = [{name = "membership"}].'
        )
    return tables


def _homes() -> dict[str, str]:
    """Returns advice for each key that may have been put in the wrong table."""
    homes = dict.fromkeys(TopSettings.model_fields, "Move it above the file's first table.")
    for section, kind in (sections.FIXED | {"data": Dealing}).items():
        homes |= {key: f"Did you mean {section}.{key}?" for key in kind.model_fields}
    return homes


def _options_of_other_plugins(section: str, keys: set[str]) -> dict[str, str]:
    owners: defaultdict[str, list[str]] = defaultdict(list)
    for name in plugins.installed(sections.PLUGIN_KINDS[section]):
        try:
            fields = sections.settings_class(section, {"name": name}).model_fields
        except InputError:
            continue
        for key in keys & set(fields):
            owners[key].append(name)
    return {
        key: f"It is an option of {one_of(names)}: remove it, or change {section}.name."
        for key, names in owners.items()
    }
