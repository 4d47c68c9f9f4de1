"""Writes the new folder. It appears whole or not at all."""

import hashlib
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from fedpriv.errors import RunError
from fedpriv.forgetting.amending import Amended
from fedpriv.forgetting.history import Account, joint_claims
from fedpriv.privacy.claims import Spending
from fedpriv.privacy.ledger import Ledger
from fedpriv.report.page import render_page
from fedpriv.runs import folder as files
from fedpriv.runs import migrations
from fedpriv.runs.data_digest import DataDigest
from fedpriv.runs.folder import RunFolder
from fedpriv.runs.result import Run


@contextmanager
def staged(out: RunFolder | None) -> Iterator[RunFolder | None]:
    """Yields a folder whose files then move to `out`.

    A half-made folder could be resumed as a plain run, which would leave out the earlier charges.
    """
    if out is None:
        yield None
        return
    is_new = not out.path.exists()
    try:
        with out._made():
            stage = tempfile.TemporaryDirectory(prefix=".unfinished-", dir=out.path)
        with stage as path:
            yield RunFolder(path, key=out.key)
            out._require_unused()
            for file in sorted(Path(path).iterdir(), key=lambda file: file.name == files.SUMMARY):
                file.replace(out.path / file.name)
    except OSError as error:
        raise RunError(f"{out.path} could not be written: {error}") from error
    finally:
        if is_new:
            # This succeeds only if nothing has arrived.
            with suppress(OSError):
                out.path.rmdir()


def recorded(amended: Amended, folder: RunFolder | None) -> Run:
    """Completes the run's summary, and writes its files if there is a folder."""
    run, outcome, origin = amended.run, amended.outcome, amended.outcome.request.origin
    own = [] if outcome.mode == "covered" else [Account.of(amended.terms, Spending())]
    run.summary = {
        "format": files.FORMAT,
        "status": "completed",
        "rounds": len(run.metrics),
        "forgetting": outcome.described(),
        "privacy": list(map(asdict, joint_claims([*origin.accounts, *own]))),
        "leakage": [],
        "warnings": [],
        "not_private": {},
        **migrations.lineage_in(origin.summary),
        **run.summary,
    }
    if folder:
        _write(amended, folder)
    return run


def _write(amended: Amended, folder: RunFolder) -> None:
    run, origin = amended.run, amended.outcome.request.origin
    manifest = origin.ledger.manifest
    data = DataDigest.stored(origin.path, manifest)
    if data.is_keyed or migrations.has_a_plain_digest_of_own_data(origin.ledger):
        data = data.under_a_new_key()
    settings = {name: run._experiment[name] for name in manifest["experiment"]}
    with folder.create() as file:
        ledger = Ledger(secrets.token_hex(16), file, folder.signer)
        ledger.admit(amended.terms, data.enter(manifest | {"experiment": settings}, folder))
        amended.outcome.enter(ledger)
        folder.write_experiment(run._experiment)
        if run._preprocessing:
            folder.write_preprocessing(run._preprocessing)
        folder.write_metrics(run.metrics)
        folder.write(files.MODEL, amended.model)
        digest = hashlib.sha256(amended.model).hexdigest()
        ledger.finish(len(run.metrics), status="completed", model_sha256=digest)
        folder.write(files.REPORT, render_page(run.summary, run.metrics, run._experiment).encode())
        folder.conclude(run.summary, ledger)
