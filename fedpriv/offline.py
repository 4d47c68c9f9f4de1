"""The switches that keep Flower and Ray from calling outside hosts, or sending files unasked.

`import fedpriv` sets them, because both libraries read some of them on import. Ray's cloud
probes have no switch; `fedpriv.simulation.ray_runtime` prevents those.
"""

import os
import secrets
import sys
import tempfile
from pathlib import Path

SWITCHES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    # A head node reports once that reports are off. This is loopback's discard port.
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
    # Despite its name, this is what keeps Ray on loopback on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Under `uv run`, Ray would send its nodes the working directory, data and keys included.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}

_READ_ON_IMPORT = (
    ("flwr.supercore.telemetry", "FLWR_TELEMETRY_ENABLED", "0"),
    ("ray._private.ray_constants", "ENABLE_RAY_CLUSTER", False),
    ("ray._private.ray_constants", "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
)


def switch_off_outside_calls() -> None:
    """Sets the switches for this process and its children, even if the libraries are loaded."""
    os.environ.update(SWITCHES)
    # Flower would otherwise write an id file to the user's home. It makes the folder if need be.
    scratch = Path(tempfile.gettempdir(), f"fedpriv-flwr-{secrets.token_hex(8)}")
    os.environ.setdefault("FLWR_HOME", str(scratch))
    for module, name, value in _READ_ON_IMPORT:
        if module in sys.modules:
            setattr(sys.modules[module], name, value)
