"""Writes a deployment: keys, a folder and a policy for each party, and each further run."""

import os
import re
import secrets
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedpriv.deploy import image, layout, services
from fedpriv.deploy.adapting import Adapted
from fedpriv.deploy.agreement import Agreement, FederationFile, Node
from fedpriv.deploy.holdings import rows_bytes
from fedpriv.deploy.keys import Authority, Identity, new_node_key
from fedpriv.deploy.party_settings import (
    checked_address,
    read_server_settings,
    read_site_settings,
    write_server_settings,
    write_site_settings,
)
from fedpriv.deploy.site_budget import policy_for
from fedpriv.errors import InputError
from fedpriv.paths import settle, unused_path, whole

_LOOPBACK = "127.0.0.1"
_OWN_FILE = "data.csv"


@dataclass(frozen=True, kw_only=True)
class Reach:
    """With a `host`, sites join from other machines. Local processes also use `port` + 1."""

    host: str | None
    port: int

    def __post_init__(self) -> None:
        try:
            checked_address(self.address)
            checked_address(self.superlink)
        except ValueError:
            raise InputError(
                f"--host {self.host or _LOOPBACK} and --port {self.port} are not an address. Give "
                "a name such as fl.example.org or an IPv4 address, and a port below 65535."
            ) from None

    @property
    def address(self) -> str:
        return f"{self.host or _LOOPBACK}:{self.port}"

    @property
    def superlink(self) -> str:
        return f"{_LOOPBACK}:{self.port + 1}"


def holds_deployment(folder: Path) -> bool:
    settle(folder)
    return (folder / layout.SERVER / layout.SERVER_SETTINGS).exists()


def require_empty(folder: Path) -> None:
    """Empty folders do not count, since Docker makes one for each volume."""
    if holds_deployment(folder):
        raise InputError(
            f"{folder} already holds a deployment. Add --next to prepare another run for the same "
            "sites, under the same budgets, or choose another folder."
        )
    others = (path for path in folder.rglob("*") if not path.is_dir())
    if folder.is_file() or any(path.parts[len(folder.parts)] != layout.RUNS for path in others):
        raise InputError(f"{folder} is not empty, and no file is overwritten. Choose a new folder.")


def write_deployment(folder: Path, run: Adapted, reach: Reach) -> Agreement:
    with whole(folder) as new:
        agreement = _write_parties(new, run, reach, home=folder)
    services.hand_over(folder)
    return agreement


def _write_parties(folder: Path, run: Adapted, reach: Reach, *, home: Path) -> Agreement:
    """`home` is where the folder is going to be."""
    experiment = run.experiment
    plugins = image.plugin_distributions(experiment)
    names = list(map(layout.site_name, range(experiment.population.clients)))
    authority = Authority()
    for party in (layout.SUPERLINK, layout.PROXY, layout.SERVER, *names, *helper_names(run)):
        _make_party(folder / party, authority)
    members = {name: _make_keys(folder / name) for name in (*names, *helper_names(run))}
    agreement = agreement_for(run, [members[name] for name in names], members.get(layout.HELPER))
    policy = policy_for(run.plan, experiment.privacy.epsilon)
    for client, name in enumerate(members):
        settings = {"name": name, "server": reach.address, "pinned": agreement.digest}
        if name != layout.HELPER:
            settings |= policy | {"data": layout.ROWS if run.is_dealt else _OWN_FILE}
            if run.is_dealt:
                layout.write_privately(folder / name / layout.ROWS, run.rows_of(client))
        agreement.write(folder / name)
        write_site_settings(folder / name, settings)
    _write_link(folder, authority, reach)
    write_images(folder, plugins, list(members) if reach.host else [])
    _write_compose(folder, list(members), reach, title=home.absolute().name)
    where = {"address": reach.address, "superlink": reach.superlink, "hosts_sites": not reach.host}
    write_server(folder, run, agreement, where, home=home)
    return agreement


def helper_names(run: Adapted) -> list[str]:
    return [layout.HELPER] if run.experiment.plan.facts.has_two_servers else []


def agreement_for(run: Adapted, sites: list[Node], helper: Node | None) -> Agreement:
    federation_file = FederationFile(
        run_id=secrets.token_hex(16),
        title=run.experiment.title,
        data=run.facts,
        sites=sites,
        helper=helper,
        skipped=run.skipped,
    )
    return Agreement.of(federation_file, run.content, run.plugins)


def write_server(
    folder: Path, run: Adapted, agreement: Agreement, where: dict[str, object], *, home: Path
) -> None:
    server, runs = folder / layout.SERVER, home / layout.RUNS
    (folder / layout.RUNS).mkdir()
    agreement.write(server)
    layout.write_privately(server / layout.ROWS, rows_bytes(run.tests, run.tests.test_rows))
    settings = where | {"run": f"../{layout.RUNS}/{unused_path(runs, run.experiment.title).name}"}
    write_server_settings(server, settings)


def write_images(folder: Path, plugins: dict[str, set[str]], nodes: list[str]) -> None:
    """A bundle that goes to another machine takes the image's sources with it."""
    image.write_image(folder / layout.IMAGE, plugins)
    for node in nodes:
        shutil.copytree(folder / layout.IMAGE, folder / node / layout.IMAGE)


def _make_party(party: Path, authority: Authority) -> None:
    (party / layout.STATE).mkdir(parents=True, exist_ok=True)
    party.chmod(0o700)
    (party / layout.AUTHORITY).write_bytes(authority.certificate)


def _make_keys(node: Path) -> Node:
    identity, (private, public) = Identity.new(), new_node_key()
    layout.write_privately(node / layout.NODE_KEY, private)
    layout.write_privately(node / layout.IDENTITY_KEY, identity.secret)
    return Node(node_key=public, **identity.public_keys())


def _write_link(folder: Path, authority: Authority, reach: Reach) -> None:
    for party, hosts in ((layout.SUPERLINK, []), (layout.PROXY, [reach.host or _LOOPBACK])):
        certificate, key = authority.issue([party, "localhost", _LOOPBACK, *hosts])
        (folder / party / layout.CERTIFICATE).write_bytes(certificate)
        layout.write_privately(folder / party / layout.CERTIFICATE_KEY, key)
    secret = secrets.token_hex(32).encode()
    for party in (layout.SUPERLINK, layout.SERVER):
        layout.write_privately(folder / party / layout.EXECUTOR_SECRET, secret)
    configs = {
        services.PROXY_CONFIG: services.proxy_config(
            listen=str(services.PROXY_PORT),
            superlink=f"{layout.SUPERLINK}:{services.SUPERLINK_PORT}",
            health=services.PROXY_HEALTH,
        ),
        services.LOCAL_PROXY_CONFIG: services.proxy_config(
            listen=str(reach.port) if reach.host else reach.address, superlink=reach.superlink
        ),
    }
    for name, config in configs.items():
        (folder / layout.PROXY / name).write_text(config, encoding="utf-8")


def _write_compose(folder: Path, nodes: list[str], reach: Reach, *, title: str) -> None:
    # Compose takes only these characters, and tells projects apart by their names alone.
    stem = re.sub(r"[^a-z0-9]+", "-", title.lower()).strip("-")
    name = "-".join(filter(None, ("fedpriv", stem, secrets.token_hex(3))))
    content = services.project(
        name=name,
        nodes=[] if reach.host else nodes,
        published_port=reach.port if reach.host else None,
    )
    (folder / layout.COMPOSE).write_bytes(services.compose_text(content))
    for node in nodes if reach.host else ():
        content = services.lone_node(name=name, party=node)
        (folder / node / layout.COMPOSE).write_bytes(services.compose_text(content))
    if hasattr(os, "geteuid") and os.geteuid():
        (folder / ".env").write_text(f"{services.USER_VARIABLE}={os.geteuid()}:{os.getegid()}\n")


def write_next_run(folder: Path, run: Adapted) -> Agreement:
    """Moves the pins only of the sites that run on this machine. The others decide themselves."""
    if not holds_deployment(folder):
        raise InputError(f"{folder} holds no deployment yet. Leave out --next.")
    server = folder / layout.SERVER
    settings, earlier = read_server_settings(server), Agreement.read(server)
    federation_file, sites = earlier.federation_file, run.experiment.population.clients
    if sites != len(federation_file.sites) or bool(helper_names(run)) != bool(
        federation_file.helper
    ):
        raise InputError(
            f"The deployment in {folder} has the nodes {', '.join(federation_file.members)}, and "
            "this experiment needs others. Write it to a new folder."
        )
    nodes = layout.nodes_in(folder)
    # A bundle that has gone to its site cannot be looked at, so the settings must agree too.
    is_public = run.experiment.data.plugin.is_public
    before, now = (_dealing(tables, is_public) for tables in (earlier.experiment, run.content))
    is_dealt_alike = before == now and federation_file.data.preprocessing == run.facts.preprocessing
    for client, name in enumerate(list(federation_file.members)[:sites] if run.is_dealt else ()):
        held = folder / name / layout.ROWS
        if not is_dealt_alike or (held.exists() and not run.deals(client, held)):
            raise InputError(
                f"This experiment would give {name} other rows than its ledger is about. Keep "
                "the seed and the [data] table, features included, or write it to a new folder."
            )
    pins = {node: read_site_settings(node).pinned for node in nodes if settings.hosts_sites}
    plugins = image.plugin_distributions(run.experiment)
    agreement = agreement_for(run, federation_file.sites, federation_file.helper)
    moved = [node / layout.SITE_SETTINGS for node, pin in pins.items() if pin == earlier.digest]
    imaged = [] if settings.hosts_sites else nodes
    renewed = [party / layout.APP for party in (server, *nodes)]
    renewed += [party / layout.IMAGE for party in (folder, *imaged)]
    # The rows are the same, but this run's queries may read other columns of them.
    dealt = {client: folder / layout.site_name(client) / layout.ROWS for client in range(sites)}
    dealt = {client: path for client, path in dealt.items() if run.is_dealt and path.exists()}
    old = [*moved, *dealt.values(), server / layout.ROWS, server / layout.SERVER_SETTINGS]
    old += [path for part in renewed for path in part.rglob("*") if path.is_file()]
    with whole(folder, replacing=old) as new:
        for node in nodes:
            agreement.write(new / node.name)
        for client, path in dealt.items():
            layout.write_privately(new / path.relative_to(folder), run.rows_of(client))
        for path in moved:
            text = path.read_bytes().replace(earlier.digest.encode(), agreement.digest.encode())
            (new / path.relative_to(folder)).write_bytes(text)
        write_images(new, plugins, [node.name for node in imaged])
        write_server(new, run, agreement, settings.table(), home=folder)
    services.hand_over(folder)
    return agreement


def _dealing(tables: dict[str, Any], is_public: bool) -> dict[str, Any]:
    """Returns the settings that decide a site's rows. Sites draw their own test rows."""
    idle = () if is_public else ("test_path", "test_share")
    return {"seed": tables["seed"]} | {k: v for k, v in tables["data"].items() if k not in idle}
