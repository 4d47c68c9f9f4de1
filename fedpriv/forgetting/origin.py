"""The run that a client leaves: its folder, checked and only ever read, and its data."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from fedpriv.engine.client_half import Site
from fedpriv.errors import InputError
from fedpriv.experiment.overrides import apply_overrides
from fedpriv.experiment.schema import Experiment
from fedpriv.forgetting.history import accounts_in, joint_claims
from fedpriv.paths import user_path
from fedpriv.privacy.signatures import require_sealed
from fedpriv.runs import folder as files
from fedpriv.runs import migrations
from fedpriv.runs.changed_settings import added_table, changed_table
from fedpriv.runs.checkpoint import UnusableCheckpointError, read_progress
from fedpriv.runs.data_digest import is_its_data
from fedpriv.runs.preparation import prepare_site
from fedpriv.runs.result import load
from fedpriv.runs.sameness import start_of

_SUMMARY_TABLES = ("mechanism", "strategy", "data", "model", "utility", "engine", "versions")


class Origin:
    """Raises InputError unless the folder holds a whole run. The data is read only if needed."""

    def __init__(self, run_dir: str | os.PathLike[str], overrides: Mapping[str, Any]) -> None:
        self.run = load(run_dir)
        self.path, self.summary, self.overrides = user_path(run_dir), self.run.summary, overrides
        if self.summary["status"] not in files.ENDINGS:
            raise InputError(
                f'The run in {self.path} has the status "{self.summary["status"]}". Finish it '
                "with `fedpriv run --resume`, and then forget the client."
            )
        self.ledger = migrations.ledger_in(self.path)
        try:
            self._read()
        except (OSError, ValueError, KeyError, TypeError) as error:
            reason = error if type(error) is ValueError else repr(error)
            raise InputError(
                f"The run in {self.path} is damaged: {reason}. Restore it from a copy."
            ) from error
        self.claims = joint_claims(self.accounts)
        self.is_deployed = "deployment" in self.summary

    @cached_property
    def experiment(self) -> Experiment:
        experiment = self.experiment_with({})
        stored, content = self.run._experiment, experiment.content()
        added = added_table(stored, apply_overrides(stored, self.overrides))
        if table := added or changed_table(stored, content):
            raise InputError(
                f"[{table}] is no longer that of the run in {self.path}. When a client is "
                "forgotten, only the places of files, [engine] and [evaluation] may change."
            )
        return experiment

    @cached_property
    def site(self) -> Site:
        site = prepare_site(self.experiment)
        if not is_its_data(self.path, self.ledger.manifest, site.data.sha256):
            raise InputError(
                f"The data is no longer that of the run in {self.path}, so the other clients "
                "would not keep their rows. Restore it, the leaving client's rows too."
            )
        try:
            start = read_progress(self.path / files.CHECKPOINT).start
        except UnusableCheckpointError:
            return site
        if start != start_of(site):
            raise InputError(
                "The seed, the clients' rows or the first model are no longer those of the run in "
                f"{self.path}. Restore them."
            )
        return site

    def experiment_with(self, changes: Mapping[str, Any]) -> Experiment:
        overrides = {**self.overrides, **changes}
        experiment = migrations.experiment_of(self.ledger, self.run._experiment, overrides)
        return replace(experiment, title=self.summary["title"])

    def _read(self) -> None:
        summary, ledger = self.summary, self.ledger
        if lost := [name for name in _SUMMARY_TABLES if not isinstance(summary.get(name), dict)]:
            raise ValueError(f"{files.SUMMARY} lacks its {lost[0]}")
        self.title, self.clients = str(summary["title"]), int(summary["data"]["clients"])
        self.ending = (self.path / files.LEDGER).read_bytes()[ledger.open_end :].strip()
        if not self.ending:
            raise ValueError(f"{files.LEDGER} lacks its last entry")
        self.model = (self.path / files.MODEL).read_bytes()
        self.model_sha256 = hashlib.sha256(self.model).hexdigest()
        if self.model_sha256 != json.loads(self.ending)["body"]["model_sha256"]:
            raise ValueError(f"{files.MODEL} is not the model that its ledger names")
        settings = ledger.manifest["experiment"], self.run._experiment
        digests = files.digests_in(self.path)
        # A run that resumed under a later version has that one's further settings.
        is_sealed = self._sealed().get(files.EXPERIMENT) == digests.get(files.EXPERIMENT)
        if table := changed_table(*settings) or (not is_sealed and added_table(*settings)):
            raise ValueError(f"{table} in {files.EXPERIMENT} is not what its ledger holds")
        if "preprocessing" in summary["data"] and self.run._preprocessing is None:
            raise ValueError(f"{files.PREPROCESSING} is missing")
        self.accounts = accounts_in(ledger)
        self.forgotten: list[int] = self.run._experiment["data"].get("forgotten", [])

    def _sealed(self) -> dict[str, str]:
        """The new folder's signature will vouch for these charges, so theirs must hold."""
        ledger, path = self.ledger, self.path / files.SIGNATURES
        return require_sealed(ledger.run_id, [*ledger.lines, self.ending], path)
