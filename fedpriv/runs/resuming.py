"""Finds the experiment and the folder that a user means, with or without `resume`."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from fedpriv.crypto.signing_keys import KeyPath
from fedpriv.errors import InputError
from fedpriv.experiment.reading import Source, read_document, read_toml
from fedpriv.experiment.schema import Experiment, load_experiment
from fedpriv.paths import user_path
from fedpriv.privacy.stored_ledger import StoredLedger
from fedpriv.runs import folder as files
from fedpriv.runs import migrations
from fedpriv.runs.changed_settings import changed_table
from fedpriv.runs.folder import RunFolder, folder_at, unused_path

_USUAL_EXPERIMENT = "quickstart"


def locate(
    source: Source | None,
    out: str | os.PathLike[str] | None,
    overrides: Mapping[str, Any] | None,
    *,
    resume: bool,
    parent: Path | None = None,
    key: KeyPath | None = None,
) -> tuple[Experiment, RunFolder | None]:
    """Without `out`, the folder is one under `parent`, or none. Raises InputError."""
    if resume and (named := _run_named_by(source)) and (out is None or _is_same(named, out)):
        source, out = None, named
    folder = None if parent and out is None else folder_at(out, resume=resume, key=key)
    if folder and resume and source is None:
        return _stored_experiment(folder, overrides), folder
    if resume and not (folder or parent):
        raise InputError("resume=True needs the run's folder. Give it as `out`.")
    source = _USUAL_EXPERIMENT if source is None else source
    if resume and parent and not folder and (earlier := _earlier_run(parent, source, overrides)):
        return earlier[1], RunFolder(earlier[0], resume=True, key=key)
    ledger = _ledger_in(folder.path) if folder and resume else None
    experiment = migrations.experiment_of(ledger, source, overrides)
    if parent and not folder:
        folder = RunFolder(unused_path(parent, experiment.title), resume=resume, key=key)
    return experiment, folder


def _run_named_by(source: Source | None) -> Path | None:
    """A run's folder, or the experiment file in it, stands for that run."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = user_path(source)
    folder = path.parent if path.name == files.EXPERIMENT else path
    return folder if os.path.lexists(folder / files.LEDGER) else None


def _is_same(folder: Path, out: Any) -> bool:
    return isinstance(out, str | os.PathLike) and folder.resolve() == user_path(out).resolve()


def _stored_experiment(folder: RunFolder, overrides: Mapping[str, Any] | None) -> Experiment:
    path = folder.path / files.EXPERIMENT
    if not os.path.lexists(path):
        raise InputError(
            f"{folder.path} holds no {files.EXPERIMENT}, so there is no run to resume. Check the "
            "folder's name, or name the experiment as well to start it there."
        )
    experiment = migrations.experiment_of(_ledger_in(folder.path), path, overrides)
    return replace(experiment, title=folder.stored_summary().get("title", experiment.title))


def _ledger_in(folder: Path) -> StoredLedger | None:
    """A ledger that cannot be read is left to the run, which begins it anew or refuses."""
    try:
        return migrations.ledger_in(folder)
    except InputError:
        return None


def _earlier_run(
    parent: Path, source: Source, overrides: Mapping[str, Any] | None
) -> tuple[Path, Experiment] | None:
    """Returns the newest folder that this command made, or else the newest of that title."""
    pattern = re.compile(rf"{re.escape(read_document(source).title)}(?:-(\d+))?")
    matches = (pattern.fullmatch(path.parent.name) for path in parent.glob(f"*/{files.LEDGER}"))
    newest_first = sorted(filter(None, matches), key=lambda match: -int(match[1] or 1))
    folders = [parent / match[0] for match in newest_first]
    # Loading may read the data, and all of this version's runs read the command alike.
    usual = cache(lambda: load_experiment(source, overrides))

    def as_read_by(folder: Path) -> Experiment:
        ledger = _ledger_in(folder)
        is_older = ledger and migrations.lineage_in(ledger.manifest)
        return migrations.experiment_of(ledger, source, overrides) if is_older else usual()

    def likeness(folder: Path) -> int:
        try:
            stored, content = read_toml(folder / files.EXPERIMENT), as_read_by(folder).content()
        except InputError:
            return 0
        return (stored == content) + (changed_table(stored, content) is None)

    found = max(folders, key=likeness, default=None)
    return (found, as_read_by(found)) if found else None
