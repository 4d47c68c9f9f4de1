"""Each check returns what it found, or raises ValueError with what is wrong. Both are clauses."""

import hashlib
import math
from collections import Counter
from dataclasses import asdict
from typing import Any

from fedpriv.experiment.reading import read_toml
from fedpriv.forgetting.history import entry_in
from fedpriv.guard.history import first_illegal
from fedpriv.privacy.ledger import ENTRIES, canonical
from fedpriv.privacy.signatures import require_sealed, require_signed
from fedpriv.report.numbers import counted
from fedpriv.runs import folder as files
from fedpriv.runs.changed_settings import added_table, changed_table
from fedpriv.verifying.evidence import Evidence

_KEYS = {"body", "prev", "round", "run", "seq", "type"}
# They hold figures that no guarantee covers, so the run's owner may keep them back.
_MAY_BE_WITHHELD = (files.METRICS, files.REPORT)
# The accountant's last digits depend on the machine and on its libraries' versions.
_SAME_EPSILON = 1e-6


def chain(run: Evidence) -> str:
    if not run.entries:
        raise ValueError("the ledger has no entries")
    for seq, (line, entry) in enumerate(zip(run.lines, run.entries, strict=True)):
        place = {"seq": seq, "run": run.entries[0].get("run")}
        if entry.keys() != _KEYS or canonical(entry | place) != line:
            raise ValueError(f"line {seq + 1} is not as a run writes it in that place")
    return f"the {len(run.lines):,} entries of run {run.ledger.run_id} follow from one another"


def ending(run: Evidence) -> str:
    if not run.final:
        raise ValueError(
            "the ledger is incomplete, with no final entry: it was cut off, or the run is still "
            "going or was killed"
        )
    if not run.content.endswith(b"\n"):
        raise ValueError("something follows the final entry")
    status, rounds = run.final["body"]["status"], run.final["round"]
    if run.has_folder and (run.summary["status"], run.summary["rounds"]) != (status, rounds):
        raise ValueError(
            f"{files.SUMMARY} says {run.summary['status']} in round {run.summary['rounds']}, and "
            f"the ledger {status} in round {rounds}"
        )
    return f"{status} after {counted(rounds, 'round')}"


def signatures(run: Evidence) -> str:
    if not run.signatures:
        raise ValueError(f"the run is unsigned: {run.signatures_path.name} is missing or empty")
    if run.final:
        require_sealed(run.ledger.run_id, run.lines, run.signatures_path)
    else:
        require_signed(run.ledger.run_id, run.lines, run.signatures)
    last = run.signatures[-1]
    return f"all {len(run.signatures):,} hold; the root of {last.count:,} entries is {last.root}"


def signer(run: Evidence, key: str) -> str:
    if not run.signatures:
        raise ValueError("no key signed the run")
    if (used := run.signatures[-1].key) != key:
        raise ValueError(f"the run was signed by the key {used}, not by the given {key}")
    return f"the last signature names the given key, {key}"


def transitions(run: Evidence) -> str:
    if illegal := first_illegal(run.entries):
        raise ValueError(illegal)
    for seq, entry in enumerate(run.entries[1:], start=1):
        only_place = {"forget": 1, "final": len(run.entries) - 1}
        if entry["type"] not in ENTRIES or only_place.get(entry["type"], seq) != seq:
            raise ValueError(
                f"no run writes an entry of the type {entry['type']} in line {seq + 1}"
            )
    _require_charges(run)
    kinds = Counter(entry["type"] for entry in run.entries)
    counts = (counted(kinds[kind], kind) for kind in ("charge", "release", "alert"))
    return f"all are legal, with {', '.join(counts)}"


def commands(run: Evidence) -> str:
    waiting, given = set(), 0
    for entry in run.entries:
        if entry["type"] == "command":
            waiting.add(entry["seq"])
            given += 1
        elif entry["type"] == "ack":
            if entry["body"]["command"] not in waiting:
                raise ValueError(f"the ack in line {entry['seq'] + 1} answers no open command")
            waiting.remove(entry["body"]["command"])
    if waiting:
        raise ValueError(f"the command in line {min(waiting) + 1} has no ack")
    return f"{given:,} given, each with its ack" if given else "the guard gave none"


def experiment(run: Evidence) -> str:
    settings = run.ledger.manifest["experiment"], read_toml(run.folder / files.EXPERIMENT)
    # A run that resumed under a later version has that one's further settings, and sealed them.
    if table := changed_table(*settings) or (run.seal is None and added_table(*settings)):
        raise ValueError(f"{table} in {files.EXPERIMENT} is not what the ledger admitted")
    return f"{files.EXPERIMENT} has the settings that the ledger admitted"


def model(run: Evidence) -> str:
    named = run.final["body"]["model_sha256"]
    if not run.has_folder:
        if named != run.ledger.models[max(run.ledger.models)]:
            raise ValueError("the final entry does not name the last round's weights")
        return f"it is not at hand; its flat weights have the SHA-256 {named}"
    with (run.folder / files.MODEL).open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != named:
            raise ValueError(f"{files.MODEL} is not the model that the ledger names")
    return f"{files.MODEL} has the SHA-256 {named}"


def sealed_files(run: Evidence) -> str:
    sealed, found = run.seal or {}, files.digests_in(run.folder)
    withheld = [name for name in _MAY_BE_WITHHELD if name not in found]
    changed = [name for name in files.SEALED if sealed.get(name) != found.get(name)]
    if changed := [name for name in changed if name not in withheld]:
        raise ValueError(f"not as signed, or missing: {', '.join(changed)}")
    return f"as signed: {', '.join(found)}" + "".join(f"; no {name}" for name in withheld)


def epsilon(run: Evidence) -> str:
    claims = list(map(asdict, run.claims))
    if not (run.has_folder and run.final):
        return "recomputed from the charges; there is no finished summary to compare it with"
    stated = run.summary["privacy"]
    if [claim["observer"] for claim in stated] != [claim["observer"] for claim in claims]:
        raise ValueError(f"{files.SUMMARY} has claims against other observers than the ledger")
    for own, other in zip(claims, stated, strict=True):
        for key in (key for key in own if not _agree(own[key], other[key])):
            raise ValueError(
                f"against the {own['observer']}, {files.SUMMARY} states {key} {other[key]}, and "
                f"the ledger gives {own[key]}"
            )
    return f"recomputed from the charges, it is what {files.SUMMARY} states"


def forgetting(run: Evidence) -> str:
    entered, stated = entry_in(run.ledger) or {}, run.summary.get("forgetting", {})
    for key in ("mode", "client", "forgotten", "certified", "guarantee", "origin"):
        if canonical(entered.get(key)) != canonical(stated.get(key)):
            raise ValueError(f"forgetting.{key} in {files.SUMMARY} is not what the ledger holds")
    return f"client {entered['client']} left run {entered['origin']['run']}: {entered['mode']}"


def _require_charges(run: Evidence) -> None:
    """The transitions alone allow a free round, which only a run without privacy may have."""
    if run.ledger.terms.mode == "none":
        return
    charged = {entry["round"] for entry in run.entries if entry["type"] == "charge"}
    if free := run.ledger.models.keys() - charged:
        raise ValueError(f"round {min(free)} was released without a charge")


def _agree(own: Any, stated: Any) -> bool:
    if isinstance(own, float) and isinstance(stated, float):
        return math.isclose(own, stated, rel_tol=_SAME_EPSILON)
    return bool(own == stated)
