"""What a site sends to enrol, and the server's list of the sites that it has accepted."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedpriv.data.tables.table import listed
from fedpriv.deploy import layout
from fedpriv.deploy.agreement import Node
from fedpriv.deploy.party_settings import Name, read_party_file
from fedpriv.errors import InputError
from fedpriv.settings.base import did_you_mean, show

_LARGEST_REQUEST = 10_000


class Request(BaseModel):
    """It holds nothing private."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format: Literal[1] = 1
    name: Name
    # A public bound on the site's records or persons, which DP-SGD needs
    rows: Annotated[int, Field(gt=0, lt=10**9, strict=True)] | None = None
    keys: Node
    fingerprint: str

    @classmethod
    def read(cls, path: Path) -> Self:
        """`path` may also be the folder that has it."""
        path = path / layout.REQUEST if path.is_dir() else path
        fix = f"Give the {layout.REQUEST} that fedpriv deploy enrol wrote."
        try:
            with path.open(encoding="utf-8-sig") as file:
                request = cls.model_validate_json(file.read(_LARGEST_REQUEST))
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}. {fix}") from None
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8 text. {fix}") from None
        except ValidationError as error:
            fault = error.errors()[0]
            cause = ascii(" ".join([*map(str, fault["loc"]), fault["msg"]]))[1:-1]
            raise InputError(f"{path} is not a site's request: {cause}. {fix}") from None
        if request.fingerprint != request.keys.fingerprint(request.name):
            raise InputError(
                f"{path} has been changed: its name and keys do not give its fingerprint. {fix}"
            )
        return request


class Roster(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    format: Literal[1] = 1
    members: list[Request] = []

    @classmethod
    def read(cls, server: Path) -> Self:
        try:
            return cls.model_validate_json(read_party_file(server, layout.ROSTER))
        except ValidationError:
            raise InputError(
                f"{server / layout.ROSTER} is damaged, or is from a later fedpriv. Restore it, or "
                "write a new deployment from the sites' requests."
            ) from None

    def write(self, server: Path) -> None:
        layout.write_privately(server / layout.ROSTER, self.model_dump_json(indent=2).encode())

    @property
    def sites(self) -> list[Request]:
        return [member for member in self.members if member.name != layout.HELPER]

    @property
    def helper(self) -> Request | None:
        return next((member for member in self.members if member.name == layout.HELPER), None)

    def changed(self, requests: Sequence[Request], revoked: Iterable[str]) -> "Roster":
        """A request under a name that is there already takes that one's place."""
        members = {member.name: member for member in self.members}
        for name in dict.fromkeys(revoked):
            if not members.pop(name, None):
                raise InputError(
                    f"--revoke {show(name)} is not a site here. {did_you_mean(name, members)}"
                    f"The sites are {listed(members)}."
                )
        require_distinct([(request.name, request.keys) for request in requests])
        members |= {request.name: request for request in requests}
        require_distinct([(name, member.keys) for name, member in members.items()])
        roster = Roster(members=list(members.values()))
        if not roster.sites:
            raise InputError("That leaves no site with data. Give one's request with --site.")
        return roster

    def with_rows(self, rows: Sequence[int]) -> "Roster":
        names = [site.name for site in self.sites]
        if len(rows) != len(names):
            raise InputError(f"--rows needs one count for each of {listed(names)}, in that order.")
        counts: Mapping[str, int] = dict(zip(names, rows, strict=True))
        return Roster(
            members=[m.model_copy(update={"rows": counts.get(m.name)}) for m in self.members]
        )


def require_distinct(members: Iterable[tuple[str, Node]]) -> None:
    """One party under two names would count as two in a secure sum, or be its own second server."""
    owners: dict[tuple[str, str], str] = {}
    for name, node in members:
        marks = [("name", layout.slug(name)), *(("key", key) for key in node.model_dump().values())]
        for mark in (mark for mark in marks if mark in owners):
            raise InputError(
                f"{show(owners[mark])} and {show(name)} have the same {mark[0]}. Each site must "
                "enrol once, under a name of its own."
            )
        owners |= dict.fromkeys(marks, name)
