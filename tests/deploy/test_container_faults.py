"""What goes wrong around containers, under a real Docker engine."""

import os
import shutil

import pytest
from containers import docker
from visits import COLUMNS, visits

import fedpriv
from deployments import edit, images, ledger_of, logs_of

pytestmark = pytest.mark.long
can_throttle = pytest.mark.skipif(
    os.name != "posix" or os.geteuid() != 0 or not shutil.which("tc"),
    reason="needs root and iproute2",
)
# Kills what the container's first process has started, as the kernel does when memory runs out.
CRASH = "import os; os.kill(int(open('/proc/1/task/1/children').read().split()[0]), 9)"
POST = """
import http.client, ssl, sys
host, port, *paths = sys.argv[1:]
trust = ssl.create_default_context(cafile="ca.crt")
trust.check_hostname = False
for path in paths:
    link = http.client.HTTPSConnection(host, int(port), context=trust, timeout=4)
    try:
        link.request("POST", path, b"", {"Content-Type": "application/protobuf"})
        print(link.getresponse().status)
    except OSError:
        print("unreachable")
"""
CONTROL = "/v1/control/list-nodes"
DETOURS = (
    "/v1/control/register-node",
    "/v1/runtime/acquire-task",
    "/v1/fleet/../control/list-nodes",
    "/v1/fleet/%2e%2e/control/list-nodes",
    "/v1/fleet/..%2fcontrol/list-nodes",
)


def start(command):
    done = command("deploy", "up", "d", "--detach")
    assert done.status == 0, done.err


def played(trial):
    metrics = trial.folder / "runs/trial/metrics.jsonl"
    return metrics.read_text().count("\n") if metrics.exists() else 0


def play(trial, rounds=1):
    """Waits for that many more. It fails if the run has ended, so no fault comes too late."""
    target = played(trial) + rounds
    trial.wait_until(lambda: played(trial) >= target)


@can_throttle
def test_no_fault_costs_a_round_or_a_charge_and_all_end_by_themselves(
    engine, init, command, small_data, tmp_path
):
    rounds = 30
    init(images(small_data, 3, rounds=rounds, privacy={"mode": "distributed", "epsilon": 8.0}))
    trial = engine.project(tmp_path / "d")
    start(command)
    play(trial)

    trial.python("site-0", CRASH)
    play(trial, 2)
    assert trial.inspect("site-0")["RestartCount"] == 1

    trial.compose("kill", "site-1")
    assert trial.status()["services"]["site-1"]["state"] == "stopped"
    start(command)
    play(trial)

    with trial.cut_off("site-2"):
        trial.wait_until(lambda: trial.status()["services"]["site-2"]["state"] == "connecting")
    play(trial)

    with trial.throttled("site-0", "100kbit"):
        play(trial, 2)

    # The SuperLink comes back under another address.
    network, address = trial.network("superlink"), trial.address("superlink")
    trial.compose("kill", "superlink")
    engine.idler(network)
    docker("start", trial.container("superlink"))
    assert trial.address("superlink") != address
    play(trial)

    for service in ("proxy", "server"):
        docker("restart", trial.container(service))
        play(trial)

    assert set(trial.wait_for_all_to_end().values()) == {0}
    run, now = fedpriv.load("d/runs/trial"), trial.status()
    assert [line for line in run.metrics if "lost" in line or "withheld" in line] == []
    assert [warning for warning in run.summary["warnings"] if "left out" in warning] == []
    assert run.summary["cost"]["client_updates"] == 3 * rounds
    for name in ("site-0", "site-1", "site-2"):
        (charged,) = ledger_of(trial.folder / name).values()
        assert charged["rounds"] == list(range(1, rounds + 1))
        site = now["services"][name]
        assert site["budget"]["epsilon"] == pytest.approx(run.summary["privacy"][1]["epsilon"])
        assert fedpriv.verify(site["release"])


@can_throttle
def test_a_slow_site_is_left_out_alone_and_an_outage_pauses_the_run(
    engine, init, command, small_data, tmp_path
):
    rounds = 60
    init(images(small_data, 3, rounds=rounds, privacy={"mode": "local", "epsilon": 8.0}))
    edit(tmp_path / "d/server/server.toml", reply_seconds=10)
    trial = engine.project(tmp_path / "d")
    start(command)
    play(trial)

    # Its reply takes half a minute.
    with trial.throttled("site-0", "8kbit"):
        play(trial, 3)
    unbroken = list(range(1, played(trial) + 1))

    with trial.cut_off("site-1", "site-2"):
        trial.wait_until(lambda: trial.status()["run"]["status"] == "paused")
        trial.compose("kill", "server")
        assert trial.status()["run"]["status"] == "paused"
    start(command)

    assert set(trial.wait_for_all_to_end().values()) == {0}
    run = fedpriv.load("d/runs/trial")
    assert (run.summary["status"], len(run.metrics)) == ("completed", rounds)
    assert [line for line in run.metrics if "lost" in line or "withheld" in line] == []
    assert any(warning.startswith("site-0 was left out") for warning in run.summary["warnings"])
    for name in ("site-1", "site-2"):
        # One of the two is cut off first, and the run may go on without it for a moment.
        (charged,) = ledger_of(trial.folder / name).values()
        assert (charged["rounds"][: len(unbroken)], charged["rounds"][-1]) == (unbroken, rounds)
    assert trial.status()["services"]["site-0"]["budget"]["epsilon"] <= 8


def test_sites_are_shut_in_and_one_that_cannot_start_is_named(engine, init, command, tmp_path):
    """The trial is on the user's own file, so the sites share a ledger outside their folders."""
    rows = visits(200)
    rows[rows["hospital"] != "East"].to_csv("visits.csv", index=False)
    columns = {name: COLUMNS[name] for name in ("weight", "outcome")}
    table = {"path": "visits.csv", "label": "outcome", "client_column": "hospital"}
    experiment = {
        "rounds": 2,
        "data": table | {"columns": columns},
        "privacy": {"mode": "local", "unit": "record", "epsilon": 4.0},
    }
    assert init(experiment).status == 0
    trial = engine.project(tmp_path / "d")
    # Without this site the run waits, for longer than compose takes to give it up.
    edit(trial.folder / "server/server.toml", join_seconds=1800)
    held_back = (trial.folder / "site-1/node.key").rename("held back")
    start(command)
    trial.wait_until(lambda: trial.status()["services"]["site-0"]["state"] == "online")

    def answers(service, *arguments):
        return trial.python(service, POST, *arguments).stdout.split()

    superlink = trial.address("superlink")
    assert answers("server", superlink, 8000, CONTROL) == ["200"]
    assert answers("site-0", "proxy", 8443, "/v1/fleet/pull-messages") == ["401"]
    assert answers("site-0", "proxy", 8443, CONTROL, *DETOURS) == ["403"] * (1 + len(DETOURS))
    for host in (superlink, "proxy"):
        assert answers("site-0", host, 8000, CONTROL) == ["unreachable"]
    assert trial.python("site-0", "import os; print(*os.listdir('..'))").stdout == "site-0\n"
    assert "Read-only" in trial.python("site-0", "open('site.toml', 'a')").stderr

    done = command("deploy", "up", "d")
    assert done.status == 1
    assert "site-1 has stopped" in done.err
    assert "node.key cannot be read" in done.err
    assert "node.key cannot be read" in (trial.folder / "site-1/state/log.txt").read_text()
    assert not trial.compose("ps", "--all", "--quiet").stdout

    held_back.rename(trial.folder / "site-1/node.key")
    assert command("deploy", "up", "d").status == 0, logs_of(trial.folder)
    for name in ("site-0", "site-1"):
        assert [run["rounds"] for run in ledger_of(trial.folder / name).values()] == [[1, 2]]
    assert "will not finish this run" in init(experiment, out="again").err
