"""`site.toml` and `server.toml`: what each party decides for itself."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self, TypeVar

from pydantic import AfterValidator, Field, model_validator

from fedpriv.deploy import layout
from fedpriv.errors import InputError
from fedpriv.experiment.reading import read_toml
from fedpriv.privacy.events import Adjacency
from fedpriv.settings.base import Count, NonNegative, OnlyWith, Positive, Settings, validate

_SettingsT = TypeVar("_SettingsT", bound=Settings)
_GUARDED = OnlyWith("protect_against", "server", "public")


def checked_address(address: str) -> str:
    found = re.fullmatch(r"(?:\w[\w.-]*|\[[\da-fA-F:.]+\]):(\d{1,5})", address, re.ASCII)
    if not found or not 0 < int(found[1]) < 2**16:
        raise ValueError('is not a host and a port. Write it like "fl.example.org:8443".')
    return address


def _checked_name(name: str) -> str:
    if not re.fullmatch(layout.NODE_NAME, name):
        raise ValueError(
            'is not the name of a node. Keep the one that it came with, like "site-0".'
        )
    return name


Address = Annotated[str, AfterValidator(checked_address)]
Seconds = Annotated[float, Field(gt=0, le=10**6)]


class SiteSettings(Settings):
    """The second server has these too, without data or a policy."""

    format: Literal[1]
    """The version of this file's format."""
    name: Annotated[str, AfterValidator(_checked_name)]
    """Who the site is."""
    server: Address
    """Where the proxy is."""
    connect_seconds: Seconds = 300.0
    """How long to try to reach it."""
    pinned: str
    """The digest of `app/`."""
    data: str = layout.ROWS
    """The site's rows."""
    ledger: str = f"{layout.STATE}/ledger.json"
    """The file that records all runs on those rows."""
    protect_against: Literal["server", "public", "nobody"] = "server"
    """`server` allows only runs whose guarantee holds against the server. `public` also trusts the
    server to add the noise. `nobody` allows anything."""
    max_epsilon: Annotated[Positive | None, _GUARDED] = None
    """The budget, for all runs in the ledger together."""
    delta: Annotated[Annotated[float, Field(ge=0, lt=1)] | None, _GUARDED] = None
    """The budget's delta."""
    unit: Annotated[Literal["client", "record", "person"] | None, _GUARDED] = None
    """The budget's unit."""
    adjacency: Annotated[Adjacency | None, _GUARDED] = None
    """The budget's adjacency."""
    min_noise_multiplier: Annotated[NonNegative, _GUARDED] = 0.0
    """The least noise multiplier that a run may have."""

    @property
    def has_budget(self) -> bool:
        return self.protect_against != "nobody" and self.name != layout.HELPER

    @model_validator(mode="after")
    def _budget_is_whole(self) -> Self:
        for key in ("max_epsilon", "delta", "unit", "adjacency"):
            if self.has_budget and getattr(self, key) is None:
                raise ValueError(
                    f"{key} is missing. A budget needs max_epsilon, delta, unit and adjacency."
                )
        return self


class ServerSettings(Settings):
    format: Literal[1]
    """The version of this file's format."""
    address: Address
    """Where sites find the proxy."""
    superlink: Address
    """Where the server finds the SuperLink."""
    hosts_sites: bool
    """Whether `deploy up` also starts the sites."""
    run: str
    """The run's folder, from the server's own."""
    key: str | None = None
    """A private key from `fedpriv keygen` that signs the run, as a path from the server's folder.
    By default the key is never stored, and the signatures show no origin."""
    min_sites: Count | None = None
    """Lets the run start with this many sites. By default it needs all."""
    join_seconds: Seconds = 300.0
    """How long to wait for the sites at the start."""
    reply_seconds: Seconds = 600.0
    """How long to wait for a site's reply."""


def read_site_settings(party: Path) -> SiteSettings:
    return _read(SiteSettings, party / layout.SITE_SETTINGS)


def read_server_settings(party: Path) -> ServerSettings:
    return _read(ServerSettings, party / layout.SERVER_SETTINGS)


def read_party_file(party: Path, name: str) -> bytes:
    try:
        return (party / name).read_bytes()
    except OSError as error:
        raise InputError(
            f"{party / name} cannot be read: {error.strerror}. Copy the whole bundle again, and "
            "let the user who runs it own its files."
        ) from None


def _read(kind: type[_SettingsT], path: Path) -> _SettingsT:
    table = read_toml(path)
    try:
        return validate(kind, table)
    except InputError as error:
        raise InputError(f"In {path}, {error}") from None
