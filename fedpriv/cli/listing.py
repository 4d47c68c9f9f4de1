"""`fedpriv list`."""

from collections.abc import Iterator

from fedpriv.cli.terminal import print_groups
from fedpriv.errors import InputError
from fedpriv.experiment.reading import ready_experiments
from fedpriv.settings import plugins
from fedpriv.studies.study import ready_studies


def show_parts() -> None:
    print_groups(_rows())


def _rows() -> Iterator[tuple[str, str, str]]:
    for name, text in ready_experiments().items():
        yield "experiment", name, text.splitlines()[0].removeprefix("# ")
    for name, text in ready_studies().items():
        yield "study", name, text.splitlines()[0].removeprefix("# ")
    for kind in plugins.KINDS:
        for name in plugins.installed(kind):
            yield kind, name, _description(kind, name)


def _description(kind: str, name: str) -> str:
    try:
        return (plugins.find(kind, name, key=kind).__doc__ or "").strip().partition("\n")[0]
    except InputError as error:
        return str(error)
