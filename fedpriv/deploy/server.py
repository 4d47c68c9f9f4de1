"""The server of a deployment: its transport to the real sites, its scores, and its run."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from fedpriv.arrays import Floats
from fedpriv.data.partitions import Partition
from fedpriv.data.population import GivenPopulation
from fedpriv.deploy import flower_runtime, keys, layout, services
from fedpriv.deploy.agreement import Agreement, FederationFile, Refusal
from fedpriv.deploy.holdings import load_party
from fedpriv.deploy.node_app import ROLL_CALL
from fedpriv.deploy.party_settings import ServerSettings, read_party_file
from fedpriv.engine import wire
from fedpriv.engine.client_half import Site
from fedpriv.engine.transport import Transport
from fedpriv.errors import RunError
from fedpriv.experiment.schema import Experiment
from fedpriv.ledger.entries import Ledger
from fedpriv.models.network import single_thread
from fedpriv.paths import user_path
from fedpriv.runs.folder import ENDINGS, RunFolder
from fedpriv.runs.result import Run, load
from fedpriv.runs.runner import Annex, Runner, any_runner
from fedpriv.runs.scoring import Utility, scorer_for
from fedpriv.runs.statistics_run import StatisticsRunner
from fedpriv.watcher import Watcher

_SECONDS_BETWEEN_PULLS = 0.5
_OFFLINE = "it was not connected"
_LATE = "it did not answer within reply_seconds"
_UNSIGNED = "its signature was wrong"
_LOST = "its connection was lost"

# Half of them fit a head, and half score it.
_LEAST_FOR_A_HEAD = 2

_log = logging.getLogger("fedpriv.deploy")


class DeployedTransport(Transport):
    """A site that is away, late or unwilling is left out of an exchange, and never holds it up."""

    def __init__(
        self,
        link: Grid,
        nodes: dict[str, int],
        settings: ServerSettings,
        federation_file: FederationFile,
    ) -> None:
        """`nodes` has each name's node id at the SuperLink, in the order of the client ids."""
        super().__init__()
        self._link = link
        self._names, self._ids = list(nodes), list(nodes.values())
        self._settings = settings
        self._peers = keys.Peers(federation_file)
        self._signatures: dict[str, bytes] = {}
        self.absences: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def get_node_ids(self) -> Iterable[int]:
        return map(wire.node_of, range(len(self._ids)))

    def call_roll(self) -> None:
        """Raises RunError, before anything is spent, unless enough sites agree to the run."""
        sites = [name for name in self._names if name != layout.HELPER]
        needed = min(self._settings.min_sites or len(sites), len(sites))
        self._wait_for(len(self._ids))
        calls = [Message(RecordDict(), node, ROLL_CALL) for node in self.get_node_ids()]
        self.send_and_receive(calls)
        if layout.HELPER in self.absences or len(sites) - len(self.absences) < needed:
            absent = (f"{name} ({next(iter(why))})" for name, why in self.absences.items())
            raise RunError(
                f"The run cannot start without {', '.join(absent)}. Each one's own log has more. "
                f"To wait longer, or to go on with fewer, set join_seconds or min_sites in "
                f"{layout.SERVER_SETTINGS}."
            )

    def warnings(self) -> Iterator[str]:
        for name in filter(self.absences.get, self._names):
            for why, count in self.absences[name].items():
                yield f"{name} was left out of {count} of the exchanges, because {why}."

    def exchange(self, messages: list[Message]) -> list[Message]:
        online = self._online() or self._wait_for(1)
        if not online:
            raise RunError("No site is connected any more. Bring them back, and start again.")
        reachable = []
        for message in messages:
            if self._ids[_number(message)] in online:
                reachable.append(message)
            else:
                self._note(message, _OFFLINE)
        deadline = time.monotonic() + self._settings.reply_seconds
        sent = self._link.push_messages(list(map(self._outgoing, reachable)))
        awaited, replies = dict(zip(sent, reachable, strict=True)), []
        while awaited and time.monotonic() < deadline:
            time.sleep(_SECONDS_BETWEEN_PULLS)
            for reply in self._link.pull_messages(list(awaited)):
                # The SuperLink answers for a dead node under its own id.
                if asked := awaited.pop(reply.metadata.reply_to_message_id, None):
                    replies += self._incoming(asked, reply)
            online = self._online()
            for key in [k for k, m in awaited.items() if self._ids[_number(m)] not in online]:
                self._note(awaited.pop(key), _LOST)
        for message in awaited.values():
            self._note(message, _LATE)
        return sorted(replies, key=wire.sender_of)

    def _online(self) -> set[int]:
        return set(self._link.get_node_ids()).intersection(self._ids)

    def _wait_for(self, count: int) -> set[int]:
        deadline = time.monotonic() + self._settings.join_seconds
        while len(online := self._online()) < count and time.monotonic() < deadline:
            time.sleep(_SECONDS_BETWEEN_PULLS)
        return online

    def _outgoing(self, message: Message) -> Message:
        content = self.for_a_real_node(message)
        if makers := [str(client) for client in keys.relayed_by(message)]:
            signatures = {maker: self._signatures.get(maker, b"") for maker in makers}
            content[keys.SIGNATURES] = ConfigRecord(dict(signatures))
        self.traffic.count(message, between_servers=self._is_helper(message))
        node, kind = self._ids[_number(message)], message.metadata.message_type
        # A node that comes back must not be handed an exchange that is over.
        return Message(content, node, kind, ttl=self._settings.reply_seconds)

    def _incoming(self, asked: Message, reply: Message) -> list[Message]:
        number = _number(asked)
        if reply.has_error() or reply.metadata.src_node_id != self._ids[number]:
            # Only a known word is repeated: the text is another party's.
            said = (reply.has_error() and reply.error.reason) or ""
            self._note(asked, Refusal.__members__.get(said, _LOST))
            return []
        if self._peers.would_refuse(asked, reply, number):
            self._note(asked, _UNSIGNED)
            # Passed on, it would make the peers refuse. Empty, the guard holds it against the site.
            return [Message(RecordDict(), reply_to=asked)]
        if isinstance(signature := wire.config_of(reply, keys.SIGNATURES).get(str(number)), bytes):
            self._signatures[str(number)] = signature
        answer = Message(reply.content, reply_to=asked)
        self.traffic.count(answer, between_servers=self._is_helper(asked))
        return [answer]

    def _is_helper(self, instruction: Message) -> bool:
        return self._names[_number(instruction)] == layout.HELPER

    def _note(self, message: Message, why: str) -> None:
        self.absences[self._names[_number(message)]][str(why)] += 1


def _number(instruction: Message) -> int:
    return wire.client_of(instruction.metadata.dst_node_id)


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


def serve_run(party: Path, settings: ServerSettings, address: str, watcher: Watcher) -> Run:
    """Starts the run, or goes on with it. One that has ended is returned as it is."""
    agreement, key = Agreement.read(party), settings.key and party / user_path(settings.key)
    folder = RunFolder(party / settings.run, resume=True, key=key or None)
    if folder.stored_summary().get("status") in ENDINGS:
        return load(folder.path)
    federation_file = agreement.federation_file
    experiment = load_party(party, federation_file, party / layout.ROWS)
    # The demo's container runs as nobody whom the host knows, and its results are for the host.
    # Sites that bring their own files may name a public set too, but their rows are not dealt.
    is_public = experiment.data.plugin.is_public and federation_file.data.is_dealt
    is_demo = is_public and services.runs_as_the_images_user()
    login = (read_party_file(party, name) for name in (layout.AUTHORITY, layout.EXECUTOR_SECRET))
    try:
        with single_thread(), ExitStack() as resources:
            if is_demo:
                resources.callback(folder.open_to_all)
            link = resources.enter_context(closing(flower_runtime.SuperLink(address, *login)))
            nodes = _register(link, federation_file, settings.join_seconds)
            grid = resources.enter_context(link.run(agreement, patience=settings.join_seconds))
            sites = DeployedTransport(grid, nodes, settings, federation_file)
            _log.info("Waiting for %d nodes.", len(nodes))
            sites.call_roll()
            (party / layout.ONLINE).touch()
            resources.callback((party / layout.ONLINE).unlink, missing_ok=True)
            return runner_for(experiment, folder, resources, sites, agreement).run(watcher)
    except flower_runtime.UNREACHABLE as error:
        raise RunError(
            f"The SuperLink at {address} did not answer: {error} Start it, or correct superlink "
            f"in {layout.SERVER_SETTINGS}."
        ) from error


def runner_for(
    experiment: Experiment,
    folder: RunFolder,
    resources: ExitStack,
    sites: DeployedTransport,
    agreement: Agreement,
) -> Runner | StatisticsRunner:
    return any_runner(
        experiment,
        folder,
        resources,
        transport=sites,
        run_id=agreement.federation_file.run_id,
        scorer=server_scorer,
        annex=_DeploymentAnnex(experiment, sites, agreement),
    )


def _register(
    link: flower_runtime.SuperLink, federation_file: FederationFile, patience: float
) -> dict[str, int]:
    """Waits for a SuperLink that is still starting."""
    deadline, members = time.monotonic() + patience, federation_file.members
    while True:
        try:
            ids = link.register(member.node_key for member in members.values())
            return dict(zip(members, ids, strict=True))
        except flower_runtime.UNREACHABLE:
            if time.monotonic() > deadline:
                raise
            time.sleep(1)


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
        return usual | {"deployment": {"sites": len(agreed.sites), **self.manifest()}}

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
