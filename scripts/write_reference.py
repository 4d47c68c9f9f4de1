"""Writes docs/reference/settings.md from the settings' docstrings and the commands' help."""

import ast
import inspect
import json
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from fedpriv.cli.app import app
from fedpriv.deploy.party_settings import ServerSettings, SiteSettings
from fedpriv.experiment import sections
from fedpriv.experiment.settings import TopSettings
from fedpriv.settings import plugins
from fedpriv.settings.base import OnlyWith, Settings
from fedpriv.studies import study

PAGE = Path(__file__).parents[1] / "docs/reference/settings.md"

_OPENING = """\
# Commands and settings

<!-- Written by scripts/write_reference.py. Change the docstrings, and run it again. -->

This page lists the [commands](#commands), the [settings of an experiment](#experiments), the
[parts that a key names](#parts-that-a-key-names), and the keys of [study files](#study-files) and
[a deployment's files](#a-deployments-files). A key with a blank default may be left out. The
[glossary](glossary.md) explains the terms."""
_EXPERIMENTS = """\
## Experiments

An experiment is one UTF-8 TOML file, or a dict of the same shape. It inherits nothing, and only
`[data]` and `[privacy]` are needed. Paths start from the file's folder. An unknown key, a key
that has no effect with the other settings, and an unsound combination are errors. A setting that
is sound but useless gets a warning and runs. A `name` may also be [a plugin](plugins.md)."""
# In the order of the page. A table that is not named here comes after these.
_LEADS = {
    "data": "Without a `name`, the other keys and the path decide it. "
    "See [Data](../guides/data.md).",
    "model": "The default suits the data, and is mostly `linear`. "
    "See [Models](../guides/models.md).",
    "training": "What each client does in a round.",
    "sampling": "Without a `name`, the option that is present decides; with neither, it is `all`.",
    "privacy": "[Choosing a trust model](../guides/trust.md) says what each combination earns.",
    "strategy": "The default is `fedavg`. See [Methods](../concepts/methods.md) and "
    "[Flower](../guides/flower.md).",
    "poisoning": "M and s are the honest uploads' mean and deviation. See "
    "[Poisoning](../concepts/methods.md#poisoning).",
    "attacks": "There may be any number. See [Attacks](../guides/attacks.md).",
    "statistics": "There may be any number. See [Statistics](../guides/statistics.md).",
    "guard": "[Guard rules](../guides/guard.md) has the built-in rules, and the metrics "
    "that yours may read.",
    "evaluation": "These change neither the model nor its privacy.",
    "engine": "These change no run's privacy. See [Speed and scale](../guides/scale.md) and "
    "[Ray clusters](../guides/cluster.md).",
    "tracking": "See [Tracking](../guides/tracking.md).",
}
_NAMED_BY = {
    "rule": "strategy.rule",
    "randomizer": "privacy.randomizer",
    "server_noise": "privacy.server_noise",
    "encoder": "privacy.encoder",
    "input_randomizer": "attacks.input_randomizer",
}
_TYPE_NAMES = {bool: "flag", int: "integer", float: "number", str: "text", dict: "table"}
_BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}
# Limits beyond these only keep the arithmetic finite, and would clutter the page.
_SMALLEST_SHOWN, _LARGEST_SHOWN = 1e-6, 1e4
_COLUMNS = ("Key", "Type", "Default", "Meaning")


def page() -> str:
    """Raises ValueError for a setting, a plugin or a flag that lacks its sentence."""
    blocks = [_OPENING, *_commands(), _EXPERIMENTS, *_fixed("### Top level", TopSettings)]
    for name in dict.fromkeys([*_LEADS, *sections.NAMES]):
        heading = f"### `[[{name}]]`" if name in sections.LISTS else f"### `[{name}]`"
        blocks += [heading, _LEADS.get(name, "")]
        if name in sections.FIXED:
            blocks += _fixed("", sections.FIXED[name], home=name)
        else:
            blocks += _kind(sections.PLUGIN_KINDS[name], home=name)
    blocks += ["## Parts that a key names", "Their options go in the `_options` table beside it."]
    for kind, key in _NAMED_BY.items():
        blocks += [f"### `{key}`", *_kind(kind, home=key)]
    blocks += [
        "## Study files",
        "[Studies](../guides/studies.md) explains `base`, `[sweep]` and `[tune]`.",
        *_fixed("", study.StudySettings),
        *_fixed("### `[[variants]]`", study._VariantSettings),
        *_fixed("### `[limits]`", study.Limits),
        "## A deployment's files",
        "`fedpriv deploy init` writes them. See [Deployment](../guides/deployment.md).",
        *_fixed("### `site.toml`", SiteSettings),
        *_fixed("### `server.toml`", ServerSettings),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _commands() -> Iterator[str]:
    commands = dict(_leaves("fedpriv", typer.main.get_command(app)))
    flags = {name: _flags(name, command) for name, command in commands.items()}
    uses = Counter(flag for own in flags.values() for flag in own)
    common = [flag for flag in uses if uses[flag] > 2]
    rows = [("`fedpriv`", "`--version`", "Show the version.")]
    for name, command in commands.items():
        shared = ", ".join(flag[0] for flag in flags[name] if flag in common)
        rows.append((f"`{' '.join([name, *_arguments(command)])}`", shared, _line(command.help)))
        rows += [("", *flag) for flag in flags[name] if flag not in common]
    yield "## Commands"
    yield "[Running experiments](../guides/running.md) explains overrides and exit statuses."
    yield _table(("Common flag", "Meaning"), common)
    yield _table(("Command", "Flags", "Meaning"), rows)


def _arguments(command: Any) -> Iterator[str]:
    for given in (p for p in command.params if p.param_type_name == "argument"):
        word = (given.metavar or given.name).upper()
        yield word if given.required else f"[{word}]"


def _line(text: str) -> str:
    return " ".join(text.split())


def _leaves(name: str, command: Any) -> Iterator[tuple[str, Any]]:
    if not hasattr(command, "commands"):
        yield name, command
    for word, inner in getattr(command, "commands", {}).items():
        yield from _leaves(f"{name} {word}", inner)


def _flags(name: str, command: Any) -> list[tuple[str, str]]:
    found = []
    for flag in (p for p in command.params if p.param_type_name == "option" and not p.hidden):
        if not flag.help:
            raise ValueError(f"{name} {flag.opts[0]} has no help.")
        spelling = " ".join([" / ".join(flag.opts + flag.secondary_opts), flag.metavar or ""])
        usual = f" By default {flag.default}." if flag.default and not flag.is_flag else ""
        found.append((f"`{spelling.strip()}`", flag.help + usual + flag.required * " Required."))
    return found


def _fixed(heading: str, settings: type[Settings], home: str = "") -> Iterator[str]:
    yield heading
    yield _table(_COLUMNS, (_row(settings, key) for key in settings.model_fields))
    yield from _inner_tables([settings], home)


def _kind(kind: str, home: str) -> Iterator[str]:
    """Lists the built-in plugins, and then each option once, with the plugins that have it."""
    points = plugins.installed(kind).items()
    classes = {name: p.load() for name, p in points if p.value.startswith("fedpriv.")}
    yield _table(("Name", "Is"), ((f"`{name}`", _summary(each)) for name, each in classes.items()))
    owners, groups = defaultdict(list), defaultdict(list)
    for name, plugin in classes.items():
        for key in plugin.model_fields:
            owners[_row(plugin, key)].append(name)
    for row, names in owners.items():
        groups[tuple(names)].append(row)
    rows = [
        ("" if place else _some_of(names, classes), *row)
        for names in sorted(groups, key=lambda names: (len(names) < len(classes), len(names) == 1))
        for place, row in enumerate(groups[names])
    ]
    yield _table(("For", *_COLUMNS), rows)
    yield from _inner_tables(classes.values(), home)


def _inner_tables(classes: Iterable[type[Settings]], home: str) -> Iterator[str]:
    headings = {}
    for key, field in (item for settings in classes for item in settings.model_fields.items()):
        for inner, container in _settings_in(field.annotation):
            path = f"{home}.{key}"
            spellings = {dict: f"[{path}.NAME]", list: f"[[{path}]]"}
            headings[inner] = f"#### `{spellings.get(container, f'[{path}]')}`"
    for inner, heading in headings.items():
        yield from _fixed(heading, inner)


def _settings_in(hint: Any, container: Any = None) -> Iterator[tuple[type[Settings], Any]]:
    origin = get_origin(hint)
    if origin is None and isinstance(hint, type) and issubclass(hint, Settings):
        yield hint, container
    for part in get_args(hint):
        yield from _settings_in(part, origin if origin in (dict, list) else container)


def _row(settings: type[Settings], key: str) -> tuple[str, str, str, str]:
    field = settings.model_fields[key]
    sentences = [_meaning(settings, key)]
    marks = [mark for mark in field.metadata if isinstance(mark, OnlyWith)]
    for mark in filter(None, marks or [settings.unmet_condition(key, {})]):
        sentences.append(_condition(mark, settings))
    sentences += [f"Only without `{a}`." for a, b in settings.alternatives if b == key]
    kind = _type(field.annotation, field.metadata)
    if sentences[0].startswith("From Python"):
        kind = "object"
    if key in _NAMED_BY:
        kind = f"[name](#{_NAMED_BY[key].replace('.', '')})"
    return f"`{key}`", kind, _default(field), " ".join(dict.fromkeys(sentences))


def _meaning(settings: type[Settings], key: str) -> str:
    """A field that only changes an inherited default keeps the inherited sentence."""
    for base in settings.__mro__:
        if issubclass(base, Settings) and key in (sentences := _docstrings(base)):
            return sentences[key]
    raise ValueError(f"{settings.__name__}.{key} has no docstring on the line under it.")


@cache
def _docstrings(settings: type[Settings]) -> dict[str, str]:
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(settings))).body
    found = {}
    for field, below in pairwise(definition.body):
        match field, below:
            case ast.AnnAssign(target=ast.Name(key)), ast.Expr(ast.Constant(str(text))):
                found[key] = _line(text)
    return found


def _summary(plugin: type[Settings]) -> str:
    if not plugin.__doc__:
        raise ValueError(f"{plugin.__name__} has no docstring.")
    return _line(plugin.__doc__.split("\n\n")[0])


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default_factory or field.default is None:
        return ""
    return f"`{json.dumps(field.default)}`"


def _type(hint: Any, marks: Iterable[Any] = ()) -> str:
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return _type(parts[0], [*parts[1:], *marks])
    if origin in (Union, UnionType):
        return " or ".join(dict.fromkeys(_type(p, marks) for p in parts if p is not NoneType))
    if origin is Literal:
        return ", ".join(f"`{value}`" for value in parts)
    if origin in (list, tuple):
        return "list"
    if origin is None and isinstance(hint, type) and issubclass(hint, Settings):
        return "table"
    name = _TYPE_NAMES.get(origin or hint, "object")
    return f"{name} {_bounds(marks)}".strip() if hint in (int, float) else name


def _bounds(marks: Iterable[Any]) -> str:
    limits = [limit for mark in marks for limit in getattr(mark, "metadata", [mark])]
    found = {
        sign: getattr(m, name) for name, sign in _BOUNDS.items() for m in limits if hasattr(m, name)
    }
    if 0 < found.get("≥", 0) < _SMALLEST_SHOWN:
        found = {">": 0, **{sign: value for sign, value in found.items() if sign != "≥"}}
    return ", ".join(f"{sign} {v:g}" for sign, v in found.items() if v <= _LARGEST_SHOWN)


def _condition(mark: OnlyWith, settings: type[Settings]) -> str:
    if mark.values == (None,):
        return f"Only without `{mark.key}`."
    others = [
        v for v in get_args(settings.model_fields[mark.key].annotation) if v not in mark.values
    ]
    if len(others) == 1 < len(mark.values) and isinstance(others[0], str):
        return f"Not where `{mark.key}` is `{others[0]}`."
    values = " or ".join(f"`{value}`" for value in mark.values)
    return (
        f"Only where `{mark.key}` is {values}{mark.otherwise and f', or where {mark.otherwise}'}."
    )


def _some_of(names: tuple[str, ...], everyone: Mapping[str, Any]) -> str:
    others = [name for name in everyone if name not in names]
    if len(others) >= len(names) - 1 and others:
        return ", ".join(f"`{name}`" for name in names)
    return " but ".join(filter(None, ["all", ", ".join(f"`{name}`" for name in others)]))


def _table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows]
    return (
        "\n".join([f"| {' | '.join(header)} |", "|---" * len(header) + "|", *lines])
        if lines
        else ""
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
