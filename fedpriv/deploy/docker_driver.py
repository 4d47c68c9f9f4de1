"""Runs a deployment's services with docker compose."""

import os
import shutil
import subprocess
from pathlib import Path

from fedpriv.deploy import compose, layout
from fedpriv.errors import RunError

_SECONDS_TO_ANSWER = 20


def has_docker() -> bool:
    """Tells whether there is a compose plugin, and an engine that answers."""
    if not shutil.which("docker"):
        return False
    questions = (["docker", "compose", "version"], ["docker", "info"])
    try:
        return not any(
            subprocess.run(asked, capture_output=True, timeout=_SECONDS_TO_ANSWER).returncode
            for asked in questions
        )
    except subprocess.TimeoutExpired:
        return False


class DockerDriver:
    name = "docker compose"

    def __init__(self, folder: Path, party: Path) -> None:
        self._folder = folder
        # Containers run as whoever owns the keys, since nobody else can read them.
        owner = (party / layout.STATE).stat()
        user = {compose.USER_VARIABLE: f"{owner.st_uid}:{owner.st_gid}"} if owner.st_uid else {}
        self._environment = {**os.environ, **user}

    def running(self) -> set[str]:
        return set(self._compose("ps", "--services", "--status", "running", quietly=True).split())

    def start(self) -> None:
        compose.hand_over(self._folder)
        self._compose("up", "--detach", "--build")

    def follow(self, name: str) -> int:
        self._compose("logs", "--follow", "--no-log-prefix", name)
        return int(self._compose("ps", "--all", "--format", "{{.ExitCode}}", name, quietly=True))

    def stop(self) -> None:
        self._compose("down")

    def _compose(self, *arguments: str, quietly: bool = False) -> str:
        done = subprocess.run(
            ["docker", "compose", "--file", layout.COMPOSE, *arguments],
            cwd=self._folder,
            env=self._environment,
            stdout=subprocess.PIPE if quietly else None,
            text=True,
        )
        if done.returncode:
            raise RunError(
                f"docker compose {arguments[0]} failed in {self._folder}; its message is above. "
                "Add --local to run the services as processes of this machine."
            )
        return done.stdout
