"""The work of `fedpriv deploy`. Only `init` and `serve` load torch, so the others start quickly."""

import logging
import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedpriv.cli.terminal import (
    ending_tidily,
    print_groups,
    print_json,
    print_report_path,
    print_results,
)
from fedpriv.data.tables.table import listed
from fedpriv.deploy import layout
from fedpriv.deploy.agreement import Agreement
from fedpriv.deploy.drivers import Deployment, run_folder, status_of
from fedpriv.deploy.party_settings import checked_address, read_server_settings, read_site_settings
from fedpriv.deploy.progress import Progress, serving
from fedpriv.errors import InputError
from fedpriv.paths import user_path
from fedpriv.report.text import counted, epsilon_text
from fedpriv.runs import folder as files
from fedpriv.watcher import Watcher

if TYPE_CHECKING:
    from fedpriv.deploy.adapting import Adapted, SitesOwnFiles
    from fedpriv.deploy.project import Reach

_log = logging.getLogger("fedpriv.deploy")


def own_data_of(asked: bool, rows: str | None) -> "SitesOwnFiles | None":
    from fedpriv.deploy.adapting import SitesOwnFiles

    if rows and not asked:
        raise InputError("--rows goes with --own-data. Add that, or leave it out.")
    if rows and not re.fullmatch(r"\s*[1-9]\d{0,8}(\s*,\s*[1-9]\d{0,8})*\s*", rows, re.ASCII):
        raise InputError(f"--rows {rows} is not a list of counts. Write it like 300,120,200.")
    counts = list(map(int, rows.split(","))) if rows else None
    return SitesOwnFiles(rows=counts) if asked else None


def write_project(
    source: str,
    overrides: Mapping[str, Any],
    out: Path,
    own: "SitesOwnFiles | None",
    reach: "Reach",
    *,
    test: Path | None,
    further: bool,
) -> None:
    from fedpriv.deploy.adapting import adapt
    from fedpriv.deploy.project import require_empty, write_deployment, write_next_run

    folder = user_path(out)
    if not further:
        require_empty(folder)
    elif Deployment.at(folder).driver().running():
        raise InputError(f"{folder} is running. Stop it first with fedpriv deploy down.")
    run = adapt(source, overrides, own, test and user_path(test))
    written = write_next_run(folder, run) if further else write_deployment(folder, run, reach)
    for sentence in (*run.skipped, *_warnings(run)):
        logging.getLogger("fedpriv").warning("%s", sentence)
    nodes, place = list(written.federation_file.members), shlex.quote(str(folder))
    named = ", ".join(nodes) if len(nodes) < 6 else f"{nodes[0]} to {nodes[-1]}"
    print(f"Wrote {folder}, with the bundles {named}. Each pins {written.digest}.")
    data = run.experiment.population.data
    if run.is_dealt and data.client_names:
        print(f"In the order of their numbers, the sites are {listed(data.client_names)}.")
    if not further:
        print(
            f"Each site's {layout.SITE_SETTINGS} allows just this run, and its ledger is new. If "
            "its data has been used before, set ledger there to the earlier file."
        )
    if own and not further:
        print(f"Each site puts its file in its bundle, and names it in {layout.SITE_SETTINGS}.")
    if not read_server_settings(folder / layout.SERVER).hosts_sites:
        news = f"its new {layout.APP} folder to pin" if further else "its bundle, and keep no copy"
        print(f"Give each site {news}. It then runs: fedpriv deploy up BUNDLE")
    print(f"Start with: fedpriv deploy up {place}")


def _warnings(run: "Adapted") -> Iterator[str]:
    """They are for whoever has seen the rows, and go into no bundle."""
    data, source = run.experiment.population.data, run.experiment.data.plugin
    yield from data.warnings
    if run.experiment.plan.guarantee.simulated:
        yield (
            "The sites were made by dealing out your rows, so the run's epsilon is only simulated. "
            "Give each site's own rows, with data.client_column or a file for each."
        )
    is_scored = len(run.tests.test_rows) or run.facts.keeps_tests or data.is_synthetic
    if run.experiment.top.rounds and not is_scored:
        yield (
            "The server gets none of the sites' rows, so utility will not be measured. Give it "
            "rows that no site trains on with --test."
        )
    if not source.is_public and len(data.test_rows) and not getattr(source, "test_path", None):
        yield "The test rows that came with the sites' own files are given to nobody."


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
