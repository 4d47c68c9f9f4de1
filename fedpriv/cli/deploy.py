"""The commands that run a deployment. Only `serve` loads torch, so the others start quickly."""

import logging
import os
import shlex
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedpriv.cli.terminal import (
    ending_tidily,
    print_groups,
    print_json,
    print_report_path,
    print_results,
)
from fedpriv.deploy import layout
from fedpriv.deploy.agreement import Agreement
from fedpriv.deploy.drivers import Deployment, run_folder, status_of
from fedpriv.deploy.ledger_choice import follow_data
from fedpriv.deploy.party_settings import checked_address, read_server_settings, read_site_settings
from fedpriv.deploy.progress import Progress, serving
from fedpriv.errors import InputError
from fedpriv.paths import user_path
from fedpriv.report.text import counted, epsilon_text
from fedpriv.runs import folder as files
from fedpriv.watcher import Watcher

_log = logging.getLogger("fedpriv.deploy")


def bring_up(folder: Path, *, local: bool | None, detach: bool) -> None:
    deployment = Deployment.at(user_path(folder))
    _follow_data(deployment)
    with ending_tidily():
        driver = deployment.start(local=local)
        print(f"Started with {driver.name}.", flush=True)
        if detach:
            place = shlex.quote(str(folder))
            print(
                f"Watch with: fedpriv deploy status {place}\nStop with: fedpriv deploy down {place}"
            )
            return
        try:
            status = driver.follow(deployment.leader)
        finally:
            deployment.stop(driver)
            _follow_data(deployment)
    server = deployment.parties.get(layout.SERVER)
    if server and (run_folder(server) / files.REPORT).exists():
        print_report_path(run_folder(server))
    leader = deployment.parties[deployment.leader]
    if release := Progress.read(leader, Agreement.read(leader).digest).release:
        print(f"Release: {os.path.normpath(leader / release)}")
    if status:
        sys.exit(status if status in (1, 2) else 1)


def bring_down(folder: Path) -> None:
    deployment = Deployment.at(user_path(folder))
    driver = deployment.driver()
    running = len(driver.running())
    deployment.stop(driver)
    print(f"Stopped {counted(running, 'service')}.")
    _follow_data(deployment)


def _follow_data(deployment: Deployment) -> None:
    """Before a run it brings in what the data has spent elsewhere, and after one passes that on."""
    for party in deployment.parties.values():
        if (party / layout.SITE_SETTINGS).exists():
            follow_data(party, deployment.folder)


def show_status(folder: Path, *, as_json: bool) -> None:
    status = status_of(Deployment.at(user_path(folder)))
    if as_json:
        print_json(status)
    else:
        print_groups(_rows(status))


def _rows(status: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    if run := status["run"]:
        notes = [f"round {run['rounds']} of {run['planned']}, in {run['folder']}", run["note"]]
        notes.append(run["release"] and f"released in {run['release']}")
        yield "run", run["status"], "; ".join(filter(None, notes))
    for name, service in status["services"].items():
        notes = [f"node {service['node_id']}"] if "node_id" in service else []
        if budget := service.get("budget"):
            notes += [f"answered {counted(service['rounds_answered'], 'round')}", _spent(budget)]
        if "ending" in service:
            notes.append(_ending(service["ending"], service["release"]))
        yield name, service["state"], "; ".join(filter(None, [*notes, service.get("note")]))
    for name, link in run["nodes"].items() if run else ():
        if name not in status["services"]:
            yield name, link, ""


def _ending(status: str, release: object) -> str:
    kept = f"its verified release is in {release}" if release else "it has no release"
    return f"the run has ended as {status}, and {kept}"


def _spent(budget: Mapping[str, Any]) -> str:
    if budget["epsilon"] is None:
        return "no guarantee"
    return (
        f"epsilon {epsilon_text(budget['epsilon'])} of {budget['max_epsilon']:g} over all runs, at "
        f"delta {budget['delta']:g}, for a {budget['unit']} under {budget['adjacency']}, against "
        f"the {budget['observer']}"
    )


def serve(folder: Path, address: str | None) -> None:
    party = user_path(folder).absolute()
    try:
        address = address and checked_address(address)
    except ValueError as error:
        raise InputError(f"--address {address} {error}") from None
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    _log.handlers, _log.propagate = [handler], False
    _log.setLevel(logging.INFO)
    with ending_tidily():
        if (party / layout.SERVER_SETTINGS).exists():
            _serve_run(party, address)
        elif (party / layout.SITE_SETTINGS).exists():
            with suppress(KeyboardInterrupt):
                _serve_node(party, address)
        else:
            raise InputError(
                f"{folder} has neither {layout.SITE_SETTINGS} nor {layout.SERVER_SETTINGS}. Give a "
                "site's bundle, or a deployment's server folder."
            )


def _serve_node(party: Path, address: str | None) -> None:
    settings = read_site_settings(party)
    with serving(party, settings.pinned) as journal:
        if not journal.now.ending:
            from fedpriv.deploy.node_app import serve_node

            serve_node(party, settings, address or settings.server, journal)
        _log.info("Finished: %s.", _ending(str(journal.now.ending), journal.now.release))


def _serve_run(party: Path, address: str | None) -> None:
    settings = read_server_settings(party)
    with serving(party, Agreement.read(party).digest) as journal:
        from fedpriv.deploy.server import serve_run

        run = serve_run(party, settings, address or settings.superlink, journal, _RoundLog())
    print_results(run.summary, None)


class _RoundLog(Watcher):
    def stage_began(self, name: str, rounds: int) -> None:
        self._rounds = rounds

    def round_ended(self, metrics: Mapping[str, Any]) -> None:
        shown = (key for key in ("accuracy", "mse", "rmse", "epsilon") if metrics.get(key))
        figures = "".join(f", {key} {metrics[key]:.4g}" for key in shown)
        _log.info("Round %d of %d%s", metrics["round"], self._rounds, figures)
