"""Sites that make their own keys: what they are shown, what they refuse, and how budgets last."""

import json
import re
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

import fedpriv
from deployments import (
    DirectLink,
    edit,
    fedpriv_command,
    five_strategies,
    free_port,
    ledger_of,
    node_app,
    wait_until,
)
from fedpriv.deploy import layout, services
from fedpriv.deploy.agreement import Agreement, RefusedError
from fedpriv.deploy.drivers import Deployment, status_of
from fedpriv.deploy.keys import Authority, write_keys
from fedpriv.deploy.ledger_choice import follow_data
from fedpriv.deploy.party_settings import read_site_settings
from fedpriv.deploy.site_ledger import RunEntry, SiteLedger
from fedpriv.privacy.events import DpEvent
from support import ROOT

NAMES = ["north", "St Mary's: $HOME #1, Zürich"]
NORTH, MARYS = (Path("d", layout.slug(name)) for name in NAMES)
COLUMNS = {"age": {"bounds": [0, 100]}, "ill": {"categories": ["no", "yes"]}}
EXPERIMENT = {
    "rounds": 2,
    "data": {"name": "table", "label": "ill", "columns": COLUMNS},
    "privacy": {"mode": "local", "epsilon": 1.0, "clip_norm": 1.0},
}

pytestmark = pytest.mark.usefixtures("without_image")


def patients(seed, count=40):
    ages = np.random.default_rng(seed).uniform(20, 90, count)
    return pd.DataFrame({"age": ages, "ill": np.where(ages > 55, "yes", "no")})


@pytest.fixture
def sites(command, init):
    """Sites' folders end up beside the server's, where `DirectLink` looks for them."""

    class Sites:
        def enrol(self, name, *flags, seed=None):
            folder = Path(layout.slug(name))
            done = command("deploy", "enrol", name, "--out", folder, *flags)
            assert done.status == 0, done.err
            if seed is not None:
                patients(seed).to_csv(folder / "data.csv", index=False)
            return folder

        def invite(self, experiment=EXPERIMENT, *flags, names=NAMES, out="d"):
            requests = [word for name in names for word in ("--site", layout.slug(name))]
            done = init(experiment, "--host", "fl.example.org", *requests, *flags, out=out)
            assert done.status == 0, done.err
            for name in names:
                Path(out, layout.slug(name)).unlink(missing_ok=True)
                Path(out, layout.slug(name)).symlink_to(Path(layout.slug(name)).absolute())
            return done

        def join(self, name="north", *flags, out="d"):
            invitation = f"{out}/invitations/{layout.slug(name)}.zip"
            return command("deploy", "join", layout.slug(name), invitation, *flags)

        def run(self, out="d"):
            for name in Agreement.read(Path(out, "server")).federation_file.members:
                done = self.join(name, "--yes", out=out)
                assert done.status == 0, done.err
            link = DirectLink(Path(out).absolute())
            run = link.run()
            assert not any(reply.has_error() for *_, reply in link.seen)
            return run

    return Sites()


@pytest.fixture
def invited(sites):
    for seed, name in enumerate(NAMES):
        sites.enrol(name, seed=seed)
    sites.invite()
    return sites


def spent(folder):
    (service,) = status_of(Deployment.at(Path(folder)))["services"].values()
    return service["budget"]["epsilon"]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def tamper(change, path="d/invitations/north.zip"):
    """`change` gets the invitation's terms, and its files."""
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    terms = json.loads(files["app/federation.json"])
    change(terms, files)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (files | {"app/federation.json": json.dumps(terms)}).items():
            archive.writestr(name, content)


def test_sites_train_under_their_own_names_and_nothing_private_leaves_them(sites):
    for seed, name in enumerate(NAMES):
        sites.enrol(name, "--rows", "40", seed=seed)
    sites.invite(EXPERIMENT, "--set", "privacy.unit=record")
    run = sites.run()
    assert (run.summary["status"], run.summary["data"]["client_names"]) == ("completed", NAMES)
    assert spent(MARYS) == pytest.approx(run.summary["privacy"][1]["epsilon"], rel=1e-3)
    assert "also from the central server" in repr(fedpriv.release("d/runs/trial", out="shared"))

    public = [content for path, content in contents("d").items() if not path.parent.is_symlink()]
    with zipfile.ZipFile("d/invitations/north.zip") as archive:
        public += [*map(archive.read, archive.namelist()), (NORTH / "request.json").read_bytes()]
    keys = list(Path("north").glob("*.key"))
    assert {key.stat().st_mode & 0o777 for key in keys} == {0o600}
    secrets = [key.read_bytes() for key in keys] + [str(patients(0).age[0]).encode()]
    secrets.append((NORTH / "identity.key").read_bytes().hex().encode())
    assert not any(secret in content for secret in secrets for content in public)
    (service,) = yaml.safe_load((MARYS / "compose.yaml").read_text())["services"]
    assert service == "st-marys-home-1-zurich"
    assert len({layout.slug(name) for name in ("北京", "上海", "..", "/")}) == 4
    assert all(len((f / "README.md").read_text().splitlines()) < 40 for f in (NORTH, Path("d")))


def test_join_shows_the_terms_and_changes_nothing_until_one_agrees(invited, monkeypatch):
    before, shown = contents("north"), invited.join()
    assert (shown.status, "Nothing was joined" in shown.err) == (2, True)
    peer = json.loads((MARYS / "request.json").read_text())["fingerprint"]
    for words in ("fl.example.org:8443", '"age", "ill"', "of the site's 1,", "whole data", peer):
        assert words in shown.out
    run = re.search(r"the run +([0-9a-f ]+)", invited.join(NAMES[1]).out)[1]
    assert "different runs" in invited.join("north", "--fingerprint", run[:-1]).err
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr("typer.confirm", lambda _: False)
    assert (invited.join().status, contents("north")) == (2, before)
    with (NORTH / "site.toml").open("a") as settings:
        settings.write("# Approved by the board\n")
    assert invited.join("north", "--fingerprint", run.upper()).status == 0
    assert read_site_settings(NORTH).pinned == run.replace(" ", "")
    assert "# Approved by the board" in (NORTH / "site.toml").read_text()


def strangers_keys():
    return write_keys(Path("stranger")).model_dump()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t, _: t["sites"][0].update(strangers_keys()), "taking your place"),
        (lambda t, _: t["sites"][0].update(exchange_key="ab" * 32), "taking your place"),
        (lambda t, _: t.update(helper=t["sites"][1]), "the same key"),
        (lambda t, _: t["data"].update(names=["north", "north"]), "the same name"),
        (lambda t, _: t["data"].update(names=["east", "west"]), 'not for "north"'),
        (lambda t, _: t["data"].update(names=["north"]), "do not match"),
        (lambda t, _: t["data"].update(names=["north", "\x1b[2J"]), "is damaged"),
        (lambda t, _: t.update(run_id="../../elsewhere"), "is damaged"),
        (lambda t, _: t.update(format=1), "not for sites that have enrolled"),
        (lambda t, _: t["server"].update(version="0.0.1"), "install the same"),
        (lambda t, _: t["server"].update(authority="none"), "certificate is damaged"),
        (lambda _, files: files.update({"app/../site.toml": b""}), "it holds"),
        (lambda _, files: files.update({"app/plugins/0/.hidden.py": b""}), "it holds"),
        (lambda _, files: files.update({"north.safetensors": b"rows"}), "rows of its own"),
        (lambda _, files: files.pop("app/experiment.toml"), "it lacks"),
    ],
)
def test_an_invitation_that_is_not_what_it_should_be_is_refused(change, words, invited):
    tamper(change)
    before, done = contents("north"), invited.join("north", "--yes")
    assert (done.status, words in done.err) == (2, True), done.err
    assert contents("north") == before


@pytest.mark.parametrize(
    "change",
    [
        lambda t, _: t["sites"][1].update(strangers_keys()),
        lambda t, _: t["server"].update(authority=Authority().certificate.decode()),
        lambda t, _: t["server"].update(address="other.example.org:8443"),
    ],
    ids=["a peer's keys", "the authority", "the address"],
)
def test_what_a_site_cannot_check_alone_changes_the_fingerprint(change, invited):
    tamper(lambda *_: None)
    honest = re.search(r"the run +([0-9a-f ]+)", invited.join().out)[1]
    tamper(change)
    assert "different runs" in invited.join("north", "--fingerprint", honest).err


def test_a_title_cannot_redraw_the_screen_and_no_code_runs_before_consent(invited):
    tamper(lambda terms, _: terms.update(title="\x9b2J\u202e"))
    assert "\\x9b2J\\u202e" in invited.join().out

    def add_code(_, files):
        files["app/plugins/0/net.py"] = f"open({str(Path('ran').absolute())!r}, 'w')"
        named = re.sub(rb'(\[model\]\nname = )"\w+"', rb'\1"plugins/0/net.py:f"', files[experiment])
        files[experiment] = named

    experiment = "app/experiment.toml"
    tamper(add_code)
    assert "app/plugins/0/net.py" in invited.join().out
    assert not Path("ran").exists()
    invited.join("north", "--yes")
    assert Path("ran").exists()


def test_joining_never_loosens_a_policy(sites):
    sites.enrol("north", "--max-epsilon", "0.5", seed=0)
    sites.enrol(NAMES[1], seed=1)
    sites.invite()
    assert "max_epsilon is 0.5" in sites.join("north", "--yes").err
    for privacy in ({"mode": "central", "epsilon": 1.0}, {"mode": "none"}):
        sites.invite(EXPERIMENT | {"privacy": privacy}, "--next")
        assert "no guarantee against the server" in sites.join(NAMES[1], "--yes").err
    edit(MARYS / "site.toml", protect_against="nobody")
    assert "could rebuild rows" in sites.join(NAMES[1], "--yes").out


def test_a_used_id_buys_no_rounds(invited):
    invited.run()
    assert invited.join("north", "--yes").status == 0
    tamper(lambda terms, _: terms.update(title="Another"))
    assert "another run with this one's id" in invited.join("north", "--yes").err
    (NORTH / "app/note.txt").touch()
    edit(NORTH / "site.toml", pinned=Agreement.read(NORTH).digest)
    with pytest.raises(fedpriv.InputError, match="another run with this one's id"):
        node_app(NORTH)


def test_adding_revoking_and_new_keys_reset_no_budget(invited, command):
    invited.run()
    first, old_key = spent(NORTH), (NORTH / "node.key").read_bytes()
    invited.enrol("north", "--new-keys")
    assert (NORTH / "node.key").read_bytes() != old_key
    assert "taking your place" in invited.join("north", "--yes").err
    invited.enrol("east", seed=2)
    said = invited.invite(EXPERIMENT, "--next", "--revoke", NAMES[1], names=["north", "east"]).out
    assert all(words in said for words in ("north (new keys)", "east (new)", "No longer let in"))
    assert sorted(path.name for path in Path("d/invitations").iterdir()) == [
        "east.zip",
        "north.zip",
    ]
    done = command("deploy", "join", MARYS, "d/invitations/east.zip", "--yes")
    assert "and not for" in done.err

    needed = float(re.search(r"to epsilon ([\d.]+),", invited.join("north", "--yes").err)[1])
    edit(NORTH / "site.toml", max_epsilon=needed)
    assert re.search(r'"east" .*\(NEW\)\n.*has left', invited.join().out)
    invited.run()
    assert 2**0.5 * first < spent(NORTH) == pytest.approx(needed, abs=1e-4)
    assert (spent("east"), spent(MARYS), len(ledger_of(NORTH))) == (first, first, 2)


def test_a_new_deployment_or_a_new_folder_on_the_same_file_continues_the_budget(invited):
    invited.run()
    shutil.copy(NORTH / "data.csv", invited.enrol("again") / "data.csv")
    invited.invite(names=["again", NAMES[1]], out="e")
    for name in ("again", NAMES[1]):
        assert "max_epsilon is 1." in invited.join(name, "--yes", out="e").err
        edit(Path(layout.slug(name), "site.toml"), max_epsilon=2.0)
    invited.run(out="e")
    assert spent("again") == spent(NORTH) == spent(MARYS) > 1.4
    (service,) = yaml.safe_load(Path("again/compose.yaml").read_text())["services"].values()
    assert service["volumes"][-1]["source"] == str(Path("north/state").resolve())
    shutil.rmtree("north")
    with pytest.raises(fedpriv.InputError, match=r"ledger\.json is missing"):
        node_app(Path("again"))


def test_a_budget_outlasts_the_sites_folder(invited, command):
    invited.run()
    assert command("deploy", "down", "north").status == 0
    shutil.rmtree("north")
    invited.enrol("north", seed=0)
    invited.invite(out="e")
    assert "max_epsilon is 1." in invited.join("north", "--yes", out="e").err


def test_trials_on_one_file_share_a_budget_however_its_rows_are_dealt(init):
    def trial(out, *flags, path="all.csv", clients=2):
        data = EXPERIMENT["data"] | {"path": path, "clients": clients}
        return init(EXPERIMENT | {"data": data}, *flags, out=out)

    patients(0).to_csv("all.csv", index=False)
    assert "will not finish" not in trial("one").err
    DirectLink(Path("one").absolute()).run()
    assert spent("one/site-0") == pytest.approx(1, rel=1e-3)
    shutil.rmtree("one")
    shutil.copy("all.csv", "copy.csv")
    patients(0, 41).to_csv("all.csv", index=False)
    for out, path in (("edited", "all.csv"), ("copied", "copy.csv")):
        assert "will not finish" in trial(out, path=path, clients=3).err
        with pytest.raises(RefusedError, match="exceed its budget"):
            node_app(Path(out, "site-2"))._budget.charge(1)
    assert "will not finish" not in trial("roomy", "--max-epsilon", "2", clients=3).err
    assert DirectLink(Path("roomy").absolute()).run().summary["cost"]["client_updates"] == 6
    assert 1.4 < spent("roomy/site-2") < 2
    patients(1).to_csv("other.csv", index=False)
    assert "will not finish" not in trial("other", path="other.csv").err


def test_a_file_that_is_put_into_a_trial_brings_its_budget_at_the_start(invited, init):
    invited.run()
    init(EXPERIMENT, "--own-data", "--set", "data.clients=2", out="t")
    shutil.copy(NORTH / "data.csv", "t/site-1/data.csv")
    follow_data(Path("t/site-1"), Path("t"))
    assert spent("t/site-1") == spent(NORTH) > 0.99


def test_stopping_the_first_run_early_does_not_open_a_budget_that_it_needed_whole(invited):
    invited.join("north", "--yes")
    policy = read_site_settings(NORTH)
    node_app(NORTH)._budget.charge(1)
    ledger = SiteLedger.read(NORTH / policy.ledger)
    (first,) = ledger.runs.values()
    tiny = [(DpEvent(law="gaussian", noise_multiplier=1e4), 1)]
    ledger.runs["next"] = RunEntry(**{**dict(first), "releases": tiny})
    assert ledger.epsilon(policy) > policy.max_epsilon
    first.planned = ([], [])
    assert ledger.epsilon(policy) < policy.max_epsilon


def test_the_second_server_enrols_too_and_public_rows_come_with_the_invitations(sites, init):
    experiment, names = five_strategies("")["secemb"], ["a", "b", "c"]
    for name in names:
        sites.enrol(name, "--protect-against", "nobody")
    assert "needs a second server" in init(experiment, *(f"--site={n}" for n in names)).err
    sites.enrol("helper")
    sites.invite(experiment, names=["helper", *names])
    assert "holds no rows" in sites.join("helper").out
    assert sites.run().summary["cost"]["client_updates"] == 6


@pytest.mark.parametrize("stored", ["local", "central", "distributed", "finished"])
def test_a_stored_site_keeps_its_budget_through_new_keys_and_a_new_deployment(stored, sites):
    folder = Path("site-0")
    shutil.copytree(ROOT / f"tests/stored/0.1.0/deployment-{stored}/site-0", folder)
    ledger, before = (folder / layout.LEDGER).read_bytes(), spent(folder)
    follow_data(folder, folder)
    sites.enrol("site-0", "--new-keys", seed=0)
    assert (folder / layout.LEDGER).read_bytes() == ledger
    policy = read_site_settings(folder, has_joined=False)
    assert SiteLedger.read(folder / layout.LEDGER).epsilon(policy) == before
    if stored == "local":
        terms = {"delta": 1e-5, "sampling": "all", "rate": 1, "adjacency": "replace"}
        two_rounds = fedpriv.epsilon(noise_multiplier=4.3269, rounds=2, **terms)
        assert before == pytest.approx(two_rounds, rel=1e-3)
        edit(folder / "site.toml", data="data.csv")
        sites.enrol("north", seed=1)
        sites.invite(names=["site-0", "north"])
        sites.run()
        assert before < spent(folder) < 4


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (["enrol", "Server", "--out", "x"], "one of a deployment's services"),
        (["enrol", "a\u202eb", "--out", "x"], "is not a site's name"),
        (["enrol", "x", "--out", "x", "--max-epsilon", "-1"], "max_epsilon"),
        (["enrol", "x", "--out", "x", "--data", "none.csv"], "does not exist"),
        (["enrol", "helper", "--out", "x", "--rows", "3"], "has no rows"),
        (["enrol", "north", "--out", "north"], "add --new-keys"),
        (["enrol", "south", "--out", "north", "--new-keys"], 'is the site "north"'),
        (["up", "north"], "has joined no run yet"),
        (["join", "north", "north/request.json"], "cannot be read as an invitation"),
        (["join", "north/request.json", "north"], "is not a site's folder"),
        (["init", "deployment", "--out", "x", "--site", "north/site.toml"], "not a site's request"),
        (["init", "deployment", "--out", "x", "--site", "north", "--site", "north"], "same name"),
        (["init", "deployment", "--out", "x", "--site", "renamed.json"], "has been changed"),
        (["init", "deployment", "--out", "x", "--site", "north", "--rows", "1,2"], "one count"),
    ],
)
def test_bad_input_changes_nothing(line, words, sites, command):
    request = (sites.enrol("north") / "request.json").read_text()
    Path("renamed.json").write_text(request.replace("north", "south"))
    before, done = contents("."), command("deploy", *line)
    assert (done.status, words in done.err) == (2, True), done.err
    assert contents(".") == before


@pytest.mark.long
@pytest.mark.skipif(not services.find_program("nginx"), reason="needs nginx")
def test_enrolled_sites_reach_their_server_over_tls_and_get_the_release(sites, init, command):
    for seed, name in enumerate(NAMES):
        sites.enrol(name, "--rows", "40", seed=seed)
    flags = [f"--site={layout.slug(name)}" for name in NAMES]
    assert (
        init(EXPERIMENT, *flags, "--port", free_port(), "--set", "privacy.unit=record").status == 0
    )
    folders = list(map(layout.slug, NAMES))
    try:
        for name, folder in zip(NAMES, folders, strict=True):
            assert sites.join(name, "--yes").status == 0
            assert command("deploy", "up", folder, "--local", "--detach").status == 0
        done = fedpriv_command("deploy", "up", "d", "--local")
        assert done.returncode == 0, done.stdout + done.stderr
        assert "made its own keys" in Path("d/runs/trial/report.html").read_text()
        for folder in folders:
            (release,) = wait_until(
                lambda f=folder: list(Path(f).glob("state/release-*")), seconds=60
            )
            assert fedpriv.verify(release).privacy[1]["epsilon"] == pytest.approx(
                spent(folder), rel=0.01
            )
    finally:
        for folder in ("d", *folders):
            command("deploy", "down", folder)
