"""`fedpriv predict`: a run's predictions for new rows, as CSV."""

import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedpriv.cli.data_commands import require_unused, write_new
from fedpriv.runs.prediction import predict
from fedpriv.runs.result import load

_FORMULA = re.compile(r"[=@\t\r]|[+-](?!\d*\.?\d+$)")


def write_predictions(
    run_dir: Path, path: Path, out: Path | None, keep: Sequence[str], reading: Mapping[str, Any]
) -> None:
    require_unused(out)
    frame = predict(load(run_dir), path, keep=keep, reading=reading)
    safe = frame.map(_as_text).rename(columns=_as_text)
    text = safe.to_csv(index=False, float_format="%.7g", lineterminator="\n")
    if out:
        write_new(out, text)
    else:
        # The terminal's own encoding may lack a class's letters.
        sys.stdout.buffer.write(text.encode())


def _as_text(value: Any) -> Any:
    """A spreadsheet would run such a cell as a formula, unless an apostrophe comes first."""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value
