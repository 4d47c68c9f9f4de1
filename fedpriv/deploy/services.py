"""Each service's command. It runs in its party's folder, in a container or as a local process."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

from fedpriv.deploy import layout
from fedpriv.offline import SWITCHES

# Within the compose project
SUPERLINK_PORT = 8000
PROXY_PORT = 8443
PROXY_HEALTH = "127.0.0.1:8080"
PROXY_CONFIG = "nginx.conf"
LOCAL_PROXY_CONFIG = "nginx.local.conf"

FLOWER_SWITCHES = {
    **{name: value for name, value in SWITCHES.items() if name.startswith("FLWR_")},
    "FLWR_HOME": f"{layout.STATE}/flower",
    # Otherwise the SuperLink logs every poll.
    "FLWR_LOG_LEVEL": "WARNING",
}


def superlink(host: str, port: int) -> list[str]:
    """With `--isolation process` it starts no executor, so it runs no bundle, whoever sends one."""
    return [
        "flower-superlink",
        *("--host", host, "--port", str(port)),
        *("--ssl-ca-certfile", layout.AUTHORITY),
        *("--ssl-certfile", layout.CERTIFICATE),
        *("--ssl-keyfile", layout.CERTIFICATE_KEY),
        "--enable-supernode-auth",
        *("--database", f"{layout.STATE}/superlink.db"),
        *("--isolation", "process", "--superexec-auth-secret-file", layout.EXECUTOR_SECRET),
        "--disable-runtime-dependency-installation",
    ]


def supernode(address: str, port: int, secret_file: Path, patience: float) -> list[str]:
    return [
        "flower-supernode",
        *("--superlink", address, "--root-certificates", layout.AUTHORITY),
        *("--auth-supernode-private-key", layout.NODE_KEY),
        *("--max-wait-time", f"{patience:.0f}"),
        *("--host", "127.0.0.1", "--port", str(port)),
        *("--isolation", "process", "--superexec-auth-secret-file", str(secret_file)),
    ]


def proxy(config: str) -> list[str]:
    return ["nginx", "-e", "stderr", "-p", ".", "-c", config]


def party(address: str | None = None) -> list[str]:
    """The command of the server, of a site and of the second server."""
    return ["fedpriv", "deploy", "serve", ".", *(("--address", address) if address else ())]


def find_program(name: str) -> str | None:
    """Prefers this Python's own scripts, since its environment need not be activated."""
    folders = (sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath), "/usr/sbin")
    return shutil.which(name, path=os.pathsep.join(folders))


def installed(command: list[str]) -> list[str]:
    if command[0] == "fedpriv":
        return [sys.executable, "-P", "-m", *command]
    return [find_program(command[0]) or command[0], *command[1:]]


def environment() -> dict[str, str]:
    return {**os.environ, **FLOWER_SWITCHES, "PYTHONUNBUFFERED": "1"}
