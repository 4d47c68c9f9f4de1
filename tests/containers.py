"""Compose projects under a real Docker engine. A test removes what it made, and nothing else.

The tests pull no image. They take the bases that the environment names, or the usual ones if the
engine has them, or else stand-ins from scripts/make_stand_in_images.sh.
"""

import json
import os
import secrets
import shutil
import subprocess
import time
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import pytest

from deployments import wait_until
from fedpriv.deploy.docker_driver import has_docker
from fedpriv.deploy.drivers import Deployment, status_of
from support import ROOT

PROXY_IMAGE = "FEDPRIV_PROXY_IMAGE"
BASES = {"FEDPRIV_PYTHON_IMAGE": "python:3.11-slim", PROXY_IMAGE: "nginx:1.28-alpine"}


def docker(*arguments, check=True, **options):
    command = ["docker", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1800, **options)
    assert not (check and done.returncode), f"{command}\n{done.stdout[-4000:]}{done.stderr[-4000:]}"
    return done


@cache
def bases():
    """Returns the variables with which this engine can build, or skips the test."""
    if not has_docker():
        pytest.skip("needs a Docker engine, and its compose plugin")
    named = [os.environ.get(variable, usual) for variable, usual in BASES.items()]
    if not docker("image", "inspect", *named, check=False).returncode:
        return {}
    if not shutil.which("debootstrap") or os.geteuid():
        pytest.skip(f"needs the images {' and '.join(named)}, or root and debootstrap")
    script = ROOT / "scripts/make_stand_in_images.sh"
    printed = subprocess.run([script], check=True, stdout=subprocess.PIPE, text=True).stdout
    return dict(line.removeprefix("export ").split("=") for line in printed.splitlines())


class Project:
    """The compose project in a folder. Without a `name`, the one in its file must be unique."""

    def __init__(self, folder, name=None):
        self.folder = folder
        self._named = ["--project-name", name] if name else []

    def compose(self, *arguments, **options):
        return docker("compose", *self._named, *arguments, cwd=self.folder, **options)

    def container(self, service):
        return self.compose("ps", "--all", "--quiet", service).stdout.strip()

    def inspect(self, service):
        return json.loads(docker("inspect", self.container(service)).stdout)[0]

    def python(self, service, program, *arguments):
        """Runs a program inside a service's container, as its user."""
        command = ("python", "-c", program, *arguments)
        return docker("exec", self.container(service), *command, check=False)

    def logs(self, *services):
        return self.compose("logs", "--no-color", *services).stdout

    def wait_until(self, condition, seconds=300):
        return wait_until(lambda: condition() or time.sleep(0.4), self._last_words, seconds)

    def _last_words(self):
        return self.compose("logs", "--no-color", "--tail", "20").stdout

    def status(self):
        return status_of(Deployment.at(self.folder))

    def wait_for_all_to_end(self):
        """Returns each service's exit status."""
        self.wait_until(lambda: not self.compose("ps", "--quiet").stdout)
        lines = self.compose("ps", "--all", "--format", "{{.Service}} {{.ExitCode}}").stdout
        return {name: int(status) for name, status in map(str.split, lines.splitlines())}

    def override(self, **content):
        (self.folder / "compose.override.yaml").write_text(json.dumps(content))

    def network(self, service):
        (name,) = self.inspect(service)["NetworkSettings"]["Networks"]
        return name

    def address(self, service):
        (found,) = self.inspect(service)["NetworkSettings"]["Networks"].values()
        return found["IPAddress"]

    @contextmanager
    def cut_off(self, *services):
        network = self.network(services[0])
        for service in services:
            docker("network", "disconnect", network, self.container(service))
        yield
        for service in services:
            docker("network", "connect", network, self.container(service))

    @contextmanager
    def throttled(self, service, rate):
        """Slows what a service sends. It takes root on the engine's own machine."""
        inside = ["nsenter", "--net", "--target", str(self.inspect(service)["State"]["Pid"])]
        links = subprocess.check_output([*inside, "ip", "-json", "link", "show", "type", "veth"])
        queue = ["dev", json.loads(links)[0]["ifname"], "root"]
        limit = ["tbf", "rate", rate, "burst", "2k", "limit", "64k"]
        subprocess.run([*inside, "tc", "qdisc", "add", *queue, *limit], check=True)
        yield
        subprocess.run([*inside, "tc", "qdisc", "delete", *queue], check=True)

    def remove(self):
        """The image loses its name. Its layers stay in the build cache for the next test."""
        images = set(self.compose("config", "--images").stdout.split())
        self.compose("down", "--volumes", "--timeout", "1")
        for image in images - {os.environ.get(name, usual) for name, usual in BASES.items()}:
            docker("image", "rm", "--no-prune", image, check=False)


class Engine(ExitStack):
    def project(self, folder, name=None):
        project = Project(folder, name)
        self.callback(project.remove)
        return project

    def network(self):
        """Returns the name of one that leads nowhere else. Make it before those that use it."""
        docker("network", "create", "--internal", name := unique("network"))
        self.callback(docker, "network", "rm", name)
        return name

    def idler(self, network):
        """Starts a container that does nothing but hold an address."""
        image = os.environ.get(PROXY_IMAGE, BASES[PROXY_IMAGE])
        name = docker("run", "--detach", "--network", network, image, "sleep", "900").stdout.strip()
        self.callback(docker, "rm", "--force", name)

    def demo(self, clone):
        """The demo of a copy of this checkout, so that its run does not land in the checkout."""

        def outputs(folder):
            return {"runs", "studies"} if Path(folder) in (ROOT, ROOT / "docker") else set()

        ignored = shutil.ignore_patterns(".git", ".venv*", "*_cache", "__pycache__", "tests")
        shutil.copytree(ROOT, clone, ignore=lambda at, names: ignored(at, names) | outputs(at))
        return self.project(clone / "docker", unique("demo"))


def unique(word):
    return f"fedpriv-test-{word}-{secrets.token_hex(4)}"
