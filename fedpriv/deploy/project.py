"""Writes a deployment: keys, a folder and a policy for each party, and each further run."""

import math
import os
import re
import secrets
import shutil
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from fedpriv.deploy import image, layout, services
from fedpriv.deploy.adapting import Adapted
from fedpriv.deploy.agreement import Agreement, FederationFile, Node
from fedpriv.deploy.holdings import rows_bytes
from fedpriv.deploy.keys import Authority, Identity, new_node_key
from fedpriv.deploy.party_settings import (
    ServerSettings,
    SiteSettings,
    checked_address,
    read_server_settings,
    read_site_settings,
)
from fedpriv.deploy.services import proxy_config
from fedpriv.errors import InputError
from fedpriv.paths import settle, unused_path, whole
from fedpriv.privacy.claims import privacy_curve
from fedpriv.privacy.plan import PrivacyPlan
from fedpriv.settings.base import Settings

_DIGITS = 4
_ABOUT_DATA = ("data", "ledger", "protect_against", "min_noise_multiplier")
_NOTES = {
    "server": "Where the proxy is, and how long to go on trying to reach it.",
    "pinned": f"The digest of the folder {layout.APP}. No other code or experiment is run.",
    "data": "This site's rows: the file that came with the bundle, or one of your own.",
    "ledger": "Give every deployment on the same data this one file, so that they share a budget.",
    "protect_against": f"""\
The budget below is for all runs in the ledger together. What it is kept against:
"server" allows runs whose guarantee holds against the server, even one that withholds messages
  or tells sites different stories. It still trusts
  - whoever wrote this bundle, who saw its keys and chose the peers' keys in {layout.APP};
  - the installed fedpriv, and any plugin in {layout.APP};
  - under "distributed", that no more sites collude with the server than
    privacy.colluding_share of all sites, rounded down, or strategy.malicious if that is more;
  - under "correlated", that no more collude than strategy.malicious;
  - with a second server, in place of both, that the two servers do not collude.
  It hides neither that this site takes part, nor how long it takes to answer.
"public" also trusts the server to add the noise, and to keep updates and cohorts secret.
"nobody" allows runs with no guarantee.""",
    "address": "Where sites find the proxy, and where this server finds the SuperLink.",
    "run": "The run's folder.",
    "join_seconds": "How long to wait for sites to connect, and for their replies.",
}

_LOOPBACK = "127.0.0.1"
_OWN_FILE = "data.csv"


def policy_for(plan: PrivacyPlan, target: float | None) -> dict[str, Any]:
    federation_file, curve = plan.guarantee, privacy_curve(plan.guarantee, plan.forecast())
    epsilon = federation_file.epsilon_of(curve) if curve else math.inf
    if not math.isfinite(epsilon):
        return {"protect_against": "nobody"}
    return {
        "protect_against": "server" if federation_file.holds_against_server else "public",
        "max_epsilon": target or math.floor(epsilon * 10**_DIGITS + 1) / 10**_DIGITS,
        "delta": federation_file.delta,
        "unit": federation_file.unit,
        "adjacency": federation_file.adjacency,
        "min_noise_multiplier": math.floor(plan.noise_multiplier * 10**_DIGITS) / 10**_DIGITS,
    }


def site_text(values: Mapping[str, Any]) -> bytes:
    settings = SiteSettings(format=1, **values)
    has_data = settings.name != layout.HELPER
    return _text(settings, left_out=() if has_data else _ABOUT_DATA)


def server_text(values: Mapping[str, Any]) -> bytes:
    return _text(ServerSettings(format=1, **values))


def _text(settings: Settings, left_out: tuple[str, ...] = ()) -> bytes:
    parts = (
        (f"\n{textwrap.indent(_NOTES[key], '# ')}\n" if key in _NOTES else "")
        + tomli_w.dumps({key: value})
        for key, value in settings.table().items()
        if key not in left_out
    )
    return "".join(parts).encode()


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
    policy = policy_for(experiment.plan, experiment.privacy.epsilon)
    for client, name in enumerate(members):
        settings = {"name": name, "server": reach.address, "pinned": agreement.digest}
        if name != layout.HELPER:
            settings |= policy | {"data": layout.ROWS if run.is_dealt else _OWN_FILE}
            if run.is_dealt:
                layout.write_privately(folder / name / layout.ROWS, run.rows_of(client))
        agreement.write(folder / name)
        (folder / name / layout.SITE_SETTINGS).write_bytes(site_text(settings))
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
    (server / layout.SERVER_SETTINGS).write_bytes(server_text(settings))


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
        services.PROXY_CONFIG: proxy_config(
            listen=str(services.PROXY_PORT),
            superlink=f"{layout.SUPERLINK}:{services.SUPERLINK_PORT}",
            health=services.PROXY_HEALTH,
        ),
        services.LOCAL_PROXY_CONFIG: proxy_config(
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
    old = [*moved, server / layout.ROWS, server / layout.SERVER_SETTINGS]
    old += [path for part in renewed for path in part.rglob("*") if path.is_file()]
    kept = {key: value for key, value in settings.table().items() if key != "format"}
    with whole(folder, replacing=old) as new:
        for node in nodes:
            agreement.write(new / node.name)
        for path in moved:
            text = path.read_bytes().replace(earlier.digest.encode(), agreement.digest.encode())
            (new / path.relative_to(folder)).write_bytes(text)
        write_images(new, plugins, [node.name for node in imaged])
        write_server(new, run, agreement, kept, home=folder)
    services.hand_over(folder)
    return agreement


def _dealing(tables: dict[str, Any], is_public: bool) -> dict[str, Any]:
    """Returns the settings that decide a site's rows. No test row is taken from own data."""
    idle = () if is_public else ("test_path", "test_share")
    return {"seed": tables["seed"]} | {k: v for k, v in tables["data"].items() if k not in idle}
