"""`fedpriv forget`. It imports its work late."""

from pathlib import Path
from typing import Annotated

import typer

from fedpriv.cli.options import Assignments, SigningKey, overrides_of
from fedpriv.errors import RunError


def forget(
    run_dir: Annotated[Path, typer.Argument()],
    client: Annotated[str, typer.Option(metavar="ID", help="The client's id, or its name.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The new folder. By default one beside RUN_DIR."),
    ] = None,
    mode: Annotated[
        str | None,
        typer.Option(
            help="covered, estimate, verified or retrain. By default the cheapest with a guarantee."
        ),
    ] = None,
    epsilon: Annotated[
        float | None,
        typer.Option(help="The most that the guarantee may have. A certificate's default is 1."),
    ] = None,
    delta: Annotated[
        float | None, typer.Option(help="Likewise. A certificate's default is 1e-5.")
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(help="The distance from the optimum to verify. By default 0.001."),
    ] = None,
    max_rounds: Annotated[
        int | None, typer.Option(help="When verifying gives up. By default after 100.")
    ] = None,
    client_gone: Annotated[
        bool, typer.Option("--client-gone", help="Verify without the leaving client's gradient.")
    ] = False,
    assignments: Assignments = None,
    key: SigningKey = None,
) -> None:
    """Take a client out of a finished run, into a new folder. The run's own stays as it is."""
    from fedpriv.cli.output import print_results
    from fedpriv.cli.progress import watching
    from fedpriv.forgetting.forget import fulfil, request_for
    from fedpriv.report.guarding import fault_sentence
    from fedpriv.runs import folder as files

    overrides = overrides_of(assignments)
    request = request_for(
        run_dir,
        client,
        overrides,
        mode=mode,
        epsilon=epsilon,
        delta=delta,
        tolerance=tolerance,
        max_rounds=max_rounds,
        client_gone=client_gone,
    )
    beside = request.origin.path.resolve()
    usual = files.unused_path(beside.parent, f"{beside.name}-without-{request.client}")
    folder = files.RunFolder(out or usual, key=key)
    with watching(simulated=request.origin.claims[0].simulated) as watcher:
        summary = fulfil(request, folder, watcher).summary
    print_results(summary, folder.path, summary["forgetting"]["statements"])
    if fault := fault_sentence(summary):
        raise RunError(fault)
