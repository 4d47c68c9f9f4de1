"""The layout is the trust boundary, so the imports must keep to it."""

import ast

import pytest

import fedpriv
from support import ROOT

MACHINERY = ("flwr", "ray")


def imports_in(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("files", "forbidden"),
    [
        ("fedpriv/**/*.py", ("fedpriv.strategies", "fedpriv.clients")),
        ("strategies/*.py", ("fedpriv.clients",)),
        ("clients/*.py", ("fedpriv.strategies", *MACHINERY)),
        ("fedpriv/privacy/*.py", ("torch", "fedpriv.engine", *MACHINERY)),
        ("fedpriv/crypto/*.py", ("torch", "fedpriv.engine", "fedpriv.privacy", *MACHINERY)),
        ("fedpriv/robustness/*.py", ("torch", "fedpriv.engine", *MACHINERY)),
        ("fedpriv/attacks/*.py", ("fedpriv.engine", "fedpriv.runs", "fedpriv.lab", *MACHINERY)),
    ],
)
def test_a_folder_imports_nothing_from_across_its_boundary(files, forbidden):
    found = [(path.name, name) for path in ROOT.glob(files) for name in imports_in(path)]
    assert found
    assert [(file, name) for file, name in found if name.startswith(forbidden)] == []


def test_one_module_of_the_engine_and_one_of_the_deployment_touch_flowers_internals():
    public = ("flwr.app.", "flwr.clientapp.", "flwr.serverapp.")
    touching = {
        path.name
        for folder in ("fedpriv", "strategies", "clients")
        for path in (ROOT / folder).rglob("*.py")
        for name in imports_in(path)
        if name.startswith("flwr") and not name.startswith(public)
    }
    assert touching == {"flower.py", "flower_runtime.py"}


def test_the_public_names_are_these():
    assert sorted(fedpriv.__all__) == [
        "InputError",
        "Run",
        "RunError",
        "__version__",
        "attack",
        "audit",
        "compare",
        "correlated_epsilon",
        "epsilon",
        "forget",
        "load",
        "run",
        "simulate",
    ]
    assert fedpriv.strategies.__all__ == ["caf", "shrink_stack"]
    assert fedpriv.flower.__all__ == ["LocalDpMod", "PrivateStrategy", "experiment_apps"]
    assert all(hasattr(fedpriv, name) for name in fedpriv.__all__)
