"""`fedpriv attack`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedpriv.cli.output import print_groups, print_report_path
from fedpriv.cli.progress import watching
from fedpriv.errors import RunError
from fedpriv.lab.laboratory import alarms
from fedpriv.report.figures import figure_rows
from fedpriv.runs import folder as files
from fedpriv.runs.later_attacks import attack_run, usual_folder


def attack_folder(
    run_dir: Path, names: list[str], overrides: Mapping[str, Any], out: Path | None, *, replay: bool
) -> None:
    folder = files.AttackFolder(out or usual_folder(run_dir))
    with watching() as watcher:
        summary = attack_run(run_dir, names, overrides, folder, watcher, replay=replay).summary
    print()
    print_groups(row for row in figure_rows(summary) if row.group in ("Privacy", "Leakage"))
    print_report_path(folder.path)
    for alarm in alarms(summary["leakage"]):
        raise RunError(alarm)
