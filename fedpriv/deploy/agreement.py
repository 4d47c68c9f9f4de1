"""What all parties agree on for one run, and the words with which a site refuses the rest.

It is a party's `app` folder, and holds nothing private. A site pins its digest.
"""

import hashlib
import json
import textwrap
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli_w
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedpriv.data.row_format import RowFormat
from fedpriv.data.tables.columns import Kind
from fedpriv.deploy import layout
from fedpriv.deploy.party_settings import Address, Name
from fedpriv.errors import InputError
from fedpriv.runs import migrations

EXPERIMENT = "experiment.toml"
PLUGINS = "plugins"
TERMS = "federation.json"

_Key = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Node(_Record):
    """A node's public keys."""

    node_key: str
    exchange_key: _Key
    signing_key: _Key

    def fingerprint(self, name: str) -> str:
        """Returns what its holder reads out, so that a peer knows these keys for that name's."""
        described = json.dumps([name, self.node_key, self.exchange_key, self.signing_key])
        return in_groups(hashlib.sha256(described.encode()).hexdigest()[:32])


def in_groups(digits: str) -> str:
    return " ".join(textwrap.wrap(digits, 4))


class DataFacts(_Record):
    """What every party may know about the data."""

    input_shape: tuple[int, ...]
    classes: int
    # Unless a row is one array of real numbers with one label
    row_format: RowFormat | None = None
    class_names: tuple[str, ...] = ()
    label_scale: float = 1.0
    preprocessing: dict[str, Any] | None = None
    is_synthetic: bool = False
    # The sites were made up, by dealing out one pool of rows.
    is_dealt: bool = False
    # The kinds of `Dataset.columns`, which queries read
    columns: dict[str, Literal["number", "category"]] = {}
    # The types of those that statistics read, where the experiment states none
    kinds: dict[str, Kind | None] = {}
    # Each site sets a share of its rows aside, and is asked for scores on those.
    keeps_tests: bool = False
    # The most records or persons that each site has, only where the privacy unit makes it public.
    sizes: list[int] | None = None
    # Set where the unit is a person: the most sites at which one is found.
    clients_per_person: int | None = None
    # The names under which the sites have enrolled. Otherwise they go by their numbers.
    names: list[Name] = []

    def site_name(self, client: int) -> str:
        return self.names[client] if self.names else layout.site_name(client)


class Server(_Record):
    """Where enrolled sites find the server, how they know it, and which fedpriv it runs."""

    address: Address
    # The certificate of the authority that signed the proxy's
    authority: str
    version: str


class FederationFile(_Record):
    format: int = layout.BUNDLE_FORMAT
    # Sites name files after it.
    run_id: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
    title: str
    data: DataFacts
    # By client id
    sites: list[Node]
    helper: Node | None = None
    # A sentence for each part of the experiment that only a simulation can do
    skipped: list[str] = []
    server: Server | None = None

    @property
    def is_enrolled(self) -> bool:
        """Tells whether each node has made its own keys."""
        return self.server is not None

    @property
    def members(self) -> dict[str, Node]:
        """Every node by its name, in the order of the engine's node numbers."""
        named = {self.data.site_name(client): site for client, site in enumerate(self.sites)}
        return named | ({layout.HELPER: self.helper} if self.helper else {})


@dataclass(frozen=True)
class Agreement:
    files: dict[str, bytes]

    @classmethod
    def of(
        cls,
        federation_file: FederationFile,
        experiment: Mapping[str, Any],
        plugins: Mapping[str, bytes],
    ) -> "Agreement":
        return cls(
            {
                TERMS: f"{federation_file.model_dump_json(indent=2)}\n".encode(),
                EXPERIMENT: tomli_w.dumps(experiment).encode(),
                **plugins,
            }
        )

    @classmethod
    def read(cls, party: Path) -> "Agreement":
        folder = party / layout.APP
        if not (folder / TERMS).is_file():
            raise InputError(f"{folder / TERMS} is missing. Copy the whole bundle again.")
        # File managers leave hidden files behind, which Python cannot import.
        paths = (path for path in folder.rglob("[!.]*") if path.is_file())
        return cls({path.relative_to(folder).as_posix(): path.read_bytes() for path in paths})

    def write(self, party: Path) -> None:
        for name, content in self.files.items():
            path = party / layout.APP / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of what `sha256sum` prints for the files, in the order of their names."""
        lines = (
            f"{hashlib.sha256(self.files[name]).hexdigest()}  {name}\n"
            for name in sorted(self.files)
        )
        return hashlib.sha256("".join(lines).encode(errors="replace")).hexdigest()

    @property
    def experiment(self) -> dict[str, Any]:
        return tomllib.loads(self.files[EXPERIMENT].decode())

    @cached_property
    def federation_file(self) -> FederationFile:
        try:
            federation_file = FederationFile.model_validate_json(self.files[TERMS])
        except ValidationError as error:
            fault = error.errors()[0]
            raise InputError(
                f"{layout.APP}/{TERMS} is damaged, or is from a later fedpriv: "
                f"{'.'.join(map(str, fault['loc']))} {fault['msg']}. Copy the bundle again."
            ) from None
        if not 1 <= federation_file.format <= layout.BUNDLE_FORMAT:
            raise InputError(
                f"This bundle has format {federation_file.format}, and this fedpriv reads up to "
                f"format {layout.BUNDLE_FORMAT}. Install the fedpriv that wrote it."
            )
        added = migrations.facts_added_since(federation_file.format, self.experiment["data"])
        return federation_file.model_copy(
            update={"data": federation_file.data.model_copy(update=added)}
        )


class Refusal(StrEnum):
    NOT_PINNED = "it has not pinned this bundle"
    AGAINST_POLICY = "the run is against its policy"
    OVER_BUDGET = "the round would exceed its budget"
    REPEATED = "it has answered this round, or the round is not in the plan"
    UNKNOWN_KEY = "a peer's key is not the pinned one"
    DECLINED = "the protocol does not let it answer"
    FAILED = "it failed; its own log has the cause"


class RefusedError(Exception):
    """`detail` is for the site's own log."""

    def __init__(self, refusal: Refusal, detail: str = "") -> None:
        super().__init__(f"{refusal}. {detail}".strip())
        self.refusal = refusal
