"""Fetches published files into a cache, and keeps only those whose checksum is right."""

import hashlib
import logging
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import platformdirs
import requests

from fedpriv.data.limits import LARGEST_FILE, read_content
from fedpriv.errors import InputError

_log = logging.getLogger("fedpriv")
_TIMEOUT_SECONDS = 30


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("FEDPRIV_CACHE") or platformdirs.user_cache_dir("fedpriv"), name)


def cached_archive(name: str, url: str, checksum: str) -> Path:
    target = cache_folder(name) / url.rpartition("/")[2]
    if not target.is_file():
        _log.warning("Downloading %s from %s into %s.", name, url, target.parent)
        try:
            _fetch(url, target, checksum, Path.read_bytes)
        except (OSError, InputError) as error:
            raise InputError(
                f'data.name = "{name}" could not be downloaded from {url} ({error}). '
                "Set data.path to a copy of that file, or to the folder that it unpacks to."
            ) from error
    return target


def cached_folder(name: str, url: str, checksums: Mapping[str, str]) -> Path:
    """Returns a folder with `<file>.gz` for each checksum, first downloading any that it lacks."""
    folder = cache_folder(name)
    missing = [file for file in checksums if not (folder / f"{file}.gz").is_file()]
    if missing:
        _log.warning("Downloading %s from %s into %s.", name, url, folder)
    for file in missing:
        try:
            # Mirrors compress differently, so the checksum is that of the content.
            _fetch(f"{url}{file}.gz", folder / f"{file}.gz", checksums[file], read_content)
        except (OSError, InputError) as error:
            raise InputError(
                f'data.name = "{name}" could not be downloaded from {url}{file}.gz ({error}). '
                "Set data.path to a folder that holds its four idx files, or set data.name to "
                '"fashion-mnist-12k", which needs no download.'
            ) from error
    return folder


def _fetch(url: str, target: Path, checksum: str, checked: Callable[[Path], bytes]) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        partial = Path(scratch, target.name)
        with (
            requests.get(url, stream=True, timeout=_TIMEOUT_SECONDS) as response,
            partial.open("wb") as file,
        ):
            response.raise_for_status()
            for block in response.iter_content(2**20):
                file.write(block)
                if file.tell() > LARGEST_FILE:
                    raise InputError("it is larger than 1 GiB")
        found = hashlib.sha256(checked(partial)).hexdigest()
        if found != checksum:
            raise InputError(f"its SHA-256 checksum is {found}, not {checksum}")
        partial.replace(target)
