"""A deployment's services: each one's command, the proxy's settings, and the compose project.

Flower's Control API has no login, and shares its port with the nodes' routes.

Sites are on one network with the proxy alone. The SuperLink is on the other.
"""

import os
import shutil
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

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

_TEMPORARY = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")

ROOT = "/deployment"
# The image's own user
USER = 10001
# Names whoever owns the keys, if that is not the image's user.
USER_VARIABLE = "FEDPRIV_USER"
_CONTROL, _SITES = "control", "sites"
_PROXY_IMAGE = "nginx:1.28-alpine"
_RETRIES = "on-failure:5"
_SUPERLINK_IS_UP = (
    "import ssl, urllib.request; urllib.request.urlopen("
    f"'https://localhost:{SUPERLINK_PORT}/health', timeout=4, "
    f"context=ssl.create_default_context(cafile='{layout.AUTHORITY}'))"
)
_IS_ONLINE = ["test", "-f", layout.ONLINE]


def superlink_command(host: str, port: int) -> list[str]:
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


def proxy_command(config: str) -> list[str]:
    return ["nginx", "-e", "stderr", "-p", ".", "-c", config]


def party_command(address: str | None = None) -> list[str]:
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


def proxy_config(*, listen: str, superlink: str, health: str | None = None) -> str:
    """At `health` it answers a container's health check, in plain HTTP."""
    check = f"\n    server {{ listen {health}; return 200; }}\n" if health else ""
    temporary = "\n    ".join(f"{kind}_temp_path {layout.STATE}/{kind};" for kind in _TEMPORARY)
    return f"""\
daemon off;
pid {layout.STATE}/nginx.pid;
error_log stderr warn;
events {{}}

http {{
    access_log off;
    server_tokens off;
    {temporary}
{check}
    server {{
        listen {listen} ssl;
        ssl_protocols TLSv1.3;
        ssl_certificate {layout.CERTIFICATE};
        ssl_certificate_key {layout.CERTIFICATE_KEY};

        # With a path after the address, nginx passes on the path that it matched, with any ".."
        # resolved, and not the one that was typed.
        location /v1/fleet/ {{
            proxy_pass https://{superlink}/v1/fleet/;
            proxy_http_version 1.1;
            proxy_ssl_protocols TLSv1.3;
            proxy_ssl_trusted_certificate {layout.AUTHORITY};
            proxy_ssl_name {layout.SUPERLINK};
            proxy_ssl_verify on;
            proxy_request_buffering off;
            proxy_buffering off;
            client_max_body_size 2g;
        }}

        location / {{
            return 403;
        }}
    }}
}}
"""


def project(*, name: str, nodes: Iterable[str], published_port: int | None) -> dict[str, Any]:
    """With `published_port` sites join from other machines."""
    superlink = _service(layout.SUPERLINK, ["python", "-c", _SUPERLINK_IS_UP]) | {
        "command": superlink_command("0.0.0.0", SUPERLINK_PORT),
        "environment": dict(FLOWER_SWITCHES),
        "networks": [_CONTROL],
        "restart": "unless-stopped",
    }
    listens = ["wget", "-q", "-O", "/dev/null", f"http://{PROXY_HEALTH}"]
    proxy = _service(layout.PROXY, listens) | {
        "image": _PROXY_IMAGE,
        "entrypoint": [],
        "command": proxy_command(PROXY_CONFIG),
        "networks": [_CONTROL, _SITES],
        "depends_on": _after(layout.SUPERLINK),
        "restart": "unless-stopped",
    }
    del proxy["build"]
    if published_port:
        proxy["ports"] = [f"{published_port}:{PROXY_PORT}"]
    server: dict[str, Any] = _service(layout.SERVER, _IS_ONLINE) | {
        "command": party_command(f"{layout.SUPERLINK}:{SUPERLINK_PORT}"),
        "networks": [_CONTROL],
        "depends_on": _after(layout.SUPERLINK),
    }
    server["volumes"].append(f"./{layout.RUNS}:{ROOT}/{layout.RUNS}")
    node = {
        "command": party_command(f"{layout.PROXY}:{PROXY_PORT}"),
        "networks": [_SITES],
        "depends_on": _after(layout.PROXY),
    }
    return {
        "name": name,
        "services": {
            layout.SUPERLINK: superlink,
            layout.PROXY: proxy,
            layout.SERVER: server,
            **{party: _service(party, _IS_ONLINE) | node for party in nodes},
        },
        "networks": {_CONTROL: {"internal": True}, _SITES: {"internal": not published_port}},
    }


def lone_node(*, name: str, party: str) -> dict[str, Any]:
    """The project within a bundle, for a machine that runs that node alone."""
    own = f"{name}-{party}"
    service = _service(party, _IS_ONLINE, folder=".") | {"command": party_command()}
    return {"name": own, "services": {party: service}}


def compose_text(content: dict[str, Any]) -> bytes:
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, width=100).encode()


def runs_as_the_images_user() -> bool:
    return hasattr(os, "geteuid") and os.geteuid() == USER


def hand_over(folder: Path) -> None:
    """No container runs as root, so a party's files that root owns go to the image's user."""
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        states = (*folder.glob(f"*/{layout.STATE}"), *folder.glob(layout.STATE))
        for top in (*(state.parent for state in states), *folder.glob(layout.RUNS)):
            for path in (top, *top.rglob("*")):
                if path.lstat().st_uid == 0:
                    os.lchown(path, USER, USER)


def _service(party: str, check: list[str], folder: str | None = None) -> dict[str, Any]:
    folder = folder or f"./{party}"
    return {
        "build": f"./{layout.IMAGE}",
        "user": f"${{{USER_VARIABLE}:-{USER}:{USER}}}",
        "working_dir": f"{ROOT}/{party}",
        "volumes": [
            f"{folder}:{ROOT}/{party}:ro",
            f"{folder}/{layout.STATE}:{ROOT}/{party}/{layout.STATE}",
        ],
        "init": True,
        "read_only": True,
        "tmpfs": ["/tmp"],
        "cap_drop": ["ALL"],
        "security_opt": ["no-new-privileges:true"],
        "healthcheck": {
            "test": ["CMD", *check],
            "interval": "5s",
            "timeout": "5s",
            "start_period": "300s",
        },
        "restart": _RETRIES,
    }


def _after(service: str) -> dict[str, Any]:
    return {service: {"condition": "service_healthy"}}


class _Dumper(yaml.SafeDumper):
    """Spells out what services share, and puts a list of words on one line."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_sequence(
        self, tag: str, sequence: Iterable[Any], flow_style: bool | None = None
    ) -> yaml.SequenceNode:
        return super().represent_sequence(tag, sequence, flow_style=True)
