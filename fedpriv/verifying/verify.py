"""Runs the checks that apply to a run, and gathers what they found."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from fedpriv.crypto.signing_keys import name_of, read_public_key
from fedpriv.paths import user_path
from fedpriv.report.figures import claim_row
from fedpriv.verifying import checks
from fedpriv.verifying.evidence import Evidence
from fedpriv.verifying.statements import statements_on

# What reading an altered file can raise.
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)

_Check = Callable[[Evidence], str]


@dataclass(frozen=True, kw_only=True, repr=False)
class Verification:
    """What `fedpriv.verify` returns. It is true only if the run passed."""

    passed: bool
    # It passed, and against a key that the user gave.
    shows_origin: bool
    # Each has a `name`, `passed` and a `finding`.
    checks: list[dict[str, Any]]
    # As in a summary, but recomputed from the ledger. It is empty if that cannot be read.
    privacy: list[dict[str, Any]]
    statements: list[str]

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        lines = [
            f"{'ok' if check['passed'] else 'FAILED':8}{check['name']:13}{check['finding']}"
            for check in self.checks
        ]
        claims = [f"{row.label}: {row.text}" for row in map(claim_row, self.privacy)]
        heading = f"By the ledger{'' if self.passed else ', which is not verified'}:"
        parts = (lines, [heading, *claims] if claims else [], self.statements)
        return "\n\n".join("\n".join(part) for part in parts if part)


def verify(
    run_dir: str | os.PathLike[str], *, key: str | os.PathLike[str] | None = None
) -> Verification:
    """Checks a run's folder, or the ledger of a PrivateStrategy, and changes nothing.

    `key` is the file of the owner's public key. Without it a pass shows consistency, not origin.
    A failed check is in the result. Only a wrong path or key raises InputError.
    """
    run = Evidence(run_dir)
    signer = None if key is None else name_of(read_public_key(key))
    found, privacy = [_outcome("chain", checks.chain, run)], []
    # The other checks would only repeat that the ledger cannot be read.
    if found[0]["passed"]:
        found += [_outcome(name, check, run) for name, check in _checks_for(run, signer)]
        with suppress(*_DAMAGE):
            privacy = list(map(asdict, run.claims))
    passed = all(check["passed"] for check in found)
    return Verification(
        passed=passed,
        shows_origin=passed and key is not None,
        checks=found,
        privacy=privacy,
        statements=statements_on(run, None if key is None else user_path(key)) if passed else [],
    )


def _checks_for(run: Evidence, signer: str | None) -> Iterator[tuple[str, _Check]]:
    yield "ending", checks.ending
    yield "signatures", checks.signatures
    if signer:
        yield "key", partial(checks.signer, key=signer)
    yield "transitions", checks.transitions
    yield "commands", checks.commands
    if run.has_folder:
        yield "experiment", checks.experiment
    if run.final:
        yield "model", checks.model
    if run.has_folder and run.seal is not None:
        yield "files", checks.sealed_files
    yield "epsilon", checks.epsilon
    if any(entry["type"] == "forget" for entry in run.entries):
        yield "forgetting", checks.forgetting


def _outcome(name: str, check: _Check, run: Evidence) -> dict[str, Any]:
    try:
        return {"name": name, "passed": True, "finding": check(run)}
    except OSError as error:
        finding = f"{error.filename} cannot be read: {error.strerror}"
    except _DAMAGE as error:
        finding = str(error) if isinstance(error, ValueError) else f"a file is damaged: {error!r}"
    return {"name": name, "passed": False, "finding": finding}
