"""Several hosts on one machine, as network namespaces. It needs root."""

import os
import secrets
import signal
import subprocess
from contextlib import ExitStack, suppress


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


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


def stop(process):
    """Ends a service with all its processes, as a container's end does."""
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
