"""Carries out a run from start to end, and records it however it ends."""

import hashlib
import os
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import Any

from fedpriv.engine.federation import Federation
from fedpriv.errors import RunError
from fedpriv.experiment.reading import Source
from fedpriv.experiment.schema import Experiment, load_experiment
from fedpriv.lab.laboratory import Laboratory, alarms, cautions
from fedpriv.lab.stored_views import views_bytes
from fedpriv.lab.subject import Kept, Subject
from fedpriv.models.network import single_thread
from fedpriv.privacy.ledger import Ledger, canonical
from fedpriv.report.page import render_page
from fedpriv.runs import folder as files
from fedpriv.runs.diagnostics import diagnostic_warnings, overall_diagnostics
from fedpriv.runs.folder import RunFolder
from fedpriv.runs.preparation import backend_for, prepare_site, setting_warnings
from fedpriv.runs.result import Run
from fedpriv.runs.standing import describe_poisoning
from fedpriv.runs.stored_model import model_bytes
from fedpriv.runs.summary import describe_setup, describe_spending
from fedpriv.runs.traffic import describe_traffic
from fedpriv.runs.training import Training
from fedpriv.runs.watcher import Warnings, Watcher


def run(
    experiment: Source = "quickstart",
    *,
    out: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Run:
    """Runs a ready experiment's name, a TOML file's path, or a dict with the same tables.

    `out` is the run's folder; with None nothing is written. `overrides` maps dotted keys to new
    values, and None removes a key. Bad input raises InputError before any work. A client that
    fails raises RunError, as does an attack that disproves the run's claim. A run that diverges
    returns, with that status in its summary.
    """
    folder = None if out is None else RunFolder(out)
    return carry_out(load_experiment(experiment, overrides), folder, Watcher())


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
        self._backend = backend_for(experiment, site, self._warnings.tell)
        resources.enter_context(closing(self._backend))
        self._ledger = self._open_ledger(resources)
        federation = self._federation()
        self._training = Training(experiment, site, federation, self._ledger, self._warnings)
        self._kept = Kept(self._training.recorder.transcripts)
        self._warnings.tell(*self._setting_warnings(), *federation.strategy.warnings())

    def conduct(self, watcher: Watcher) -> Run:
        experiment, training = self._experiment, self._training
        try:
            if self._folder:
                self._folder.write_experiment(experiment.content())
                self._folder.write_summary(self._summary("incomplete", utility={}))
            training.play(self._folder, watcher)
            adds_noise = experiment.plan.noise_multiplier > 0
            self._warnings.tell(*diagnostic_warnings(training.metrics, adds_noise=adds_noise))
            if experiment.attacks and not training.diverged:
                self._measure(watcher)
        except Exception:
            self._finish("failed")
            raise
        except (KeyboardInterrupt, SystemExit):
            self._finish("interrupted")
            raise
        return self._finish("diverged" if training.diverged else "completed")

    def _federation(self) -> Federation:
        return Federation(self._experiment, self._site, self._ledger, self._backend)

    def _describe_setup(self) -> dict[str, Any]:
        return describe_setup(self._experiment, self._site)

    def _setting_warnings(self) -> list[str]:
        return setting_warnings(self._experiment, self._site)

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

    def _open_ledger(self, resources: ExitStack) -> Ledger:
        # The seed would give away the noise. The rest that is left out cannot change the model.
        left_out = ("seed", "engine", "evaluation", "attacks")
        content = self._experiment.content()
        settings = {key: value for key, value in content.items() if key not in left_out}
        manifest = {"experiment": settings, "data_sha256": self._site.data.sha256}
        run_id = self._site.randomness.secret(f"id of {canonical(manifest).hex()}").read(16).hex()
        file = resources.enter_context(self._folder.create()) if self._folder else None
        ledger = Ledger(run_id, file)
        ledger.admit(self._experiment.plan.terms, manifest)
        return ledger

    def _finish(self, status: str) -> Run:
        training, folder = self._training, self._folder
        module = self._site.network.module(training.federation.weights)
        if folder:
            stored = model_bytes(module)
            folder.write(files.MODEL, stored)
            digest = hashlib.sha256(stored).hexdigest()
            self._ledger.finish(len(training.metrics), status=status, model_sha256=digest)
            if views := views_bytes(self._kept, self._ledger.run_id, training.recorder.bytes_left):
                folder.write(files.VIEWS, views)
        summary = self._summary(status, training.utility())
        content = self._experiment.content()
        if folder:
            folder.write_summary(summary)
            folder.write(files.REPORT, render_page(summary, training.metrics, content).encode())
        return Run(summary, training.metrics, content, lambda: module)

    def _summary(self, status: str, utility: Mapping[str, Any]) -> dict[str, Any]:
        training = self._training
        return {
            "format": files.FORMAT,
            "status": status,
            "rounds": len(training.metrics),
            "utility": utility,
            **describe_spending(self._experiment.plan.terms, self._ledger.spending),
            "leakage": self._leakage,
            "cost": {
                "seconds": time.perf_counter() - self._started,
                "training_seconds": training.seconds,
                **describe_traffic(
                    self._experiment, self._site, training.federation.clients.traffic
                ),
            },
            **describe_poisoning(self._experiment, training.standing),
            "warnings": self._warnings.told,
            "not_private": overall_diagnostics(training.metrics),
            "engine": {
                "backend": self._backend.name,
                "kernel": training.federation.app.half.kernel_note,
            },
            **self._setup,
        }
