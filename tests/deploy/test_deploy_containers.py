"""The compose project's exact commands, on its networks and under its service names."""

import os
import shutil
import sysconfig

import pytest

import fedpriv
from deployments import ledger_of, wait_until, write
from fedpriv.deploy import services
from namespaces import Containers, stop

# The programs of an environment made by the Dockerfile's steps, which the image's user can run
IMAGE_PROGRAMS = os.environ.get("FEDPRIV_IMAGE_PROGRAMS")
CONNECT = "import socket, sys; socket.create_connection((sys.argv[1], int(sys.argv[2])), 5)"

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(
        not (shutil.which("ip") and shutil.which("busybox") and services.find_program("nginx"))
        or os.geteuid() != 0,
        reason="needs root, iproute2, busybox and nginx",
    ),
]


def test_the_demo_runs_to_its_end_and_no_site_reaches_the_superlink(tmp_path):
    folder = write(tmp_path / "d", "deployment")
    path = f"{IMAGE_PROGRAMS or sysconfig.get_path('scripts')}:/usr/sbin:/usr/bin:/bin"
    with Containers(folder, path, user=IMAGE_PROGRAMS and services.USER) as containers:
        containers.up()
        wait_until(lambda: containers.is_healthy("server"), containers.logs)
        assert containers.is_healthy("site-0")
        superlink = containers.address("superlink", "control")
        for party, host, port, connects in (
            ("server", superlink, "8000", True),
            ("site-0", "proxy", "8443", True),
            ("site-0", superlink, "8000", False),
            ("site-0", "proxy", "8000", False),
        ):
            done = containers.run(party, "python", "-c", CONNECT, host, port)
            assert (done.returncode == 0) == connects, (party, host, port, done.stderr)
        assert containers.run("site-0", "ls", "..").stdout.split() == ["site-0"]
        assert containers.run("site-0", "touch", "site.toml").returncode

        assert containers.processes["server"].wait(900) == 0, containers.logs()
        node = (folder / "site-2/state/online").read_text()
        stop(containers.processes["site-2"])
        (folder / "site-2/state/online").unlink()
        containers.start("site-2")
        wait_until(lambda: containers.is_healthy("site-2"), containers.logs)
        assert (folder / "site-2/state/online").read_text() == node
    summary = fedpriv.load(folder / "runs/deployment").summary
    assert (summary["status"], summary["cost"]["client_updates"]) == ("completed", 15)
    assert summary["utility"]["accuracy"] > 0.65
    assert next(iter(ledger_of(folder / "site-2").values()))["rounds"] == [1, 2, 3, 4, 5]
