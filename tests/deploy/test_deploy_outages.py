"""Outages, restarts and the end of a run, with real parties behind a stand-in for the SuperLink."""

import json

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, RecordDict

import fedpriv
from deployments import (
    DirectLink,
    five_strategies,
    images,
    largest_difference,
    ledger_of,
    node_app,
    write,
)
from fedpriv import querying
from fedpriv.deploy import ending
from fedpriv.deploy.drivers import Deployment, run_folder, status_of
from fedpriv.deploy.progress import serving
from fedpriv.engine import wire
from fedpriv.releases import releasing

LOCAL = {"mode": "local", "epsilon": 4.0, "clip_norm": 0.5, "delta": 1e-5}

pytestmark = pytest.mark.usefixtures("without_image")


@pytest.fixture
def quick_release(monkeypatch):
    """The audit and the export take seconds."""
    monkeypatch.setattr(releasing, "audit_on_synthetic_rows", lambda *_: [])
    monkeypatch.setattr(releasing, "_onnx_file", lambda *_: None)


def status(folder):
    return status_of(Deployment.at(folder))


def is_round(message, round):
    config = wire.config_of(message)
    return config.get(wire.ROUND) == round and querying.QUERY not in config


def cut_off(link, names, when):
    """Takes sites away as the first such message is on its way."""

    def meddle(name, message):
        if name in names and (when(message) or not link.apps.keys() >= set(names)):
            link.apps.pop(name, None)
            return False
        return True

    link.meddle = meddle


def entries(folder, kind):
    lines = (run_folder(folder / "server") / "ledger.jsonl").read_text().splitlines()
    return [entry for entry in map(json.loads, lines) if entry["type"] == kind]


def has_no_gap(run):
    return not any("lost" in line or "withheld" in line for line in run.metrics)


@pytest.mark.parametrize("name", ["fedavg", "fedceo", "cafcor", "secemb"])
def test_a_paused_run_goes_on_to_the_simulations_model_when_all_have_restarted(
    name, small_data, tmp_path
):
    experiment = five_strategies(small_data)[name]
    link = DirectLink(folder := write(tmp_path / "d", experiment))
    away = ["helper"] if name == "secemb" else ["site-0", "site-1"]
    step = "sum" if name == "secemb" else "train"
    cut_off(link, away, lambda m: wire.phase_of(m) == step and bool(entries(folder, "release")))
    with pytest.raises(fedpriv.RunError, match=rf"paused.*{away[0]} \(it was not connected\)"):
        link.run()
    assert (status(folder)["run"]["status"], status(folder)["run"]["rounds"]) == ("paused", 1)

    with pytest.raises(fedpriv.RunError, match="paused"):
        link.run()

    run = DirectLink(folder).run()
    assert (run.summary["status"], has_no_gap(run)) == ("completed", True)
    assert largest_difference(folder, experiment) < 1e-5
    assert fedpriv.verify(run_folder(folder / "server"))


@pytest.mark.parametrize("mode", ["local", "central", "distributed"])
def test_a_round_that_a_stop_cut_short_is_finished_on_its_one_charge(mode, small_data, tmp_path):
    """The budget covers just these rounds, so the guard would allow the last no second charge."""
    folder = write(tmp_path / "d", images(small_data, privacy=LOCAL | {"mode": mode}))

    def stop(name, message):
        if (name, wire.phase_of(message)) == ("site-1", "train") and is_round(message, 2):
            raise KeyboardInterrupt

    seen = []
    for _ in range(2):
        link = DirectLink(folder)
        link.meddle = stop
        with pytest.raises(KeyboardInterrupt):
            link.run()
        seen += link.seen
    run = (link := DirectLink(folder)).run()

    assert (run.summary["status"], has_no_gap(run)) == ("completed", True)
    assert [entry["round"] for entry in entries(folder, "charge")] == [1, 2]
    uploads = [
        wire.vector_of(reply).tobytes()
        for name, asked, reply in seen + link.seen
        if name == "site-0" and is_round(asked, 2) and wire.has_vector(reply)
    ]
    assert (len(uploads), len(set(uploads))) == (3, 1)
    assert status(folder)["services"]["site-0"]["budget"]["epsilon"] == pytest.approx(4, rel=0.01)
    assert run.summary["privacy"][0]["epsilon"] == pytest.approx(4, rel=0.01)


@pytest.mark.parametrize(
    ("privacy", "error"),
    [
        ({"mode": "central"}, ArithmeticError),
        ({"mode": "central", "secure_aggregation": True}, KeyboardInterrupt),
    ],
)
def test_a_round_is_given_up_where_a_second_try_could_cost_more(
    privacy, error, small_data, tmp_path
):
    experiment = images(small_data, privacy=LOCAL | privacy | {"adjacency": "replace"})
    link = DirectLink(folder := write(tmp_path / "d", experiment))

    def stop(name, message):
        if is_round(message, 1):
            raise error

    link.meddle = stop
    with pytest.raises(error):
        link.run()
    assert ["lost" in line for line in DirectLink(folder).run().metrics] == [True, False]


def test_a_query_that_an_outage_cut_short_is_finished_on_its_one_charge(small_data, tmp_path):
    experiment = images(small_data, privacy=LOCAL | {"unit": "record"})
    experiment |= {"rounds": 0, "statistics": [{"name": "count"}]}
    link = DirectLink(folder := write(tmp_path / "d", experiment))
    cut_off(link, ["site-1"], lambda message: querying.QUERY in wire.config_of(message))
    with pytest.raises(fedpriv.RunError, match="paused"):
        link.run(min_sites=2)
    (count,) = DirectLink(folder).run().summary["statistics"]
    # The noise's deviation is under 4, and one site alone has 150 rows.
    assert count["value"] == pytest.approx(300, abs=30)
    assert len(entries(folder, "query")) == 1


def test_a_run_goes_on_by_itself_when_the_sites_return(small_data, tmp_path):
    folder = write(tmp_path / "d", images(small_data, privacy=LOCAL | {"mode": "distributed"}))
    link, shown = DirectLink(folder), set()
    cut_off(link, ["site-1"], lambda message: wire.phase_of(message) == "confirm")

    def connections():
        if "site-1" not in link.apps and link.now > 100:
            shown.add(status(folder)["run"]["status"])
            link.apps["site-1"], link.meddle = node_app(folder / "site-1"), lambda *_: None
        return {name: str(id(app)) for name, app in link.apps.items()}

    link.connections = connections
    run = link.run()
    assert (shown, has_no_gap(run), run.summary["rounds"]) == ({"paused"}, True, 2)
    assert not any("left out of" in warning for warning in run.summary["warnings"])


def test_a_site_that_is_always_late_pauses_a_run_that_needs_it(small_data, tmp_path):
    experiment = images(small_data, rounds=4, privacy=LOCAL | {"mode": "distributed"})
    link = DirectLink(write(tmp_path / "d", experiment))
    link.meddle = lambda name, message: (name, wire.phase_of(message)) != ("site-1", "train")
    with pytest.raises(fedpriv.RunError, match=r"paused.*site-1 \(it did not answer within"):
        link.run(reply_seconds=20, join_seconds=30)
    assert len(entries(link.folder, "charge")) == 1


def test_a_quorum_that_only_the_strategy_knows_pauses_the_run_too(small_data, tmp_path):
    (tmp_path / "picky.py").write_text(
        "from fedpriv.strategies.fedavg import FedAvg\n\n"
        "class Picky(FedAvg):\n"
        "    def combine(self, replies):\n"
        "        update, metrics = super().combine(replies := list(replies))\n"
        "        if len(replies) < 3:\n"
        "            self.report_no_quorum('Too few.')\n"
        "        return update if len(replies) == 3 else None, metrics\n"
    )
    strategy = {"name": f"{tmp_path / 'picky.py'}:Picky", "rule": "median"}
    link = DirectLink(write(tmp_path / "d", images(small_data, 3, rounds=4, strategy=strategy)))
    cut_off(link, ["site-2"], lambda message: is_round(message, 1))
    with pytest.raises(fedpriv.RunError, match="paused"):
        link.run()
    assert status(link.folder)["run"]["rounds"] == 1


def test_a_reply_that_is_ready_too_late_costs_nothing_until_it_is_asked_for_again(
    small_data, tmp_path
):
    link = DirectLink(folder := write(tmp_path / "d", images(small_data, privacy=LOCAL)))
    link.meddle = lambda name, message: setattr(message.metadata, "ttl", 1e-9)
    assert link.ask("site-0", 1).has_error()
    assert status(folder)["services"]["site-0"]["rounds_answered"] == 0
    link.meddle = lambda name, message: None
    assert np.std(wire.vector_of(link.ask("site-0", 1))) > 0
    assert next(iter(ledger_of(folder / "site-0").values()))["rounds"] == [1]


def test_no_reply_leaves_a_site_that_could_not_save_its_turn(small_data, tmp_path, monkeypatch):
    link = DirectLink(write(tmp_path / "d", images(small_data, privacy=LOCAL)))
    monkeypatch.setattr("fedpriv.engine.state.replace_file", None)
    assert [link.ask("site-0", 1).has_error() for _ in range(2)] == [True, True]


def test_each_site_gets_the_release_and_one_that_was_away_gets_it_later(
    small_data, tmp_path, quick_release, command
):
    link = DirectLink(folder := write(tmp_path / "d", images(small_data, privacy=LOCAL)))
    with link.server() as server:
        run = server.run(fedpriv.watcher.Watcher())
        del link.apps["site-1"]
        server.tell_the_end()
    assert status(folder)["run"]["nodes"] == {
        "site-0": "told of the end",
        "site-1": "not told of the end",
    }
    assert link.ask("site-0", 2).error.reason == "REPEATED"
    with (link := DirectLink(folder)).server() as server:
        server.tell_the_end()
    assert [name for name, *_ in link.seen] == ["site-1"]

    now = status(folder)
    kept = [now["services"][name]["release"] for name in ("site-0", "site-1")]
    for release in (now["run"]["release"], *kept):
        assert fedpriv.verify(release).privacy == run.summary["privacy"]
    done = command("deploy", "serve", folder / "site-0")
    assert (done.status, "its verified release is in" in done.out) == (0, True)


def test_sites_are_told_of_the_end_of_a_run_that_may_not_be_released(small_data, tmp_path):
    link = DirectLink(folder := write(tmp_path / "d", images(small_data)))
    with link.server() as server:
        server.run(fedpriv.watcher.Watcher())
        server.tell_the_end()
    site = status(folder)["services"]["site-0"]
    assert (site["ending"], site["release"]) == ("completed", None)
    assert len(list((folder / "runs").iterdir())) == 1


def test_a_site_keeps_no_release_that_was_changed_or_is_of_other_terms(
    small_data, tmp_path, quick_release
):
    link = DirectLink(folder := write(tmp_path / "d", images(small_data, privacy=LOCAL)))
    link.run()
    run = run_folder(folder / "server")
    sound = ending.last_message(run, ending.release_of(run, None)).content
    other = DirectLink(write(tmp_path / "e", images(small_data, privacy=LOCAL | {"delta": 1e-6})))

    def told(link, **changes):
        content = RecordDict({**sound, "release": ConfigRecord({**sound["release"], **changes})})
        link.send_and_receive([Message(content, link.ids["site-0"], ending.END)])
        return str(link.apps["site-0"].fault), list(link.folder.glob("site-0/state/release-*"))

    fault, kept = told(link, **{"model.safetensors": b"other"})
    assert ("model.safetensors was changed" in fault, kept) == (True, [])
    fault, kept = told(other)
    assert ("its delta is not that of the run" in fault, kept) == (True, [])
    assert told(link, **{"../escaped": b"x"})[1]
    assert not list(tmp_path.rglob("escaped"))


def test_status_tells_a_live_party_from_one_that_crashed_or_failed(small_data, tmp_path):
    link = DirectLink(folder := write(tmp_path / "d", images(small_data)))
    digest, shown = link.bundle.digest, []

    def look():
        now = status(folder)
        shown.append((now["run"]["status"], now["services"]["site-0"]["state"]))

    def crash(name, message):
        if is_round(message, 2):
            look()
            raise KeyboardInterrupt

    link.meddle = crash
    with serving(folder / "server", digest), serving(folder / "site-0", digest) as journal:
        look()
        journal.update(state="online", node_id=7)
        with pytest.raises(KeyboardInterrupt):
            link.run()
    look()
    with pytest.raises(fedpriv.RunError), serving(folder / "site-0", digest):
        raise fedpriv.RunError("No route.")
    look()
    assert shown == [
        ("waiting", "connecting"),
        ("running", "online"),
        ("interrupted", "stopped"),
        ("interrupted", "failed"),
    ]
    assert status(folder)["services"]["site-0"]["note"] == "No route."


def test_the_report_counts_absences_from_before_the_server_restarted(small_data, tmp_path):
    link = DirectLink(folder := write(tmp_path / "d", images(small_data, 3, privacy=LOCAL)))

    def meddle(name, message):
        if is_round(message, 2):
            raise KeyboardInterrupt
        return name != "site-0" or not is_round(message, 1)

    link.meddle = meddle
    with pytest.raises(KeyboardInterrupt):
        link.run(reply_seconds=5)
    warnings = DirectLink(folder).run().summary["warnings"]
    assert any(warning.startswith("site-0 was left out of 1 of") for warning in warnings)
