"""Runs ruff, mypy and pytest. `--quick` leaves out the slow tests."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

# Many tests wait for a process or the disk, so one worker more than cores is faster. Some start Ray
# or a whole deployment, which is why there are never many.
_PARALLEL = (f"--numprocesses={min((os.cpu_count() or 1) + 1, 4)}", "--dist=worksteal")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    selection = ["-m", "not slow and not long"] if parser.parse_args().quick else []
    for lint in (["check"], ["format", "--check"]):
        if status := _start("ruff", *lint).wait():
            sys.exit(status)
    # mypy uses one core, so it runs beside the tests. Its findings come last.
    types = _start("mypy", stdout=subprocess.PIPE)
    status = _start("pytest", *_PARALLEL, *selection).wait()
    sys.stdout.buffer.write(types.communicate()[0])
    sys.exit(status or types.returncode)


def _start(*command: str, stdout: int | None = None) -> subprocess.Popen[bytes]:
    root = Path(__file__).parents[1]
    return subprocess.Popen([sys.executable, "-m", *command], cwd=root, stdout=stdout)


if __name__ == "__main__":
    main()
