"""The folder from which a deployment's image is built.

fedpriv is on no registry, and a plugin need not be. So each is packed into a wheel again from the
installed copy, and the image holds the code that simulated the experiment.
"""

import base64
import hashlib
import importlib.util
import re
import zipfile
from collections.abc import Iterator
from importlib import metadata, resources
from pathlib import Path

from fedpriv.errors import InputError
from fedpriv.experiment.schema import Experiment

# An editable install keeps these outside the package's own folder. In a clone, the subfolders of
# two of them hold benchmarks and runs.
_OWN_PACKAGES = {"clients": "**/*", "strategies": "**/*", "docker": "*", "experiments": "*"}
# Their versions decide the numbers, so the image gets the same ones.
_PINNED = ("cryptography", "dp-accounting", "flwr", "numpy", "scipy", "torch")
_WHEEL = "Wheel-Version: 1.0\nGenerator: fedpriv\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def plugin_distributions(experiment: Experiment) -> dict[str, set[str]]:
    """Returns the packages of each other distribution whose parts the experiment uses."""
    unplaced = {k: c.path for k, c in experiment.code.items() if c.path and not c.stands_alone}
    offered: dict[str, set[str]] = {}
    for distribution in metadata.distributions():
        points = (p for p in distribution.entry_points if p.group.startswith("fedpriv."))
        packages = {point.module.partition(".")[0] for point in points} - {"fedpriv"}
        files = {path for package in packages for _, path in _files_of(package)}
        for key in [key for key, path in unplaced.items() if path in files]:
            offered[distribution.name] = packages
            del unplaced[key]
    for key, path in unplaced.items():
        raise InputError(
            f"{key} comes from {path}, which no plugin package provides, so it cannot go into the "
            'image. Name it as "file.py:Name", or install it with an entry point.'
        )
    return offered


def write_image(folder: Path, plugins: dict[str, set[str]]) -> None:
    wheels = folder / "wheels"
    wheels.mkdir(parents=True, exist_ok=True)
    own = dict(_files_of("fedpriv"))
    for package, pattern in _OWN_PACKAGES.items():
        own |= _files_of(f"fedpriv.{package}", pattern)
    _write_wheel(wheels, metadata.distribution("fedpriv"), own)
    for name, packages in plugins.items():
        paths = dict(file for package in packages for file in _files_of(package))
        _write_wheel(wheels, metadata.distribution(name), paths)
    dockerfile = resources.files("fedpriv.docker").joinpath("Dockerfile")
    (folder / "Dockerfile").write_bytes(dockerfile.read_bytes())
    # "+cpu" and its like name a build, which the Dockerfile chooses.
    pins = (f"{name}=={metadata.version(name).partition('+')[0]}\n" for name in _PINNED)
    (folder / "constraints.txt").write_text("".join(pins), encoding="utf-8")


def renew(folder: Path) -> None:
    """Puts this version of fedpriv in place of another, whose code may misread the newer files."""
    own = f"fedpriv-{metadata.version('fedpriv')}-"
    others = [path for path in folder.glob("wheels/fedpriv-*") if not path.name.startswith(own)]
    if others:
        write_image(folder, {})
    for path in others:
        path.unlink()


def _files_of(package: str, pattern: str = "**/*") -> Iterator[tuple[str, Path]]:
    """Yields each file's name in a wheel, and its path."""
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        return
    if spec.submodule_search_locations is None:
        yield Path(spec.origin).name, Path(spec.origin)
        return
    folder = Path(spec.origin).parent
    for path in folder.glob(pattern):
        if path.is_file() and "__pycache__" not in path.parts:
            yield f"{package.replace('.', '/')}/{path.relative_to(folder).as_posix()}", path


def _write_wheel(folder: Path, distribution: metadata.Distribution, paths: dict[str, Path]) -> None:
    stem = f"{re.sub(r'[-_.]+', '_', distribution.name).lower()}-{distribution.version}"
    files = {name: path.read_bytes() for name, path in sorted(paths.items())}
    described = {
        "METADATA": distribution.read_text("METADATA") or distribution.read_text("PKG-INFO"),
        "entry_points.txt": distribution.read_text("entry_points.txt"),
        "WHEEL": _WHEEL,
    }
    files |= {f"{stem}.dist-info/{name}": (text or "").encode() for name, text in described.items()}
    record = f"{stem}.dist-info/RECORD"
    lines = [f'"{name}",sha256={_digest(data)},{len(data)}\n' for name, data in files.items()]
    files[record] = "".join([*lines, f"{record},,\n"]).encode()
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for name, content in files.items():
            # Without a date the same code gives the same bytes, and Docker builds nothing again.
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o644 << 16
            wheel.writestr(entry, content)


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
