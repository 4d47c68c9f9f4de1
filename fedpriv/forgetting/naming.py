"""Finds the client that a user means. Forgetting the wrong one would go unnoticed."""

import numbers
from collections.abc import Sequence
from typing import Any

from fedpriv.data.tables import listed
from fedpriv.errors import InputError
from fedpriv.settings.validation import did_you_mean, show

_LONGEST_ID = 18


def client_id(given: Any, *, clients: int, names: Sequence[str], hides_names: bool = False) -> int:
    """Takes an id or a name, which "id:" or "name:" may precede. Raises InputError.

    With `hides_names`, the data's file numbers its clients in a way that the run does not record.
    """
    if isinstance(given, bool) or not isinstance(given, str | numbers.Integral):
        raise InputError(f"client = {show(given)} is not an id or a name. Give one of those.")
    text = str(given).strip()
    name, digits = text.removeprefix("name:"), text.removeprefix("id:")
    by_name = names.index(name) if name in names else None
    is_id = digits.isdecimal() and len(digits) <= _LONGEST_ID and int(digits) < clients
    by_id = int(digits) if is_id else None
    if by_name is not None and by_id not in (None, by_name):
        raise InputError(
            f"Client {text} could be the one named {show(name)}, whose id is {by_name}, or the one "
            f'with that id, named {show(names[int(digits)])}. Give "name:{text}" or "id:{text}".'
        )
    if hides_names and (by_id is None or digits == text):
        raise InputError(
            f"Client {show(text)} may be an id from the file of ratings, which the run does not "
            f'record. Give "id:0" to "id:{clients - 1}", counting the users that data.min_ratings '
            "keeps in the ascending order of their own ids."
        )
    if (found := by_id if by_name is None else by_name) is None:
        known = f", or a name: {listed(names)}" if names else ""
        raise InputError(
            f"The run has no client {show(text)}. {did_you_mean(name, names)}"
            f"Give an id from 0 to {clients - 1}{known}."
        )
    return found
