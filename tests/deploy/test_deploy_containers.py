"""Whole deployments under a real Docker engine."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from containers import BASES, PROXY_IMAGE

import fedpriv
from deployments import (
    five_strategies,
    free_port,
    largest_difference,
    ledger_of,
    logs_of,
    wait_until,
)
from support import ROOT

pytestmark = pytest.mark.long
HEART_DISEASE = ROOT.parent / "shared/data/heart-disease"
HOSPITALS = {
    "cleveland": "Cleveland",
    "hungarian": "Budapest",
    "switzerland": "Zürich",
    "va": "VA Long Beach",
}
HOST = "fl.example.test"
STATISTICS = """
[[statistics]]
name = "count"

[[statistics]]
name = "mean"
column = "age"
"""
FIRST_RELEASE = "25699a0"


def succeeds(done):
    assert done.status == 0, (done.err, logs_of(Path("d")))
    return done.out


def test_the_demo_runs_to_a_report_and_ends_by_itself(engine, tmp_path):
    demo = engine.demo(tmp_path / "clone")
    assert "completed after 5 rounds" in demo.compose("up").stdout
    assert set(demo.wait_for_all_to_end().values()) == {0}
    run = demo.folder / "runs/deployment"
    summary = fedpriv.load(run).summary
    assert (summary["status"], summary["cost"]["client_updates"]) == ("completed", 15)
    assert summary["utility"]["accuracy"] > 0.65
    assert "Against the server" in (run / "report.html").read_text()


@pytest.mark.parametrize("name", ["fedceo", "cafcor", "private-fedrep", "secemb"])
def test_a_strategy_in_containers_gives_the_simulations_model(
    name, engine, init, command, small_data, tmp_path
):
    experiment = five_strategies(small_data)[name]
    succeeds(init(experiment))
    trial = engine.project(tmp_path / "d")
    said = succeeds(command("deploy", "up", "d"))
    assert "Started with docker compose" in said
    assert (trial.folder / "runs/trial/report.html").stat().st_size > 10_000
    assert largest_difference(trial.folder, experiment) < 1e-5
    assert not trial.compose("ps", "--all", "--quiet").stdout
    assert "Finished" in (trial.folder / "site-0/state/log.txt").read_text()


def secrets_of(site):
    """Returns each private key and each row, in the forms in which it might get out."""
    lines = (site / "node.key").read_bytes().splitlines()
    # All keys of this kind begin and end alike.
    found = {*lines[3:-2], (identity := (site / "identity.key").read_bytes())}
    found |= {identity.hex().encode()}
    (raw,) = site.glob("*.data")
    for row in raw.read_bytes().split():
        cells = [float(cell) for cell in row.replace(b"?", b"nan").split(b",")]
        found |= {row, *(np.array(cells[:8], kind).tobytes() for kind in ("f4", "f8"))}
    return found


def contents_of(folder):
    for path in filter(Path.is_file, folder.rglob("*")):
        yield str(path), path.read_bytes()
        if path.suffix == ".zip":
            with zipfile.ZipFile(path) as archive:
                yield from ((f"{path}/{name}", archive.read(name)) for name in archive.namelist())


@pytest.mark.skipif(not HEART_DISEASE.is_dir(), reason=f"there is no {HEART_DISEASE}")
def test_four_hospitals_end_with_a_release_and_nothing_of_theirs_gets_out(
    engine, command, tmp_path, monkeypatch
):
    def at(party, *arguments):
        """Each party is a user of its own."""
        monkeypatch.setenv("FEDPRIV_STATE", str(tmp_path / "homes" / party))
        return succeeds(command("deploy", *arguments))

    between = {"external": True, "name": engine.network()}
    sites, ages = {}, []
    for folder, name in HOSPITALS.items():
        (tmp_path / folder).mkdir()
        raw = Path(shutil.copy(HEART_DISEASE / f"processed.{folder}.data", folder))
        ages += (own := [float(row.split(",")[0]) for row in raw.read_text().split()])
        at(folder, "enrol", name, "--out", folder, "--data", raw, "--rows", len(own))
        sites[folder] = engine.project(tmp_path / folder)
        sites[folder].override(networks={"default": between})

    experiment = (ROOT / "experiments/real/heart-disease.toml").read_text()
    Path("heart.toml").write_text(experiment + STATISTICS)
    requests = (f"--site={folder}/request.json" for folder in HOSPITALS)
    said = at("d", "init", "heart.toml", "--out", "d", "--host", HOST, *requests)
    joint = engine.project(tmp_path / "d")
    # Nothing is published: the hospitals find the proxy by name, on a network that leads nowhere.
    joint.override(
        networks={"sites": {"internal": True}, "between": between},
        services={"proxy": {"networks": {"between": {"aliases": [HOST]}}}},
    )
    fingerprint = re.search(r"fingerprint is ([\da-f ]+)\.", said)[1]
    invitations = sorted(Path("d/invitations").iterdir())
    for folder, invitation in zip(
        ("hungarian", "cleveland", "va", "switzerland"), invitations, strict=True
    ):
        at(folder, "join", folder, invitation, "--fingerprint", fingerprint)
        at(folder, "up", folder, "--detach")
    at("d", "up", "d", "--detach")
    for project in (joint, *sites.values()):
        assert set(project.wait_for_all_to_end().values()) == {0}, project.logs()

    release = Path(joint.status()["run"]["release"])
    summary = fedpriv.load("d/runs/heart").summary
    count, age = summary["statistics"]
    assert not any("left out" in warning for warning in summary["warnings"])
    # The noise is secret, so each bound is about 5 of its deviations or more.
    assert count["value"] == pytest.approx(0.8 * len(ages), abs=80)
    assert age["value"] == pytest.approx(np.mean(ages), abs=4)
    assert summary["scores"]["overall"]["accuracy"]["value"] > 0.55
    places = dict(contents_of(tmp_path))
    places |= {f"the log of {p.folder.name}": p.logs().encode() for p in (joint, *sites.values())}
    for site in sites.values():
        ((service, now),) = site.status()["services"].items()
        verdict = fedpriv.verify(now["release"])
        assert verdict
        assert {c["observer"] for c in verdict.privacy if c["epsilon"] <= 4} == {"public", "server"}
        assert 3.9 < now["budget"]["epsilon"] <= 4
        kept = {path.name: path.read_bytes() for path in Path(now["release"]).iterdir()}
        assert kept == {name: (release / name).read_bytes() for name in kept}
        assert b'"statistics"' in kept["certificate.json"]
        assert b'"scores"' in kept["certificate.json"]

        secrets = secrets_of(site.folder)
        # Every party has the same wheel, which is searched once.
        telling = {held for held in set(places.values()) if any(s in held for s in secrets)}
        holders = {place for place, held in places.items() if held in telling}
        own = (*site.folder.glob("*.key"), *site.folder.glob("*.data"))
        assert holders == set(map(str, own))
        # The container can have written nowhere else.
        container = site.inspect(service)
        assert container["HostConfig"]["ReadonlyRootfs"]
        assert {m["Source"] for m in container["Mounts"]} == {
            str(site.folder),
            str(site.folder / "state"),
        }


def test_a_deployment_of_the_first_release_goes_on_in_containers(
    engine, command, small_data, tmp_path
):
    packed = subprocess.run(
        ["git", "archive", "--format=zip", FIRST_RELEASE], cwd=ROOT, capture_output=True
    )
    if packed.returncode:
        pytest.skip("needs the repository's history")
    zipfile.ZipFile(io.BytesIO(packed.stdout)).extractall("source")
    alone = ["--no-deps", "--no-index", "--no-build-isolation", "--quiet", "--target", "old"]
    subprocess.run([sys.executable, "-m", "pip", "install", *alone, "./source"], check=True)

    def earlier(*arguments):
        asked = [sys.executable, "-m", "fedpriv", "deploy", *arguments]
        variables = os.environ | {"PYTHONPATH": str(tmp_path / "old")}
        return subprocess.run(asked, env=variables, check=True, capture_output=True).stdout

    experiment = five_strategies(small_data)["fedavg"] | {"rounds": 6}
    experiment |= {"privacy": {"mode": "local", "epsilon": 4.0}}
    experiment["data"]["clients"] = 2
    Path("trial.toml").write_text(tomli_w.dumps(experiment))
    earlier("init", "trial.toml", "--out", "d", "--port", str(free_port()))
    assert list(Path("d/image/wheels").glob("fedpriv-0.1.0-*"))
    try:
        earlier("up", "d", "--local", "--detach")
        metrics = Path("d/runs/trial/metrics.jsonl")
        wait_until(lambda: metrics.exists() and metrics.read_text().count("\n") >= 2)
    finally:
        earlier("down", "d")
    before = json.loads(earlier("status", "d", "--json"))["services"]

    trial = engine.project(tmp_path / "d")
    for name in ("site-0", "site-1"):
        spent = trial.status()["services"][name]["budget"]["epsilon"]
        assert 1 < spent == pytest.approx(before[name]["budget"]["epsilon"])
    # Its compose file cannot name other bases.
    built = {"build": {"context": "image", "args": ["FEDPRIV_PYTHON_IMAGE", "FEDPRIV_TORCH_INDEX"]}}
    proxy = {"image": os.environ.get(PROXY_IMAGE, BASES[PROXY_IMAGE])}
    trial.override(services=dict.fromkeys(before, built) | {"proxy": proxy})
    succeeds(command("deploy", "up", "d"))
    assert fedpriv.verify("d/runs/trial")
    now = trial.status()
    assert (now["run"]["status"], now["run"]["rounds"]) == ("completed", 6)
    for name in ("site-0", "site-1"):
        (run,) = ledger_of(trial.folder / name).values()
        assert (run["rounds"][:2], run["rounds"][-1]) == ([1, 2], 6)
        assert spent < now["services"][name]["budget"]["epsilon"] <= 4
