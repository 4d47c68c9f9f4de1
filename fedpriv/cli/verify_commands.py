"""`fedpriv verify` and `fedpriv keygen`. They import their work late."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from fedpriv.cli.options import AsJson
from fedpriv.errors import RunError
from fedpriv.paths import user_path


def verify(
    run_dir: Annotated[Path, typer.Argument()],
    key: Annotated[
        Path | None,
        typer.Option(
            metavar="PUBLIC",
            help="The owner's public key. Without it a pass shows consistency, not origin.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check a run's ledger, signatures, model and epsilon. Exit with 1 if a check fails.

    RUN_DIR is a run's folder, or the ledger of a PrivateStrategy.
    """
    from fedpriv.cli.output import print_json
    from fedpriv.verifying.verify import verify

    verification = verify(run_dir, key=key)
    if as_json:
        print_json(asdict(verification))
    else:
        print(f"{verification!r}\n")
    if failed := [check["name"] for check in verification.checks if not check["passed"]]:
        raise RunError(f"{run_dir} is not verified. It failed these checks: {', '.join(failed)}.")
    if not as_json:
        print(f"Verified: {'consistency and origin' if key else 'consistency, not origin'}.")


def keygen(path: Annotated[Path, typer.Argument()]) -> None:
    """Make a lasting key for signing runs: the private one at PATH, the public one at PATH.pub."""
    from fedpriv.crypto.signing_keys import name_of, public_path, write_new_key

    private = user_path(path)
    public = write_new_key(private)
    print(f"Made the key {name_of(public)}.")
    print(f"Keep {private} secret, and name it with --key when you run or forget.")
    print(f"Give {public_path(private)} to those who verify.")
