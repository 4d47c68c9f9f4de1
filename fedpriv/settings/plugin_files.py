"""Runs a plugin's file as a module, and keeps the very bytes that ran.

The module's name follows from those bytes. So an edited file is loaded anew, and a worker that is
given the same bytes knows the classes that are sent to it.
"""

import hashlib
import linecache
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

_NAME = re.compile(r"(.+\.py):([^\W\d][\w.]*)", re.DOTALL)


@dataclass(frozen=True)
class SourceFile:
    path: Path
    content: bytes
    # Set for a file that is imported by name where it lies, and sent to where it does not.
    imported_as: str | None = None

    @property
    def module_name(self) -> str:
        digest = hashlib.sha256(bytes(self.path) + b"\0" + self.content).hexdigest()
        return self.imported_as or f"_fedpriv_file_{digest[:16]}"


_LOADED: dict[str, SourceFile] = {}
_RECEIVED: dict[Path, bytes] = {}


def split(name: Any) -> tuple[str, str] | None:
    """Returns the two parts of "file.py:Class", or None for any other name."""
    match = _NAME.fullmatch(name) if isinstance(name, str) else None
    return (match[1], match[2]) if match else None


def read(path: Path) -> bytes:
    """A cluster's node has only the bytes that it was sent. Raises OSError."""
    return _RECEIVED[path] if path in _RECEIVED else path.read_bytes()


def load(source: SourceFile) -> ModuleType:
    """Raises whatever the file raises."""
    name = source.module_name
    if name not in _LOADED:
        linecache.checkcache(str(source.path))
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(source.path)
        exec(compile(source.content, source.path, "exec", dont_inherit=True), vars(module))
        _LOADED[name] = source
    return sys.modules[name]


def source_of(module_name: str) -> SourceFile | None:
    return _LOADED.get(module_name)


def loaded() -> list[SourceFile]:
    """Returns what another process must `adopt` before it is sent a plugin from a file."""
    return list(_LOADED.values())


def adopt(sources: Iterable[SourceFile]) -> None:
    for source in sources:
        load(source)


def receive(sources: Iterable[SourceFile]) -> None:
    """Adopts them on another machine, where they then stand in for the files at their paths."""
    for source in sources:
        _RECEIVED[source.path] = source.content
        load(source)
