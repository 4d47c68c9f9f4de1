"""A deployed node: the simulation's ClientApp, behind the site's own checks and state."""

import json
import logging
import math
import time
from contextlib import AbstractContextManager, closing
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from flwr.app import Context, Message, RecordDict

from fedpriv.aggregation import pairwise, two_server
from fedpriv.arrays import Floats
from fedpriv.deploy import layout
from fedpriv.deploy.agreement import Agreement, Refusal, RefusedError
from fedpriv.deploy.flower_runtime import SuperNode
from fedpriv.deploy.holdings import load_party
from fedpriv.deploy.keys import Identity, Peers
from fedpriv.deploy.party_settings import SiteSettings, read_party_file
from fedpriv.deploy.site_budget import SiteBudget
from fedpriv.deploy.site_rows import SiteRows
from fedpriv.engine import wire
from fedpriv.engine.client_half import ClientHalf, Turn
from fedpriv.engine.state import StateStore, states_among
from fedpriv.errors import InputError, RunError
from fedpriv.models.network import single_thread
from fedpriv.nodes import Node, query_of
from fedpriv.runs import migrations
from fedpriv.runs.preparation import prepare_site

ROLL_CALL = wire.query_type("roll_call")
# The record of a site's last turn, in its file
_TURN = "last turn"
_SECONDS_BETWEEN_ATTEMPTS = 3
_log = logging.getLogger("fedpriv.deploy")


class SiteState:
    """A site's state and its last turn, which a `StateStore` of that one client saves together."""

    def __init__(self, party: Path, run_id: str, client: int) -> None:
        self._path = party / layout.STATE / f"{run_id}.msgpack"
        self._node, self._store = wire.node_of(client), StateStore(math.inf)
        self.records = RecordDict()
        self._round, self._steps = -1, list[str]()
        path = self._path if self._path.exists() else migrations.site_file_of_0_1_0(self._path)
        try:
            if path.exists():
                self._round, self._steps = json.loads(self._load(path, client))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{path} cannot be read: {error}. Restore it from a copy: without it the site "
                "could answer a round twice."
            ) from None

    def take_turn(self, round: int, step: str) -> None:
        """Returns once the turn is on the disk, so that not even a crash lets it come again."""
        if round < self._round or (round == self._round and step in self._steps):
            raise RefusedError(Refusal.REPEATED, f"It was {step} in round {round}.")
        self._steps = [*self._steps, step] if round == self._round else [step]
        self._round = round
        self.save()

    def save(self) -> None:
        turn = wire.pack(wire.octets(json.dumps([self._round, self._steps]).encode()))
        self._store[self._node] = RecordDict({**self.records, _TURN: turn})
        self._path.parent.mkdir(exist_ok=True)
        self._store.save(self._path)
        layout.sync_folder(self._path.parent)

    def _load(self, path: Path, client: int) -> str | bytes:
        """Fills `records`, and returns the last turn as JSON."""
        if path != self._path:
            arrays, turn = migrations.site_state_of_0_1_0(path, client)
            self.records = states_among(arrays).get(self._node, self.records)
            return turn
        self._store.load(path)
        self.records = self._store.pop(self._node)
        return wire.unpack(self.records.array_records.pop(_TURN)).tobytes()


class NodeApp:
    """All that it does follows from the pinned folder and `site.toml`, and not from a message."""

    def __init__(self, party: Path, settings: SiteSettings) -> None:
        self._agreement = agreement = _pinned_agreement(party, settings)
        federation_file = agreement.federation_file
        identity = Identity(read_party_file(party, layout.IDENTITY_KEY))
        member = federation_file.members.get(settings.name)
        if member is None or identity.public_keys()["signing_key"] != member.signing_key:
            raise InputError(
                f"{party / layout.IDENTITY_KEY} is not the key of {settings.name} in this "
                "deployment. Set name as it was, or copy the bundle again."
            )
        self._number = list(federation_file.members).index(settings.name)
        self._is_helper = settings.name == layout.HELPER
        experiment, self._run_id = load_party(party, federation_file), federation_file.run_id
        self._plan, self._rows = experiment.plan, None
        if not self._is_helper:
            places = party / layout.STATE / f"{self._run_id}.places"
            self._rows = SiteRows(
                experiment, self._number, party / settings.data, places, identity.secret
            )
            experiment = self._rows.experiment
        # Whatever is wrong with the model shows now, and not in the first round.
        prepare_site(experiment)
        self._node = Node(experiment, self._run_id, _keep_from_failing)
        self._state = SiteState(party, federation_file.run_id, self._number)
        self._peers, self._identity = Peers(federation_file), identity
        self._budget = SiteBudget(
            settings,
            party / settings.ledger,
            experiment.plan,
            run_id=federation_file.run_id,
            title=federation_file.title,
            units=lambda: self._rows.units if self._rows else 0,
        )
        if objection := self._budget.objection():
            _log.warning("%s This site will refuse the run.", objection)
        if self._is_helper:
            two_server.give_key(self._state.records, identity.exchange_key)
        else:
            pairwise.give_key(self._state.records, identity.exchange_key)

    def answer(self, message: Message, bundle: Agreement) -> Message:
        """Never raises, since Flower would send the error's text to the server."""
        try:
            return self._answer(message, bundle)
        except RefusedError as error:
            _log.warning("Refused %r: %s", message.metadata.message_type, error)
            refusal = error.refusal
        except Exception:
            _log.exception("Could not answer %r.", message.metadata.message_type)
            refusal = Refusal.FAILED
        return wire.error_reply(message, wire.CLIENT_DECLINED, refusal.name)

    def _answer(self, message: Message, bundle: Agreement) -> Message:
        kind = message.metadata.message_type
        if bundle.digest != self._agreement.digest:
            raise RefusedError(Refusal.NOT_PINNED, f"Its digest is {bundle.digest}.")
        self._budget.join()
        if self._rows and (experiment := self._rows.in_their_places()) is not self._node.experiment:
            self._node = Node(experiment, self._run_id, _keep_from_failing)
        if kind == ROLL_CALL:
            return Message(RecordDict(), reply_to=message)
        if (query := query_of(message)) is not None:
            return self._answer_query(query, message)
        if kind in (pairwise.KEY_QUERY, two_server.KEY_QUERY):
            return self._reply(message)
        round, carries_data = self._round_of(message), not wire.is_query(message)
        self._peers.check(message, round)
        if carries_data:
            self._budget.charge(round, only_check=True)
        # A secure sum asks the same questions for each of a round's phases.
        repeats = self._plan.secure_sum and not carries_data
        phase = wire.config_of(message).get(wire.PHASE, "") if repeats else ""
        self._state.take_turn(round, f"{wire.phase_of(message)} {phase}".strip())
        reply = self._reply(message)
        self._peers.sign(message, round, reply, self._number, self._identity)
        if carries_data:
            self._budget.charge(round)
            _log.info("Answered round %d.", round)
        self._state.save()
        return reply

    def _answer_query(self, name: object, message: Message) -> Message:
        """A query's turns are among the node's records, which are saved before it replies."""
        if self._is_helper or not isinstance(name, str) or name not in self._plan.queries:
            raise RefusedError(Refusal.REPEATED, "The query is not in the plan.")
        self._peers.check(message, round=1)
        if carries_data := not wire.is_query(message):
            self._budget.charge_query(name, only_check=True)
        try:
            reply = self._reply(message)
        finally:
            self._state.save()
        self._peers.sign(message, 1, reply, self._number, self._identity)
        if carries_data:
            self._budget.charge_query(name)
            _log.info('Answered the query "%s".', name)
        return reply

    def _round_of(self, message: Message) -> int:
        round = wire.config_of(message).get(wire.ROUND)
        if self._is_helper:
            round = int(wire.part(message, "round", np.int32))
        first = min(self._plan.stages)
        if not (isinstance(round, int) and first <= round <= self._plan.facts.rounds):
            raise RefusedError(Refusal.REPEATED, "The round is not in the plan.")
        return round

    def _reply(self, message: Message) -> Message:
        context = Context(
            run_id=message.metadata.run_id,
            node_id=message.metadata.dst_node_id,
            node_config={"partition-id": self._number},
            state=self._state.records,
            run_config={},
        )
        reply = self._node(message, context)
        if reply.has_error():
            raise RefusedError(Refusal.DECLINED, reply.error.reason or "")
        return reply


def serve_node(party: Path, settings: SiteSettings, address: str) -> None:
    """Serves until it is interrupted, or has had no connection for `connect_seconds`."""
    for name in (layout.AUTHORITY, layout.NODE_KEY):
        read_party_file(party, name)
    with _alone_in(party), single_thread():
        (party / layout.ONLINE).unlink(missing_ok=True)
        app = NodeApp(party, settings)
        deadline = time.monotonic() + settings.connect_seconds
        while True:
            _log.info("Connecting to %s.", address)
            with closing(SuperNode(party, address, deadline - time.monotonic())) as node:
                node.serve(app.answer)
            if node.has_joined:
                deadline = time.monotonic() + settings.connect_seconds
            elif time.monotonic() + _SECONDS_BETWEEN_ATTEMPTS > deadline:
                raise RunError(
                    f"{settings.name} could not join the server at {address} within "
                    f"{settings.connect_seconds:g} seconds. Check the address, and that this "
                    f"bundle is from that deployment. Flower said: {node.last_words}"
                )
            # The server may not have registered this node yet. After a kill, the SuperLink also
            # refuses a node until it has missed two heartbeats.
            time.sleep(_SECONDS_BETWEEN_ATTEMPTS)


def _alone_in(party: Path) -> AbstractContextManager[object]:
    """Two processes would each answer a round once."""
    try:
        return FileLock(party / layout.STATE / "lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another process is serving {party}. Stop that one first.") from None
    except OSError as error:
        raise InputError(
            f"{party / layout.STATE} cannot be written: {error.strerror}. Let the user who runs "
            "the site own it."
        ) from None


def _pinned_agreement(party: Path, settings: SiteSettings) -> Agreement:
    """Raises InputError before any of the folder's code is loaded."""
    agreement = Agreement.read(party)
    if agreement.digest != settings.pinned:
        raise InputError(
            f"{party / layout.APP} is not what {layout.SITE_SETTINGS} pins. Read its files, and "
            f'if you agree to run them, set pinned = "{agreement.digest}".'
        )
    return agreement


def _keep_from_failing(half: ClientHalf) -> None:
    """Whether training raises can depend on the data. A zero update under noise does not tell."""
    train = half.updates

    def updates(turn: Turn) -> Floats:
        try:
            return train(turn)
        except Exception:
            if turn.samplers:
                # DP-SGD adds its noise in the steps, which were not all taken.
                raise
            _log.exception("Training raised in round %d, so the update is zero.", turn.round)
            return np.zeros((len(turn.clients), turn.update_size), dtype=np.float32)

    half.updates = updates  # type: ignore[method-assign]
