"""`fedpriv predict`: a run's predictions for new rows, as CSV."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedpriv.cli.out_file import require_unused, write_new
from fedpriv.report.spreadsheet import csv_text
from fedpriv.runs.prediction import predict
from fedpriv.runs.result import load


def write_predictions(
    run_dir: Path, path: Path, out: Path | None, keep: Sequence[str], reading: Mapping[str, Any]
) -> None:
    require_unused(out)
    text = csv_text(predict(load(run_dir), path, keep=keep, reading=reading))
    if out:
        write_new(out, text)
    else:
        # The terminal's own encoding may lack a class's letters.
        sys.stdout.buffer.write(text.encode())
