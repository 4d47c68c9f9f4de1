"""The Grid of real sites. To the engine they have the ids that simulated clients have."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from fedpriv.deploy import layout, peers
from fedpriv.deploy.agreement import Terms
from fedpriv.deploy.node_app import ROLL_CALL
from fedpriv.deploy.party_settings import ServerSettings
from fedpriv.deploy.refusals import Refusal
from fedpriv.engine import flower, wire
from fedpriv.engine.simulation_grid import ClientGrid
from fedpriv.errors import RunError

_SECONDS_BETWEEN_PULLS = 0.5
_OFFLINE = "it was not connected"
_LATE = "it did not answer within reply_seconds"
_UNSIGNED = "its signature was wrong"
_LOST = "its connection was lost"


class DeployedGrid(ClientGrid):
    """A site that is away, late or unwilling is left out of an exchange, and never holds it up."""

    def __init__(
        self, link: Grid, nodes: dict[str, int], settings: ServerSettings, terms: Terms
    ) -> None:
        """`nodes` has each name's node id at the SuperLink, in the order of the client ids."""
        super().__init__()
        self._link = link
        self._names, self._ids = list(nodes), list(nodes.values())
        self._settings = settings
        self._terms = terms
        self._signatures: dict[str, bytes] = {}
        self.absences: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def get_node_ids(self) -> Iterable[int]:
        return map(flower.node_of, range(len(self._ids)))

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

    def exchange(self, messages: list[Message], timeout: float | None) -> list[Message]:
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
        return sorted(replies, key=flower.sender_of)

    def _online(self) -> set[int]:
        return set(self._link.get_node_ids()).intersection(self._ids)

    def _wait_for(self, count: int) -> set[int]:
        deadline = time.monotonic() + self._settings.join_seconds
        while len(online := self._online()) < count and time.monotonic() < deadline:
            time.sleep(_SECONDS_BETWEEN_PULLS)
        return online

    def _outgoing(self, message: Message) -> Message:
        content = RecordDict(dict(message.content))
        if makers := [str(client) for client in peers.relayed_by(message)]:
            signatures = {maker: self._signatures.get(maker, b"") for maker in makers}
            content[peers.SIGNATURES] = ConfigRecord(dict(signatures))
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
        if peers.would_be_refused(self._terms, number, asked, reply):
            self._note(asked, _UNSIGNED)
            # Passed on, it would make the peers refuse. Empty, the guard holds it against the site.
            return [Message(RecordDict(), reply_to=asked)]
        if isinstance(signature := wire.config_of(reply, peers.SIGNATURES).get(str(number)), bytes):
            self._signatures[str(number)] = signature
        answer = Message(reply.content, reply_to=asked)
        self.traffic.count(answer, between_servers=self._is_helper(asked))
        return [answer]

    def _is_helper(self, instruction: Message) -> bool:
        return self._names[_number(instruction)] == layout.HELPER

    def _note(self, message: Message, why: str) -> None:
        self.absences[self._names[_number(message)]][str(why)] += 1


def _number(instruction: Message) -> int:
    return flower.client_of(instruction.metadata.dst_node_id)
