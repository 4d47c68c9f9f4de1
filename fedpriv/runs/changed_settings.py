"""Finds where an experiment departs from the one that a finished run had."""

from collections.abc import Mapping
from typing import Any

from fedpriv.privacy.ledger import canonical

# These tables cannot change the model.
FREE_TABLES = ("engine", "evaluation", "attacks", "tracking")
# Files may move. The data's digest speaks for its own.
_PLACES = ("path", "test_path")


def added_table(before: Mapping[str, Any], after: Mapping[str, Any]) -> str | None:
    """Returns a table that has a setting which it had not."""
    tables = (name for name in after if name not in FREE_TABLES and isinstance(after[name], dict))
    return next((name for name in tables if after[name].keys() - before.get(name, {})), None)


def changed_table(before: Mapping[str, Any], after: Mapping[str, Any]) -> str | None:
    """A later version may add settings, so only those of `before` are compared."""

    def differs(key: str, old: Any, new: Any) -> bool:
        if isinstance(old, dict) and isinstance(new, dict):
            return any(differs(inner, old[inner], new.get(inner)) for inner in old)
        if isinstance(old, str) and isinstance(new, str):
            old, new = without_place(old), without_place(new)
        return key not in _PLACES and canonical(old) != canonical(new)

    names = (name for name in before if name not in FREE_TABLES)
    return next((name for name in names if differs(name, before[name], after.get(name))), None)


def without_place(name: str) -> str:
    """A plugin's file may move, and a cell that is run again gives its class a new number."""
    return name.rpartition(":")[2].partition("#")[0]
