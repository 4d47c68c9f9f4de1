"""Runs one node: a `flower-supernode`, and beside it the app that answers what it fetches."""

import logging
import re
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from flwr.app import Message

from fedpriv.deploy import flower_runtime, layout, services, tether
from fedpriv.deploy.agreement import Agreement
from fedpriv.deploy.node_app import NodeApp
from fedpriv.deploy.party_settings import SiteSettings, read_party_file
from fedpriv.errors import InputError, RunError
from fedpriv.models.network import single_thread

_log = logging.getLogger("fedpriv.deploy")
_SECONDS_BETWEEN_POLLS = 0.2
_SECONDS_BETWEEN_ATTEMPTS = 3
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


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
            with closing(_SuperNode(party, address, deadline - time.monotonic())) as node:
                node.serve(app)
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


class _SuperNode:
    """One life of the process."""

    def __init__(self, party: Path, address: str, patience: float) -> None:
        self._online = party / layout.ONLINE
        self._said: deque[str] = deque(maxlen=12)
        self._resources = ExitStack()
        self.has_joined = False
        secret, port = secrets.token_hex(32).encode(), _free_port()
        secret_file = Path(self._resources.enter_context(tempfile.TemporaryDirectory()), "secret")
        secret_file.write_bytes(secret)
        command = services.supernode(address, port, secret_file, max(patience, 1))
        self._process = subprocess.Popen(
            [sys.executable, "-I", tether.__file__, *services.installed(command)],
            cwd=party,
            # Flower tells that the node has joined only in a line of this level.
            env=services.environment() | {"FLWR_LOG_LEVEL": "INFO"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        self._executor = flower_runtime.NodeExecutor(f"127.0.0.1:{port}", secret)

    @property
    def last_words(self) -> str:
        said = " ".join(self._said)
        cause = re.search(r"initialize the connection to the SuperLink\.(.*?)(For more|$)", said)
        return (cause[1] if cause else said).strip() or "nothing."

    def serve(self, app: NodeApp) -> None:
        def answer(message: Message, bundle: bytes) -> Message:
            return app.answer(message, Agreement(flower_runtime.unpack_bundle(bundle)))

        while self._process.poll() is None:
            with suppress(flower_runtime.UNREACHABLE):
                if self.has_joined and self._executor.answer_next(answer):
                    continue
            time.sleep(_SECONDS_BETWEEN_POLLS)

    def close(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()
        self._process.wait()
        self._listener.join()
        self._online.unlink(missing_ok=True)
        self._executor.close()
        self._resources.close()

    def _listen(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                level, _, text = _COLOUR.sub("", line).strip().partition(":")
                if found := re.search(r"SuperNode ID: (\d+)", line):
                    self._online.write_text(found[1])
                    self.has_joined = True
                    _log.info("Joined as node %s.", found[1])
                elif level.strip() == "WARNING" and "EXPERIMENTAL" not in text:
                    _log.info("Flower: %s", text.strip())
                elif level.strip() not in ("INFO", "WARNING", ""):
                    self._said.append(_COLOUR.sub("", line).strip())


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
