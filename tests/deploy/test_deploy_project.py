"""What `fedpriv deploy init` writes, and what it and the other commands refuse."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import tomllib
import zipfile
from importlib import metadata

import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file

import fedpriv
from deployments import DirectLink, edit, five_strategies, images, manual_commands, node_app, write
from fedpriv.deploy import drivers, services
from fedpriv.deploy.agreement import Agreement
from fedpriv.experiment.schema import load_experiment
from fedpriv.settings import plugins
from support import ROOT

DEMO = ROOT / "docker/compose.yaml"
TABLE = {
    "label": "ill",
    "columns": {
        "age": {"type": "number", "bounds": [0, 100]},
        "ill": {"type": "category", "categories": ["no", "yes"]},
    },
}


@pytest.fixture
def deployed(small_data, tmp_path):
    return write(tmp_path / "d", five_strategies(small_data)["secemb"])


def files_of(folder):
    return {
        p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()
    }


def write_patients(path, count, seed):
    ages = np.random.default_rng(seed).integers(20, 90, count)
    rows = (f"{age},{'yes' if age > 55 else 'no'},p{n // 2}" for n, age in enumerate(ages))
    path.write_text("\n".join(["age,ill,patient", *rows]))


def test_no_secret_is_in_two_bundles_or_open_to_other_users(deployed):
    secrets = [p for p in deployed.rglob("*") if p.suffix in (".key", ".safetensors")]
    assert len(secrets) == 2 * 4 + 2 + 3 + 1
    assert len({path.read_bytes() for path in secrets}) == len(secrets)
    assert sorted(p.parent.name for p in deployed.rglob("*.secret")) == ["server", "superlink"]
    assert os.name != "posix" or {path.stat().st_mode & 0o777 for path in secrets} == {0o600}
    holders = {name for name, content in files_of(deployed).items() if b"PRIVATE KEY" in content}
    assert {name.partition("/")[2] for name in holders if "wheels" not in name} == {
        "node.key",
        "tls.key",
    }


def test_each_party_gets_its_own_rows_and_no_others(small_data, tmp_path):
    experiment = images(small_data, 3)
    folder, population = write(tmp_path / "d", experiment), load_experiment(experiment).population
    data = population.data
    for party, rows in (
        *((f"site-{client}", population.partition.rows_of(client)) for client in range(3)),
        ("server", data.test_rows),
    ):
        assert np.array_equal(
            load_file(folder / party / "data.safetensors")["inputs"], data.inputs[rows]
        )
    assert Agreement.read(folder / "server").federation_file.data.sizes is None


def test_the_pin_is_what_sha256sum_gives(deployed):
    files = files_of(deployed / "site-0/app")
    listing = "".join(
        f"{hashlib.sha256(files[name]).hexdigest()}  {name}\n" for name in sorted(files)
    )
    pinned = tomllib.loads((deployed / "site-0/site.toml").read_text())["pinned"]
    assert pinned == hashlib.sha256(listing.encode()).hexdigest()


def test_sites_share_a_network_with_the_proxy_alone_and_mount_only_their_own(deployed):
    content = yaml.safe_load((deployed / "compose.yaml").read_text())
    services = content["services"]
    on = {
        net: {n for n, s in services.items() if net in s["networks"]} for net in content["networks"]
    }
    assert on["control"] == {"superlink", "proxy", "server"}
    assert on["sites"] == {"proxy", "helper", "site-0", "site-1", "site-2"}
    for name, service in services.items():
        volumes = set(service["volumes"])
        if name in ("superlink", "proxy"):
            volumes.remove("./server/state/ending:/deployment/server/state/ending:ro")
        mounted = {volume.split(":")[0].split("/")[1] for volume in volumes}
        assert mounted == {name} | ({"runs"} if name == "server" else set())
        assert "ports" not in service


def test_the_demo_runs_what_a_written_project_runs():
    demo = yaml.safe_load(DEMO.read_text())
    sites = load_experiment("deployment").population.clients
    written = services.project(
        name="x", nodes=[f"site-{n}" for n in range(sites)], published_port=None
    )
    assert demo["networks"] == written["networks"]
    built = demo["services"]["init"]["build"], written["services"]["superlink"]["build"]
    assert built[0]["args"] == built[1]["args"]
    assert demo["services"].keys() - {"init"} == written["services"].keys()
    for name, service in written["services"].items():
        for key in service.keys() - {"build", "user", "volumes"}:
            assert demo["services"][name][key] == service[key], (name, key)
        assert f"{name}:/deployment/{name}" in demo["services"]["init"]["volumes"]


def installed_compose():
    """Version 1 predates the format, and the product never uses it."""
    for program in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(program[0]):
            done = subprocess.run([*program, "version", "--short"], capture_output=True, text=True)
            if not done.returncode and not done.stdout.lstrip("v").startswith("1."):
                return program
    return pytest.skip("needs Compose 2 or later")


def apart(experiment, command, init, *flags):
    """Two sites enrol in the folders north and south."""
    for name in ("north", "south"):
        command("deploy", "enrol", name, "--out", name, "--protect-against", "nobody")
    return init(experiment, "--site", "north", "--site", "south", *flags)


def test_compose_accepts_every_file(small_data, command, init, tmp_path):
    compose_program = installed_compose()
    here = write(tmp_path / "it's $HOME: here", images(small_data))
    apart(images(small_data), command, init, "--host", "fl.example.org")
    for file, service in (
        (DEMO, "site-2"),
        (here / "compose.yaml", "site-1"),
        (tmp_path / "d/compose.yaml", "proxy"),
        (tmp_path / "south/compose.yaml", "south"),
    ):
        asked = [*compose_program, "--file", file, "config", "--format", "json"]
        done = subprocess.run(asked, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        assert re.fullmatch(r"[1-9]\d*:\d+", json.loads(done.stdout)["services"][service]["user"])


def test_for_other_machines_only_the_proxy_is_published(small_data, command, init, tmp_path):
    apart(images(small_data), command, init, "--host", "fl.example.org", "--port", "9443")
    services = yaml.safe_load((tmp_path / "d/compose.yaml").read_text())["services"]
    assert {name: service.get("ports") for name, service in services.items()} == {
        "superlink": None,
        "proxy": ["9443:8443"],
        "server": None,
    }
    shutil.move(tmp_path / "south", tmp_path / "elsewhere")
    assert command("deploy", "join", "elsewhere", "d/invitations/south.zip", "--yes").status == 0
    assert 'server = "fl.example.org:9443"' in (tmp_path / "elsewhere/site.toml").read_text()
    assert (tmp_path / "elsewhere/image/Dockerfile").exists()
    assert list(drivers.Deployment.at(tmp_path / "elsewhere").parties) == ["south"]
    assert list(drivers.Deployment.at(tmp_path / "d").parties) == ["server", "superlink", "proxy"]


def test_an_installed_plugin_goes_into_the_image(small_data, tmp_path, monkeypatch, init):

    info = tmp_path / "packages/flat_net-1.2.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: flat-net\nVersion: 1.2\n")
    (info / "entry_points.txt").write_text("[fedpriv.rule]\nmiddle = flat_net:Middle\n")
    (info.parent / "flat_net.py").write_text(
        "from fedpriv.strategies.rules import Median\n\nclass Middle(Median):\n    pass\n"
    )
    monkeypatch.syspath_prepend(info.parent)
    experiment = images(small_data, 3, strategy={"name": "fedavg", "rule": "middle"})
    (point,) = metadata.entry_points(group="fedpriv.rule", name="middle")
    monkeypatch.setitem(plugins.installed("rule"), "middle", point)
    assert init(experiment).status == 0
    assert DirectLink(tmp_path / "d").run().summary["strategy"]["rule"] == "middle"
    with zipfile.ZipFile(tmp_path / "d/image/wheels/flat_net-1.2-py3-none-any.whl") as wheel:
        assert {"flat_net.py", "flat_net-1.2.dist-info/entry_points.txt"} <= set(wheel.namelist())


def test_what_needs_a_simulator_is_left_out_and_said(small_data, init, tmp_path):
    experiment = images(
        small_data,
        7,
        privacy={"mode": "correlated", "epsilon": 8.0},
        strategy={"name": "cafcor"},
        poisoning={"name": "alie", "clients": [0, 3]},
        attacks=[{"name": "membership"}],
    )
    said = init(experiment).err
    assert "sites [0, 3] are honest. The run still allows for 2" in said
    assert "The attacks are left out" in said
    summary = DirectLink(tmp_path / "d").run().summary
    assert (summary["mechanism"]["malicious"], summary["mechanism"]["masks"]) == (2, "pairwise")
    assert any("The attacks are left out" in warning for warning in summary["warnings"])


@pytest.mark.parametrize("unit", ["record", "person"])
def test_sites_bring_files_that_the_deployments_writer_never_sees(unit, init, tmp_path):
    write_patients(tmp_path / "test.csv", 200, seed=9)
    per_unit = 2 if unit == "person" else 1
    privacy = {"mode": "local", "unit": unit, "noise_multiplier": 1.0, "clip_norm": 1.0}
    experiment = {
        "rounds": 4,
        "data": {"name": "table", "person_column": "patient", **TABLE},
        "training": {"learning_rate": 2.0},
        "privacy": privacy | ({"clients_per_person": 1} if unit == "person" else {}),
    }
    rows = f"{400 // per_unit},{300 // per_unit}"
    done = init(experiment, "--own-data", "--rows", rows, "--test", "test.csv")
    assert (done.status, done.err) == (0, "")
    with pytest.raises(fedpriv.InputError, match=r"data\.csv is missing"):
        node_app(tmp_path / "d/site-0")
    write_patients(tmp_path / "d/site-0/data.csv", 400, seed=0)
    write_patients(tmp_path / "d/site-1/data.csv", 320, seed=1)
    with pytest.raises(
        fedpriv.InputError, match=f"sized for at most {300 // per_unit} at this site"
    ):
        node_app(tmp_path / "d/site-1")
    write_patients(tmp_path / "d/site-1/data.csv", 300, seed=1)
    summary = DirectLink(tmp_path / "d").run().summary
    assert (summary["privacy"][1]["unit"], summary["cost"]["client_updates"]) == (unit, 8)
    # The noise is not seeded. Simulated under 50 seeds, the accuracy is 0.996 +- 0.006.
    assert summary["utility"]["accuracy"] > 0.8


def test_a_table_must_be_declared_so_that_sites_encode_alike(init, tmp_path):
    write_patients(tmp_path / "all.csv", 100, seed=0)
    data = {"path": "all.csv", "label": "ill", "clients": 2}
    done = init({"data": data, "privacy": {"mode": "none"}})
    assert done.status == 2
    assert "data.columns" in done.err
    assert not (tmp_path / "d").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--host", "a b; listen 1"], "are not an address"),
        (["--host", "fl.example.org"], "each site makes its own keys"),
        (["--revoke", "site-0"], "goes with --next"),
        (["--max-epsilon", "0"], "is no budget"),
        (["--port", "65535"], "are not an address"),
        (["--rows", "1,2"], "goes with --own-data"),
        (["--own-data", "--rows", "1;2"], "Write it like 300,120,200"),
        (["--own-data", "--set", "privacy.unit=record", "--set", "privacy.clip_norm=1"], "--rows"),
        (["--set", "data.clients=501"], "Deploy at most 500"),
        (["--set", "strategy.name=local-only"], "nothing to deploy"),
        (["--set", "training.class_weights=balanced"], "Give the weights as a list"),
        (["--next"], "neither a deployment nor"),
    ],
)
def test_bad_input_writes_nothing(flags, words, small_data, init, tmp_path):
    done = init(images(small_data), *flags)
    assert (done.status, words in done.err) == (2, True), done.err
    assert not (tmp_path / "d").exists()


def test_an_epsilon_that_real_dropouts_would_void_is_refused(small_data, init):
    privacy = {"mode": "central", "epsilon": 4.0, "secure_aggregation": True}
    experiment = images(small_data, 20, privacy=privacy, sampling={"rate": 0.5})
    assert "Set sampling.dropout_rate" in init(experiment).err
    assert init(experiment, "--set", "sampling.dropout_rate=0.1").status == 0


def test_no_file_is_overwritten_unasked(small_data, init, tmp_path):
    assert init(images(small_data)).status == 0
    before = files_of(tmp_path / "d")
    assert "Add --next" in init(images(small_data)).err
    assert "other rows than its ledger is about" in init(images(small_data, seed=1), "--next").err
    assert "needs others" in init(images(small_data, 3), "--next").err
    assert init(images(small_data), "--keep").status == 0
    assert files_of(tmp_path / "d") == before
    assert "is not empty" in init(images(small_data), out="d/site-0").err


def test_a_site_on_another_machine_moves_its_own_pin(small_data, init, tmp_path):
    """Version 0.1.0 made the keys of such sites too."""
    init(images(small_data))
    edit(tmp_path / "d/server/server.toml", hosts_sites=False)
    shutil.rmtree(tmp_path / "d/site-1")
    (tmp_path / "d/site-0/data.safetensors").unlink()
    assert "other rows" in init(images(small_data, model={"name": "mlp"}), "--next").err
    assert init(images(small_data, rounds=3), "--next").status == 0
    with pytest.raises(fedpriv.InputError, match=r"is not what site\.toml pins"):
        node_app(tmp_path / "d/site-0")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"max_epsilom": 1.0}, "Did you mean max_epsilon?"),
        ({"server": "https://fl.example.org"}, "is not a host and a port"),
        ({"format": 3}, "format = 3"),
        ({"name": "North\n"}, "is not a site's name"),
        ({"name": "site-1"}, "is not the key of site-1"),
    ],
)
def test_a_fault_in_a_sites_settings_is_named(changes, words, deployed, command):
    edit(deployed / "site-0/site.toml", **changes)
    done = command("deploy", "serve", deployed / "site-0")
    assert (done.status, words in done.err) == (2, True), done.err


def test_status_shows_the_run_and_each_budget(small_data, init, command, tmp_path):
    init(images(small_data, privacy={"mode": "local", "epsilon": 2.0, "delta": 1e-5}))
    assert re.search(r"run +not started +round 0 of 2", command("deploy", "status", "d").out)
    DirectLink(tmp_path / "d").run()
    shown = command("deploy", "status", "d").out
    assert re.search(r"run +completed +round 2 of 2", shown)
    assert re.search(
        r"site-1 +stopped +answered 2 rounds; epsilon (2|1\.99\d+)\S* of 2 over all", shown
    )
    assert list(json.loads(command("deploy", "status", "d/site-1", "--json").out)["services"]) == [
        "site-1"
    ]


@pytest.mark.skipif(os.name != "posix", reason="the stand-in for docker is a shell script")
def test_with_docker_the_commands_drive_compose(deployed, command, tmp_path, monkeypatch):
    docker = tmp_path / "bin/docker"
    docker.parent.mkdir()
    docker.write_text(
        f'#!/bin/sh\necho "$*" >> {tmp_path}/calls\n'
        'case "$*" in *ExitCode*) echo server exited 2;; *no-color*) echo its words;; esac\n'
    )
    docker.chmod(0o755)
    monkeypatch.setenv("PATH", str(docker.parent))
    assert command("deploy", "up", deployed).status == 2
    calls = (tmp_path / "calls").read_text().replace("compose --file=compose.yaml ", "")
    verbs = [call.split()[0] for call in calls.splitlines()]
    assert [verb for verb in verbs if verb in ("up", "stop", "down")] == ["up", "stop", "down"]
    assert (deployed / "server/state/log.txt").read_text() == "its words\n"
    docker.write_text("#!/bin/sh\nexit 1\n")
    assert "use --local" in command("deploy", "up", deployed, "--docker").err


def test_a_site_whose_server_is_on_loopback_gets_no_container(small_data, command, init):
    apart(images(small_data), command, init)
    command("deploy", "join", "north", "d/invitations/north.zip", "--yes")
    assert "its container could not reach" in command("deploy", "up", "north", "--docker").err


def test_the_manuals_commands_succeed(command):
    """`deploy up` takes a minute, so a long test runs it."""
    lines = [words for words in manual_commands() if words[1] != "up"]
    assert len(lines) > 5
    assert [command(*words).status for words in lines] == [0] * len(lines)
