"""The flags of `fedpriv data` and `fedpriv predict`. Each command imports its work late."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fedpriv.cli.options import AsJson, overrides_of

app = typer.Typer(no_args_is_help=True, help="Look at data before a run.")

_Assignments = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Replace a guess, such as data.decimal=, or data.header=3.",
    ),
]


@app.command("inspect")
def _inspect(
    path: Annotated[Path, typer.Argument()],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the suggested experiment here.")
    ] = None,
    assignments: _Assignments = None,
    as_json: AsJson = False,
) -> None:
    """Show how a file or folder is read, and suggest an experiment for it."""
    from fedpriv.cli.inspect_command import show_inspection

    show_inspection(path, _data_settings(assignments), out, as_json=as_json)


def predict(
    run_dir: Annotated[Path, typer.Argument()],
    path: Annotated[Path, typer.Argument()],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the CSV here, and not to the screen.")
    ] = None,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Copy this column into the output.")
    ] = None,
    assignments: _Assignments = None,
) -> None:
    """Apply a run's preprocessing and model to new rows, and write CSV."""
    from fedpriv.cli.predict_command import write_predictions

    write_predictions(run_dir, path, out, keep or [], _data_settings(assignments))


def _data_settings(assignments: list[str] | None) -> dict[str, Any]:
    given = overrides_of(assignments)
    return {key.removeprefix("data."): value for key, value in given.items()}
