"""Tables as CSV in which text stays text."""

import re
from typing import Any

import pandas as pd

_FORMULA = re.compile(r"[=@\t\r]|[+-](?!\d*\.?\d+$)")


def csv_text(table: pd.DataFrame) -> str:
    safe = table.map(_as_text).rename(columns=_as_text)
    return safe.to_csv(index=False, float_format="%.7g", lineterminator="\n")


def _as_text(value: Any) -> Any:
    """A spreadsheet would run such a cell as a formula, unless an apostrophe comes first."""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value
