"""Drafts an experiment for data that has been inspected, with its `[data.columns]`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import tomli_w

from fedpriv.data.files import MOST_CATEGORIES
from fedpriv.data.inspection import ColumnFacts, Hints, Inspection
from fedpriv.data.ratings import holds_ratings, rating_columns
from fedpriv.data.roles import are_few_classes
from fedpriv.data.tables.cells import name_key
from fedpriv.data.tables.columns import setting_of, toml_key
from fedpriv.data.text.files import FOLDER, TEXT
from fedpriv.errors import InputError
from fedpriv.experiment.matching import strategy_with
from fedpriv.settings.base import show

_LABELS = ("label", "target", "outcome", "class", "y", "diagnosis", "result")
_SITES = ("client", "site", "hospital", "clinic", "centre", "center", "device", "branch", "school")
_PERSONS = ("person", "patient", "subject", "participant", "user", "customer")
_GUESSES = {
    "label": "The label is {} (data.label).",
    "client_column": "Each value of {} is a client (data.client_column).",
    "person_column": "Each value of {} is a person (data.person_column).",
}
# With fewer, the noise that hides one whole client drowns the sum.
_CLIENTS_FOR_CLIENT_LEVEL = 100
_ROWS_OF_A_CLIENT = 20
_COLUMNS_NOTE = """\
# Names and types count as public. A run with noise spends some of its budget on the scales and
# classes. To save that, give the bounds and categories that are known without a look at the data.
"""


class Draft(NamedTuple):
    toml: str
    # A sentence for each thing that was guessed, with the setting that decides it.
    guesses: list[str]


def draft_experiment(found: Inspection, hints: Hints, *, path: str) -> Draft:
    """Raises InputError if no column can be the label."""
    guessed = {key: way for table in found.tables for key, way in table.guessed.items()}
    # A run with noise does not leave out such rows by itself, and the setting is for one file.
    is_inferred = len(found.tables) == 1 and found.tables[0].inferred
    skipped = {"skip_rows": found.tables[0].left_out} if is_inferred else {}
    data = {"path": path, **guessed, **skipped, **hints.reading}
    is_plain = not (hints.roles or hints.columns) and found.source == "table"
    if is_plain and holds_ratings(found.tables[0]):
        return _for_ratings(found, {"name": "ratings", **data})
    texts = _column_of_texts(found, hints)
    if texts and (hints.text_column or found.source == "text" or not _has_inputs(found, hints)):
        return _for_texts(found, data, texts, hints)
    roles = _roles(found, hints.roles)
    label, has_tensors = roles["label"], found.tables[0].tensor is not None
    guesses = []
    if found.source in ("table", "huggingface"):
        data |= {key: column.name for key, column in roles.items()}
        guesses = [_GUESSES[k].format(show(data[k])) for k in roles if k not in hints.roles]
    if found.source == "huggingface":
        data = {"name": found.source, **data} | ({"split": hints.split} if hints.split else {})
    if found.has_image_files:
        # A linear model learns far more from these than from pixels.
        data |= {"size": [32, 32], "features": "gradients"}
    clients = _clients(found, roles, data)
    declarations = {}
    for column in found.columns:
        drafted = {}
        if column is label:
            drafted = {"type": _label_type(label, found.rows)}
        elif not has_tensors and column not in roles.values():
            is_vast = column.kind == "category" and column.distinct > MOST_CATEGORIES
            drafted = {"type": "ignore" if column.unused_because or is_vast else column.kind}
        stated = column.stated.table()
        if declaration := stated if column.stated.is_public else drafted | stated:
            declarations[column.name] = declaration
    if not label.stated.type:
        has_classes = declarations[label.name]["type"] == "category"
        guesses.append(_task_guess(label, has_classes=has_classes))
    if texts:
        guesses.append(
            f"To learn from the texts in {show(texts.name)}, inspect again with data.text_column."
        )
    settings = _settings(clients, has_persons="person_column" in roles)
    text = tomli_w.dumps({"data": data})
    lines = "".join(f"{toml_key(name)} = {_inline(own)}\n" for name, own in declarations.items())
    text = f"{text}\n{_COLUMNS_NOTE}[data.columns]\n{lines}\n{tomli_w.dumps(settings)}"
    return Draft(text, guesses)


def _clients(found: Inspection, roles: Mapping[str, ColumnFacts], data: dict[str, Any]) -> int:
    """Returns their number, which goes into `data` where the rows are to be dealt out."""
    if "client_column" in roles:
        return roles["client_column"].distinct
    if (sites := len({table.site for table in found.tables})) > 1:
        return sites
    many = found.rows >= 2 * _CLIENTS_FOR_CLIENT_LEVEL * _ROWS_OF_A_CLIENT
    data["clients"] = count = 2 * _CLIENTS_FOR_CLIENT_LEVEL if many else min(4, found.rows)
    return count


def _column_of_texts(found: Inspection, hints: Hints) -> ColumnFacts | None:
    if name := TEXT if found.source == "text" else hints.text_column:
        name = found.tables[0].column(name, "data.text_column").name
    return next((c for c in found.columns if (c.name == name if name else c.is_prose)), None)


def _has_inputs(found: Inspection, hints: Hints) -> bool:
    roles = _roles(found, hints.roles, needs_label=False).values()
    usable = [c for c in found.columns if not c.unused_because and c not in roles]
    return bool(usable) or found.tables[0].tensor is not None


def _for_texts(found: Inspection, data: dict[str, Any], texts: ColumnFacts, hints: Hints) -> Draft:
    """The texts are classified if some column can be their label."""
    are_files = found.source == "text"
    others = replace(found, columns=[c for c in found.columns if c is not texts])
    roles = _roles(
        others, ({"label": FOLDER} if are_files else {}) | hints.roles, needs_label=False
    )
    data = {"name": "huggingface-text" if found.source == "huggingface" else "text", **data}
    data |= {key: column.name for key, column in roles.items()}
    data |= {"split": hints.split} if hints.split else {}
    guesses = [_GUESSES[key].format(show(data[key])) for key in roles if key not in hints.roles]
    if not are_files:
        data["text_column"] = texts.name
        guesses.append(f"The model reads only the texts in {show(texts.name)} (data.text_column).")
    clients = _clients(found, roles, data)
    if label := roles.get("label"):
        stated = label.stated.table()
        data["columns"] = {label.name: {"type": _label_type(label, found.rows)} | stated}
        guesses.append("To predict each next token instead, remove data.label from the experiment.")
    settings = _settings(clients, has_persons="person_column" in roles)
    return Draft(tomli_w.dumps({"data": data, **settings}), guesses)


def _roles(
    found: Inspection, chosen: Mapping[str, str], *, needs_label: bool = True
) -> dict[str, ColumnFacts]:
    by_name = {name_key(column.name): column for column in found.columns}
    roles = {}
    for key, name in chosen.items():
        if not (column := by_name.get(name_key(found.tables[0].column(name, f"data.{key}").name))):
            raise InputError(f"data.{key} = {show(name)} is an empty column. Choose another.")
        roles[key] = column
    label = roles.get("label") or _guessed_label(found, list(roles.values()))
    if needs_label and not label:
        raise _without_a_label(found)
    ids = [c for c in found.columns if c is not label and c.can_be_ids]
    person = roles.get("person_column") or _named(ids, _PERSONS)
    client = roles.get("client_column") or _named([c for c in ids if c is not person], _SITES)
    sites = len({table.site for table in found.tables})
    if not client and person and sites == 1 and person.distinct < found.rows / 2:
        client = person
    guessed = {"label": label, "client_column": client}
    guessed["person_column"] = None if person is client else person
    return {key: own for key, own in guessed.items() if own} | roles


def _guessed_label(found: Inspection, taken: list[ColumnFacts]) -> ColumnFacts | None:
    """Goes by the name, or else takes the last column that has something to predict."""
    varied = [c for c in found.columns if c.distinct > 1 and c.kind != "date" and c not in taken]
    usable = [c for c in varied if not c.unused_because and not _named([c], _SITES + _PERSONS)]
    filled = [c for c in usable if 2 * c.missing < found.rows]
    # A column with a label's name is the label even where it could be no input.
    repeating = [c for c in varied if 2 * c.distinct <= found.rows]
    return _named(usable + repeating, _LABELS) or next(reversed(filled or usable), None)


def _without_a_label(found: Inspection) -> InputError:
    if found.source == "arrays" and not found.tables[0].find("label"):
        return InputError(f"{found.path} holds no labels. Save them beside the inputs.")
    return InputError(
        f"{found.path} has no column that could be the label: each is constant, a date, an id or "
        "free text. Give rows with at least two different labels, or set data.label."
    )


def _named(columns: Sequence[ColumnFacts], words: Sequence[str]) -> ColumnFacts | None:
    bare = [(re.sub(r"(id|no|nr|name|number|#)$", "", name_key(c.name)), c) for c in columns]
    return next((column for word in words for name, column in bare if name == word), None)


def _label_type(label: ColumnFacts, rows: int) -> str:
    if label.kind != "number" or not label.extent or label.stated.type:
        return label.kind
    low, high = label.extent
    # Classes are numbered from 0 or 1 without a gap, however many there are.
    are_numbered = low in (0, 1) and high - low + 1 == label.distinct <= rows / 2
    are_classes = are_few_classes(label.distinct, rows) or (
        are_numbered and _named([label], _LABELS)
    )
    return "category" if label.categories and are_classes else "number"


def _task_guess(label: ColumnFacts, *, has_classes: bool) -> str:
    guess = "The task is regression, as the label holds amounts."
    if has_classes:
        guess = f"The task is classification, with {len(label.categories):,} classes."
    if label.kind != "number" or not label.categories:
        return guess
    task, kind = ("regression", "number") if has_classes else ("classification", "category")
    return f'{guess} For {task}, inspect again with {setting_of(label.name, "type")} = "{kind}".'


def _settings(clients: int, *, has_persons: bool) -> dict[str, Any]:
    """It says nothing of training, so that all of that is derived."""
    if clients >= _CLIENTS_FOR_CLIENT_LEVEL:
        privacy = {"mode": "central", "unit": "client", "epsilon": 4.0}
        return {"sampling": {"rate": 0.25}, "privacy": privacy}
    unit = "person" if has_persons else "record"
    return {"privacy": {"mode": "local", "unit": unit, "epsilon": 4.0}}


def _for_ratings(found: Inspection, data: Mapping[str, Any]) -> Draft:
    user, item, rating = rating_columns(found.tables[0], gaps=True)
    experiment = {
        "rounds": 30,
        "data": data,
        "training": {"weight_decay": 0.1},
        "sampling": {"clients_per_round": 100} if len(user.distinct) > 200 else {"name": "all"},
        "privacy": {"mode": "none"},
        "strategy": {"name": strategy_with(lambda traits: traits.rows)},
    }
    guess = (
        f"The task is to predict the rating {show(rating.name)} that the user {show(user.name)} "
        f"gives the item {show(item.name)}. For a plain table, inspect again with data.label set."
    )
    return Draft(tomli_w.dumps(experiment), [guess])


def _inline(value: Any) -> str:
    """tomli-w would give each column a table of its own, and each category a line."""
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{key} = {_inline(item)}' for key, item in value.items())} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    return tomli_w.dumps({"value": value}).partition(" = ")[2].rstrip("\n")
