"""A plugin's code: loading its file, taking it elsewhere, digests of it, and its lines in messages.

A file's module is named after its bytes. So an edited file is loaded anew, and a worker that is
given the same bytes knows the classes that are sent to it.
"""

import ast
import hashlib
import inspect
import linecache
import re
import sys
import traceback
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial, reduce
from importlib import import_module
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

# Starts the name of a class that no other process could import.
NOTEBOOK = "<notebook>:"
_NAME = re.compile(r"(.+\.py):([^\W\d][\w.]*)", re.DOTALL)

# A class's bookkeeping, which says where it stands and not what it does.
_PLACES = ("__firstlineno__", "__module__", "__static_attributes__", "__slotnames__")
_WITHOUT_CODE = ("docker", "experiments")


@dataclass(frozen=True)
class SourceFile:
    path: Path
    content: bytes
    # Set for a file that is imported by name where it lies, and sent to where it does not.
    imported_as: str | None = None

    @property
    def module_name(self) -> str:
        digest = hashlib.sha256(bytes(self.path) + b"\0" + self.content).hexdigest()
        return self.imported_as or f"_fedpriv_file_{digest[:16]}"


@dataclass(frozen=True)
class Code:
    """The source of one class or function. One from a notebook has no `path`."""

    qualname: str
    path: Path | None
    # "sha256:" and its file's digest, or "bytecode:" and one of its compiled code.
    digest: str
    # No package provides it, so its file must go wherever the experiment does.
    stands_alone: bool = False
    # The name by which its file is imported, unless the experiment names the file itself.
    module: str | None = None


_LOADED: dict[str, SourceFile] = {}
_RECEIVED: dict[Path, bytes] = {}


def split(name: Any) -> tuple[str, str] | None:
    """Returns the two parts of "file.py:Class", or None for any other name."""
    match = _NAME.fullmatch(name) if isinstance(name, str) else None
    return (match[1], match[2]) if match else None


def read(path: Path) -> bytes:
    """A cluster's node has only the bytes that it was sent. Raises OSError."""
    return _RECEIVED[path] if path in _RECEIVED else path.read_bytes()


def load(source: SourceFile) -> ModuleType:
    """Raises whatever the file raises."""
    name = source.module_name
    if name not in _LOADED:
        linecache.checkcache(str(source.path))
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(source.path)
        exec(compile(source.content, source.path, "exec", dont_inherit=True), vars(module))
        _LOADED[name] = source
    return sys.modules[name]


def source_of(module_name: str) -> SourceFile | None:
    return _LOADED.get(module_name)


def loaded() -> list[SourceFile]:
    """Returns what another process must `adopt` before it is sent a plugin from a file."""
    return list(_LOADED.values())


def adopt(sources: Iterable[SourceFile]) -> None:
    for source in sources:
        load(source)


def receive(sources: Iterable[SourceFile]) -> None:
    """Adopts them on another machine, where they then stand in for the files at their paths."""
    for source in sources:
        _RECEIVED[source.path] = source.content
        load(source)


def code_of(name: Any, part: Any, folder: Path) -> Code | None:
    """Takes a setting's value and what it stands for. Returns None for fedpriv's own parts."""
    if file := split(name):
        source = source_of(part.__module__)
        # The file may only import what it names.
        is_own = source and source.path == Path(file[0])
        content = source.content if source and is_own else read(Path(file[0]))
        return Code(file[1], Path(file[0]), _digest(content), stands_alone=True)
    module = part.__module__ or "__main__"
    qualname = getattr(part, "__qualname__", type(part).__qualname__)
    if package_of(module) == "fedpriv":
        return None
    if isinstance(name, str) and ":" in name and not name.startswith(NOTEBOOK):
        module, _, qualname = name.partition(":")
    elif not is_importable(part):
        return Code(qualname, None, f"bytecode:{fingerprint(part)}")
    if source := source_of(module):
        return Code(qualname, source.path, _digest(source.content), stands_alone=True)
    if module == "__main__" or not (given := getattr(sys.modules.get(module), "__file__", None)):
        return Code(qualname, None, f"bytecode:{fingerprint(part)}")
    path = Path(given).absolute()
    is_beside = path.parent in (folder, Path.cwd()) and path.stem == module
    return Code(qualname, path, _digest(path.read_bytes()), is_beside, module)


def travelling_files(code: Iterable[Code]) -> list[SourceFile]:
    """Returns the files that no package provides, with modules before what may import them."""
    alone = {(part.path, part.digest): part.module for part in code if part.stands_alone}
    imported = {path: name for (path, _), name in alone.items() if path and name}
    return [
        *(SourceFile(path, path.read_bytes(), name) for path, name in imported.items()),
        *(source for source in loaded() if (source.path, _digest(source.content)) in alone),
    ]


def installed_modules(code: Iterable[Code]) -> list[str]:
    return sorted({part.module for part in code if part.module and not part.stands_alone})


def is_importable(part: Any) -> bool:
    """Tells whether a class or function stands, under its own name, in a module with a file."""
    path = getattr(part, "__qualname__", "").split(".")
    found = reduce(
        lambda home, name: getattr(home, name, None), path, sys.modules.get(part.__module__)
    )
    return found is part and part.__module__ != "__main__" and file_of(part) is not None


def file_of(part: Any) -> str | None:
    """Returns the file of the module that defines a class or function. A notebook has none."""
    return getattr(sys.modules.get(part.__module__), "__file__", None)


def place_of(kind: type, *members: str) -> str:
    """Returns "file:line" of the first member that the class's own package defines, or its own."""
    package = package_of(kind.__module__)
    owners = [owner for owner in kind.__mro__ if package_of(owner.__module__) == package]
    for member in members:
        for owner in owners:
            if place := _member_place(owner, member):
                return place
    node = _definition(kind)
    return f"{file_of(kind)}:{node.lineno}" if node else f"class {kind.__qualname__}"


def place_of_error(error: BaseException, modules: Collection[str]) -> str | None:
    """Returns "file:line" of the last line that ran in the packages of `modules`, if one did."""
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        return f"{error.filename}:{error.lineno}"
    if error.__cause__ and (place := place_of_error(error.__cause__, modules)):
        return place
    packages = set(map(package_of, modules))
    places = [
        f"{frame.f_code.co_filename}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if package_of(frame.f_globals.get("__name__", "")) in packages
    ]
    return places[-1] if places else None


def with_place(error: BaseException, modules: Collection[str]) -> str:
    """Returns an error's type and text, after the plugin's line that raised it."""
    place = place_of_error(error, modules)
    text = error.msg if isinstance(error, SyntaxError) else error
    return f"{f'{place}: ' if place else ''}{type(error).__name__}: {text}"


def package_of(module: str) -> str:
    return module.partition(".")[0]


def _member_place(owner: type, member: str) -> str | None:
    if inspect.isfunction(method := vars(owner).get(member)):
        code = inspect.unwrap(method).__code__
        return f"{code.co_filename}:{code.co_firstlineno}"
    node = _definition(owner)
    for statement in node.body if node else ():
        targets = getattr(statement, "targets", [getattr(statement, "target", None)])
        if any(getattr(target, "id", None) == member for target in targets):
            return f"{file_of(owner)}:{statement.lineno}"
    return None


def _definition(kind: type) -> ast.ClassDef | None:
    tree = ast.parse("".join(linecache.getlines(file_of(kind) or "")))
    classes = (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    return next((node for node in classes if node.name == kind.__name__), None)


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


def _digest(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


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
