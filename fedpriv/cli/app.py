"""The commands and their flags. Each imports its work late, so that `--help` answers at once."""

import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

import fedpriv
from fedpriv.cli import commands
from fedpriv.cli.commands import AsJson, Assignments, Removals, SigningKey, overrides_of
from fedpriv.errors import InputError, RunError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"fedpriv {fedpriv.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Simulate private federated learning: what privacy cost, and what it bought."""


@app.command("run")
def _run(
    experiment: Annotated[str | None, typer.Argument()] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The run's folder. By default a new one under runs/."),
    ] = None,
    assignments: Assignments = None,
    removals: Removals = None,
    resume: Annotated[
        bool,
        typer.Option("--resume", help="Go on with the folder's run, or start it if there is none."),
    ] = False,
    key: SigningKey = None,
) -> None:
    """Train, account, attack and write a report.

    EXPERIMENT is a TOML file, or the name of a ready experiment: by default quickstart.
    """
    from fedpriv.cli.runs import run_experiment

    overrides = overrides_of(assignments, removals)
    run_experiment(experiment, out, overrides, resume=resume, key=key)


@app.command("compare")
def _compare(
    study: Annotated[str, typer.Argument()],
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The study's folder. By default studies/ and its name."),
    ] = None,
    assignments: Assignments = None,
    removals: Removals = None,
) -> None:
    """Run variants by settings by seeds, and compare them. Finished runs are reused.

    STUDY is a TOML file, or the name of a ready study, such as trust-models. --set changes a key
    of the study, such as seeds, or else of its base experiment, such as data.path.
    """
    from fedpriv.cli.runs import compare_study
    from fedpriv.experiment.overrides import parse_overrides

    compare_study(study, out, parse_overrides(assignments or [], removals or []))


@app.command("attack")
def _attack(
    run_dir: Annotated[Path, typer.Argument()],
    names: Annotated[
        list[str] | None,
        typer.Option(
            "--attack",
            metavar="NAME",
            help="An attack to run. By default the run's own, or else all that suit its data.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The results' folder. By default a new one in RUN_DIR."),
    ] = None,
    replay: Annotated[
        bool, typer.Option("--replay", help="Ignore the recorded views, and play the run again.")
    ] = False,
    assignments: Assignments = None,
    removals: Removals = None,
) -> None:
    """Measure what a finished run leaks. Its own files stay as they are."""
    from fedpriv.cli.runs import attack_folder

    overrides = overrides_of(assignments, removals)
    attack_folder(run_dir, names or [], overrides, out, replay=replay)


@app.command("audit")
def _audit(
    experiment: Annotated[str, typer.Argument()] = "quickstart",
    trials: Annotated[
        int | None,
        typer.Option(help="Trials on each side. By default 30,000, or 3,000 where each is slow."),
    ] = None,
    confidence: Annotated[float, typer.Option(help="Of all the bounds together.")] = 0.99,
    assignments: Assignments = None,
    removals: Removals = None,
    as_json: AsJson = False,
) -> None:
    """Test a claimed epsilon with canaries. Exit with 1 if a lower bound exceeds it."""
    from fedpriv.cli.runs import show_audit

    overrides = overrides_of(assignments, removals)
    show_audit(experiment, overrides, trials=trials, confidence=confidence, as_json=as_json)


@app.command("budget")
def _budget(
    experiment: Annotated[str | None, typer.Argument()] = None,
    epsilon: Annotated[float | None, typer.Option(help="Find the noise for this target.")] = None,
    noise_multiplier: Annotated[
        float | None, typer.Option(help="Find the epsilon of this deviation over the clip norm.")
    ] = None,
    rounds: Annotated[int | None, typer.Option(help="The number of rounds.")] = None,
    sampling: Annotated[
        str | None, typer.Option(help="all, poisson or fixed. By default poisson if --rate is set.")
    ] = None,
    rate: Annotated[float | None, typer.Option(help="The share of clients in a round.")] = None,
    delta: Annotated[float | None, typer.Option(help="By default 1e-5.")] = None,
    adjacency: Annotated[str | None, typer.Option(help="add-remove, zero-out or replace.")] = None,
    mode: Annotated[
        str | None, typer.Option(help="central (the default) or local; with an EXPERIMENT, any.")
    ] = None,
    randomizer: Annotated[
        str | None, typer.Option(help="gaussian (the default) or laplace.")
    ] = None,
    assignments: Assignments = None,
    removals: Removals = None,
    as_json: AsJson = False,
) -> None:
    """Find epsilon from noise, or noise from epsilon, without training.

    Give flags alone, or an EXPERIMENT, whose settings the flags then change.
    """
    from fedpriv.cli.budget import show_budget

    show_budget(
        experiment,
        overrides=overrides_of(assignments, removals),
        schedule={"sampling": sampling, "rate": rate, "rounds": rounds},
        privacy={
            "mode": mode,
            "epsilon": epsilon,
            "noise_multiplier": noise_multiplier,
            "delta": delta,
            "adjacency": adjacency,
            "randomizer": randomizer,
        },
        as_json=as_json,
    )


@app.command("list")
def _list() -> None:
    """List the ready experiments and the installed parts."""
    from fedpriv.cli.listing import show_parts

    show_parts()


app.command("verify")(commands.verify)
app.command("keygen")(commands.keygen)
app.command("forget")(commands.forget)
app.command("predict")(commands.predict)
app.add_typer(commands.data_app, name="data")
app.command("new")(commands.new)
app.command("check")(commands.check)
app.add_typer(commands.deploy_app, name="deploy")


class _WarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because the progress bar replaces the stream while it shows.
        print(f"Warning: {record.getMessage()}", file=sys.stderr)


def main() -> None:
    """Exits with 0 when done, 1 for a failed run, 2 for bad input and 130 when interrupted."""
    logger, handler = logging.getLogger("fedpriv"), _WarningHandler()
    logger.addHandler(handler)
    try:
        app(prog_name="fedpriv")
    except (InputError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    finally:
        logger.removeHandler(handler)
