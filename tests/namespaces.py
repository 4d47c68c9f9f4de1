"""Runs a compose file's services without Docker, each in namespaces of its own. It needs root.

A service gets its command, environment, volumes and networks, and knows its neighbours by name.
It shares the machine's programs, so this does not test the image.
"""

import os
import secrets
import shlex
import signal
import subprocess
from contextlib import ExitStack, suppress

import yaml

from deployments import wait_until
from fedpriv.deploy import services


class Namespaces(ExitStack):
    """Network namespaces that reach each other, and nothing else."""

    def __init__(self):
        super().__init__()
        self._prefix = f"fedpriv-{secrets.token_hex(3)}"

    def _namespace(self, name):
        ip("netns", "add", f"{self._prefix}-{name}")
        self.callback(ip, "netns", "delete", f"{self._prefix}-{name}")
        ip("-n", f"{self._prefix}-{name}", "link", "set", "lo", "up")
        return f"{self._prefix}-{name}"

    def _plug(self, own, switch, network, address):
        """Links a namespace to the switch's bridge `network`, by an interface of that name."""
        port = ("link", "add", f"p{address[3:]}", "up", "master", network)
        ip("-n", switch, *port, "type", "veth", "peer", "name", network, "netns", own)
        ip("-n", own, "address", "add", f"{address}/24", "dev", network)
        ip("-n", own, "link", "set", network, "up")


class Containers(Namespaces):
    def __init__(self, folder, path, user=None):
        """`path` is the services' PATH. Without a `user` they run as root."""
        super().__init__()
        self._folder, self._path, self._user = folder, path, user
        content = yaml.safe_load((folder / "compose.yaml").read_text())
        self._services, self._networks = content["services"], list(content["networks"])
        self.processes = {}

    def up(self):
        switch = self._namespace("switch")
        for network in self._networks:
            ip("-n", switch, "link", "add", network, "up", "type", "bridge")
        for name, service in self._services.items():
            own = self._namespace(name)
            for network in service["networks"]:
                self._plug(own, switch, network, self.address(name, network))
        for name, service in self._services.items():
            for needed in service.get("depends_on", ()):
                wait_until(lambda needed=needed: self.is_healthy(needed), self.logs, seconds=120)
            self.start(name)

    def start(self, name):
        with (self._folder.parent / f"{name}.log").open("ab") as log:
            command = self._within(name, self._services[name]["command"])
            process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        self.processes[name] = process
        self.callback(stop, process)

    def run(self, name, *command):
        return subprocess.run(self._within(name, command), capture_output=True, text=True)

    def is_healthy(self, name):
        _, *check = self._services[name]["healthcheck"]["test"]
        # The proxy's image has busybox's wget.
        return not self.run(name, *(["busybox"] if check[0] == "wget" else []), *check).returncode

    def address(self, name, network):
        return f"10.77.{self._networks.index(network)}.{list(self._services).index(name) + 2}"

    def logs(self):
        return "\n".join(
            f"{p}:\n{p.read_text()[-2000:]}" for p in self._folder.parent.glob("*.log")
        )

    def _within(self, name, command):
        service, hosts = self._services[name], self._folder.parent / f"{name}.hosts"
        neighbours = (
            f"{self.address(other, network)} {other}\n"
            for network in service["networks"]
            for other in self._services
            if network in self._services[other]["networks"]
        )
        hosts.write_text("".join(["127.0.0.1 localhost\n", *neighbours]))
        steps = [["mount", "--bind", hosts, "/etc/hosts"], ["mount", "-t", "tmpfs", "none", "/mnt"]]
        for volume in service["volumes"]:
            source, target, *mode = volume.replace(services.ROOT, "/mnt").split(":")
            options = ",".join(["bind", *mode])
            steps += [
                ["mkdir", "-p", target],
                ["mount", "-o", options, self._folder / source, target],
            ]
        variables = {
            "PATH": self._path,
            "HOME": "/mnt",
            "USER": "fedpriv",
            "PYTHONUNBUFFERED": 1,
        }
        variables |= service.get("environment", {})
        user = ["setpriv", f"--reuid={self._user}", f"--regid={self._user}", "--clear-groups"]
        steps += [
            ["cd", service["working_dir"].replace(services.ROOT, "/mnt")],
            [
                *("exec", *(user if self._user else ()), "env", "-i"),
                *(f"{key}={value}" for key, value in variables.items()),
                *command,
            ],
        ]
        script = " && ".join(shlex.join(map(str, step)) for step in steps)
        return ["ip", "netns", "exec", f"{self._prefix}-{name}", "sh", "-c", script]


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


def stop(process):
    """Ends a service with all its processes, as a container's end does."""
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
