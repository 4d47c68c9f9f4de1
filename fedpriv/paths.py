"""Paths as users type them, and files that are replaced in one step."""

import os
from collections.abc import Iterable
from pathlib import Path

# The modes of what is its owner's alone
PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700


def user_path(given: str | os.PathLike[str]) -> Path:
    """Expands a leading `~`. Path's own method raises on a name such as "~unknown"."""
    return Path(os.path.expanduser(given))  # noqa: PTH111


def replace_file(path: Path, content: bytes | Iterable[bytes], *, mode: int = 0o666) -> None:
    """A kill leaves the old file or the new one."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        # One that a kill has left may have another mode.
        partial.unlink(missing_ok=True)
        partial.touch(mode)
        with partial.open("wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
