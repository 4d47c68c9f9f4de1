"""The server's transport to real sites: whom an exchange waits for, and when the run pauses.

A site gives the same reply to the same instruction, and is charged once for it. So whatever gets
lost on the way is simply sent again.
"""

import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Protocol

from flwr.app import ConfigRecord, Message, RecordDict

from fedpriv.deploy import keys, layout
from fedpriv.deploy.agreement import FederationFile, Refusal
from fedpriv.deploy.node_app import ROLL_CALL
from fedpriv.deploy.party_settings import ServerSettings
from fedpriv.deploy.progress import Journal
from fedpriv.engine import wire
from fedpriv.engine.transport import Transport
from fedpriv.errors import RunError
from fedpriv.guard.admission import replies_needed
from fedpriv.nodes import query_of
from fedpriv.privacy.plan import PrivacyPlan

# How long a site that has gone offline is still waited for. A container restarts in less.
SECONDS_TO_RETURN = 60
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.03, 0.5
_OFFLINE = "it was not connected"
_LATE = "it did not answer within reply_seconds"
_UNSIGNED = "its signature was wrong"

_log = logging.getLogger("fedpriv.deploy")


class Link(Protocol):
    """What `SuperLink` does."""

    fault: str | None

    def connections(self) -> dict[str, str]: ...
    def send(self, messages: Mapping[str, Message], seconds: float) -> None: ...
    def collect(self) -> dict[str, Message | None]: ...
    def withdraw(self) -> None: ...


class Outage(SystemExit):
    """Too many sites stayed away. Like a signal it interrupts the run, which can be resumed."""


class DeployedTransport(Transport):
    """A site that is away, late or unwilling is left out, unless the run cannot do without it."""

    def __init__(
        self,
        link: Link,
        settings: ServerSettings,
        federation_file: FederationFile,
        plan: PrivacyPlan,
        journal: Journal,
    ) -> None:
        super().__init__()
        self._link, self._settings, self._plan, self._journal = link, settings, plan, journal
        self._names = list(federation_file.members)
        self._sites = set(self._names) - {layout.HELPER}
        least = settings.min_sites or math.ceil(len(self._sites) / 2)
        self._least_sites = min(max(least, plan.guarantee.min_cohort or 0), len(self._sites))
        self._peers = keys.Peers(federation_file)
        self._signatures: dict[str, bytes] = {}
        self._away_since: dict[str, float] = {}
        # The replies to the newest exchange, and the most that the strategy has found too few
        self._replies = self._too_few = -1
        self.absences: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.absences.update({name: Counter(whys) for name, whys in journal.now.absences.items()})
        # Set from outside, to interrupt the run where that loses nothing.
        self.must_stop = False

    def get_node_ids(self) -> Iterable[int]:
        return map(wire.node_of, range(len(self._names)))

    def call_roll(self, *, is_resumed: bool = False) -> None:
        """Raises RunError or Outage, before anything is spent, unless enough sites agree."""
        needed = min(self._settings.min_sites or len(self._sites), len(self._sites))
        self._journal.update(state="waiting", note="")
        call = Message(RecordDict(), 0, ROLL_CALL)
        absent = self.tell(self._names, call, seconds=self._settings.join_seconds)
        present = len(self._sites - absent.keys())
        if layout.HELPER in absent or present < (self._least_sites if is_resumed else needed):
            if is_resumed:
                raise Outage(self._note_pause(absent))
            if self._link.fault:
                raise RunError(
                    f"The run cannot start, as {self._link.fault}. Start it, or correct superlink "
                    f"in {layout.SERVER_SETTINGS}."
                )
            raise RunError(
                f"The run cannot start without {self._listed(absent)}. Each one's own log has "
                f"more. To wait longer, or to go on with fewer, set join_seconds or min_sites in "
                f"{layout.SERVER_SETTINGS}."
            )
        self._note(absent)
        self._journal.update(state="running")

    def tell(self, names: Collection[str], message: Message, *, seconds: float) -> dict[str, str]:
        """Waits that long for nodes to connect. Returns why each one did not take the message."""
        self._wait_until(lambda: self._connections().keys() >= {*names}, time.monotonic() + seconds)
        self._away_since = dict.fromkeys(self._away_since, -math.inf)
        absent = self._attempt(dict.fromkeys(names, message), replies := dict[str, Message]())
        return absent | {name: why for name in replies if (why := _refusal_in(replies[name]))}

    def warnings(self) -> Iterator[str]:
        for name in filter(self.absences.get, self._names):
            for why, count in self.absences[name].items():
                yield f"{name} was left out of {count} of the exchanges, because {why}."

    def note_lack_of_quorum(self) -> None:
        self._too_few = max(self._too_few, self._replies)

    def exchange(self, messages: list[Message]) -> list[Message]:
        asked = {self._names[_number(message)]: message for message in messages}
        outgoing = {name: self._outgoing(message) for name, message in asked.items()}
        replies, deadline = dict[str, Message](), None

        def can_go_without(absent: Collection[str]) -> bool:
            self._replies = sum(reply.has_content() for reply in replies.values())
            return not self._is_outage(messages, absent, replies)

        while not can_go_without(absent := self._attempt(outgoing, replies)):
            deadline = deadline or time.monotonic() + self._settings.join_seconds
            self._pause(absent, deadline, can_go_without)
        if deadline:
            self._journal.update(state="running", note="")
            _log.info("The run goes on.")
        self._note(absent)
        for name in asked.keys() - {n for n, why in absent.items() if why == _OFFLINE}:
            self.traffic.count(asked[name], between_servers=name == layout.HELPER)
        return [
            answer
            for name in filter(replies.__contains__, self._names)
            for answer in self._incoming(name, asked[name], replies[name])
        ]

    def _attempt(self, messages: dict[str, Message], replies: dict[str, Message]) -> dict[str, str]:
        """Adds the replies that come within `reply_seconds`, and returns why the others did not."""
        deadline = time.monotonic() + self._settings.reply_seconds
        awaited, absent = [name for name in messages if name not in replies], dict[str, str]()
        # The connection on which each message went
        sent: dict[str, str] = {}

        def is_over() -> bool:
            now = time.monotonic()
            for name, reply in self._link.collect().items():
                sent.pop(name, None)
                replies.update({name: reply} if reply and name in awaited else {})
            connections = self._connections()
            for name in (name for name in awaited if name not in replies):
                if now - self._away_since.get(name, now) >= SECONDS_TO_RETURN or now >= deadline:
                    absent[name] = _LATE if name in connections else _OFFLINE
            awaited[:] = [name for name in awaited if name not in replies and name not in absent]
            if due := [n for n in awaited if n in connections and sent.get(n) != connections[n]]:
                sent.update({name: connections[name] for name in due})
                self._link.send({name: messages[name] for name in due}, deadline - now)
            return not awaited

        self._wait_until(is_over, math.inf)
        self._link.withdraw()
        return absent

    def _is_outage(
        self, messages: list[Message], absent: Collection[str], replies: Collection[str]
    ) -> bool:
        """Refusals make none, since waiting would not change them."""
        if not absent:
            return False
        present = self._sites & ({*replies} | self._connections().keys() - {*absent})
        if layout.HELPER in absent or len(present) < self._least_sites:
            return True
        query, config = query_of(messages[0]), wire.config_of(messages[0])
        plan = self._plan.stages[min(config.get(wire.ROUND, 1), 1)]
        plan = plan if query is None else self._plan.queries[str(query)]
        needed = replies_needed(plan, len(config.get(wire.COHORT, messages)))
        needed = max(needed, self._too_few + 1) if query is None else needed
        return self._replies < needed <= self._replies + len(absent)

    def _pause(
        self,
        absent: dict[str, str],
        deadline: float,
        can_go_without: Callable[[Collection[str]], bool],
    ) -> None:
        """Returns once it is worth asking again. The exchange stays open, so nothing is lost."""
        sentence = self._note_pause(absent)
        if time.monotonic() >= deadline or not self._wait_until(
            lambda: can_go_without(absent.keys() - self._connections().keys()), deadline
        ):
            raise Outage(sentence)
        # The others may be just behind.
        self._away_since.clear()

    def _note_pause(self, absent: dict[str, str]) -> str:
        cause = self._link.fault or f"it cannot go on without {self._listed(absent)}"
        if self._journal.update(state="paused", note=cause):
            _log.warning("Paused: %s.", cause)
        return f"The run is paused, as {cause}."

    def _connections(self) -> dict[str, str]:
        connections, now = self._link.connections(), time.monotonic()
        away = (name for name in self._names if name not in connections)
        self._away_since = {name: self._away_since.get(name, now) for name in away}
        self._journal.update(connected=list(connections))
        return connections

    def _wait_until(self, condition: Callable[[], bool], deadline: float) -> bool:
        began = time.monotonic()
        while not self.must_stop:
            if (holds := condition()) or (now := time.monotonic()) >= deadline:
                return holds
            time.sleep(min(max((now - began) / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE))
        raise KeyboardInterrupt

    def _outgoing(self, message: Message) -> Message:
        content = self.for_a_real_node(message)
        if makers := [str(client) for client in keys.relayed_by(message)]:
            signatures = {maker: self._signatures.get(maker, b"") for maker in makers}
            content[keys.SIGNATURES] = ConfigRecord(dict(signatures))
        return Message(content, message.metadata.dst_node_id, message.metadata.message_type)

    def _incoming(self, name: str, asked: Message, reply: Message) -> list[Message]:
        number = _number(asked)
        if why := _refusal_in(reply):
            self._note({name: why})
            return []
        if self._peers.would_refuse(asked, reply, number):
            self._note({name: _UNSIGNED})
            # Passed on, it would make the peers refuse. Empty, the guard holds it against the site.
            return [Message(RecordDict(), reply_to=asked)]
        if isinstance(signature := wire.config_of(reply, keys.SIGNATURES).get(str(number)), bytes):
            self._signatures[str(number)] = signature
        answer = Message(reply.content, reply_to=asked)
        self.traffic.count(answer, between_servers=name == layout.HELPER)
        return [answer]

    def _note(self, absent: dict[str, str]) -> None:
        for name, why in absent.items():
            self.absences[name][why] += 1
        self._journal.update(absences={name: dict(whys) for name, whys in self.absences.items()})

    def _listed(self, absent: dict[str, str]) -> str:
        return ", ".join(f"{name} ({absent[name]})" for name in self._names if name in absent)


def _number(instruction: Message) -> int:
    return wire.client_of(instruction.metadata.dst_node_id)


def _refusal_in(reply: Message) -> str | None:
    """Only a known word is repeated: the text is another party's."""
    if not reply.has_error():
        return None
    return str(Refusal.__members__.get(reply.error.reason or "", Refusal.FAILED))
