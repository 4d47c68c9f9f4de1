"""A deployment's services: each one's command, the proxy's settings, and the compose project.

Flower's Control API has no login, and shares its port with the nodes' routes.

Sites are on one network with the proxy alone. The SuperLink is on the other.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from contextlib import suppress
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

# In the server's folder. The SuperLink and the proxy see this one folder, and end when the server
# writes the file in it.
ENDING = f"{layout.STATE}/ending"
ENDED = f"{ENDING}/token"
# A party that finds this variable leaves that file, so that Docker is asked only about those.
IN_COMPOSE = "FEDPRIV_IN_COMPOSE"
IN_DOCKER = f"{layout.STATE}/in-docker"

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
_PROXY_IMAGE = "${FEDPRIV_PROXY_IMAGE:-nginx:1.28-alpine}"
_IMAGE = "${COMPOSE_PROJECT_NAME}-party"
# One service of a project builds the image, with those of these variables that are set.
_BUILD = {
    "context": f"./{layout.IMAGE}",
    "args": ["FEDPRIV_PYTHON_IMAGE", "FEDPRIV_TORCH_INDEX", "FEDPRIV_PACKAGES"],
}
_RETRIES = "on-failure:5"
_SECONDS_TO_ANSWER = 20
_SUPERLINK_IS_UP = (
    "import http.client, ssl; link = http.client.HTTPSConnection("
    f"'localhost', {SUPERLINK_PORT}, timeout=4, "
    f"context=ssl.create_default_context(cafile='{layout.AUTHORITY}')); "
    "link.request('GET', '/health'); assert link.getresponse().status == 200"
)
# Becomes the command that it is given, which is interrupted once the file $0 has changed.
_UNTIL_CHANGED = (
    'seen=$(cat "$0" 2>&1); '
    '(while [ "$(cat "$0" 2>&1)" = "$seen" ]; do sleep 1; kill -0 $$ || exit; done; kill -INT $$) '
    '2>/dev/null & exec "$@"'
)
# Docker's own name server, in every container
_RESOLVER = "127.0.0.11"
# Each of 500 sites has up to two connections, and each of those has one to the SuperLink.
_CONNECTIONS = 4096
_IS_ONLINE = ["test", "-f", layout.ONLINE]


def superlink_command(host: str, port: int) -> list[str]:
    """With `--isolation process` it starts no executor, so it runs no bundle, whoever sends one.

    It has no database, so no site's reply reaches its disk.
    """
    return [
        "flower-superlink",
        *("--host", host, "--port", str(port)),
        *("--ssl-ca-certfile", layout.AUTHORITY),
        *("--ssl-certfile", layout.CERTIFICATE),
        *("--ssl-keyfile", layout.CERTIFICATE_KEY),
        "--enable-supernode-auth",
        *("--isolation", "process", "--superexec-auth-secret-file", layout.EXECUTOR_SECRET),
        "--disable-runtime-dependency-installation",
    ]


def until_the_end(command: list[str]) -> list[str]:
    """For the SuperLink and the proxy, which know nothing of the run. Both then exit with 0."""
    return ["sh", "-c", _UNTIL_CHANGED, f"../{layout.SERVER}/{ENDED}", *command]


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
    """With `health` it is for a container, whose check it answers there in plain HTTP."""
    check = f"\n    server {{ listen {health}; return 200; }}\n" if health else ""
    check += f"    resolver {_RESOLVER} valid=2s ipv6=off;\n" if health else ""
    user = (
        "# Under rootless Docker the folder's owner is root, and cannot become another user.\n"
        "# Anywhere else nginx warns that it ignores this.\nuser root;\n"
    )
    temporary = "\n    ".join(f"{kind}_temp_path {layout.STATE}/{kind};" for kind in _TEMPORARY)
    return f"""\
daemon off;
pid {layout.STATE}/nginx.pid;
error_log stderr warn;
{user if health else ""}worker_rlimit_nofile {_CONNECTIONS};
events {{ worker_connections {_CONNECTIONS}; }}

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

        # Only a plain word of the path is passed on. With a variable in the address, nginx looks
        # the name up again, and so finds a SuperLink that has moved.
        location ~ ^/v1/fleet/([a-z-]+)$ {{
            set $superlink {superlink};
            proxy_pass https://$superlink/v1/fleet/$1;
            proxy_connect_timeout 5s;
            proxy_http_version 1.1;
            proxy_ssl_protocols TLSv1.3;
            proxy_ssl_trusted_certificate {layout.AUTHORITY};
            proxy_ssl_name {layout.SUPERLINK};
            proxy_ssl_verify on;
            proxy_request_buffering off;
            proxy_buffering off;
            client_max_body_size 64m;
        }}

        location / {{
            return 403;
        }}
    }}
}}
"""


def project(*, name: str, nodes: Iterable[str], published_port: int | None) -> dict[str, Any]:
    """With `published_port` sites join from other machines."""
    is_up = ["python", "-c", _SUPERLINK_IS_UP]
    superlink = _relay(layout.SUPERLINK, superlink_command("0.0.0.0", SUPERLINK_PORT), is_up) | {
        "build": _BUILD,
        "environment": dict(FLOWER_SWITCHES),
        "networks": [_CONTROL],
    }
    # Docker may hand every container the machine's outbound proxy, which `-Y off` leaves out.
    listens = ["wget", "-q", "-Y", "off", "-O", "/dev/null", f"http://{PROXY_HEALTH}"]
    proxy = _relay(layout.PROXY, proxy_command(PROXY_CONFIG), listens) | {
        "image": _PROXY_IMAGE,
        "entrypoint": [],
        "networks": [_CONTROL, _SITES],
        "depends_on": _after(layout.SUPERLINK),
    }
    del proxy["pull_policy"]
    if published_port:
        proxy["ports"] = [f"{published_port}:{PROXY_PORT}"]
    server: dict[str, Any] = _party(layout.SERVER, f"{layout.SUPERLINK}:{SUPERLINK_PORT}") | {
        "networks": [_CONTROL],
        # A proxy that started after the run had ended would not notice.
        "depends_on": _after(layout.PROXY),
        # After an error, each new try would charge the sites for a round that teaches nothing.
        "restart": "no",
    }
    server["volumes"].append(f"./{layout.RUNS}:{ROOT}/{layout.RUNS}")
    node = {"networks": [_SITES], "depends_on": _after(layout.PROXY)}
    return {
        "name": name,
        "services": {
            layout.SUPERLINK: superlink,
            layout.PROXY: proxy,
            layout.SERVER: server,
            **{party: _party(party, f"{layout.PROXY}:{PROXY_PORT}") | node for party in nodes},
        },
        "networks": {_CONTROL: {"internal": True}, _SITES: {"internal": not published_port}},
    }


def lone_node(*, name: str, party: str) -> dict[str, Any]:
    """The project within a bundle, for a machine that runs that node alone."""
    service = _party(party, None, folder=".") | {"build": _BUILD}
    for variable in ("HTTPS_PROXY", "NO_PROXY"):
        service["environment"][variable] = f"${{{variable}:-${{{variable.lower()}:-}}}}"
    return {"name": f"{name}-{party}", "services": {party: service}}


def compose_text(content: dict[str, Any]) -> bytes:
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, width=100).encode()


def runs_as_the_images_user() -> bool:
    return hasattr(os, "geteuid") and os.geteuid() == USER


def container_user(uid: int, gid: int) -> str:
    """Returns who the owner of a folder is inside a container."""
    asked = ["docker", "info", "--format", "{{.SecurityOptions}}"]
    with suppress(OSError, subprocess.TimeoutExpired):
        said = subprocess.run(asked, capture_output=True, text=True, timeout=_SECONDS_TO_ANSWER)
        # There root is the user who runs the engine, and every other id a stranger to the host.
        if "name=rootless" in said.stdout:
            return "0:0"
    return f"{uid}:{gid}"


def hand_over(folder: Path) -> None:
    """No container runs as root, so a party's files that root owns go to the image's user."""
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        states = (*folder.glob(f"*/{layout.STATE}"), *folder.glob(layout.STATE))
        for top in (*(state.parent for state in states), *folder.glob(layout.RUNS)):
            for path in (top, *top.rglob("*")):
                if path.lstat().st_uid == 0:
                    os.lchown(path, USER, USER)


def _party(party: str, address: str | None, folder: str | None = None) -> dict[str, Any]:
    own = {"command": party_command(address), "environment": {IN_COMPOSE: "1"}}
    return _service(party, _IS_ONLINE, folder) | own


def _relay(party: str, command: list[str], check: list[str]) -> dict[str, Any]:
    service, ending = _service(party, check), f"{layout.SERVER}/{ENDING}"
    service["volumes"].append(f"./{ending}:{ROOT}/{ending}:ro")
    return service | {
        "command": [word.replace("$", "$$") for word in until_the_end(command)],
        "stop_signal": "SIGINT",
        "restart": "on-failure",
    }


def _service(party: str, check: list[str], folder: str | None = None) -> dict[str, Any]:
    folder = folder or f"./{party}"
    return {
        "image": _IMAGE,
        "pull_policy": "never",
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
