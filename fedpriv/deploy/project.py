"""Writes a new deployment: certificates, keys, a folder for each party, and the compose project."""

import os
import re
import secrets
import shutil
from dataclasses import dataclass
from pathlib import Path

from fedpriv.deploy import compose, image, layout, policy_text, services
from fedpriv.deploy.adapting import Adapted
from fedpriv.deploy.agreement import Agreement, Member, Terms
from fedpriv.deploy.holdings import rows_bytes
from fedpriv.deploy.keys import Authority, Identity, new_node_key
from fedpriv.deploy.party_settings import checked_address
from fedpriv.deploy.proxy import proxy_config
from fedpriv.errors import InputError
from fedpriv.runs.folder import unused_path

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
    experiment = run.experiment
    plugins = image.plugin_distributions(experiment)
    names = list(map(layout.site_name, range(experiment.population.clients)))
    authority = Authority()
    for party in (layout.SUPERLINK, layout.PROXY, layout.SERVER, *names, *helper_names(run)):
        _make_party(folder / party, authority)
    members = {name: _make_keys(folder / name) for name in (*names, *helper_names(run))}
    agreement = agreement_for(run, [members[name] for name in names], members.get(layout.HELPER))
    policy = policy_text.policy_for(experiment.plan, experiment.privacy.epsilon)
    for client, name in enumerate(members):
        settings = {"name": name, "server": reach.address, "pinned": agreement.digest}
        if name != layout.HELPER:
            settings |= policy | {"data": layout.ROWS if run.is_dealt else _OWN_FILE}
            if run.is_dealt:
                layout.write_privately(folder / name / layout.ROWS, run.rows_of(client))
        agreement.write(folder / name)
        (folder / name / layout.SITE_SETTINGS).write_bytes(policy_text.site_text(settings))
    _write_link(folder, authority, reach)
    write_images(folder, plugins, for_nodes=bool(reach.host))
    _write_compose(folder, list(members), reach)
    where = {"address": reach.address, "superlink": reach.superlink, "hosts_sites": not reach.host}
    write_server(folder, run, agreement, where)
    compose.hand_over(folder)
    return agreement


def helper_names(run: Adapted) -> list[str]:
    return [layout.HELPER] if run.experiment.plan.protocol.has_two_servers else []


def agreement_for(run: Adapted, sites: list[Member], helper: Member | None) -> Agreement:
    terms = Terms(
        run_id=secrets.token_hex(16),
        title=run.experiment.title,
        data=run.facts,
        sites=sites,
        helper=helper,
        skipped=run.skipped,
    )
    return Agreement.of(terms, run.content, run.plugins)


def write_server(
    folder: Path, run: Adapted, agreement: Agreement, where: dict[str, object]
) -> None:
    """Its settings come last, since they mark the deployment as whole."""
    server, runs = folder / layout.SERVER, folder / layout.RUNS
    runs.mkdir(exist_ok=True)
    agreement.write(server)
    layout.write_privately(server / layout.ROWS, rows_bytes(run.tests, run.tests.test_rows))
    settings = where | {"run": f"../{layout.RUNS}/{unused_path(runs, run.experiment.title).name}"}
    (server / layout.SERVER_SETTINGS).write_bytes(policy_text.server_text(settings))


def write_images(folder: Path, plugins: dict[str, set[str]], *, for_nodes: bool) -> None:
    """A bundle that goes to another machine takes the image's sources with it."""
    image.write_image(folder / layout.IMAGE, plugins)
    for node in layout.nodes_in(folder) if for_nodes else ():
        shutil.rmtree(node / layout.IMAGE, ignore_errors=True)
        shutil.copytree(folder / layout.IMAGE, node / layout.IMAGE)


def _make_party(party: Path, authority: Authority) -> None:
    (party / layout.STATE).mkdir(parents=True, exist_ok=True)
    party.chmod(0o700)
    (party / layout.AUTHORITY).write_bytes(authority.certificate)


def _make_keys(node: Path) -> Member:
    identity, (private, public) = Identity.new(), new_node_key()
    layout.write_privately(node / layout.NODE_KEY, private)
    layout.write_privately(node / layout.IDENTITY_KEY, identity.secret)
    return Member(node_key=public, **identity.public_keys())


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


def _write_compose(folder: Path, nodes: list[str], reach: Reach) -> None:
    # Compose takes only these characters, and tells projects apart by their names alone.
    stem = re.sub(r"[^a-z0-9]+", "-", folder.absolute().name.lower()).strip("-")
    name = "-".join(filter(None, ("fedpriv", stem, secrets.token_hex(3))))
    content = compose.project(
        name=name,
        nodes=[] if reach.host else nodes,
        published_port=reach.port if reach.host else None,
    )
    (folder / layout.COMPOSE).write_bytes(compose.compose_text(content))
    for node in nodes if reach.host else ():
        content = compose.lone_node(name=name, party=node)
        (folder / node / layout.COMPOSE).write_bytes(compose.compose_text(content))
    if hasattr(os, "geteuid") and os.geteuid():
        (folder / ".env").write_text(f"{compose.USER_VARIABLE}={os.geteuid()}:{os.getegid()}\n")
