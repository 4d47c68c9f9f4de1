"""Carries out a run from start to end, or goes on with one, and records it however it ends."""

import hashlib
import logging
import os
import re
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from fedpriv.arrays import Floats
from fedpriv.attacks.harness.measuring import AttackHarness, alarms, cautions
from fedpriv.attacks.harness.target_run import Recorded, TargetRun, views_bytes
from fedpriv.engine.federation import Federation
from fedpriv.errors import InputError, RunError
from fedpriv.experiment.reading import Source, read_document, read_toml
from fedpriv.experiment.schema import Experiment, load_experiment
from fedpriv.ledger.entries import Ledger, ReplayDiffersError, StoredLedger, canonical
from fedpriv.ledger.signatures import KeyPath
from fedpriv.models.network import single_thread
from fedpriv.paths import PRIVATE_FILE, user_path
from fedpriv.report.page import render_page
from fedpriv.runs import folder as files
from fedpriv.runs import migrations
from fedpriv.runs.data_digest import DataDigest
from fedpriv.runs.folder import RunFolder, folder_at, unused_path
from fedpriv.runs.keeper import Checkpointer
from fedpriv.runs.per_client import describe_clients
from fedpriv.runs.preparation import backend_for, prepare_site, setting_warnings
from fedpriv.runs.result import Run, load
from fedpriv.runs.resume_checks import changed_table, manifest_of, require_same_run
from fedpriv.runs.scoring import Utility, scorer_for
from fedpriv.runs.stored_model import model_bytes
from fedpriv.runs.summary import describe_setup, describe_spending, describe_traffic
from fedpriv.runs.training import (
    Training,
    describe_poisoning,
    diagnostic_warnings,
    overall_diagnostics,
)
from fedpriv.tracking.trackers import Trackers
from fedpriv.watcher import Warnings, Watcher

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


def run(
    experiment: Source | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    resume: bool = False,
    key: str | os.PathLike[str] | None = None,
) -> Run:
    """Runs a ready experiment's name, a TOML file's path, or a dict with the same tables.

    `out` is the run's folder; with None nothing is written. `overrides` maps dotted keys to new
    values, and None removes a key. Bad input raises InputError before any work. A client that
    fails raises RunError, as does an attack that disproves the run's claim. A run that diverges, or
    that a guard's rule stops or aborts, returns with that status in its summary.

    With `resume` it goes on with the run in `out`, or starts it if there is none. The experiment
    is by default that run's own, and otherwise "quickstart".

    `key` is the file of a private key that signs the run, so that `verify` can show its origin.
    """
    return carry_out(*locate(experiment, out, overrides, resume=resume, key=key), Watcher())


def carry_out(experiment: Experiment, folder: RunFolder | None, watcher: Watcher) -> Run:
    with single_thread(), ExitStack() as resources:
        return Runner(experiment, folder, resources).run(watcher)


class Runner:
    """Carries out a simulated run. A deployment's server overrides the parts that differ."""

    def __init__(
        self, experiment: Experiment, folder: RunFolder | None, resources: ExitStack
    ) -> None:
        self._started = time.perf_counter()
        self._experiment = experiment
        self._folder = folder
        self._warnings = Warnings()
        self._leakage: list[dict[str, Any]] = []
        self._site = site = prepare_site(experiment)
        self._setup = self._describe_setup()
        self._trackers = Trackers(experiment.tracking, self._warnings.tell)
        self._backend = backend_for(experiment, site, self._warnings.tell)
        resources.enter_context(closing(self._backend))
        resources.enter_context(folder.explaining_a_full_disk() if folder else nullcontext())
        self._resources = resources
        self._file = resources.enter_context(folder.create()) if folder else None
        # The ledger as it was found, in a run that resumes.
        self._stored = stored = self._stored_ledger()
        self._guarantee = experiment.plan.guarantee
        if stored:
            # The claim is the one that was admitted, whichever version goes on with the run.
            simulated = stored.guarantee.simulated or self._guarantee.simulated
            self._guarantee = replace(stored.guarantee, simulated=simulated)
            self._setup |= migrations.lineage_in(stored.manifest)
        self._assemble(Ledger.reopened(stored) if stored else self._new_ledger())
        federation = self._training.federation
        self._warnings.tell(
            *self._setting_warnings(),
            *federation.strategy.warnings(),
            *federation.app.half.warnings(),
        )
        known = self._setup | {"warnings": self._warnings.told}
        self._warnings.tell(*migrations.doubts_about(experiment.content(), known))

    def _assemble(self, ledger: Ledger) -> None:
        """Makes all that holds the run's state, as it is before the first round."""
        experiment, site, folder = self._experiment, self._site, self._folder
        self._ledger = ledger
        federation = self._federation()
        self._resources.callback(federation.clients.states.clear)
        self._training = Training(
            experiment, site, federation, ledger, self._warnings, self._scorer()
        )
        self._kept = Recorded(self._training.recorder.transcripts)
        self._checkpointer = Checkpointer(folder, site, self._training, ledger) if folder else None

    def run(self, watcher: Watcher) -> Run:
        experiment, folder = self._experiment, self._folder
        if folder and self._stored:
            stored = folder.stored_summary()
            if stored.get("status") in files.ENDINGS:
                logging.getLogger("fedpriv").warning(
                    "The run in %s had ended already, and stays as it is.", folder.path
                )
                return load(folder.path)
            self._restore(folder, stored.get("cost", {}), watcher)
        training = self._training
        try:
            if folder:
                self._begin(folder)
            self._trackers.begin(
                (folder.path.resolve().name if folder else experiment.title,),
                experiment.content(),
                training.metrics,
                folder=folder.path if folder else None,
                is_resumed=bool(self._stored),
            )
            training.play(folder, self._trackers.beside(watcher), self._save)
            adds_noise = experiment.plan.noise_multiplier > 0
            self._warnings.tell(*diagnostic_warnings(training.metrics, adds_noise=adds_noise))
            if experiment.attacks and not training.is_aborted:
                self._measure(watcher)
        except Exception as error:
            # On a full disk the run stays "incomplete", as after a kill.
            if not files.is_full_disk(error):
                self._finish("failed")
            raise
        except (KeyboardInterrupt, SystemExit):
            self._finish("interrupted")
            raise
        return self._finish(training.status)

    def _federation(self) -> Federation:
        return Federation(self._experiment, self._site, self._ledger, self._backend)

    def _describe_setup(self) -> dict[str, Any]:
        return describe_setup(self._experiment, self._site)

    def _describe_clients(self) -> dict[str, Any]:
        return describe_clients(self._experiment, self._site, self._training.federation.weights)

    def _scorer(self) -> Callable[[Floats], Utility]:
        return scorer_for(self._experiment, self._site)

    def _setting_warnings(self) -> list[str]:
        return setting_warnings(self._experiment, self._site)

    def _manifest(self) -> dict[str, Any]:
        return manifest_of(self._experiment)

    def _run_id(self, manifest: Mapping[str, Any]) -> str:
        """The manifest has no digest of the data yet, so a seeded id confirms no guess at it."""
        return self._site.randomness.secret(f"id of {canonical(manifest).hex()}").read(16).hex()

    def _restore(self, folder: RunFolder, cost: Mapping[str, float], watcher: Watcher) -> None:
        assert self._stored and self._checkpointer and self._file
        if self._site.randomness.secure:
            self._checkpointer.pass_over_sent_rounds()
        else:
            try:
                self._checkpointer.replay(watcher)
            except ReplayDiffersError:
                # Its updates met noise that was used before, so nothing of it may be kept.
                self._training.federation.clients.states.clear()
                self._assemble(Ledger.reopened(self._stored))
                self._checkpointer.pass_over_sent_rounds()
        self._ledger.go_on_in(self._file, folder.signer)
        self._started -= cost.get("seconds", 0)
        self._training.seconds += cost.get("training_seconds", 0)

    def _begin(self, folder: RunFolder) -> None:
        folder.write_experiment(self._experiment.content())
        if self._site.data.preprocessing:
            folder.write_preprocessing(self._site.data.preprocessing)
        (folder.path / files.METRICS).touch(PRIVATE_FILE)
        self._first_summary = self._summary("incomplete", utility={})
        # It would be written again in every secure round, and `load` has it from the ledger.
        self._first_summary.pop("participation", None)
        folder.write_summary(self._first_summary)
        folder.rewind(self._training.metrics)

    def _save(self) -> None:
        if self._folder and self._checkpointer:
            self._checkpointer.save()
            # The times are kept here, so that one seed gives one checkpoint.
            self._folder.write_summary(self._first_summary | {"cost": self._cost()})

    def _measure(self, watcher: Watcher) -> None:
        target_run = TargetRun(
            experiment=self._experiment,
            site=self._site,
            backend=self._backend,
            watcher=watcher,
            spending=self._ledger.spending,
            weights=self._training.federation.weights,
            kept=self._kept,
        )
        self._leakage += AttackHarness(target_run).measure(self._experiment.attacks)
        self._warnings.tell(*cautions(self._leakage))
        if raised := list(alarms(self._leakage)):
            self._warnings.told[:0] = raised
            raise RunError(raised[0])

    def _stored_ledger(self) -> StoredLedger | None:
        """Raises InputError unless a run that the folder holds is this one."""
        folder = self._folder
        if not (folder and folder.has_begun()):
            return None
        stored = migrations.ledger_in(folder.path)
        require_same_run(folder.path, stored, self._manifest(), self._site)
        if folder.stored_summary().get("status") not in files.ENDINGS:
            folder.signer.take_up(stored.run_id, stored.lines)
        return stored

    def _new_ledger(self) -> Ledger:
        experiment, folder, manifest = self._experiment, self._folder, self._manifest()
        if self._file:
            # A kill may have left a part of the first line.
            self._file.truncate(0)
        ledger = Ledger(self._run_id(manifest), self._file, folder.signer if folder else None)
        digest = DataDigest.fresh(
            self._site.data.sha256, is_public=experiment.data.plugin.is_public
        )
        ledger.admit(self._guarantee, digest.enter(manifest, folder), experiment.rulebook.tables())
        ledger.sync()
        ledger.sign()
        return ledger

    def _finish(self, status: str) -> Run:
        training, folder = self._training, self._folder
        module = self._site.network.module(training.federation.weights)
        if folder:
            stored = model_bytes(module)
            folder.write(files.MODEL, stored)
            digest = hashlib.sha256(stored).hexdigest()
            self._ledger.finish(len(training.metrics), status=status, model_sha256=digest)
            room = training.recorder.bytes_left
            folder.write_views(views_bytes(self._kept, self._ledger.run_id, room))
        summary = self._summary(status, training.utility())
        self._trackers.end(summary)
        content = self._experiment.content()
        if folder:
            try:
                folder.write(files.REPORT, render_page(summary, training.metrics, content).encode())
            except Exception as error:
                # A report that cannot be drawn must not cost the results.
                if not files.is_full_disk(error):
                    folder.conclude(summary, self._ledger)
                raise
            folder.conclude(summary, self._ledger)
        preprocessing = self._site.data.preprocessing
        return Run(summary, training.metrics, content, lambda: module, preprocessing)

    def _cost(self) -> dict[str, Any]:
        traffic = self._training.federation.clients.traffic
        return {
            "seconds": time.perf_counter() - self._started,
            "training_seconds": self._training.seconds,
            **describe_traffic(self._experiment, self._site, traffic),
        }

    def _summary(self, status: str, utility: Mapping[str, Any]) -> dict[str, Any]:
        training = self._training
        return {
            "format": files.FORMAT,
            "status": status,
            "rounds": len(training.metrics),
            "utility": utility,
            **(self._describe_clients() if status in ("completed", "stopped") else {}),
            **describe_spending(self._guarantee, self._ledger.spending),
            "guard": training.federation.guard.describe(),
            "leakage": self._leakage,
            "cost": self._cost(),
            **describe_poisoning(self._experiment, training.rule_weights),
            "warnings": self._warnings.told,
            "not_private": overall_diagnostics(training.metrics),
            "engine": {
                "backend": self._backend.name,
                "kernel": training.federation.app.half.kernel_note,
            },
            **self._setup,
        }
