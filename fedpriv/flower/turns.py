"""A node's record of the noisy updates that it has sent, kept where the server cannot change it."""

import json
import os
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import platformdirs
from flwr.app import ConfigRecord, Context

from fedpriv.paths import user_path
from fedpriv.privacy.events import Release

FORMAT = 1
_RECORD = "fedpriv-turns"


def usual_ledger() -> Path:
    """Returns a folder of the node's user. No run has a say in it, and Flower never clears it."""
    state = os.environ.get("FEDPRIV_STATE") or platformdirs.user_state_dir("fedpriv")
    return user_path(state).absolute() / "local-dp"


class Turns:
    """In a folder they outlast restarts and runs. Without one they are in the node's Context."""

    def __init__(self, context: Context, folder: Path | None) -> None:
        self._context = context
        self._folder = folder
        if folder:
            for private in (folder.parent, folder):
                private.mkdir(0o700, parents=True, exist_ok=True)
            self._entries = [path.read_text("utf-8") for path in folder.glob("turn-*.json")]
        else:
            kept = context.state.config_records.get(_RECORD, ConfigRecord())
            self._entries = [str(entry) for entry in kept.values()]

    def __len__(self) -> int:
        return len(self._entries)

    def releases(self) -> Counter[Release]:
        """Raises ValueError for an entry that cannot be priced."""
        counts = Counter[Release]()
        for text, count in Counter(self._entries).items():
            entry = json.loads(text)
            if entry["format"] != FORMAT:
                raise ValueError(f"it has format {entry['format']}, not {FORMAT}")
            counts[Release(**entry["release"])] += count
        return counts

    def charge(self, release: Release) -> None:
        """Raises FileExistsError if another process has taken this turn meanwhile."""
        self._entries.append(json.dumps({"format": FORMAT, "release": asdict(release)}))
        if self._folder:
            with (self._folder / f"turn-{len(self):06}.json").open("x", encoding="utf-8") as file:
                file.write(self._entries[-1])
                file.flush()
                os.fsync(file.fileno())
        self.keep()

    def keep(self) -> None:
        """Puts the record into the Context, which the app's own code may have emptied."""
        if not self._folder:
            numbered = {str(turn): entry for turn, entry in enumerate(self._entries, start=1)}
            self._context.state[_RECORD] = ConfigRecord(dict(numbered))
