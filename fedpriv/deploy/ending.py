"""The end of a run: the server's last message, with the release, and what a site makes of it."""

import logging
import shutil
from pathlib import Path

from flwr.app import ConfigRecord, Message, RecordDict

from fedpriv.deploy import layout
from fedpriv.engine import wire
from fedpriv.errors import InputError, RunError
from fedpriv.paths import settle, whole
from fedpriv.privacy.claims import Guarantee
from fedpriv.releases.releasing import release
from fedpriv.runs import certificate
from fedpriv.runs import folder as files
from fedpriv.runs.verification import Evidence, verify

END = wire.query_type("end")
_STATUS, _RELEASE = "status", "release"
_RELEASED = (certificate.CERTIFICATE, certificate.SIGNATURE, *certificate.BOUND)
# The terms of a claim that follow from the experiment alone
_TERMS = ("mode", "unit", "adjacency", "delta")

_log = logging.getLogger("fedpriv.deploy")


def release_of(run: Path, key: Path | None) -> Path | None:
    """Returns the release beside an ended run, which it makes once, unless none is allowed."""
    settle(place := run.with_name(f"{run.name}-release"))
    try:
        if not place.exists():
            release(run, out=place, key=key)
    except (InputError, RunError) as error:
        _log.warning("The sites get no release. %s", error)
        return None
    return place


def last_message(run: Path, released: Path | None) -> Message:
    """The status is the ledger's, since the summary's may rest on figures without noise."""
    status = Evidence(run).final["body"]["status"]
    paths = [released / name for name in _RELEASED] if released else []
    found = {path.name: path.read_bytes() for path in paths if path.exists()}
    records = {wire.CONFIG: ConfigRecord({_STATUS: status}), _RELEASE: ConfigRecord({**found})}
    return Message(RecordDict({**records}), 0, END)


def status_in(message: Message) -> str:
    """Only a known word is repeated."""
    status = wire.config_of(message).get(_STATUS)
    return str(status) if status in files.ENDINGS else "aborted"


def keep_release(message: Message, party: Path, run_id: str, agreed: Guarantee) -> str | None:
    """Returns its place in the party's folder, if one came. Raises RunError unless it verifies."""
    if not (sent := wire.config_of(message, _RELEASE)):
        return None
    place = f"{layout.STATE}/release-{run_id[:8]}"
    # A kill may have come between keeping it and noting that.
    shutil.rmtree(party / place, ignore_errors=True)
    with whole(party / place) as staged:
        staged.mkdir(exist_ok=True)
        for name in _RELEASED:
            if isinstance(content := sent.get(name), bytes):
                (staged / name).write_bytes(content)
        if fault := _fault_in(staged, agreed):
            raise RunError(
                f"The server sent a release that does not verify, so it was not kept: {fault}. "
                "Ask the server's operator."
            )
        stated, signer = certificate.read_certificate(staged)
    claim = stated.privacy[0]
    _log.info(
        "The release verifies: epsilon %.4g at delta %g, for a %s under %s, against the %s. The "
        "key %s signed it. It is in %s.",
        *(claim.epsilon, claim.delta, claim.unit, claim.adjacency, claim.observer, signer, place),
    )
    return place


def _fault_in(folder: Path, agreed: Guarantee) -> str | None:
    if not certificate.is_release(folder):
        return f"it has no {certificate.CERTIFICATE}"
    for check in (check for check in verify(folder).checks if not check["passed"]):
        return str(check["finding"])
    stated = certificate.read_certificate(folder)[0]
    if stated.privacy[0].epsilon is None:
        return "it claims no epsilon"
    for name in _TERMS:
        if getattr(stated.runs[-1].terms, name) != getattr(agreed, name):
            return f"its {name} is not that of the run which this site agreed to"
    return None
