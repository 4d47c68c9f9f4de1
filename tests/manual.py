"""Follows a page of the manual as a reader would, in an environment of its own."""

import os
import re
import site
import subprocess
import sysconfig
import venv
from pathlib import Path

from support import ROOT


def blocks_of(page):
    """Yields each block's language and text, and the file that its first line names, if any."""
    text = (ROOT / page).read_text(encoding="utf-8")
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        named = re.match(r"# (\S+\.(?:py|toml))\n", block)
        yield language, block, named and named[1]


class FreshEnvironment:
    """A new virtual environment. It borrows the installed packages, and pip reaches no index."""

    def __init__(self, folder):
        venv.create(folder)
        own = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        borrowed = (f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages())
        (own / "borrowed.pth").write_text("".join(borrowed))
        for program in ("fedpriv", "pip", "pytest"):
            (folder / "bin" / program).write_text(f'#!/bin/sh\nexec python -m {program} "$@"\n')
            (folder / "bin" / program).chmod(0o755)
        self._variables = {
            key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")
        } | {
            "PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "PIP_NO_INDEX": "1",
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            # pip reads this one as the value of build isolation.
            "PIP_NO_BUILD_ISOLATION": "0",
        }

    def shell(self, script):
        done = subprocess.run(
            ["bash", "-ec", script], env=self._variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout
