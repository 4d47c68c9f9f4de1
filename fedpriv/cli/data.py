"""The work of `fedpriv data inspect` and `fedpriv predict`."""

import io
import json
import os
import sys
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedpriv.cli.terminal import print_groups
from fedpriv.data.inspection import ColumnFacts, Hints, Inspection, inspect
from fedpriv.data.tables.dates import date_of
from fedpriv.data.tables.table import listed
from fedpriv.errors import InputError
from fedpriv.experiment.drafts import draft_experiment
from fedpriv.experiment.reading import apply_overrides
from fedpriv.experiment.schema import load_experiment
from fedpriv.ledger.entries import Ledger
from fedpriv.paths import require_unused, user_path, write_new
from fedpriv.querying import Querier
from fedpriv.report.text import counted, csv_text
from fedpriv.runs.prediction import predict
from fedpriv.runs.preparation import estimated, prepare_site
from fedpriv.runs.result import load
from fedpriv.settings.base import show, validate

_CATEGORIES_SHOWN = 5


def show_inspection(
    path: Path, settings: Mapping[str, Any], out: Path | None, *, as_json: bool
) -> None:
    require_unused(out)
    hints = validate(Hints, apply_overrides({}, settings), "data")
    found = inspect(path := user_path(path), hints)
    draft = ""
    if out or not as_json:
        # In an experiment file, a path is relative to that file.
        place = os.path.relpath(path, out.parent) if out and not path.is_absolute() else str(path)
        try:
            draft, guesses = draft_experiment(found, hints, path=place)
            found.guesses += guesses
            _try_out(draft, path)
        except InputError as error:
            if out and not draft:
                raise
            found.doubts = [doubt for doubt in found.doubts if doubt != str(error)]
            found.doubts.append(
                f"The experiment does not run yet. {error}" if draft else str(error)
            )
    if out:
        write_new(out, draft)
    if as_json:
        print(json.dumps(found.summary()))
        print(*found.guesses, *found.doubts, sep="\n", file=sys.stderr)
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The draft may be sent to a file, and an experiment file is UTF-8.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    print_groups(_rows(found))
    if draft:
        print(f"\nThe suggested experiment is in {out}." if out else f"\nAn experiment:\n\n{draft}")


def _try_out(draft: str, path: Path) -> None:
    """Does all that a run does before its first round, which is where bad input shows."""
    changes, ledger = {"data.path": str(path)}, Ledger("trial")
    experiment = load_experiment(tomllib.loads(draft), changes, usual_randomness="seeded")
    # Classes may be too rare to be found. The answers go nowhere, so they cost nothing.
    prepare_site(estimated(experiment, Querier(experiment, lambda: ledger)))


def _rows(found: Inspection) -> Iterator[tuple[str, str, str]]:
    sizes = [counted(found.rows, "row"), counted(len(found.columns), "column")]
    sizes += [counted(len(found.tables), "site")] if len(found.tables) > 1 else []
    yield (
        "Read",
        "",
        f"{', '.join(sizes)}; {counted(sum(c.missing for c in found.columns), 'cell')} missing",
    )
    yield from (("Guesses", "", guess) for guess in found.guesses)
    yield from (("Columns", show(column.name), _described(column)) for column in found.columns)
    yield from (("To decide", "", doubt) for doubt in found.doubts)


def _described(column: ColumnFacts) -> str:
    text = column.type
    if column.kind == "category":
        values = listed(column.categories, _CATEGORIES_SHOWN)
        text += f", {counted(len(column.categories), 'value')}: {values}"
    elif column.extent:
        low, high = (date_of(x) if column.kind == "date" else f"{x:.10g}" for x in column.extent)
        text += f", from {low} to {high}"
    if column.missing:
        text += f"; {column.missing:,} missing ({listed(column.missing_codes)})"
    return f"{text}; not used, as {column.unused_because}" if column.unused_because else text


def write_predictions(
    run_dir: Path,
    path: Path,
    out: Path | None,
    keep: Sequence[str],
    reading: Mapping[str, Any],
    model: str | None,
) -> None:
    require_unused(out)
    text = csv_text(predict(load(run_dir, model=model), path, keep=keep, reading=reading))
    if out:
        write_new(out, text)
    else:
        # The terminal's own encoding may lack a class's letters.
        sys.stdout.buffer.write(text.encode())
