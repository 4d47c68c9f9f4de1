"""The switches against outside calls, from a clean environment, with Ray's launch mocked."""

import json
import os
import subprocess
import sys

import pytest

from fedpriv.resources import ray_is_available

pytestmark = pytest.mark.skipif(not ray_is_available(), reason="needs Ray")

EXPECTED = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}

PROGRAM = """
import json, os, sys
from pathlib import Path

seen = {}

def watch(event, arguments):
    if event == "import" and arguments[0] in ("flwr", "ray"):
        seen.setdefault(arguments[0], dict(os.environ))
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        seen["socket"] = repr(arguments)
        raise OSError("This test allows no connection.")

sys.addaudithook(watch)
if sys.argv[1] == "libraries first":
    import flwr, ray

import fedpriv
run = fedpriv.run
import ray
from flwr.supercore import telemetry
from ray._private import ray_constants

def launch(**options):
    seen["launch"] = dict(
        options=options,
        environment=dict(os.environ),
        bootstrap=Path("~/ray_bootstrap_config.yaml").expanduser().read_text(),
        loaded=[telemetry.FLWR_TELEMETRY_ENABLED, ray_constants.ENABLE_RAY_CLUSTER],
    )
    raise RuntimeError("mocked")

ray.init = launch
try:
    run(overrides={"engine.backend": "ray"})
except fedpriv.RunError:
    print(json.dumps(seen | {"home": os.environ["HOME"]}))
"""


@pytest.mark.parametrize("order", ["fedpriv first", "libraries first"])
def test_every_switch_is_in_place_in_time(tmp_path, order):
    home = tmp_path / "home"
    home.mkdir()
    clean = {"PATH": os.environ["PATH"], "HOME": str(home)}
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, order], env=clean, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    launch = seen["launch"]
    at_import = [seen["flwr"], seen["ray"]] if order == "fedpriv first" else []
    for environment in (launch["environment"], *at_import):
        assert {name: environment.get(name) for name in EXPECTED} == EXPECTED
        assert not environment["FLWR_HOME"].startswith(str(home))
    assert launch["loaded"] == ["0", False]
    assert launch["bootstrap"] == "{}"
    required = {"address": "local", "include_dashboard": False, "resources": {"TPU": 0}}
    assert {key: launch["options"][key] for key in required} == required
    assert "socket" not in seen
    assert seen["home"] == str(home)
    # The report's plots leave a font cache, and nothing else may.
    assert [p for p in home.rglob("*") if p.is_file() and p.parent.name != "matplotlib"] == []


# What `ray.init` calls to decide what it uploads.
ASKS_RAY = """
import json
from ray._private.worker import _maybe_modify_runtime_env

def uploaded():
    return (_maybe_modify_runtime_env(None, False) or {}).get("working_dir")

before = uploaded()
import fedpriv
print(json.dumps([before, uploaded()]))
"""


def test_under_uv_run_ray_uploads_no_working_directory(tmp_path):
    """Ray looks for an ancestor whose command starts with `uv run`, which a shell can play."""
    (tmp_path / "program.py").write_text(ASKS_RAY)
    (tmp_path / "run").write_text(f'"{sys.executable}" program.py\nexit $?\n')
    clean = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
    done = subprocess.run(
        ["uv", "run", "program.py"], executable="/bin/sh", env=clean, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [str(tmp_path), None]
