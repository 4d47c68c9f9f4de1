"""Compose projects under a real Docker engine. A test removes what it made, and nothing else.

The tests pull no image. They take the bases that the environment names, or the usual ones if the
engine has them, or else stand-ins from scripts/make_stand_in_images.sh.
"""

import json
import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack
from functools import cache

import pytest

from deployments import wait_until
from fedpriv.deploy.drivers import has_docker
from support import ROOT

BASES = {"FEDPRIV_PYTHON_IMAGE": "python:3.11-slim", "FEDPRIV_PROXY_IMAGE": "nginx:1.28-alpine"}


def docker(*arguments, check=True, **options):
    command = ["docker", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1800, **options)
    assert not (check and done.returncode), (command, done.stdout[-4000:], done.stderr[-4000:])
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
        return wait_until(condition, lambda: self.logs()[-8000:], seconds)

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

    def demo(self, clone):
        """The demo of a copy of this checkout, so that its run does not land in the checkout."""
        ignored = shutil.ignore_patterns(".git", ".venv", "*cache*", "runs", "tests")
        shutil.copytree(ROOT, clone, ignore=ignored)
        return self.project(clone / "docker", unique("demo"))


def unique(word):
    return f"fedpriv-test-{word}-{secrets.token_hex(4)}"
