"""A site as a SuperNode: a client of Flower's Fleet API, within the site's own process.

Flower's `flower-supernode` sleeps 3 seconds between looks, and hands each message over loopback to
an executor, which runs whatever bundle the server sent. This one fetches no bundle at all.
"""

import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from http import HTTPStatus

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_ssh_private_key
from flwr.app import Message
from flwr.common.constant import SYSTEM_TIME_TOLERANCE, TIMESTAMP_TOLERANCE
from flwr.proto import fleet_pb2, heartbeat_pb2, message_pb2
from flwr.proto.node_pb2 import Node
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedpriv.deploy import layout
from fedpriv.deploy.flower_runtime import UNREACHABLE, Incoming, LostError, Outgoing, connect
from fedpriv.deploy.party_settings import is_loopback
from fedpriv.errors import InputError

# It gets each message, with the digest of what the server is running.
Answer = Callable[[Message, str], Message]

# What all idle nodes together ask of the SuperLink, which is one process
_LOOKS_A_SECOND = 40
_BEATS_A_SECOND = 12
_LONGEST_USUAL_PAUSE = 2
# The SuperLink takes a node for gone after two of these, and a node beats three times in each.
_SHORTEST_HEARTBEAT = 15
_MOST_BEHIND = TIMESTAMP_TOLERANCE + SYSTEM_TIME_TOLERANCE


class SuperNode:
    """Its methods raise one of `UNREACHABLE`. After each `join` the server asks again."""

    def __init__(
        self, address: str, authority: bytes, key: bytes, *, nodes: int, node_id: int = 0
    ) -> None:
        """`nodes` is the size of the federation, and `node_id` the one it had before, if any."""
        self.node_id = node_id
        self.shortest_pause = nodes / _LOOKS_A_SECOND
        self._heartbeat = max(_SHORTEST_HEARTBEAT, 3 * nodes / _BEATS_A_SECOND)
        self._proxy = _proxy_for(address)
        try:
            private = load_ssh_private_key(key, None)
            if not isinstance(private, ec.EllipticCurvePrivateKey):
                raise ValueError("It is not an elliptic-curve key.")
            login = NodeAuthHttpInterceptor(private, private.public_key())
            self._public_key = public_key_to_bytes(private.public_key())
            self._fleet = connect(
                FleetHttpClient, address, authority, login, by_proxy=bool(self._proxy)
            )
        except (ValueError, OSError, ImportError, httpx.InvalidURL) as error:
            proxy = ", or the proxy in HTTPS_PROXY or ALL_PROXY" * bool(self._proxy)
            raise InputError(
                f"{layout.NODE_KEY} or {layout.AUTHORITY}{proxy} cannot be used: {error}"
            ) from None

    def join(self) -> None:
        # After a kill, the SuperLink would refuse the node until it had missed two heartbeats.
        self.leave()
        request = fleet_pb2.ActivateNodeRequest(
            public_key=self._public_key, heartbeat_interval=self._heartbeat
        )
        self.node_id = self._fleet.ActivateNode(request).node_id

    def leave(self) -> None:
        if self.node_id:
            with suppress(httpx.HTTPStatusError):
                self._fleet.DeactivateNode(fleet_pb2.DeactivateNodeRequest(node_id=self.node_id))

    def serve(self, answer: Answer, *, until: Callable[[], bool]) -> None:
        """Answers messages, and returns after a reply if `until` then holds."""
        with self._beating():
            while True:
                with suppress(LostError):
                    self._send(answer(*self._receive().open()))
                    if until():
                        return

    def close(self) -> None:
        self._fleet.close()

    def cause_of(self, error: Exception) -> str:
        """Returns a sentence or two about a request that failed."""
        if isinstance(error, httpx.HTTPStatusError):
            return _refusal_in(error.response)
        through = " The connection goes through the proxy in HTTPS_PROXY." * bool(self._proxy)
        return f"{str(error).rstrip('.') or type(error).__name__}.{through}"

    def _receive(self) -> Incoming:
        node, pauses = Node(node_id=self.node_id), self._pauses()
        request = fleet_pb2.PullMessagesRequest(node=node)
        while not (found := self._fleet.PullMessages(request)).messages_list:
            time.sleep(next(pauses))
        incoming, pauses = (
            Incoming(found.messages_list[0], found.message_object_trees[0]),
            self._pauses(),
        )
        while not incoming.fetch(
            lambda key: self._fleet.PullObject(
                message_pb2.PullObjectRequest(node=node, run_id=incoming.run, object_id=key)
            )
        ):
            time.sleep(next(pauses))
        return incoming

    def _send(self, reply: Message) -> None:
        node, outgoing = Node(node_id=self.node_id), Outgoing.reply(reply)
        taken = self._fleet.PushMessages(
            fleet_pb2.PushMessagesRequest(
                node=node, messages_list=[outgoing.proto], message_object_trees=[outgoing.tree]
            )
        )
        for key in filter(set(taken.objects_to_push).__contains__, outgoing.parts):
            request = message_pb2.PushObjectRequest(
                node=node,
                run_id=reply.metadata.run_id,
                session_id=taken.session_id,
                object_id=key,
                object_content=outgoing.parts[key],
            )
            if not self._fleet.PushObject(request).stored:
                raise LostError

    def _pauses(self) -> Iterator[float]:
        """Each is a tenth of the wait so far, so a long wait costs few requests."""
        began = time.monotonic()
        while True:
            usual = min((time.monotonic() - began) / 10, _LONGEST_USUAL_PAUSE)
            yield max(usual, self.shortest_pause)

    @contextmanager
    def _beating(self) -> Iterator[None]:
        """Keeps the node online, also while it trains."""
        over = threading.Event()
        request = heartbeat_pb2.SendNodeHeartbeatRequest(
            node=Node(node_id=self.node_id), heartbeat_interval=self._heartbeat
        )

        def beat() -> None:
            while not over.wait(self._heartbeat / 3):
                # A client that was closed meanwhile raises RuntimeError.
                with suppress(*UNREACHABLE, RuntimeError):
                    self._fleet.SendNodeHeartbeat(request)

        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            over.set()


def _proxy_for(address: str) -> str | None:
    """This machine and a compose project's own services are never reached through one."""
    host = address.rpartition(":")[0].strip("[]")
    if is_loopback(address) or host == layout.PROXY or urllib.request.proxy_bypass(host):
        return None
    proxies = urllib.request.getproxies()
    return proxies.get("https") or proxies.get("all")


def _refusal_in(response: httpx.Response) -> str:
    status = response.status_code
    if status == HTTPStatus.UNAUTHORIZED and (wrong := _wrong_clock(response)):
        return f"This machine's clock is {wrong}. Set both clocks, as with NTP."
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.PRECONDITION_FAILED):
        return (
            "The SuperLink does not take this site's key. The server has not started, the key is "
            "not one of its deployment's, or another process is connected with it."
        )
    if status in (HTTPStatus.BAD_GATEWAY, HTTPStatus.GATEWAY_TIMEOUT):
        return "The server's proxy answers, but the SuperLink behind it does not."
    return f"The answer was {status} {httpx.codes.get_reason_phrase(status)}."


def _wrong_clock(response: httpx.Response) -> str | None:
    """Flower does not say why it refuses a login, but the answer has the server's time."""
    try:
        # The header has whole seconds.
        ahead = time.time() - parsedate_to_datetime(response.headers["date"]).timestamp() - 0.5
    except (KeyError, ValueError):
        return None
    for off, side, most in (
        (ahead, "ahead of", SYSTEM_TIME_TOLERANCE),
        (-ahead, "behind", _MOST_BEHIND),
    ):
        if off > most - 1:
            return f"{off:,.0f} seconds {side} the server's, and Flower refuses {most} or more"
    return None
