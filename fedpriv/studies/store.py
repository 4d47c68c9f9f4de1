"""A study's folder. Each finished cell is a file, so a study that is run again goes on."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from filelock import FileLock, Timeout

from fedpriv.errors import InputError
from fedpriv.paths import replace_file, user_path
from fedpriv.settings.validation import show
from fedpriv.studies.cells import Outcome

FORMAT = 1
REPORT = "report.html"
BEST = "best.toml"
FIGURES = "figures"
_CELLS = "cells"


class Store:
    """Without a folder it keeps the cells in memory, and writes nothing."""

    def __init__(self, out: str | os.PathLike[str] | None) -> None:
        if not isinstance(out, str | os.PathLike | None):
            raise InputError(f"out = {show(out)} is not a path. Give a folder's path, or None.")
        self.path = None if out is None else user_path(out).absolute()
        self._outcomes: dict[str, Outcome] = {}
        is_other = self.path and self.path.exists() and not (self.path / _CELLS).is_dir()
        if self.path and is_other and (self.path.is_file() or any(self.path.iterdir())):
            raise InputError(f"{out} holds something other than a study. Choose another folder.")

    @contextmanager
    def opened(self) -> Iterator[None]:
        if self.path is None:
            yield
            return
        try:
            (self.path / _CELLS).mkdir(parents=True, exist_ok=True)
            held = FileLock(self.path / _CELLS / "lock").acquire(blocking=False)
        except Timeout:
            raise InputError(f"Another study is running in {self.path}. Wait for it.") from None
        except OSError as error:
            raise InputError(
                f"{self.path} cannot be the study's folder: {error.strerror}. Choose another."
            ) from None
        with held:
            yield

    def get(self, key: str) -> Outcome | None:
        """A cell that failed, or whose file is damaged, is not found, and so is run again."""
        if key not in self._outcomes and self.path:
            with suppress(OSError, ValueError, KeyError, TypeError):
                stored = json.loads((self.path / _CELLS / f"{key}.json").read_bytes())
                if stored["format"] == FORMAT:
                    self._outcomes[key] = {"summary": stored["summary"]}
        return self._outcomes.get(key)

    def put(self, key: str, outcome: Outcome) -> None:
        outcome = {part: outcome[part] for part in ("summary", "error") if part in outcome}
        self._outcomes[key] = outcome
        if "summary" in outcome:
            stored = json.dumps({"format": FORMAT, **outcome}, allow_nan=False)
            self.write(f"{_CELLS}/{key}.json", stored.encode())

    def write(self, name: str, content: bytes) -> None:
        if self.path:
            path = self.path / name
            path.parent.mkdir(exist_ok=True)
            replace_file(path, content)

    def clear_results(self) -> None:
        """An earlier recommendation or figure must not outlast the study that it was for."""
        if self.path:
            for path in (self.path / BEST, *self.path.glob(f"{FIGURES}/[0-9]*")):
                path.unlink(missing_ok=True)
