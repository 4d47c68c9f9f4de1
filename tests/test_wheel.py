"""The product as a user gets it: built into a wheel, and run away from the checkout."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from support import ROOT

pytestmark = pytest.mark.slow


def test_the_quickstart_reaches_82_percent_at_epsilon_4_from_a_wheel(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    # Building in a copy keeps setuptools' leftovers out of the checkout.
    for folder in ("fedpriv", "strategies", "clients", "experiments", "docker"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("*cache*"))
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    alone = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    install = ["pip", "install", *alone, "--target"]
    subprocess.run([sys.executable, "-m", *install, site, source], check=True, capture_output=True)
    for folder, package in {
        "fedpriv": "",
        "strategies": "strategies",
        "clients": "clients",
    }.items():
        for path in (source / folder).rglob("*.*"):
            assert (site / "fedpriv" / package / path.relative_to(source / folder)).exists()
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {
        "bin",
        "fedpriv",
    }
    shutil.rmtree(source)
    program = (
        "import fedpriv.strategies as s, fedpriv.cli.app as app; print(s.__file__); app.main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, "run"],
        env={**os.environ, "PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith(str(site))
    summary = json.loads((tmp_path / "runs/quickstart/summary.json").read_text())
    assert summary["utility"]["accuracy"] >= 0.82
    assert 3.96 <= summary["privacy"][0]["epsilon"] <= 4
    assert summary["engine"]["kernel"] == "batched"
    (found,) = summary["leakage"]
    assert (found["attack"], found["view"], found["metric"]) == ("membership", "final_model", "auc")
    assert found["value"] < found["ceiling"] < 1
