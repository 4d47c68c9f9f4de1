"""How commands meet the terminal: tables, progress and signals."""

import json
import signal
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich import progress
from rich.console import Console
from rich.table import Table

from fedpriv.errors import RunError
from fedpriv.report.figures import fault_sentence, figure_rows
from fedpriv.report.text import SIMULATED, epsilon_text, headline_score, score_text
from fedpriv.report.trust import randomness_sentence
from fedpriv.runs import folder as files
from fedpriv.watcher import Watcher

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
    """Prints how a run ended, and raises RunError if it failed.

    Without `notes`, it says what its noise is good for.
    """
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
    if fault := fault_sentence(summary):
        raise RunError(fault)


def print_report_path(folder: Path) -> None:
    print(f"\nReport: {folder / files.REPORT}")


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


@contextmanager
def ending_tidily() -> Iterator[None]:
    """A scheduler's SIGTERM then ends the work as tidily as Ctrl-C does."""
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)


@contextmanager
def watching(*, simulated: bool = False) -> Iterator[Watcher]:
    """`simulated` is that of the claim whose epsilon the rounds show."""
    output = console()
    if not output.is_interactive:
        yield _Lines(simulated)
        return
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=None),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[figures]}", markup=False),
        progress.TimeRemainingColumn(compact=True, elapsed_when_finished=True),
        console=output,
        refresh_per_second=5,
    ) as bar:
        yield _Bar(bar, simulated)


class _Figures(Watcher):
    """Remembers the newest score and epsilon, since not every round has them."""

    def __init__(self, simulated: bool) -> None:
        self._mark = SIMULATED if simulated else ""

    def stage_began(self, name: str, rounds: int) -> None:
        self._rounds = rounds
        self._newest: dict[str, Any] = {}

    def _text(self, metrics: Mapping[str, Any]) -> str:
        self._newest.update(metrics)
        parts = []
        if score := headline_score(self._newest):
            parts.append(f"{score} {score_text(score, self._newest[score])}")
        if "epsilon" in self._newest:
            epsilon = self._newest["epsilon"]
            text = epsilon_text(epsilon)
            parts.append(text if epsilon is None else f"epsilon {text}{self._mark}")
        return ", ".join(parts)


class _Bar(_Figures):
    def __init__(self, bar: progress.Progress, simulated: bool) -> None:
        super().__init__(simulated)
        self._bar = bar

    def stage_began(self, name: str, rounds: int) -> None:
        super().stage_began(name, rounds)
        self._task = self._bar.add_task(name, total=rounds, figures="")

    def round_ended(self, metrics: Mapping[str, Any]) -> None:
        self._bar.update(self._task, completed=metrics["round"], figures=self._text(metrics))


class _Lines(_Figures):
    def stage_began(self, name: str, rounds: int) -> None:
        super().stage_began(name, rounds)
        print(name, flush=True)

    def round_ended(self, metrics: Mapping[str, Any]) -> None:
        text = self._text(metrics)
        # These are the rounds that are priced, so no line shows an old epsilon.
        if "epsilon" in metrics:
            print(f"round {metrics['round']}/{self._rounds}: {text}", flush=True)
