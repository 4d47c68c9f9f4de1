"""The flags of `fedpriv deploy`. Each command imports its work late."""

from pathlib import Path
from typing import Annotated

import typer

from fedpriv.cli.options import AsJson, Assignments, Removals, overrides_of

app = typer.Typer(no_args_is_help=True, help="Run an experiment on real sites, through Flower.")

_Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A deployment, or one site's bundle.")]


@app.command("init")
def _init(
    experiment: Annotated[str, typer.Argument()],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The deployment's folder.")],
    host: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The server's name, for sites on other machines."),
    ] = None,
    port: Annotated[int, typer.Option(help="Where sites reach the server.")] = 8443,
    own_data: Annotated[
        bool, typer.Option("--own-data", help="Read no rows: each site brings its own file.")
    ] = False,
    rows: Annotated[
        str | None,
        typer.Option(metavar="N,N,...", help="With --own-data, each site's rows, labelled or not."),
    ] = None,
    test: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Test rows for the server, of no site.")
    ] = None,
    further: Annotated[
        bool, typer.Option("--next", help="Prepare another run for the sites of DIR.")
    ] = False,
    keep: Annotated[
        bool, typer.Option("--keep", help="Do nothing if DIR holds a deployment already.")
    ] = False,
    assignments: Assignments = None,
    removals: Removals = None,
) -> None:
    """Write certificates, keys, a bundle for each site, and the compose project.

    EXPERIMENT is a TOML file, or the name of a ready experiment, such as deployment.
    """
    from fedpriv.cli.deploy_init import own_data_of, write_project
    from fedpriv.deploy.project import Reach, holds_deployment

    if keep and holds_deployment(out):
        print(f"{out} holds a deployment already, which stays as it is.")
        return
    overrides = overrides_of(assignments, removals)
    own, reach = own_data_of(own_data, rows), Reach(host=host, port=port)
    write_project(experiment, overrides, out, own, reach, test=test, further=further)


@app.command("up")
def _up(
    folder: _Folder,
    local: Annotated[
        bool | None,
        typer.Option(
            "--local/--docker",
            help="Run processes, or containers. By default containers, where Docker works.",
            show_default=False,
        ),
    ] = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Return at once, and leave the services running.")
    ] = False,
) -> None:
    """Start the services, follow the run to its end, and stop them. It resumes a broken run."""
    from fedpriv.cli.deploy_control import bring_up

    bring_up(folder, local=local, detach=detach)


@app.command("status")
def _status(folder: _Folder, as_json: AsJson = False) -> None:
    """Show each service, each site's budget, and how far the run has got."""
    from fedpriv.cli.deploy_control import show_status

    show_status(folder, as_json=as_json)


@app.command("down")
def _down(folder: _Folder) -> None:
    """Stop the services. Ledgers, state and runs stay."""
    from fedpriv.cli.deploy_control import bring_down

    bring_down(folder)


@app.command("serve")
def _serve(
    folder: Annotated[Path, typer.Argument(metavar="PARTY", help="The party's folder.")],
    address: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Connect here, and not where its settings say."),
    ] = None,
) -> None:
    """Be one site, or the server, in this process. It is what each service runs."""
    from fedpriv.cli.deploy_serve import serve

    serve(folder, address)
