"""Flags that several commands have."""

from typing import Annotated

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
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON alone.")]
