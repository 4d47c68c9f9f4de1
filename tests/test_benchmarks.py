"""The benchmarks take too long to run here, so this checks that what they import is still there."""

import ast
import importlib
from pathlib import Path

SCRIPTS = sorted(Path(__file__).parents[1].glob("experiments/benchmarks/*.py"))


def test_the_benchmarks_import_names_that_exist():
    wanted = {
        (script.name, node.module, alias.name)
        for script in SCRIPTS
        for node in ast.walk(ast.parse(script.read_text(encoding="utf-8")))
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "fedpriv"
        for alias in node.names
    }
    missing = [
        (script, module, name)
        for script, module, name in wanted
        if not hasattr(importlib.__import__(module, fromlist=[name]), name)
    ]
    assert wanted and not missing
