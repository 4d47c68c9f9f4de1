"""Runs ruff, mypy and pytest. `--quick` leaves out the slow tests."""

import argparse
import subprocess
import sys
from pathlib import Path

# A file's tests share fixtures and caches, so each file stays on one worker. Some start Ray or a
# whole deployment, which is why there are few workers.
_PARALLEL = ("--numprocesses=auto", "--maxprocesses=4", "--dist=loadfile")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    selection = ["-m", "not slow and not long"] if parser.parse_args().quick else []
    tools = (
        ["ruff", "check"],
        ["ruff", "format", "--check"],
        ["mypy"],
        ["pytest", *_PARALLEL, *selection],
    )
    for tool in tools:
        done = subprocess.run([sys.executable, "-m", *tool], cwd=Path(__file__).parents[1])
        if done.returncode:
            sys.exit(done.returncode)


if __name__ == "__main__":
    main()
