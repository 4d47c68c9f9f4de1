"""Starts, stops and follows a deployment's services as containers, with `docker compose`."""

import os
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from fedpriv.deploy import image, layout, services
from fedpriv.errors import RunError

_SECONDS_TO_ANSWER = 20
_SECONDS_BETWEEN_LOOKS = 2
# What a party exits with when it has said what is wrong. A signal gives another number.
_FAILED = (1, 2)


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

    def __init__(self, folder: Path, parties: dict[str, Path]) -> None:
        self._folder, self._parties = folder, parties
        # Containers run as whoever owns the keys, since nobody else can read them.
        owner = (next(iter(parties.values())) / layout.STATE).stat()
        self._environment = dict(os.environ)
        if owner.st_uid:
            user = services.container_user(owner.st_uid, owner.st_gid)
            self._environment[services.USER_VARIABLE] = user

    def running(self) -> set[str]:
        return {name for name, status in self._containers().items() if status is None}

    def start(self) -> None:
        """Starts each service that is not running. A first start that fails leaves nothing."""
        if is_first := not self.running():
            image.renew(self._folder / layout.IMAGE)
        if layout.SERVER in self._parties:
            (self._parties[layout.SERVER] / services.ENDING).mkdir(exist_ok=True)
        services.hand_over(self._folder)
        try:
            self._compose("up", "--detach", "--build")
        except (RunError, KeyboardInterrupt):
            if is_first:
                with suppress(RunError):
                    self.stop()
            raise

    def follow(self, name: str) -> int:
        """Prints a service's log until it has ended for good, and returns its exit status."""
        logs = subprocess.Popen(
            self._command("logs", "--follow", "--no-log-prefix", name),
            cwd=self._folder,
            env=self._environment,
        )
        try:
            # Without a container, another command has stopped the deployment.
            while (status := (containers := self._containers()).get(name, 1)) is None:
                if not (self._parties[name] / layout.ONLINE).exists():
                    self._require_the_rest(containers)
                time.sleep(_SECONDS_BETWEEN_LOOKS)
            with suppress(subprocess.TimeoutExpired):
                logs.wait(_SECONDS_TO_ANSWER)
            return status
        finally:
            logs.terminate()
            logs.wait()

    def stop(self) -> None:
        """A container's log goes with it, so each is first added to the party's own."""
        self._compose("stop")
        for name in self._containers().keys() & self._parties.keys():
            with suppress(OSError), (self._parties[name] / layout.LOG).open("ab") as log:
                log.write(self._log_of(name).encode())
        self._compose("down")

    def _containers(self) -> dict[str, int | None]:
        """Returns each service's exit status, or None while it runs or is about to restart."""
        shape = "{{.Service}} {{.State}} {{.ExitCode}}"
        lines = self._compose("ps", "--all", "--format", shape, quietly=True).splitlines()
        return {
            name: None if state in ("running", "restarting", "paused") else int(status)
            for name, state, status in map(str.split, filter(None, lines))
        }

    def _require_the_rest(self, containers: dict[str, int | None]) -> None:
        """A site that fails before the run starts, or pauses it, would be waited for in vain."""
        for name, party in self._parties.items():
            if containers.get(name) in _FAILED:
                raise has_stopped(name, self._log_of(name), party / layout.LOG)

    def _log_of(self, name: str) -> str:
        return self._compose("logs", "--no-color", "--no-log-prefix", name, quietly=True)

    def _command(self, *arguments: str) -> list[str]:
        """It names the files that compose itself would take, so that COMPOSE_FILE cannot."""
        files = [layout.COMPOSE, *[layout.OVERRIDE] * (self._folder / layout.OVERRIDE).exists()]
        return ["docker", "compose", *(f"--file={name}" for name in files), *arguments]

    def _compose(self, *arguments: str, quietly: bool = False) -> str:
        done = subprocess.run(
            self._command(*arguments),
            cwd=self._folder,
            env=self._environment,
            stdout=subprocess.PIPE if quietly else None,
            encoding="utf-8",
            errors="replace",
        )
        if done.returncode:
            raise RunError(
                f"docker compose {arguments[0]} failed in {self._folder}; its message is above. "
                "Add --local to run the services as processes of this machine."
            )
        return done.stdout


def has_stopped(name: str, log: str, path: Path) -> RunError:
    *_, last = ["", *log.strip().splitlines()]
    return RunError(f"{name} has stopped. {last.removeprefix('Error: ')} See {path}.")
