"""`fedpriv audit`."""

import math
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

from fedpriv.auditing.audit import audit_experiment
from fedpriv.cli.output import print_groups, print_json
from fedpriv.cli.progress import watching
from fedpriv.errors import RunError
from fedpriv.experiment.schema import load_experiment
from fedpriv.report.figures import claim_row
from fedpriv.report.numbers import rounded_up
from fedpriv.watcher import Watcher

_DECLARE = "Declare the label and every input under [data.columns]."
_CHECK_PLUGINS = "Check that the data source, the model and the client half treat each unit alone."
_CHANGES = {"replace": "Replaced", "zero-out": "Zeroed", "add-remove": "Removed"}


def show_audit(
    source: str,
    overrides: Mapping[str, Any],
    *,
    trials: int | None,
    confidence: float,
    as_json: bool,
) -> None:
    load = partial(load_experiment, source, overrides)
    with nullcontext(Watcher()) if as_json else watching() as watcher:
        result = audit_experiment(load, trials, confidence, watcher)
    if as_json:
        print_json(result)
    else:
        print()
        print_groups(_rows(result))
    if faults := [fault for entry in result["neighbours"] for fault in entry["faults"]]:
        is_fitted = any("preprocessing" in fault for fault in faults)
        raise RunError(
            f"One {result['unit']} moves more than the claim allows: {faults[0]}. Do not rely on "
            f"the claim. {_DECLARE if is_fitted else _CHECK_PLUGINS}"
        )
    if result["refuted"]:
        raise RunError(
            "A lower bound exceeds the claimed epsilon, so the clipping or the noise does not do "
            "what the claim assumes. Do not rely on the claim. Check the randomizer's norm and the "
            "deviation of its noise."
        )
    if not as_json:
        print(
            "\nNo bound exceeds its claim, and no unit moved another. That is inconclusive: an "
            "audit can only refute, and it misses a reused seed and small faults in sampling."
        )


def _rows(result: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    yield from map(claim_row, result["privacy"])
    yield "Audit", "Observer", result["observer"]
    yield (
        "Audit",
        "Terms",
        f"delta {result['delta']:g} (one {result['unit']}, {result['adjacency']}); the bounds hold "
        f"together at {100 * result['confidence']:g}% confidence",
    )
    for check in result["checks"]:
        bound = math.floor(1000 * check["lower_bound"]) / 1000
        text = f"epsilon at least {bound:g}, claimed at most {rounded_up(check['claim'])}"
        text += f" ({check['canaries']:,} canaries){': REFUTED' if check['exceeds_claim'] else ''}"
        yield check["subject"].capitalize(), check["method"][0].upper() + check["method"][1:], text
    if reason := result["no_canary_clients_because"]:
        yield "The whole run", f"Canary {result['unit']}s", f"not applicable: {reason}"
    for entry in result["neighbours"]:
        text = f"{'; '.join(entry['faults'])}: REFUTED"
        if not entry["faults"]:
            text = f"moves only its own part of a sum, by {entry['moved']:.0%} of what is charged"
        yield (
            f"Neighbours in the {entry['changed_in']}",
            _CHANGES[entry["change"]],
            f"{entry['unit']}: {text}",
        )
