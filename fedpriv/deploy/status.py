"""What `fedpriv deploy status` shows, from the folders of the parties on this machine."""

import json
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedpriv.deploy import layout
from fedpriv.deploy.agreement import Agreement
from fedpriv.deploy.driving import Deployment
from fedpriv.deploy.party_settings import read_server_settings, read_site_settings
from fedpriv.deploy.site_budget import SiteLedger
from fedpriv.runs import folder as files


def status_of(deployment: Deployment) -> dict[str, Any]:
    running, services = deployment.driver().running(), {}
    for name, party in deployment.parties.items():
        services[name] = {"state": "running" if name in running else "stopped"}
        if (party / layout.SITE_SETTINGS).exists():
            services[name] |= _node(party, is_running=name in running)
    server = deployment.parties.get(layout.SERVER)
    return {"format": layout.FORMAT, "services": services, "run": server and _run(server)}


def run_folder(server: Path) -> Path:
    return Path(os.path.normpath(server / read_server_settings(server).run))


def _node(party: Path, *, is_running: bool) -> dict[str, Any]:
    settings, described = read_site_settings(party), dict[str, Any]()
    if is_running:
        described["state"] = "connecting"
        with suppress(OSError):
            described |= {"node_id": (party / layout.ONLINE).read_text(), "state": "online"}
    if settings.name == layout.HELPER:
        return described
    ledger = SiteLedger.read(party / settings.ledger)
    epsilon, this_run = (
        ledger.epsilon(settings),
        ledger.runs.get(Agreement.read(party).terms.run_id),
    )
    return described | {
        "rounds_answered": len(this_run.rounds) if this_run else 0,
        "budget": {
            "observer": settings.protect_against,
            "epsilon": epsilon if math.isfinite(epsilon) else None,
            **settings.model_dump(include={"max_epsilon", "delta", "unit", "adjacency"}),
        },
    }


def _run(server: Path) -> dict[str, Any]:
    folder = run_folder(server)
    planned = Agreement.read(server).experiment["rounds"]
    found = {"folder": str(folder), "status": "not started", "rounds": 0, "planned": planned}
    with suppress(OSError):
        found["status"] = json.loads((folder / files.SUMMARY).read_bytes())["status"]
        found["rounds"] = (folder / files.METRICS).read_bytes().count(b"\n")
    return found
