"""Picks the cheapest mode that carries a guarantee, and carries it out."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fedpriv.errors import InputError, RunError
from fedpriv.forgetting import amending
from fedpriv.forgetting.conditions import has_a_claim, why_not
from fedpriv.forgetting.origin import Origin
from fedpriv.forgetting.request import Mode, Options, Request
from fedpriv.forgetting.retraining import retrained
from fedpriv.forgetting.writing import recorded, staged
from fedpriv.models.repeatable import single_thread
from fedpriv.runs.folder import RunFolder, folder_at
from fedpriv.runs.result import Run
from fedpriv.settings.validation import validate
from fedpriv.watcher import Warnings, Watcher

_CHEAPEST_FIRST: tuple[Mode, ...] = ("covered", "verified", "retrain")
_AMENDMENTS = {
    "covered": amending.covered,
    "estimate": amending.estimated,
    "verified": amending.verified,
}
_LOSES_DP = (
    "The run had a DP guarantee, and the new model has none, since this mode uses gradients "
    'without noise. The mode "retrain" keeps one.'
)


def forget(
    run_dir: str | os.PathLike[str],
    client: int | str,
    *,
    out: str | os.PathLike[str] | None = None,
    mode: str = "auto",
    epsilon: float | None = None,
    delta: float | None = None,
    tolerance: float | None = None,
    max_rounds: int | None = None,
    client_gone: bool = False,
    overrides: Mapping[str, Any] | None = None,
    key: str | os.PathLike[str] | None = None,
) -> Run:
    """Returns a finished run without one client, whose `summary["forgetting"]` says how.

    `client` is an id or a name. `out` is the new run's folder; with None nothing is written, and
    `run_dir` never changes. `mode` is "covered", "estimate", "verified" or "retrain"; "auto" takes
    the cheapest with a guarantee that also keeps the run's DP claim. `epsilon` and `delta` are the
    most that the guarantee may have.
    `tolerance` and `max_rounds` are for "verified", which with `client_gone` asks nothing of the
    leaving client. `overrides` gives data or code again that was in memory or has moved. `key` is
    the file of a private key that signs the new folder. Bad input raises InputError, and a failed
    verification RunError.
    """
    limits = {"epsilon": epsilon, "delta": delta, "tolerance": tolerance, "max_rounds": max_rounds}
    folder = folder_at(out, key=key)
    request = request_for(
        run_dir, client, overrides or {}, mode=mode, client_gone=client_gone, **limits
    )
    return fulfil(request, folder, Watcher())


def request_for(
    run_dir: str | os.PathLike[str], client: Any, overrides: Mapping[str, Any], **options: Any
) -> Request:
    checked = validate(Options, {key: given for key, given in options.items() if given is not None})
    with single_thread():
        return Request(Origin(run_dir, overrides), client, checked)


def fulfil(request: Request, out: RunFolder | None, watcher: Watcher) -> Run:
    asked = request.options.mode
    passed_over: dict[Mode, str] = {}
    with single_thread(), staged(out) as folder:
        for mode in _CHEAPEST_FIRST if asked == "auto" else (asked,):
            if reason := why_not(mode, request):
                passed_over[mode] = reason
            elif mode == "retrain":
                return retrained(request, passed_over, folder, watcher)
            else:
                try:
                    return _amend(mode, request, passed_over, folder)
                except amending.NotVerifiedError as error:
                    if asked != "auto":
                        raise RunError(
                            f"Nothing is certified or written: {error}. Raise the tolerance or "
                            'max_rounds, or use the mode "retrain".'
                        ) from None
                    passed_over[mode] = str(error)
        raise InputError(_refusal(request, passed_over))


def _amend(
    mode: Mode, request: Request, passed_over: dict[Mode, str], folder: RunFolder | None
) -> Run:
    amended = _AMENDMENTS[mode](request)
    if mode != "covered" and has_a_claim(request):
        warnings = Warnings()
        warnings.tell(_LOSES_DP)
        amended.run.summary["warnings"] = warnings.told
    outcome = replace(amended.outcome, passed_over=passed_over)
    return recorded(replace(amended, outcome=outcome), folder)


def _refusal(request: Request, passed_over: dict[Mode, str]) -> str:
    reasons = (
        f'The mode "{mode}" does not apply: {reason}.'
        for mode, reason in passed_over.items()
        if mode != "verified" or len(passed_over) == 1
    )
    remedy = 'Leave out the mode, or use "retrain".'
    if request.origin.is_deployed:
        remedy = (
            "Make a new deployment without that site, with `fedpriv deploy init`. Its epsilon adds "
            "to this run's."
        )
    return " ".join([*reasons, remedy])
