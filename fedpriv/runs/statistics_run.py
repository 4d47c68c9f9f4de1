"""Carries out a run of statistics alone, which has no rounds and no model."""

import logging
import time
from contextlib import ExitStack, nullcontext
from typing import TYPE_CHECKING, Any

from fedpriv.engine.transport import Transport
from fedpriv.experiment.schema import Experiment
from fedpriv.ledger.entries import Ledger
from fedpriv.paths import is_full_disk
from fedpriv.privacy.planning import plan_warnings
from fedpriv.querying import Querier
from fedpriv.report.page import render_page
from fedpriv.runs import folder as files
from fedpriv.runs.folder import RunFolder
from fedpriv.runs.manifest import manifest_of, new_ledger, stored_ledger
from fedpriv.runs.preparation import prepare_site
from fedpriv.runs.result import Run, load
from fedpriv.runs.summary import describe_setup, describe_spending
from fedpriv.watcher import Warnings, Watcher

if TYPE_CHECKING:
    from fedpriv.runs.runner import Annex


class StatisticsRunner:
    """It takes what `Runner` does. The ledger is all its state, so it needs no checkpoint."""

    def __init__(
        self,
        experiment: Experiment,
        folder: RunFolder | None,
        resources: ExitStack,
        *,
        annex: "Annex",
        transport: Transport | None = None,
        run_id: str | None = None,
    ) -> None:
        self._experiment, self._folder, self._annex = experiment, folder, annex
        self._started, self._warnings = time.perf_counter(), Warnings()
        site = prepare_site(experiment)
        self._setup = annex.setup(describe_setup(experiment, site))
        resources.enter_context(folder.explaining_a_full_disk() if folder else nullcontext())
        self._file = resources.enter_context(folder.create()) if folder else None
        manifest = manifest_of(experiment) | annex.manifest()
        self._stored = stored = stored_ledger(folder, manifest, site)
        if stored:
            self._ledger = Ledger.reopened(stored)
        else:
            self._ledger = new_ledger(experiment, site, manifest, folder, self._file, run_id)
            annex.enter(self._ledger)
        answers = stored.answers if stored else {}
        self._ask = Querier(experiment, lambda: self._ledger, answers, transport)
        self._warnings.tell(
            *plan_warnings(experiment.plan),
            *site.data.warnings,
            *experiment.warnings,
            *annex.first_warnings(site),
        )

    def run(self, watcher: Watcher) -> Run:
        folder = self._folder
        if folder and self._file and self._stored:
            if folder.stored_summary().get("status") in files.ENDINGS:
                logging.getLogger("fedpriv").warning(
                    "The run in %s had ended already, and stays as it is.", folder.path
                )
                return load(folder.path)
            self._ledger.go_on_in(self._file, folder.signer)
        try:
            if folder:
                folder.write_experiment(self._experiment.content())
                folder.write_summary(self._summary("incomplete", []))
                folder.rewind([])
            entries = ask_statistics(self._experiment, self._ask, watcher, self._warnings)
        except Exception as error:
            if not is_full_disk(error):
                self._finish("failed", [])
            raise
        except (KeyboardInterrupt, SystemExit):
            self._finish("interrupted", [])
            raise
        return self._finish("completed", entries)

    def _finish(self, status: str, entries: list[dict[str, Any]]) -> Run:
        self._warnings.tell(*self._annex.last_warnings())
        summary, content = self._summary(status, entries), self._experiment.content()
        if folder := self._folder:
            self._ledger.finish(0, status=status, model_sha256=None)
            folder.write(files.REPORT, render_page(summary, [], content).encode())
            folder.conclude(summary, self._ledger)
        return Run(summary, [], content, None)

    def _summary(self, status: str, entries: list[dict[str, Any]]) -> dict[str, Any]:
        usual = {
            "format": files.FORMAT,
            "status": status,
            "rounds": 0,
            "statistics": entries,
            "utility": {},
            **describe_spending(self._experiment.plan.guarantee, self._ledger.spending),
            "leakage": [],
            "cost": {"seconds": time.perf_counter() - self._started},
            "warnings": self._warnings.told,
            "not_private": {},
            **self._setup,
        }
        return self._annex.summary(usual, self._ledger)


def ask_statistics(
    experiment: Experiment, ask: Querier, watcher: Watcher, warnings: Warnings
) -> list[dict[str, Any]]:
    """Returns the summary's `statistics`. What the ledger holds already is not asked again."""
    if not experiment.statistics:
        return []
    watcher.stage_began("Statistics", 1)
    entries = experiment.asking.results(ask)
    watcher.round_ended({"round": 1})
    warnings.tell(
        *(
            f"statistics.{one['number']} has no result: {one['note']}."
            for one in entries
            if "note" in one
        )
    )
    return entries
