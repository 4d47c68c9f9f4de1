"""What commands print: tables for a terminal, unwrapped lines for a pipe, and JSON."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from fedpriv.report.figures import figure_rows
from fedpriv.report.trust import randomness_sentence
from fedpriv.runs import folder as files

_PIPED_WIDTH = 400


def console() -> Console:
    # Without markup, a user's "[red]" or ":smile:" stays text.
    made = Console(markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = _PIPED_WIDTH
    return made


def print_groups(rows: Iterable[Sequence[str]]) -> None:
    """Prints rows of group, label and text, naming each group once."""
    table = Table(box=None, show_header=False, pad_edge=False)
    table.add_column(style="bold", no_wrap=True)
    table.add_column(style="cyan", no_wrap=True)
    table.add_column(overflow="fold")
    last_group = None
    for group, label, text in rows:
        table.add_row("" if group == last_group else group, label, text)
        last_group = group
    output = console()
    with output.capture() as capture:
        output.print(table)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()))


def print_results(
    summary: Mapping[str, Any], folder: Path | None, notes: Sequence[str] | None = None
) -> None:
    """Prints how a run ended. Without `notes`, it says what its noise is good for."""
    if notes is None:
        is_noisy = summary["privacy"][0]["epsilon"] is not None
        is_noisy &= summary["mechanism"]["mode"] != "none"
        notes = [randomness_sentence(summary)] if is_noisy else []
    print()
    print_groups(figure_rows(summary))
    if notes:
        print("", *notes, sep="\n")
    if folder:
        print_report_path(folder)


def print_report_path(folder: Path) -> None:
    print(f"\nReport: {folder / files.REPORT}")


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))
