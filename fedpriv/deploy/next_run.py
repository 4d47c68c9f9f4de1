"""Prepares a further run in a deployment. Keys, policies and ledgers stay as they are."""

import shutil
from pathlib import Path
from typing import Any

from fedpriv.deploy import compose, image, layout, project
from fedpriv.deploy.adapting import Adapted
from fedpriv.deploy.agreement import Agreement
from fedpriv.deploy.party_settings import read_server_settings, read_site_settings
from fedpriv.errors import InputError


def write_next_run(folder: Path, run: Adapted) -> Agreement:
    """Moves the pins only of the sites that run on this machine. The others decide themselves."""
    if not project.holds_deployment(folder):
        raise InputError(f"{folder} holds no deployment yet. Leave out --next.")
    server = folder / layout.SERVER
    settings, earlier = read_server_settings(server), Agreement.read(server)
    terms, sites = earlier.terms, run.experiment.population.clients
    if sites != len(terms.sites) or bool(project.helper_names(run)) != bool(terms.helper):
        raise InputError(
            f"The deployment in {folder} has the nodes {', '.join(terms.members)}, and this "
            "experiment needs others. Write it to a new folder."
        )
    nodes = layout.nodes_in(folder)
    # A bundle that has gone to its site cannot be looked at, so the settings must agree too.
    is_public = run.experiment.data.plugin.is_public
    before, now = (_dealing(tables, is_public) for tables in (earlier.experiment, run.content))
    is_dealt_alike = before == now and terms.data.preprocessing == run.facts.preprocessing
    for client, name in enumerate(list(terms.members)[:sites] if run.is_dealt else ()):
        held = folder / name / layout.ROWS
        if not is_dealt_alike or (held.exists() and not run.deals(client, held)):
            raise InputError(
                f"This experiment would give {name} other rows than its ledger is about. Keep "
                "the seed and the [data] table, features included, or write it to a new folder."
            )
    pins = {node: read_site_settings(node).pinned for node in nodes if settings.hosts_sites}
    plugins = image.plugin_distributions(run.experiment)
    agreement = project.agreement_for(run, terms.sites, terms.helper)
    for party in (server, *nodes):
        shutil.rmtree(party / layout.APP, ignore_errors=True)
        agreement.write(party)
    for node, pinned in pins.items():
        path = node / layout.SITE_SETTINGS
        if pinned == earlier.digest:
            path.write_bytes(path.read_bytes().replace(pinned.encode(), agreement.digest.encode()))
    project.write_images(folder, plugins, for_nodes=not settings.hosts_sites)
    kept = {key: value for key, value in settings.table().items() if key != "format"}
    project.write_server(folder, run, agreement, kept)
    compose.hand_over(folder)
    return agreement


def _dealing(tables: dict[str, Any], is_public: bool) -> dict[str, Any]:
    """Returns the settings that decide a site's rows. No test row is taken from own data."""
    idle = () if is_public else ("test_path", "test_share")
    return {"seed": tables["seed"]} | {k: v for k, v in tables["data"].items() if k not in idle}
