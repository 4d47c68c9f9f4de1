"""Paths as users type them."""

import os
from pathlib import Path


def user_path(given: str | os.PathLike[str]) -> Path:
    """Expands a leading `~`. Path's own method raises on a name such as "~unknown"."""
    return Path(os.path.expanduser(given))  # noqa: PTH111
