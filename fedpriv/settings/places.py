"""Where a plugin's code stands, so that a message can point at its file and line."""

import ast
import inspect
import linecache
import sys
import traceback
from collections.abc import Collection
from typing import Any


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
