"""Drafts an experiment for data that has been inspected, with its `[data.columns]`."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import tomli_w

from fedpriv.data.files import MOST_CATEGORIES
from fedpriv.data.inspection import ColumnFacts, Inspection
from fedpriv.data.ratings import holds_ratings, rating_columns
from fedpriv.data.roles import MOST_GUESSED_CLASSES
from fedpriv.data.tables.cells import name_key
from fedpriv.data.tables.columns import toml_key
from fedpriv.data.tables.dates import date_of
from fedpriv.errors import InputError
from fedpriv.experiment.matching import strategy_with

_LABELS = ("label", "target", "outcome", "class", "y", "diagnosis", "result")
_SITES = ("client", "site", "hospital", "clinic", "centre", "center", "device", "branch", "school")
_PERSONS = ("person", "patient", "subject", "participant", "user", "customer")
# With fewer, the noise that hides one whole client drowns the sum.
_CLIENTS_FOR_CLIENT_LEVEL = 100
_ROWS_OF_A_CLIENT = 20
_COLUMNS_NOTE = """\
# Drafted from the rows themselves. Bounds and categories count as public, so replace each with
# what is known without the data: a rare category or an extreme bound can give a person away.
"""


def draft_experiment(
    found: Inspection, *, path: str, reading: Mapping[str, Any], chosen: Mapping[str, Any]
) -> str:
    """Returns TOML. `chosen` may name the label, the clients' column and the persons'."""
    if found.source == "table" and not chosen and holds_ratings(found.tables[0]):
        return tomli_w.dumps(_for_ratings({"name": "ratings", "path": path, **reading}, found))
    if not found.columns:
        raise InputError(f"{found.path} holds no labels. Save them beside the inputs.")
    roles = _roles(found, chosen)
    guessed = {key: way for table in found.tables for key, way in table.guessed.items()}
    data = {"path": path, **guessed, **reading}
    if found.source == "table":
        data |= {key: column.name for key, column in roles.items()}
    elif found.source == "image-folder":
        data["size"] = [32, 32]
    sites = len({table.site for table in found.tables})
    clients = len(roles["client_column"].categories) if "client_column" in roles else sites
    if "client_column" not in roles and sites == 1:
        many = found.rows >= 2 * _CLIENTS_FOR_CLIENT_LEVEL * _ROWS_OF_A_CLIENT
        clients = data["clients"] = 2 * _CLIENTS_FOR_CLIENT_LEVEL if many else min(4, found.rows)
    settings = _settings(clients, has_persons="person_column" in roles)
    lines = [
        f"{toml_key(column.name)} = {_inline(_declaration(column, roles))}\n"
        for column in found.columns
        if column is roles["label"] or not any(column is other for other in roles.values())
    ]
    text = tomli_w.dumps({"rounds": settings.pop("rounds"), "data": data})
    return f"{text}\n{_COLUMNS_NOTE}[data.columns]\n{''.join(lines)}\n{tomli_w.dumps(settings)}"


def _roles(found: Inspection, chosen: Mapping[str, Any]) -> dict[str, ColumnFacts]:
    by_name = {name_key(column.name): column for column in found.columns}
    roles = {
        key: by_name[name_key(found.tables[0].column(str(name), f"data.{key}").name)]
        for key, name in chosen.items()
    }
    if "label" not in roles:
        usable = [column for column in found.columns if column.kind != "date"]
        usable = [c for c in usable if not c.unused_because and c not in roles.values()]
        roles["label"] = _named(usable, _LABELS) or (usable or found.columns)[-1]
    ids = [c for c in found.columns if c is not roles["label"] and c.categories and not c.missing]
    person = roles.get("person_column") or _named(ids, _PERSONS)
    client = roles.get("client_column") or _named(ids, _SITES)
    if not client and person and len(found.tables) == 1 and len(person.categories) < found.rows / 2:
        client = person
    guessed = {"client_column": client, "person_column": None if person is client else person}
    return {"label": roles["label"]} | {k: c for k, c in guessed.items() if c} | roles


def _named(columns: Sequence[ColumnFacts], words: Sequence[str]) -> ColumnFacts | None:
    bare = [(re.sub(r"(id|no|nr|name|number|#)$", "", name_key(c.name)), c) for c in columns]
    return next((column for word in words for name, column in bare if name == word), None)


def _declaration(column: ColumnFacts, roles: Mapping[str, ColumnFacts]) -> dict[str, Any]:
    is_label = column is roles["label"]
    is_vast = column.kind == "category" and len(column.categories) > MOST_CATEGORIES
    if not is_label and (column.unused_because or is_vast):
        return {"type": "ignore"}
    if column.kind == "category":
        return {"categories": column.categories} if column.categories else {"type": "category"}
    if is_label and 0 < len(column.categories) <= MOST_GUESSED_CLASSES:
        return {"categories": list(map(int, column.categories))}
    stated = {"bounds": _bounds(column)} if column.extent else {"type": column.kind}
    return stated | ({"missing": column.missing_codes} if column.missing and not is_label else {})


def _bounds(column: ColumnFacts) -> list[Any]:
    """Rounded outwards, so that they are not two persons' own values."""
    assert column.extent
    low, high = column.extent
    if column.kind == "date":
        first, last = date_of(low), date_of(high)
        return [f"{first.year:04}-01-01", f"{last.year:04}-12-31"]
    step = 10.0 ** math.floor(math.log10((high / 2 - low / 2) or abs(high) or 1) + 0.3)
    ends = math.floor(low / step), max(math.ceil(high / step), math.floor(low / step) + 1)
    rounded = [float(f"{end * step:.15g}") for end in ends]
    return [int(end) if end.is_integer() and abs(end) < 1e15 else end for end in rounded]


def _settings(clients: int, *, has_persons: bool) -> dict[str, Any]:
    if clients >= _CLIENTS_FOR_CLIENT_LEVEL:
        return {
            "rounds": 40,
            "training": {"learning_rate": 0.2, "epochs": 2},
            "sampling": {"rate": 0.25},
            "privacy": {"mode": "central", "unit": "client", "epsilon": 4.0, "clip_norm": 0.3},
        }
    unit = "person" if has_persons else "record"
    return {
        "rounds": 20,
        "training": {"learning_rate": 0.2, "batch_size": 64},
        "privacy": {"mode": "local", "unit": unit, "epsilon": 4.0, "clip_norm": 1.0},
    }


def _for_ratings(data: Mapping[str, Any], found: Inspection) -> dict[str, Any]:
    users = len(rating_columns(found.tables[0], gaps=True)[0].distinct)
    return {
        "rounds": 30,
        "data": data,
        "training": {"weight_decay": 0.1},
        "sampling": {"clients_per_round": 100} if users > 200 else {"name": "all"},
        "privacy": {"mode": "none"},
        "strategy": {"name": strategy_with(lambda traits: traits.rows)},
    }


def _inline(value: Any) -> str:
    """tomli-w would give each column a table of its own, and each category a line."""
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{key} = {_inline(item)}' for key, item in value.items())} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    return tomli_w.dumps({"value": value}).partition(" = ")[2].rstrip("\n")
