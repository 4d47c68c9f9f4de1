"""`fedpriv new` and `fedpriv check`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from fedpriv.cli.options import overrides_of
from fedpriv.errors import RunError


def new(
    kind: Annotated[
        str,
        typer.Argument(
            help="strategy, rule, randomizer, sampler, server_noise, encoder, attack, poisoner, "
            "model or dataset."
        ),
    ],
    name: Annotated[str, typer.Argument(help="What experiments will call it, such as my-rule.")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The package's folder. By default NAME.")
    ] = None,
) -> None:
    """Write a plugin as an installable package, with a test and an experiment."""
    from fedpriv.scaffold.package import write_package

    folder, source = write_package(kind, name, out)
    place = shlex.quote(str(folder) if folder.is_absolute() else f"./{folder}")
    print(
        f"The plugin is in {source}. Next:\n\n    pip install -e {place}\n"
        f"    fedpriv check {name}\n    fedpriv run {place}/experiment.toml\n    pytest {place}"
    )


def check(
    name: Annotated[str, typer.Argument(help="An installed plugin's name, or file.py:Class.")],
    kind: Annotated[
        str | None, typer.Option(help="Its kind, where several kinds have the name.")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="OPTION=VALUE", help="Set one of the plugin's options."),
    ] = None,
) -> None:
    """Test a plugin against the contract of its kind. Exit with 1 if it fails."""
    from fedpriv.contract.suite import check as run_contract

    report = run_contract(name, overrides_of(assignments), kind=kind)
    print(report)
    if not report.passed:
        raise RunError(f"{name} breaks its contract. Repair the lines that are named above.")
