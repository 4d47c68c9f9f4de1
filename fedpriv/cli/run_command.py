"""`fedpriv run`."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedpriv.cli.output import print_results
from fedpriv.cli.progress import watching
from fedpriv.cli.signals import ending_tidily
from fedpriv.errors import RunError
from fedpriv.report.guarding import fault_sentence
from fedpriv.runs.resuming import locate


def run_experiment(
    source: str | None,
    out: Path | None,
    overrides: Mapping[str, Any],
    *,
    resume: bool = False,
    key: Path | None = None,
) -> None:
    experiment, folder = locate(source, out, overrides, resume=resume, parent=Path("runs"), key=key)
    assert folder is not None
    from fedpriv.runs.runner import carry_out

    try:
        with ending_tidily(), watching(simulated=experiment.plan.terms.simulated) as watcher:
            summary = carry_out(experiment, folder, watcher).summary
    except KeyboardInterrupt:
        kept = f" What was done so far is in {folder.path}. To go on, add --resume."
        print(f"Interrupted.{kept if folder.path.exists() else ''}", file=sys.stderr)
        raise
    except OSError as error:
        raise RunError(f"The run in {folder.path} could not go on: {error}") from error
    print_results(summary, folder.path)
    if fault := fault_sentence(summary):
        raise RunError(fault)
