"""`fedpriv deploy init`."""

import logging
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fedpriv.data.tables import listed
from fedpriv.deploy import layout, project
from fedpriv.deploy.adapting import Adapted, OwnData, adapt
from fedpriv.deploy.driving import Deployment
from fedpriv.deploy.next_run import write_next_run
from fedpriv.deploy.party_settings import read_server_settings
from fedpriv.errors import InputError
from fedpriv.paths import user_path


def own_data_of(asked: bool, rows: str | None) -> OwnData | None:
    if rows and not asked:
        raise InputError("--rows goes with --own-data. Add that, or leave it out.")
    if rows and not re.fullmatch(r"\s*[1-9]\d{0,8}(\s*,\s*[1-9]\d{0,8})*\s*", rows, re.ASCII):
        raise InputError(f"--rows {rows} is not a list of counts. Write it like 300,120,200.")
    counts = list(map(int, rows.split(","))) if rows else None
    return OwnData(rows=counts) if asked else None


def write_project(
    source: str,
    overrides: Mapping[str, Any],
    out: Path,
    own: OwnData | None,
    reach: project.Reach,
    *,
    test: Path | None,
    further: bool,
) -> None:
    folder = user_path(out)
    if not further:
        project.require_empty(folder)
    elif Deployment.at(folder).driver().running():
        raise InputError(f"{folder} is running. Stop it first with fedpriv deploy down.")
    run = adapt(source, overrides, own, test and user_path(test))
    try:
        written = (
            write_next_run(folder, run) if further else project.write_deployment(folder, run, reach)
        )
    except OSError as error:
        raise InputError(
            f"{error.filename or folder} cannot be written: {error.strerror}. Choose another --out."
        ) from error
    for sentence in (*run.skipped, *_warnings(run)):
        logging.getLogger("fedpriv").warning("%s", sentence)
    nodes, place = list(written.terms.members), shlex.quote(str(folder))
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


def _warnings(run: Adapted) -> Iterator[str]:
    """They are for whoever has seen the rows, and go into no bundle."""
    data, source = run.experiment.population.data, run.experiment.data.plugin
    yield from data.warnings
    if run.experiment.plan.terms.simulated:
        yield (
            "The sites were made by dealing out your rows, so the run's epsilon is only simulated. "
            "Give each site's own rows, with data.client_column or a file for each."
        )
    if not len(run.tests.test_rows) and not data.is_synthetic:
        yield (
            "The server gets none of the sites' rows, so utility will not be measured. Give it "
            "rows that no site trains on with --test."
        )
    if not source.is_public and len(data.test_rows) and not getattr(source, "test_path", None):
        yield "The test rows that came with the sites' own files are given to nobody."
