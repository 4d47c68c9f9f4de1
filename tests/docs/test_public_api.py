"""docs/reference/api.md lists all that is promised. The code and the examples keep to it."""

import importlib
import inspect
import json
import pkgutil
import re

import pytest
from imports import PACKAGES

from support import ROOT

PUBLIC = ("fedpriv", "fedpriv.strategies", "fedpriv.flower", "fedpriv.plugins")
HANDED = {
    "comparison": "fedpriv.studies.comparison:Comparison",
    "verification": "fedpriv.runs.verification:Verification",
    "report": "fedpriv.contract.suite:Report",
    "facts": "fedpriv.engine.strategy:Facts",
    "site": "fedpriv.engine.client_half:Site",
    "partition": "fedpriv.data.partitions:Partition",
    "domain": "fedpriv.statistics.interface:Domain",
    "background": "fedpriv.attacks.interface:Background",
    "sighting": "fedpriv.attacks.interface:Sighting",
    "source": "fedpriv.attacks.interface:Source",
}


def promises():
    """Yields each name's section, its entry and its members' entries, from the first column."""
    page = (ROOT / "docs/reference/api.md").read_text(encoding="utf-8")
    for title, section in re.findall(r"^## `?(.+?)`?\n(.*?)(?=^## |\Z)", page, re.M | re.S):
        for cell in re.findall(r"^\| (`.*?`) \|", section, re.M):
            names, _, members = cell.partition(": ")
            for entry in re.findall("`(.+?)`", names):
                yield title, entry, re.findall("`(.+?)`", members)


def name_in(entry):
    return entry.partition("(")[0]


def as_written(name, function):
    """Returns a call's signature as the page writes it: with no types and no `self`."""
    given = inspect.signature(function).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in given if p.name != "self"])
    return name + str(bare).replace("'", '"').replace("<factory>", "...")


def has_attribute(kind, name):
    own = [base for base in kind.__mro__ if base.__module__.startswith("fedpriv")]
    return hasattr(kind, name) or any(
        name in inspect.get_annotations(base)
        or re.search(rf"self\.{name}\b[^=\n]* = ", inspect.getsource(base))
        for base in own
    )


def faults_of(found, entry, members):
    if "(" in entry and (real := as_written(name_in(entry), found)) != entry:
        yield f"{entry} is now {real}"
    for member in members:
        name = name_in(member)
        if not has_attribute(found, name):
            yield f"{entry} lacks {name}"
        elif "(" in member and (real := as_written(name, getattr(found, name))) != member:
            yield f"{member} of {entry} is now {real}"


def internal_names_in(text):
    """Returns what a text imports or reaches of fedpriv, and the API page does not list."""
    named = re.findall(r"(?:^|\s)import (fedpriv\.[\w.]+)", text)
    named += re.findall(r"(?<![\w/\"`-])(fedpriv(?:\.\w+)+)\(", text)
    for module, names in re.findall(r"from (fedpriv(?:\.\w+)*) import (\([^)]*|.*)", text):
        named += [f"{module}.{name}" for name in re.findall(r"(\w+)(?: as \w+)?", names)]
    public = {*PUBLIC, *(f"{module}.{name_in(entry)}" for module, entry, _ in promises())}
    return [name for name in named if name not in public]


@pytest.mark.parametrize("module", PUBLIC)
def test_a_public_module_exports_just_what_is_listed(module):
    listed = {name_in(entry) for title, entry, _ in promises() if title == module}
    assert set(importlib.import_module(module).__all__) == listed


def test_each_promised_member_and_signature_is_as_listed():
    faults = []
    for title, entry, members in promises():
        place = f"{title}:{name_in(entry)}" if title in PUBLIC else HANDED[entry]
        faults += faults_of(pkgutil.resolve_name(place), entry, members)
    assert faults == []


def test_a_changed_signature_and_a_lost_member_are_noticed():
    rule = pkgutil.resolve_name("fedpriv.plugins:Rule")
    assert len(list(faults_of(rule, "Rule", ["aggregate(updates, state)", "judge"]))) == 2
    assert list(faults_of(pkgutil.resolve_name("fedpriv:load"), "load(folder)", []))


def test_every_other_package_says_what_it_is_for_and_exports_nothing():
    for folder, package in PACKAGES.items():
        for path in (ROOT / folder).rglob("__init__.py"):
            name = ".".join([package, *path.parent.relative_to(ROOT / folder).parts])
            if name not in PUBLIC:
                module = importlib.import_module(name)
                assert module.__doc__, name
                assert module.__all__ == [], name


def test_docs_examples_and_templates_use_the_public_names_alone():
    pages = [
        ROOT / "README.md",
        *ROOT.glob("docs/**/*.md"),
        *ROOT.glob("fedpriv/scaffold/*/*.jinja"),
    ]
    pages += ROOT.glob("examples/*.py")
    texts = {str(path): path.read_text(encoding="utf-8") for path in pages}
    for path in ROOT.glob("examples/*.ipynb"):
        cells = json.loads(path.read_bytes())["cells"]
        texts[path.name] = "\n".join("".join(cell["source"]) for cell in cells)
    assert {name: found for name in texts if (found := internal_names_in(texts[name]))} == {}


@pytest.mark.parametrize(
    "line",
    [
        "import fedpriv.engine.wire",
        "from fedpriv.plugins import Rule, Settings",
        "from fedpriv.plugins import (\n    Rule,\n    Settings,\n)",
        "from fedpriv import engine",
        "x = fedpriv.runs.runner.carry_out(y)",
    ],
)
def test_the_use_of_an_internal_name_is_noticed(line):
    assert len(internal_names_in(line)) == 1
