"""The compose project: a service and a volume for each party, on two networks.

Sites are on one network with the proxy alone. The SuperLink is on the other.
"""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from fedpriv.deploy import layout, services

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
    f"'https://localhost:{services.SUPERLINK_PORT}/health', timeout=4, "
    f"context=ssl.create_default_context(cafile='{layout.AUTHORITY}'))"
)
_IS_ONLINE = ["test", "-f", layout.ONLINE]


def project(*, name: str, nodes: Iterable[str], published_port: int | None) -> dict[str, Any]:
    """With `published_port` sites join from other machines."""
    superlink = _service(layout.SUPERLINK, ["python", "-c", _SUPERLINK_IS_UP]) | {
        "command": services.superlink("0.0.0.0", services.SUPERLINK_PORT),
        "environment": dict(services.FLOWER_SWITCHES),
        "networks": [_CONTROL],
        "restart": "unless-stopped",
    }
    listens = ["wget", "-q", "-O", "/dev/null", f"http://{services.PROXY_HEALTH}"]
    proxy = _service(layout.PROXY, listens) | {
        "image": _PROXY_IMAGE,
        "entrypoint": [],
        "command": services.proxy(services.PROXY_CONFIG),
        "networks": [_CONTROL, _SITES],
        "depends_on": _after(layout.SUPERLINK),
        "restart": "unless-stopped",
    }
    del proxy["build"]
    if published_port:
        proxy["ports"] = [f"{published_port}:{services.PROXY_PORT}"]
    server: dict[str, Any] = _service(layout.SERVER, _IS_ONLINE) | {
        "command": services.party(f"{layout.SUPERLINK}:{services.SUPERLINK_PORT}"),
        "networks": [_CONTROL],
        "depends_on": _after(layout.SUPERLINK),
    }
    server["volumes"].append(f"./{layout.RUNS}:{ROOT}/{layout.RUNS}")
    node = {
        "command": services.party(f"{layout.PROXY}:{services.PROXY_PORT}"),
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
    service = _service(party, _IS_ONLINE, folder=".") | {"command": services.party()}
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
