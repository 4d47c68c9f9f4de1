"""Reads what Python source imports, without running it."""

import ast
from importlib.util import resolve_name
from typing import NamedTuple

from support import ROOT

# Each folder of source, and the package that it installs as.
PACKAGES = {"fedpriv": "fedpriv", "strategies": "fedpriv.strategies", "clients": "fedpriv.clients"}


class Import(NamedTuple):
    # In full: `from a.b import c` gives "a.b.c".
    name: str
    is_for_types_only: bool


def imports_in(text, package=""):
    """Yields those inside functions too. Relative ones start from `package`."""
    tree = ast.parse(text)
    typing_only = {
        inner
        for node in ast.walk(tree)
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
        for inner in node.body
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = ""
            if isinstance(node, ast.ImportFrom):
                start = resolve_name("." * node.level + (node.module or ""), package) + "."
            yield from (Import(start + alias.name, node in typing_only) for alias in node.names)


def modules_of_the_product():
    """Returns each module's imports, by its full name. A package's own is "a.b.__init__"."""
    modules = {}
    for folder, package in PACKAGES.items():
        for path in (ROOT / folder).rglob("*.py"):
            name = ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts])
            text = path.read_text(encoding="utf-8")
            modules[name] = list(imports_in(text, name.rpartition(".")[0]))
    return modules
