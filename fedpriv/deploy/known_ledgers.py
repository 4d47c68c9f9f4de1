"""Which ledgers some data has been charged to, on this machine and by this user.

Data is recognised by its path or by its bytes. So it may be edited in place, or moved or copied,
but not both between two uses. The index is in the user's state folder, outside every deployment.
"""

import glob
import hashlib
import logging
import os
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path

import platformdirs

from fedpriv.deploy import layout
from fedpriv.deploy.site_ledger import SiteLedger
from fedpriv.errors import InputError
from fedpriv.paths import PRIVATE_FOLDER, user_path

# A folder with no more files than this may hold one for each site, which is also used alone.
_MOST_FILES_APART = 500
_TRIALS = "trials"
_log = logging.getLogger("fedpriv")


class KnownLedgers:
    """Those of one data set, which is some files, folders or patterns."""

    def __init__(self, data: Iterable[Path]) -> None:
        state = os.environ.get("FEDPRIV_STATE") or platformdirs.user_state_dir("fedpriv")
        self._home = user_path(state).resolve() / "budgets"
        self._notes = [self._home / "index" / mark for mark in dict.fromkeys(_marks(data))]
        noted = (note.read_bytes().split(b"\0") for note in self._notes if os.path.isfile(note))  # noqa: PTH113
        known = dict.fromkeys(Path(os.fsdecode(path)) for paths in noted for path in paths if path)
        self.paths = [path for path in known if path.exists()]
        # Those of sites whose folders have been moved or deleted
        self.lost = [
            path for path in known if not (path.exists() or path.is_relative_to(self._home))
        ]

    def for_a_trial(self) -> Path:
        """Returns the one ledger of all trials on this data, which outlasts their folders."""
        new = self._home / _TRIALS / secrets.token_hex(8) / layout.LEDGER
        return next(filter(self._is_a_trials, self.paths), new)

    def for_a_site(self, own: Path) -> Path:
        """Returns the ledger of the first site that had this data, unless `own` is in use."""
        if SiteLedger.read(own).runs:
            return own
        return next((path for path in self.paths if not path.is_relative_to(self._home)), own)

    def gathered(self, own: Path, *others: Path) -> SiteLedger:
        """Returns that ledger with the runs of all the others."""
        ledger = SiteLedger.read(own)
        for path in (*others, *self.paths):
            ledger.take_in(SiteLedger.read(path))
        return ledger

    def in_use(self, own: Path) -> set[Path]:
        """Returns that ledger, and each other one that has a run which it lacks."""
        runs = SiteLedger.read(own).runs.keys()
        return {own.resolve(), *(p for p in self.paths if SiteLedger.read(p).runs.keys() - runs)}

    def continue_in(self, own: Path) -> None:
        """Copies all earlier runs into that ledger, and notes it for later ones."""
        own = own.resolve()
        if not self._is_a_trials(own):
            self._take_in(own)
        try:
            self._remember(own)
        except OSError as error:
            problem = f"{self._home} cannot be written: {error.strerror}."
            fix = "Set FEDPRIV_STATE to a folder that lasts."
            if self._is_a_trials(own):
                raise InputError(f"{problem} {fix}") from None
            _log.warning(
                "%s Another folder on this data will not find its ledger. %s", problem, fix
            )

    def _remember(self, own: Path) -> None:
        """A site's ledger gets a copy here, in case its folder is deleted."""
        if not self._notes:
            return
        self._home.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        kept = own if self._is_a_trials(own) else self._home / "copies" / f"{_place(own)}.json"
        self._take_in(kept, own)
        for note in self._notes:
            noted = note.read_bytes().split(b"\0") if note.exists() else []
            if new := [p for p in map(os.fsencode, dict.fromkeys([own, kept])) if p not in noted]:
                layout.write_privately(note, b"\0".join([*noted, *new]))

    def _take_in(self, path: Path, *others: Path) -> None:
        path.parent.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        with SiteLedger.held(path) as before:
            if (ledger := self.gathered(path, *others)) != before or not path.exists():
                ledger.write(path)

    def _is_a_trials(self, ledger: Path) -> bool:
        return ledger.is_relative_to(self._home / _TRIALS)


def _marks(data: Iterable[Path]) -> Iterator[str]:
    for given in data:
        matches = [given] if given.exists() else map(Path, sorted(glob.glob(str(given))))  # noqa: PTH207
        for path in matches:
            files = [file for file in path.rglob("[!.]*") if file.is_file()] or [path]
            digests = {file: _digest(file) for file in files if file.is_file()}
            yield _place(path)
            if digests:
                yield _mark(b"".join(sorted(digests.values())))
            for file, digest in digests.items() if len(files) <= _MOST_FILES_APART else ():
                # Unrelated data sets may have the same notes beside them.
                if file.parent == path and not file.name.upper().startswith(("README", "LICEN")):
                    yield from (_place(file), _mark(digest))


def _digest(file: Path) -> bytes:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").digest()


def _place(path: Path) -> str:
    return _mark(os.fsencode(path.resolve()))


def _mark(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
