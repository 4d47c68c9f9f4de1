"""Carries out a run from start to end, and records it however it ends."""

import hashlib
import logging
import os
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from typing import Any

from fedpriv.arrays import Floats
from fedpriv.engine.federation import Federation
from fedpriv.errors import RunError
from fedpriv.experiment.reading import Source
from fedpriv.experiment.schema import Experiment
from fedpriv.lab.laboratory import Laboratory, alarms, cautions
from fedpriv.lab.stored_views import views_bytes
from fedpriv.lab.subject import Kept, Subject
from fedpriv.models.repeatable import single_thread
from fedpriv.paths import PRIVATE_FILE
from fedpriv.privacy.ledger import Ledger, ReplayDiffersError, canonical
from fedpriv.privacy.stored_ledger import StoredLedger
from fedpriv.report.page import render_page
from fedpriv.runs import folder as files
from fedpriv.runs import migrations
from fedpriv.runs.data_digest import DataDigest
from fedpriv.runs.diagnostics import diagnostic_warnings, overall_diagnostics
from fedpriv.runs.folder import RunFolder
from fedpriv.runs.keeper import Keeper
from fedpriv.runs.per_client import describe_clients
from fedpriv.runs.preparation import backend_for, prepare_site, setting_warnings
from fedpriv.runs.result import Run, load
from fedpriv.runs.resuming import locate
from fedpriv.runs.sameness import manifest_of, require_same_run
from fedpriv.runs.scorers import Utility, scorer_for
from fedpriv.runs.standing import describe_poisoning
from fedpriv.runs.stored_model import model_bytes
from fedpriv.runs.summary import describe_setup, describe_spending
from fedpriv.runs.traffic import describe_traffic
from fedpriv.runs.training import Training
from fedpriv.tracking.trackers import Trackers
from fedpriv.watcher import Warnings, Watcher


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
        return Conductor(experiment, folder, resources).conduct(watcher)


class Conductor:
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
        self._terms = experiment.plan.terms
        if stored:
            # The claim is the one that was admitted, whichever version goes on with the run.
            simulated = stored.terms.simulated or self._terms.simulated
            self._terms = replace(stored.terms, simulated=simulated)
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
        self._kept = Kept(self._training.recorder.transcripts)
        self._keeper = Keeper(folder, site, self._training, ledger) if folder else None

    def conduct(self, watcher: Watcher) -> Run:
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
        assert self._stored and self._keeper and self._file
        if self._site.randomness.secure:
            self._keeper.pass_over_sent_rounds()
        else:
            try:
                self._keeper.replay(watcher)
            except ReplayDiffersError:
                # Its updates met noise that was used before, so nothing of it may be kept.
                self._training.federation.clients.states.clear()
                self._assemble(Ledger.reopened(self._stored))
                self._keeper.pass_over_sent_rounds()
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
        if self._folder and self._keeper:
            self._keeper.save()
            # The times are kept here, so that one seed gives one checkpoint.
            self._folder.write_summary(self._first_summary | {"cost": self._cost()})

    def _measure(self, watcher: Watcher) -> None:
        subject = Subject(
            experiment=self._experiment,
            site=self._site,
            backend=self._backend,
            watcher=watcher,
            spending=self._ledger.spending,
            weights=self._training.federation.weights,
            kept=self._kept,
        )
        self._leakage += Laboratory(subject).measure(self._experiment.attacks)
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
        ledger.admit(self._terms, digest.enter(manifest, folder), experiment.rulebook.tables())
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
            **describe_spending(self._terms, self._ledger.spending),
            "guard": training.federation.guard.describe(),
            "leakage": self._leakage,
            "cost": self._cost(),
            **describe_poisoning(self._experiment, training.standing),
            "warnings": self._warnings.told,
            "not_private": overall_diagnostics(training.metrics),
            "engine": {
                "backend": self._backend.name,
                "kernel": training.federation.app.half.kernel_note,
            },
            **self._setup,
        }
