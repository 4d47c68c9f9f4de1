"""What a party is doing and how its run ended, kept in its folder for `status` and for restarts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from fedpriv.deploy import layout, services
from fedpriv.errors import InputError, RunError

_FILE = f"{layout.STATE}/progress.json"
_LOCK = f"{layout.STATE}/lock"
# `is_served` holds the lock for a moment.
_SECONDS_TO_LOCK = 2

State = Literal["starting", "connecting", "online", "waiting", "running", "paused", "failed"]


class Progress(BaseModel):
    format: Literal[1] = 1
    # That of the agreement, since a folder outlasts its runs
    digest: str
    state: State = "starting"
    # Why it is in that state
    note: str = ""
    # The run's last status, once this party knows it, and any release, from the party's folder
    ending: str | None = None
    release: str | None = None
    # A node's id at the SuperLink
    node_id: int = 0
    # The nodes that the server has a connection to, and those that it has told of the end
    connected: list[str] = []
    told: list[str] = []
    # How many exchanges each node was left out of, by the cause
    absences: dict[str, dict[str, int]] = {}

    @classmethod
    def read(cls, party: Path, digest: str) -> "Progress":
        """No budget rests on it, so one that is missing or damaged begins anew."""
        with suppress(OSError, ValidationError):
            found = cls.model_validate_json((party / _FILE).read_bytes())
            return found if found.digest == digest else cls(digest=digest, node_id=found.node_id)
        return cls(digest=digest)


class Journal:
    """Keeps a party's progress on the disk, and the file that a container's health check reads."""

    def __init__(self, party: Path, digest: str) -> None:
        self._party = party
        self.now = Progress.read(party, digest)

    def update(self, **changes: Any) -> bool:
        """Tells whether anything was new."""
        if (later := self.now.model_copy(update=changes)) == self.now:
            return False
        self.now, online = later, self._party / layout.ONLINE
        layout.write_privately(self._party / _FILE, later.model_dump_json(indent=2).encode())
        if later.state in ("online", "running"):
            online.write_text(str(later.node_id))
        else:
            online.unlink(missing_ok=True)
        return True


@contextmanager
def serving(party: Path, digest: str) -> Iterator[Journal]:
    """Keeps other processes out, each of which would answer a round once, and notes a failure."""
    try:
        lock = FileLock(party / _LOCK).acquire(timeout=_SECONDS_TO_LOCK)
    except Timeout:
        raise InputError(f"Another process is serving {party}. Stop that one first.") from None
    except OSError as error:
        raise InputError(
            f"{party / layout.STATE} cannot be written: {error.strerror}. Let the user who runs "
            f"it own it. Under rootless Docker, set {services.USER_VARIABLE}=0:0."
        ) from None
    with lock:
        if services.IN_COMPOSE in os.environ:
            (party / services.IN_DOCKER).touch()
        journal = Journal(party, digest)
        journal.update(state="starting", note="", connected=[])
        try:
            yield journal
        except Exception as error:
            if journal.now.state != "paused":
                is_told = isinstance(error, InputError | RunError)
                with suppress(OSError):
                    journal.update(state="failed", note=str(error) if is_told else repr(error))
            raise
        finally:
            (party / layout.ONLINE).unlink(missing_ok=True)


def is_served(party: Path) -> bool:
    """The system frees the lock however a process ends, and whoever started that."""
    try:
        if (party / _LOCK).exists():
            FileLock(party / _LOCK).acquire(blocking=False).lock.release()
    except Timeout:
        return True
    except OSError:
        pass
    return False
