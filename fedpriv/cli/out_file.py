"""The file that `--out` names. It is never overwritten."""

from pathlib import Path

from fedpriv.errors import InputError


def require_unused(out: Path | None) -> None:
    if out and out.exists():
        raise InputError(f"{out} exists, and is never overwritten. Choose another --out.")


def write_new(out: Path, text: str) -> None:
    try:
        with out.open("x", encoding="utf-8", newline="") as file:
            file.write(text)
    except OSError as error:
        raise InputError(f"{out} cannot be written: {error.strerror}. Change --out.") from error
