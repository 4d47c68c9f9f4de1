"""The server of a deployment: its run, its scores, and telling the sites of the end."""

import logging
import os
import secrets
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fedpriv.arrays import Floats
from fedpriv.data.partitions import Partition
from fedpriv.data.population import GivenPopulation
from fedpriv.deploy import ending, layout, services
from fedpriv.deploy.agreement import Agreement
from fedpriv.deploy.holdings import load_party
from fedpriv.deploy.party_settings import ServerSettings, read_party_file
from fedpriv.deploy.progress import Journal
from fedpriv.deploy.site_transport import SECONDS_TO_RETURN, DeployedTransport, Link, Outage
from fedpriv.deploy.superlink import SuperLink
from fedpriv.engine.client_half import Site
from fedpriv.errors import RunError
from fedpriv.experiment.schema import Experiment
from fedpriv.ledger.entries import Ledger
from fedpriv.models.network import single_thread
from fedpriv.paths import user_path
from fedpriv.runs.folder import ENDINGS, FORMAT, LEDGER, RunFolder
from fedpriv.runs.result import Run, load
from fedpriv.runs.runner import Annex, any_runner
from fedpriv.runs.scoring import Utility, scorer_for
from fedpriv.watcher import Watcher

# Half of them fit a head, and half score it.
_LEAST_FOR_A_HEAD = 2

_log = logging.getLogger("fedpriv.deploy")


def can_score(experiment: Experiment, site: Site) -> bool:
    return len(site.data.test_rows) >= (_LEAST_FOR_A_HEAD if experiment.is_personal else 1)


def server_scorer(experiment: Experiment, site: Site) -> Callable[[Floats], Utility]:
    if not can_score(experiment, site):
        return lambda weights: {}
    if not experiment.is_personal:
        return scorer_for(experiment, site)
    data = site.data
    owners = np.zeros_like(data.test_rows) if data.owners is None else data.owners
    # Every second row of each owner fits that owner's head.
    order = np.argsort(owners, kind="stable")
    distinct, numbers = np.unique(owners, return_inverse=True)
    halved = replace(data, owners=numbers).rearranged(
        np.concatenate([order[::2], order[1::2]]), train_count=len(order[::2])
    )
    fitting = Partition.by_owner(halved.train_rows, numbers[order[::2]], len(distinct))
    # The server plays these clients itself.
    players = GivenPopulation(experiment.population.source, site.randomness, halved, fitting)
    played = replace(site, data=halved, partition=fitting)
    return scorer_for(replace(experiment, population=players), played)


def serve_run(
    party: Path, settings: ServerSettings, address: str, journal: Journal, watcher: Watcher
) -> Run:
    """Starts the run or goes on with it, and then tells each node that has not heard of its end."""
    authority = read_party_file(party, layout.AUTHORITY)
    secret = read_party_file(party, layout.EXECUTOR_SECRET)
    link = SuperLink(address, authority, secret, Agreement.read(party))
    with single_thread(), closing(link):
        server = Coordinator(party, settings, link, journal)
        run = server.run(watcher)
        server.tell_the_end()
    _end_services(party)
    return run


class Coordinator:
    """The server's part in one run, over any link to the sites."""

    def __init__(self, party: Path, settings: ServerSettings, link: Link, journal: Journal) -> None:
        self._party, self._settings, self._journal = party, settings, journal
        self._agreement = Agreement.read(party)
        self._key = party / user_path(settings.key) if settings.key else None
        self._folder = RunFolder(party / settings.run, resume=True, key=self._key)
        self._had_ended = self._folder.stored_summary().get("status") in ENDINGS
        self._agreed = agreed = self._agreement.federation_file
        self._experiment = load_party(party, agreed, party / layout.ROWS)
        self._sites = DeployedTransport(link, settings, agreed, self._experiment.plan, journal)

    def run(self, watcher: Watcher) -> Run:
        """One that has ended is returned as it is. Raises RunError after an outage."""
        experiment, folder, sites = self._experiment, self._folder, self._sites
        if self._had_ended:
            return load(folder.path)
        stored = folder.stored_summary()
        # Earlier versions' sites kept no replies. A failure may follow from a round's result, so a
        # second try at that round could tell more than was charged.
        sites.repeats_replies = stored.get("format", FORMAT) == FORMAT and (
            stored.get("status") != "failed"
        )
        # The demo's container runs as nobody whom the host knows, and its results are for the host.
        # Sites that bring their own files may name a public set too, but their rows are not dealt.
        is_public = experiment.data.plugin.is_public and self._agreed.data.is_dealt
        try:
            with _stopping_between_messages(sites), ExitStack() as resources:
                if is_public and services.runs_as_the_images_user():
                    resources.callback(folder.open_to_all)
                _log.info("Waiting for %d nodes.", len(self._agreed.members))
                sites.call_roll(is_resumed=(folder.path / LEDGER).exists())
                return any_runner(
                    experiment,
                    folder,
                    resources,
                    transport=sites,
                    run_id=self._agreed.run_id,
                    scorer=server_scorer,
                    annex=_DeploymentAnnex(experiment, sites, self._agreement),
                ).run(watcher)
        except Outage as outage:
            raise RunError(
                f"{outage} When that is put right, start the server again, as with fedpriv deploy "
                "up, and the run goes on where it was."
            ) from None

    def tell_the_end(self) -> None:
        """A node that is away hears of it when both are next started."""
        run, told = self._folder.path, self._journal.now.told
        if not (untold := [name for name in self._agreed.members if name not in told]):
            return
        released = ending.release_of(run, self._key)
        message = ending.last_message(run, released)
        place = released and os.path.relpath(released, self._party)
        self._journal.update(ending=ending.status_in(message), release=place)
        patience = self._settings.join_seconds
        patience = patience if self._had_ended else min(patience, SECONDS_TO_RETURN)
        missed = self._sites.tell(untold, message, seconds=patience)
        self._journal.update(told=[*told, *(name for name in untold if name not in missed)])
        for name, why in missed.items():
            _log.warning(
                "%s has not taken the end of the run, because %s. To tell it, start both again.",
                *(name, why),
            )


@contextmanager
def _stopping_between_messages(sites: DeployedTransport) -> Iterator[None]:
    """A round whose model is out but not yet saved would be lost. A second signal stops at once."""

    def note(*_: object) -> None:
        if sites.must_stop:
            raise KeyboardInterrupt
        sites.must_stop = True

    handlers = {kind: signal.signal(kind, note) for kind in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for kind, handler in handlers.items():
            signal.signal(kind, handler)
    if sites.must_stop:
        raise KeyboardInterrupt


def _end_services(party: Path) -> None:
    try:
        layout.write_privately(party / services.ENDED, secrets.token_hex(8).encode())
    except OSError as error:
        _log.warning("The SuperLink and the proxy must be stopped by hand: %s", error)


@dataclass(frozen=True)
class _DeploymentAnnex(Annex):
    experiment: Experiment
    sites: DeployedTransport
    agreement: Agreement

    def manifest(self) -> dict[str, Any]:
        return {"bundle_sha256": self.agreement.digest}

    def setup(self, usual: dict[str, Any]) -> dict[str, Any]:
        agreed = self.agreement.federation_file
        unknown = () if agreed.data.sizes else ("rows_per_client",)
        usual["data"] |= dict.fromkeys(("train_rows", *unknown))
        usual["data"].pop("sha256", None)
        usual["data"] |= {"client_names": agreed.data.names} if agreed.data.names else {}
        described = {"sites": len(agreed.sites), "enrolled": agreed.is_enrolled}
        return usual | {"deployment": described | self.manifest()}

    def first_warnings(self, site: Site) -> list[str]:
        agreed = self.agreement.federation_file
        warnings = list(agreed.skipped)
        is_scored = agreed.data.keeps_tests or can_score(self.experiment, site)
        if self.experiment.top.rounds and not is_scored:
            warnings.append(
                "The server has no test rows, and sites send no scores, so utility is not measured."
            )
        return warnings

    def last_warnings(self) -> list[str]:
        return list(self.sites.warnings())

    def summary(self, usual: dict[str, Any], ledger: Ledger) -> dict[str, Any]:
        return usual | {"engine": {"backend": "deployment", "kernel": "each site's own"}}
