"""Changes a study from outside its file, as `--set` does an experiment."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedpriv.data.kinds import anchor_paths
from fedpriv.errors import InputError
from fedpriv.experiment.overrides import apply_overrides, dotted
from fedpriv.experiment.parts import anchor_files
from fedpriv.experiment.reading import Document
from fedpriv.settings.validation import plain, show

_SET_AT_THE_TOP = {"seed": "seeds", "privacy.adjacency": "adjacency"}


def change_study(
    content: dict[str, Any], overrides: Mapping[str, Any], own_keys: Collection[str]
) -> dict[str, Any]:
    """Makes the changes to the study's own keys in place, and returns those meant for its base."""
    for_base = {}
    for key, given in overrides.items():
        head, _, rest = key.partition(".")
        value, varied = plain(given), [*_grids(content, "sweep"), *_grids(content, "tune")]
        if key in _SET_AT_THE_TOP:
            raise InputError(f"A study sets {key} for all its runs. Use {_SET_AT_THE_TOP[key]}.")
        if head in ("base", "set", "variants"):
            raise InputError(
                f"{key} can be changed only in the study's file. To change the base, name its "
                "setting alone, like data.clients."
            )
        if head in ("sweep", "tune"):
            _change_grids(content, head, rest, value)
        elif head in own_keys:
            _change_own(content, key, value)
        elif any(key in grid for grid in varied):
            _fix(varied, key, value)
        else:
            for_base[key] = value
    return for_base


def changed_base(base: Document, changes: Mapping[str, Any], folder: Path) -> Document:
    """Paths in the changes are relative to `folder`, and those in the base to its own."""
    if not changes:
        return base
    content = apply_overrides(base.content, {})
    anchor_files(content, base.folder)
    content = apply_overrides(content, changes)
    anchor_files(content, folder)
    if isinstance(content.get("data"), dict):
        anchor_paths(content["data"], folder)
    return replace(base, content=content)


def _grids(content: dict[str, Any], name: str) -> list[dict[str, Any]]:
    """Returns the tables of that name, with dotted keys. The reader refuses what is no table."""
    holders = [content, *_listed(content.get("variants"))]
    tables = [table for holder in holders for table in _listed(holder.get(name))]
    for table in tables:
        flat = dict(dotted(table))
        table.clear()
        table.update(flat)
    return tables


def _listed(value: Any) -> list[dict[str, Any]]:
    values = value if isinstance(value, list) else [value]
    return [table for table in values if isinstance(table, dict)]


def _change_grids(content: dict[str, Any], name: str, key: str, values: Any) -> None:
    content.setdefault(name, {})
    grids = _grids(content, name)
    if not key and values is not None:
        raise InputError(
            f"{name} = {show(values)} names no setting. Write it like {name}.rounds=[10,20]."
        )
    if values is None and not any(key in grid if key else grid for grid in grids):
        _refuse_removal(f"{name}.{key}".rstrip("."))
    for grid in grids:
        if not key:
            grid.clear()
        elif values is None:
            grid.pop(key, None)
        else:
            grid[key] = values


def _change_own(content: dict[str, Any], key: str, value: Any) -> None:
    head, _, rest = key.partition(".")
    table = content.setdefault(head, {}) if rest else content
    if not isinstance(table, dict):
        raise InputError(f"{key} does not name a setting, since {head} is not a table.")
    if value is not None:
        table[rest or head] = value
    elif table.pop(rest or head, None) is None:
        _refuse_removal(key)


def _fix(grids: list[dict[str, Any]], key: str, value: Any) -> None:
    if value is None:
        raise InputError(f"{key} is varied by the study. Remove sweep.{key} or tune.{key}.")
    for grid in grids:
        if key in grid:
            grid[key] = [value]


def _refuse_removal(key: str) -> None:
    raise InputError(f"{key} is not in the study, so it cannot be removed. Check the key.")
