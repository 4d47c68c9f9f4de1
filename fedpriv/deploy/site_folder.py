"""A site's own folder: its keys, its policy and its compose project."""

import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedpriv.deploy import image, layout, readmes, services
from fedpriv.deploy.keys import write_keys
from fedpriv.deploy.party_settings import (
    changed_site_settings,
    read_site_settings,
    write_site_settings,
)
from fedpriv.deploy.roster import Request
from fedpriv.deploy.site_ledger import SiteLedger
from fedpriv.errors import InputError
from fedpriv.paths import PRIVATE_FOLDER, settle, whole
from fedpriv.settings.base import show

_KEYS = (layout.NODE_KEY, layout.IDENTITY_KEY, layout.REQUEST)


def enrol(folder: Path, name: str, rows: int | None, policy: Mapping[str, Any]) -> Request:
    """The folder may hold the site's data already. `policy` has keys of `site.toml`."""
    settle(folder)
    if (folder / layout.SITE_SETTINGS).exists():
        raise InputError(
            f"{folder} is a site already, and can join any deployment as it is. To replace its "
            "keys, add --new-keys."
        )
    with whole(folder) as new:
        (new / layout.STATE).mkdir(parents=True)
        write_site_settings(new, {"name": name, "data": layout.OWN_FILE, **policy})
        request = _write_request(new, name, rows)
        # One that has been restored from a copy goes on.
        if name != layout.HELPER and not (folder / layout.LEDGER).exists():
            SiteLedger().write(new / layout.LEDGER)
        image.write_image(new / layout.IMAGE, {})
        write_compose(new, services.lone_node(name=project_name(""), party=layout.slug(name)))
        readmes.write(new, readmes.HELPER if name == layout.HELPER else readmes.SITE)
    folder.chmod(PRIVATE_FOLDER)
    return request


def renew_keys(folder: Path, name: str, rows: int | None, policy: Mapping[str, Any]) -> Request:
    """The ledger stays. The site can take part again once it has joined a run with those keys."""
    if (own := read_site_settings(folder, has_joined=False).name) != name:
        raise InputError(f"{folder} is the site {show(own)}, not {show(name)}. Give that name.")
    if rows is None and (folder / layout.REQUEST).exists():
        rows = Request.read(folder).rows
    settings = changed_site_settings(folder, {**policy, "pinned": ""})
    with whole(folder, replacing=[folder / file for file in (*_KEYS, layout.SITE_SETTINGS)]) as new:
        (new / layout.SITE_SETTINGS).write_bytes(settings)
        return _write_request(new, name, rows)


def _write_request(folder: Path, name: str, rows: int | None) -> Request:
    keys = write_keys(folder)
    request = Request(name=name, rows=rows, keys=keys, fingerprint=keys.fingerprint(name))
    (folder / layout.REQUEST).write_bytes(f"{request.model_dump_json(indent=2)}\n".encode())
    return request


def project_name(title: str) -> str:
    """Compose tells projects apart by their names alone."""
    return "-".join(["fedpriv", *([layout.slug(title)] if title else []), secrets.token_hex(3)])


def write_compose(folder: Path, content: dict[str, Any]) -> None:
    (folder / layout.COMPOSE).write_bytes(services.compose_text(content))
    if hasattr(os, "geteuid") and os.geteuid():
        user = services.container_user(os.geteuid(), os.getegid())
        (folder / ".env").write_text(f"{services.USER_VARIABLE}={user}\n")


def files_in(*folders: Path) -> list[Path]:
    return [path for folder in folders for path in folder.rglob("*") if path.is_file()]
