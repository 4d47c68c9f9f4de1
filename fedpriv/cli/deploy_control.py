"""`fedpriv deploy up`, `status` and `down`."""

import shlex
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fedpriv.cli.terminal import ending_tidily, print_groups, print_json, print_report_path
from fedpriv.deploy import layout
from fedpriv.deploy.drivers import Deployment, run_folder, status_of
from fedpriv.paths import user_path
from fedpriv.report.text import counted, epsilon_text
from fedpriv.runs import folder as files


def bring_up(folder: Path, *, local: bool | None, detach: bool) -> None:
    deployment = Deployment.at(user_path(folder))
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
    server = deployment.parties.get(layout.SERVER)
    if server and (run_folder(server) / files.REPORT).exists():
        print_report_path(run_folder(server))
    if status:
        sys.exit(status if status in (1, 2) else 1)


def bring_down(folder: Path) -> None:
    deployment = Deployment.at(user_path(folder))
    driver = deployment.driver()
    running = len(driver.running())
    deployment.stop(driver)
    print(f"Stopped {counted(running, 'service')}.")


def show_status(folder: Path, *, as_json: bool) -> None:
    status = status_of(Deployment.at(user_path(folder)))
    if as_json:
        print_json(status)
    else:
        print_groups(_rows(status))


def _rows(status: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    if run := status["run"]:
        yield "run", run["status"], f"round {run['rounds']} of {run['planned']}, in {run['folder']}"
    for name, service in status["services"].items():
        notes = [f"node {service['node_id']}"] if "node_id" in service else []
        if budget := service.get("budget"):
            notes += [f"answered {counted(service['rounds_answered'], 'round')}", _spent(budget)]
        yield name, service["state"], "; ".join(notes)


def _spent(budget: Mapping[str, Any]) -> str:
    if budget["epsilon"] is None:
        return "no guarantee"
    return (
        f"epsilon {epsilon_text(budget['epsilon'])} of {budget['max_epsilon']:g} over all runs, at "
        f"delta {budget['delta']:g}, for a {budget['unit']} under {budget['adjacency']}, against "
        f"the {budget['observer']}"
    )
