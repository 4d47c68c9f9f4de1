"""Flags that several commands have."""

from pathlib import Path
from typing import Annotated, Any

import typer

Assignments = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Change a setting, such as privacy.epsilon=2. VALUE is TOML, or else a bare string.",
    ),
]
Removals = Annotated[
    list[str] | None,
    typer.Option("--unset", metavar="KEY", help="Remove a setting, so that its default applies."),
]
SigningKey = Annotated[
    Path | None,
    typer.Option(
        "--key",
        metavar="PRIVATE",
        help="Sign with this key from `fedpriv keygen`. By default with one that is never stored.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON alone.")]


def overrides_of(
    assignments: list[str] | None, removals: list[str] | None = None
) -> dict[str, Any]:
    from fedpriv.experiment.overrides import parse_overrides

    return parse_overrides(assignments or [], removals or [])
