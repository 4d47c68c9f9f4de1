"""`fedpriv compare`."""

import sys
from pathlib import Path
from typing import Any

from fedpriv.cli.signals import ending_tidily
from fedpriv.errors import RunError
from fedpriv.report.numbers import counted
from fedpriv.studies import store
from fedpriv.studies.comparing import StudyWatcher, carry_out_study
from fedpriv.studies.reading import read_study


def compare_study(source: str, out: Path | None, overrides: dict[str, Any]) -> None:
    study = read_study(source, overrides)
    folder = out or Path("studies", study.title)
    try:
        with ending_tidily():
            comparison = carry_out_study(study, store.Store(folder), _Lines())
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from here.", file=sys.stderr)
        raise
    except OSError as error:
        raise RunError(f"The study in {folder} could not go on: {error}") from error
    print(f"\n{comparison!r}\n\nReport: {folder / store.REPORT}")
    if comparison.best:
        print(f"Best experiment: {folder / store.BEST}")
    if comparison.errors:
        raise RunError(
            f"The table has {counted(len(comparison.errors), 'gap')}, and the same command tries "
            f"those runs again. The first is {comparison.errors[0]}"
        )


class _Lines(StudyWatcher):
    def planned(self, *, runs: int, reused: int, seconds: float, workers: int) -> None:
        self._runs, self._done = runs, 0
        time = f"{seconds:.0f} seconds" if seconds < 120 else f"{seconds / 60:.0f} minutes"
        left = f"{counted(runs, 'run')} to make, in about {time} on {counted(workers, 'worker')}"
        print(f"{left if runs else 'Nothing to run'}; {reused:,} reused.", flush=True)

    def cell_ended(self, label: str, error: str | None) -> None:
        self._done += 1
        print(f"{self._done}/{self._runs} {label}{': failed' if error else ''}", flush=True)
