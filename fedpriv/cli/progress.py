"""Shows a run's progress: a bar in a terminal, and plain lines in a pipe."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rich import progress

from fedpriv.cli.output import console
from fedpriv.report.numbers import SIMULATED, epsilon_text, headline_score, score_text
from fedpriv.watcher import Watcher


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
