"""The server of a deployment: it registers the nodes, calls the roll, and carries out the run."""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from fedpriv.arrays import Floats
from fedpriv.deploy import compose, flower_runtime, layout
from fedpriv.deploy.agreement import Agreement, Terms
from fedpriv.deploy.deployed_grid import DeployedGrid
from fedpriv.deploy.holdings import SERVER, load_party
from fedpriv.deploy.party_settings import ServerSettings, read_party_file
from fedpriv.deploy.server_scores import can_score, server_scorer
from fedpriv.engine.federation import Federation
from fedpriv.engine.remote import RemoteFederation
from fedpriv.errors import RunError
from fedpriv.experiment.schema import Experiment
from fedpriv.models.repeatable import single_thread
from fedpriv.paths import user_path
from fedpriv.runs.folder import ENDINGS, RunFolder
from fedpriv.runs.result import Run, load
from fedpriv.runs.runner import Conductor
from fedpriv.runs.scorers import Utility
from fedpriv.watcher import Watcher

_log = logging.getLogger("fedpriv.deploy")


def serve_run(party: Path, settings: ServerSettings, address: str, watcher: Watcher) -> Run:
    """Starts the run, or goes on with it. One that has ended is returned as it is."""
    agreement, key = Agreement.read(party), settings.key and party / user_path(settings.key)
    folder = RunFolder(party / settings.run, resume=True, key=key or None)
    if folder.stored_summary().get("status") in ENDINGS:
        return load(folder.path)
    terms = agreement.terms
    experiment = load_party(party, terms, party / layout.ROWS, client=SERVER)
    # The demo's container runs as nobody whom the host knows, and its results are for the host.
    # Sites that bring their own files may name a public set too, but their rows are not dealt.
    is_public = experiment.data.plugin.is_public and terms.data.is_dealt
    is_demo = is_public and compose.runs_as_the_images_user()
    keys = (read_party_file(party, name) for name in (layout.AUTHORITY, layout.EXECUTOR_SECRET))
    try:
        with single_thread(), ExitStack() as resources:
            if is_demo:
                resources.callback(folder.open_to_all)
            link = resources.enter_context(closing(flower_runtime.SuperLink(address, *keys)))
            nodes = _register(link, terms, settings.join_seconds)
            bundle = flower_runtime.pack_bundle(agreement.files)
            flower_grid = resources.enter_context(link.run(bundle, patience=settings.join_seconds))
            sites = DeployedGrid(flower_grid, nodes, settings, terms)
            _log.info("Waiting for %d nodes.", len(nodes))
            sites.call_roll()
            (party / layout.ONLINE).touch()
            resources.callback((party / layout.ONLINE).unlink, missing_ok=True)
            return DeployedConductor(experiment, folder, resources, sites, agreement).conduct(
                watcher
            )
    except flower_runtime.UNREACHABLE as error:
        raise RunError(
            f"The SuperLink at {address} did not answer: {error} Start it, or correct superlink "
            f"in {layout.SERVER_SETTINGS}."
        ) from error


def _register(link: flower_runtime.SuperLink, terms: Terms, patience: float) -> dict[str, int]:
    """Waits for a SuperLink that is still starting."""
    deadline, members = time.monotonic() + patience, terms.members
    while True:
        try:
            ids = link.register(member.node_key for member in members.values())
            return dict(zip(members, ids, strict=True))
        except flower_runtime.UNREACHABLE:
            if time.monotonic() > deadline:
                raise
            time.sleep(1)


class DeployedConductor(Conductor):
    def __init__(
        self,
        experiment: Experiment,
        folder: RunFolder,
        resources: ExitStack,
        sites: DeployedGrid,
        agreement: Agreement,
    ) -> None:
        self._sites = sites
        self._agreement = agreement
        super().__init__(experiment, folder, resources)

    def _federation(self) -> Federation:
        return RemoteFederation(self._experiment, self._site, self._ledger, self._sites)

    def _scorer(self) -> Callable[[Floats], Utility]:
        return server_scorer(self._experiment, self._site)

    def _run_id(self, manifest: Mapping[str, Any]) -> str:
        return self._agreement.terms.run_id

    def _manifest(self) -> dict[str, Any]:
        return super()._manifest() | {"bundle_sha256": self._agreement.digest}

    def _describe_clients(self) -> dict[str, Any]:
        return {}

    def _describe_setup(self) -> dict[str, Any]:
        setup, terms = super()._describe_setup(), self._agreement.terms
        unknown = () if terms.data.sizes else ("rows_per_client",)
        setup["data"] |= dict.fromkeys(("train_rows", *unknown))
        setup["data"].pop("sha256", None)
        setup["deployment"] = {"sites": len(terms.sites), "bundle_sha256": self._agreement.digest}
        return setup

    def _setting_warnings(self) -> list[str]:
        warnings = [*super()._setting_warnings(), *self._agreement.terms.skipped]
        if not can_score(self._experiment, self._site):
            warnings.append(
                "The server has no test rows, and sites send no scores, so utility is not measured."
            )
        return warnings

    def _finish(self, status: str) -> Run:
        self._warnings.tell(*self._sites.warnings())
        return super()._finish(status)

    def _summary(self, status: str, utility: Mapping[str, Any]) -> dict[str, Any]:
        engine = {"backend": "deployment", "kernel": "each site's own"}
        return super()._summary(status, utility) | {"engine": engine}
