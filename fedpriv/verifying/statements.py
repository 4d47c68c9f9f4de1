"""What a pass does and does not prove, in sentences."""

from pathlib import Path

from fedpriv.runs import migrations
from fedpriv.verifying.evidence import Evidence

_CONSISTENCY = (
    "The public key came from the run's own files, so this shows consistency, not origin: anyone "
    "could have rewritten the run and signed it with a new key. Only a key that you have from the "
    "run's owner shows origin; give it with --key."
)
_ORIGIN = "This shows origin: the holder of the given key signed this ledger and what it binds."
_KEY_CAME_ALONG = (
    "The given key lies in the run's folder. If it came with the run, it shows consistency alone."
)
_LIMITS = (
    "The key's holder can rewrite everything and sign it again, unless you keep a checkpoint, a "
    "line of the signatures, elsewhere.",
    "Signatures do not prove that noise was added, that updates were clipped, or that no other run "
    "used the same data. They show what the run recorded.",
)
_SEEDED = "The run's noise follows from its seed, so whoever reads its experiment can remove it."


def statements_on(run: Evidence, key: Path | None) -> list[str]:
    """For a run that has passed every check."""
    said = [_ORIGIN if key else _CONSISTENCY]
    if key and run.has_folder and key.resolve().is_relative_to(run.folder.resolve()):
        said.append(_KEY_CAME_ALONG)
    if found := _rounds_signed_later(run):
        said.append(
            f"The run was resumed. Its last key did not sign {found:,} of the released rounds when "
            "they were played, and vouches for them only as it found them."
        )
    known = (run.summary if run.has_folder else {}) | migrations.lineage_in(run.ledger.manifest)
    doubts = migrations.doubts_about(run.ledger.manifest["experiment"], known)
    return [*doubts, *said, *_LIMITS, *([_SEEDED] if _has_seeded_noise(run) else [])]


def _has_seeded_noise(run: Evidence) -> bool:
    match run.ledger.manifest:
        case {"experiment": {"privacy": {"randomness": "seeded"}}}:
            return run.ledger.terms.mode != "none"
    return False


def _rounds_signed_later(run: Evidence) -> int:
    counts = {one.count for one in run.signatures if one.key == run.signatures[-1].key}
    return sum(
        entry["seq"] + 1 not in counts for entry in run.entries if entry["type"] == "release"
    )
