"""Digests of code that no single file stands for: a notebook's class, and fedpriv itself."""

import hashlib
from collections.abc import Iterator
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

# A class's bookkeeping, which says where it stands and not what it does.
_PLACES = ("__firstlineno__", "__module__", "__static_attributes__", "__slotnames__")
_WITHOUT_CODE = ("docker", "experiments")


def fingerprint(part: Any) -> str:
    """Follows the bytecode into the functions, classes and plain values that it names.

    It is the same in any process with this version of Python. Of any other object, such as an
    array, it sees the type alone.
    """
    home = (part.func if isinstance(part, partial) else part).__module__
    return hashlib.sha256(repr(list(_pieces(part, home, set()))).encode()).hexdigest()


@cache
def own_code() -> str:
    """Researchers edit the built-in parts too, and the version number does not show that.

    It is the same for a checkout and for its wheel, whose folders lie differently.
    """
    sources = {}
    for package in ("fedpriv", "fedpriv.clients", "fedpriv.strategies"):
        folder = Path(str(import_module(package).__file__)).parent
        for path in folder.rglob("*.py"):
            parts = (*package.split("."), *path.relative_to(folder).parts)
            if parts[1] not in _WITHOUT_CODE:
                sources[parts] = path.read_bytes()
    return hashlib.sha256(b"".join(sources[parts] for parts in sorted(sources))).hexdigest()


def _pieces(thing: Any, home: str, seen: set[int]) -> Iterator[Any]:
    if thing is None or isinstance(thing, str | bytes | int | float):
        yield thing
    elif isinstance(thing, set | frozenset):
        yield sorted(repr(list(_pieces(item, home, seen))) for item in thing)
    elif isinstance(thing, type | FunctionType) and (thing.__module__ != home or id(thing) in seen):
        yield thing.__qualname__
    else:
        if isinstance(thing, type | FunctionType):
            seen.add(id(thing))
        yield type(thing).__name__
        for item in _contents(thing):
            yield from _pieces(item, home, seen)


def _contents(thing: Any) -> list[Any]:
    if isinstance(thing, tuple):
        return list(thing)
    if isinstance(thing, list | dict):
        # Constants are plain values. Anything else in one may be a cache or a log.
        items = thing.items() if isinstance(thing, dict) else enumerate(thing)
        return [item for item in items if isinstance(item[1], str | int | float | tuple)]
    if isinstance(thing, CodeType):
        return [thing.co_code, thing.co_names, *thing.co_consts]
    if isinstance(thing, FunctionType):
        cells = [cell.cell_contents for cell in thing.__closure__ or ()]
        named = [thing.__globals__.get(name) for name in _names_in(thing.__code__)]
        return [thing.__code__, thing.__defaults__, thing.__kwdefaults__, *cells, *named]
    if isinstance(thing, type):
        members = sorted(vars(thing).items())
        kept = (m for m in members if m[0] not in _PLACES and not m[0].startswith("__pydantic"))
        return [*thing.__bases__, *kept]
    if isinstance(thing, partial):
        return [thing.func, *thing.args, *thing.keywords.items()]
    if isinstance(thing, classmethod | staticmethod):
        return [thing.__func__]
    return [thing.fget] if isinstance(thing, property) else []


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
