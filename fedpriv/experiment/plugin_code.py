"""Which code from outside fedpriv an experiment runs: to record it, and to take it elsewhere."""

import hashlib
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedpriv.errors import InputError
from fedpriv.experiment.sections import slots
from fedpriv.privacy.plan import PrivacyPlan
from fedpriv.settings import plugin_code as files
from fedpriv.settings import plugins
from fedpriv.settings.plugin_code import fingerprint, package_of

if TYPE_CHECKING:
    from fedpriv.experiment.schema import Experiment


@dataclass(frozen=True)
class Code:
    """The source of one class or function. One from a notebook has no `path`."""

    qualname: str
    path: Path | None
    # "sha256:" and its file's digest, or "bytecode:" and one of its compiled code.
    digest: str
    # No package provides it, so its file must go wherever the experiment does.
    stands_alone: bool = False
    # The name by which its file is imported, unless the experiment names the file itself.
    module: str | None = None


def code_in(named: Mapping[str, tuple[Any, Any]], folder: Path) -> dict[str, Code]:
    """Takes each setting's name and what it stands for, and leaves out what is fedpriv's own."""
    found = {key: _code_of(name, part, folder) for key, (name, part) in named.items()}
    return {key: code for key, code in found.items() if code}


def taken_on_trust(code: Mapping[str, Code], plan: PrivacyPlan) -> list[str]:
    """Returns a warning for each plugin on whose own word a privacy claim rests."""
    if not plan.noise_multiplier:
        return []
    words = {"privacy.randomizer": f"that its bound and noise are {plan.facts.law}"}
    if any(event.sampling != "all" for event in plan.events) and not plan.facts.records:
        words["sampling.name"] = f"that it draws by the {plan.facts.sampling} scheme"
    return [
        f"The epsilon rests on the word of the plugin {code[key].qualname} ({key}) {promise}. "
        "`fedpriv check` tests that."
        for key, promise in words.items()
        if key in code
    ]


def code_digests(experiment: "Experiment") -> dict[str, str]:
    """Returns a digest for each setting whose plugin can change the model. It may be empty."""
    return {k: code.digest for k, code in experiment.code.items() if not k.startswith("attacks.")}


def plugin_files(experiment: "Experiment") -> list[Path]:
    """Returns the files that no package provides. Raises InputError for a notebook's class."""
    for key, code in experiment.code.items():
        if code.path is None:
            raise InputError(
                f"{key} is {code.qualname}, which exists only in this notebook or script, so no "
                "other program can load it. Put it at the top level of a file, and name it as "
                f'"file.py:{code.qualname.rpartition(".")[2]}".'
            )
    return sorted({c.path for c in experiment.code.values() if c.path and c.stands_alone})


def travelling_files(code: Iterable[Code]) -> list[files.SourceFile]:
    """Returns the files that no package provides, with modules before what may import them."""
    alone = {(part.path, part.digest): part.module for part in code if part.stands_alone}
    imported = {path: name for (path, _), name in alone.items() if path and name}
    return [
        *(files.SourceFile(path, path.read_bytes(), name) for path, name in imported.items()),
        *(source for source in files.loaded() if (source.path, _digest(source.content)) in alone),
    ]


def installed_modules(code: Iterable[Code]) -> list[str]:
    return sorted({part.module for part in code if part.module and not part.stands_alone})


def content_with_files(experiment: "Experiment", moved: Mapping[Path, str]) -> dict[str, Any]:
    """Returns the experiment's tables, with each of `plugin_files` named by its path in `moved`."""
    content = experiment.content()
    for slot in slots(content):
        code = experiment.code.get(slot.key)
        if code and code.path and code.stands_alone:
            slot.table[slot.field] = f"{moved[code.path]}:{code.qualname}"
    return content


def _code_of(name: Any, part: Any, folder: Path) -> Code | None:
    if file := files.split(name):
        source = files.source_of(part.__module__)
        # The file may only import what it names.
        is_own = source and source.path == Path(file[0])
        content = source.content if source and is_own else files.read(Path(file[0]))
        return Code(file[1], Path(file[0]), _digest(content), stands_alone=True)
    module = part.__module__ or "__main__"
    qualname = getattr(part, "__qualname__", type(part).__qualname__)
    if package_of(module) == "fedpriv":
        return None
    if isinstance(name, str) and ":" in name and not name.startswith(plugins.NOTEBOOK):
        module, _, qualname = name.partition(":")
    elif not plugins.is_importable(part):
        return Code(qualname, None, f"bytecode:{fingerprint(part)}")
    if source := files.source_of(module):
        return Code(qualname, source.path, _digest(source.content), stands_alone=True)
    if module == "__main__" or not (given := getattr(sys.modules.get(module), "__file__", None)):
        return Code(qualname, None, f"bytecode:{fingerprint(part)}")
    path = Path(given).absolute()
    is_beside = path.parent in (folder, Path.cwd()) and path.stem == module
    return Code(qualname, path, _digest(path.read_bytes()), is_beside, module)


def _digest(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"
