"""Finds and reads an experiment: a ready one, a TOML file or a dict."""

import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from fedpriv.data.files import anchor_paths
from fedpriv.errors import InputError
from fedpriv.experiment.sections import anchor_files
from fedpriv.paths import user_path
from fedpriv.settings.base import did_you_mean, one_of, plain, show

Source = str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Document:
    """An experiment as it was written, not yet checked."""

    title: str
    content: dict[str, Any]
    # Where the user's own modules are looked for.
    folder: Path


def ready_experiments(folder: str = ".") -> dict[str, str]:
    """Returns the text of each TOML file that comes with fedpriv, in `experiments` or below."""
    files = (resources.files("fedpriv.experiments") / folder).iterdir()
    return {
        file.name.removesuffix(".toml"): file.read_text(encoding="utf-8")
        for file in sorted(files, key=lambda file: file.name)
        if file.name.endswith(".toml")
    }


def read_document(source: Source) -> Document:
    if isinstance(source, Mapping):
        return Document(title="experiment", content=plain(source), folder=Path.cwd())
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"The experiment {show(source)} is not a name, a path or a dict. Pass one of those."
        )
    ready = ready_experiments()
    if isinstance(source, str) and source in ready:
        return Document(title=source, content=tomllib.loads(ready[source]), folder=Path.cwd())
    path = user_path(source)
    if not os.path.exists(path):  # noqa: PTH110 - Path's own raises on a name that is too long
        neighbours = [str(found) for found in path.parent.glob("*.toml")]
        raise InputError(
            f"{show(str(source))} is neither a file nor a ready experiment. "
            f"{did_you_mean(str(source), [*ready, *neighbours])}"
            f"Give the path of a TOML file, or {one_of(ready)}."
        )
    content, folder = read_toml(path), path.absolute().parent
    data = content.get("data")
    if isinstance(data, dict):
        anchor_paths(data, folder)
    anchor_files(content, folder)
    return Document(title=path.stem, content=content, folder=folder)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(
            f"{path} cannot be read: {error.strerror}. Give the path of a TOML file."
        ) from None
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        place = re.search(r"line (\d+)", str(error))
        # Escapes show up the characters that look right and are not, such as a no-break space.
        line = f" in {text.split(chr(10))[int(place[1]) - 1][:120]!a}" if place else ""
        raise InputError(
            f"{path} is not valid TOML: {error}{line}. Use plain spaces and straight quotes, "
            "write numbers like 0.5, and put a Windows path in single quotes."
        ) from None
