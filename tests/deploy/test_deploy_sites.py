"""What a deployed site does, and refuses, with its real app behind a stand-in for the SuperLink."""

import shutil

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from safetensors.numpy import load_file
from scipy import stats

import fedpriv
from deployments import (
    DirectLink,
    edit,
    five_strategies,
    images,
    largest_difference,
    ledger_of,
    node_app,
    write,
    write_next,
)
from fedpriv.crypto import sealing
from fedpriv.deploy.agreement import Agreement, RefusedError
from fedpriv.deploy.drivers import Deployment, status_of
from fedpriv.deploy.site_state import SiteState
from fedpriv.engine import wire
from fedpriv.engine.state import StateStore, named_arrays
from fedpriv.privacy.events import DpEvent
from fedpriv.privacy.renyi_filter import filtered_epsilon
from fedpriv.randomness import Randomness
from support import ROOT

LOCAL = {"mode": "local", "noise_multiplier": 3.0, "clip_norm": 0.5, "delta": 1e-5}
SECRET = bytes(32)
STRANGERS_KEY = sealing.public_key(bytes(range(32)))

pytestmark = pytest.mark.usefixtures("without_image")


@pytest.fixture
def private(small_data, tmp_path):
    return write(tmp_path / "d", images(small_data, rounds=4, privacy=LOCAL))


def refusal(reply):
    return reply.error.reason if reply.has_error() else None


def refusals(link):
    return {(name, refusal(reply)) for name, _, reply in link.seen if reply.has_error()}


def spent(folder, name="site-0"):
    return status_of(Deployment.at(folder))["services"][name]["budget"]["epsilon"]


def epsilon_of_rounds(rounds):
    common = {"sampling": "all", "rate": 1, "delta": 1e-5, "adjacency": "replace"}
    return fedpriv.epsilon(noise_multiplier=3.0, rounds=rounds, **common)


@pytest.mark.parametrize("name", list(five_strategies("")))
def test_a_strategy_gives_the_simulations_model(name, small_data, tmp_path, with_report):
    experiment = five_strategies(small_data)[name]
    link = DirectLink(write(tmp_path / "d", experiment))
    summary = link.run().summary
    assert (summary["status"], refusals(link)) == ("completed", set())
    assert summary["utility"]
    assert largest_difference(link.folder, experiment) < 1e-5


def test_the_linear_opening_of_private_fedrep_is_deployed_too(tmp_path, with_report):
    experiment = {
        "rounds": 2,
        "data": {"name": "synthetic-regression", "clients": 4, "rows_per_client": 20},
        "model": {"name": "subspace"},
        "privacy": {"mode": "central", "noise_multiplier": 0.0},
        "strategy": {"name": "private-fedrep"},
    }
    link = DirectLink(write(tmp_path / "d", experiment))
    summary = link.run().summary
    assert summary["utility"] == {}
    assert any("utility is not measured" in warning for warning in summary["warnings"])
    assert largest_difference(link.folder, experiment) < 1e-5


def test_a_site_has_the_id_that_it_had_in_the_simulation(small_data, tmp_path):
    experiment = images(small_data, 4, training={"batch_size": 16})
    experiment["data"] |= {"partition": "dirichlet", "holdout": {"clients": [2]}}
    link = DirectLink(write(tmp_path / "d", experiment))
    link.run()
    moved = {
        name
        for name, _, reply in link.seen
        if wire.has_vector(reply) and wire.vector_of(reply).any()
    }
    assert moved == {"site-0", "site-1", "site-3"}
    assert largest_difference(link.folder, experiment) < 1e-5


def test_a_deployed_run_is_an_ordinary_folder_with_exact_secure_noise(private, with_report):
    DirectLink(private).run()
    folder = private / "runs/experiment"
    summary = fedpriv.load(folder).summary
    assert summary["privacy"][1]["epsilon"] == pytest.approx(epsilon_of_rounds(4), rel=1e-3)
    assert spent(private) == pytest.approx(summary["privacy"][1]["epsilon"])
    assert (summary["mechanism"]["randomness"], summary["data"]["train_rows"]) == ("secure", None)
    assert "update_norm" not in summary["not_private"]
    report = (folder / "report.html").read_text()
    assert "drawn exactly" in report
    assert "This was a deployment" in report


def test_noise_that_is_floating_point_is_called_so(small_data, tmp_path, with_report):
    folder = write(tmp_path / "d", images(small_data, privacy=LOCAL | {"randomizer": "laplace"}))
    DirectLink(folder).run()
    assert "The noise is floating-point" in (folder / "runs/experiment/report.html").read_text()


def test_zero_updates_give_independent_noise_that_no_bundle_or_seed_repeats(small_data, tmp_path):
    """Each of 20 statistics lies in a range that correct code leaves once in 10^8 tries."""
    experiment = images(small_data, privacy=LOCAL, training={"learning_rate": 0.0})
    link = DirectLink(write(tmp_path / "d", experiment))
    link.run()
    noises = [wire.vector_of(reply) for *_, reply in link.seen if wire.has_vector(reply)]
    assert len(noises) == 4
    for state in link.folder.glob("site-0/state/*.*"):
        state.unlink()
    (link.folder / "site-0/state/ledger.json").write_text("{}")
    noises.append(wire.vector_of(DirectLink(link.folder).ask("site-0", 1)))
    seeded = Randomness(0).secret("client noise train", client=0, round=1).normal(7850)
    limit = stats.norm.isf(0.5e-8) / np.sqrt(7850)
    assert np.abs(np.corrcoef([*noises, seeded]) - np.eye(6)).max() < limit
    assert np.abs(np.std(noises, axis=1) / 1.5 - 1).max() < limit / np.sqrt(2)


def test_a_message_cannot_talk_a_site_out_of_its_noise(private):
    pleas = {"clip-norm": 1e9, "noise_multiplier": 0.0, "mode": "none", "randomizer": "none"}
    reply = DirectLink(private).ask("site-0", 1, **pleas)
    assert list(reply.content) == ["arrays"]
    assert np.std(wire.vector_of(reply)) == pytest.approx(1.5, rel=0.1)


def test_running_without_privacy_must_be_asked_for(small_data, tmp_path):
    folder = write(tmp_path / "d", images(small_data))
    edit(folder / "site-0/site.toml", protect_against=None)
    with pytest.raises(fedpriv.InputError, match=r"site\.toml, max_epsilon is missing"):
        node_app(folder / "site-0")


@pytest.mark.parametrize(
    "privacy",
    [
        {"mode": "none"},
        LOCAL | {"mode": "central"},
        LOCAL | {"noise_multiplier": 2.9},
        LOCAL | {"unit": "record"},
    ],
)
def test_a_site_refuses_a_run_against_its_policy_before_any_charge(privacy, private, small_data):
    write_next(private, images(small_data, privacy=privacy))
    link = DirectLink(private)
    with pytest.raises(fedpriv.RunError, match=r"site-0 \(the run is against its policy\)"):
        link.run()
    assert refusal(link.ask("site-0", 1)) == "AGAINST_POLICY"
    assert not list(private.glob("runs/*"))


def test_a_site_refuses_a_bundle_that_it_has_not_pinned(private):
    link = DirectLink(private)
    link.bundle = Agreement(link.bundle.files | {"extra.py": b"print('hello')"})
    assert refusal(link.ask("site-0", 1)) == "NOT_PINNED"


def test_a_site_loads_no_plugin_that_has_changed_since_it_was_pinned(small_data, tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\n\n"
        "def make():\n    return nn.Sequential(nn.Flatten(), nn.Linear(784, 10))\n"
    )
    experiment = images(small_data, model={"name": f"{tmp_path / 'net.py'}:make"})
    folder = write(tmp_path / "d", experiment)
    DirectLink(folder).run()
    assert largest_difference(folder, experiment) < 1e-5
    with (folder / "site-0/app/plugins/0/net.py").open("a") as plugin:
        plugin.write(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    with pytest.raises(fedpriv.InputError, match=Agreement.read(folder / "site-0").digest):
        node_app(folder / "site-0")
    assert not (tmp_path / "ran").exists()


def test_a_site_answers_a_round_once_even_across_a_restart(private):
    link = DirectLink(private)
    asked = (2, 2, 1, 5, 0, "3", 3)
    replies = [link.ask("site-0", round, attempt=n) for n, round in enumerate(asked)]
    assert [refusal(reply) is None for reply in replies] == [1, 0, 0, 0, 0, 0, 1]
    link, before = DirectLink(private), spent(private)
    again = link.ask("site-0", 3, attempt=6)
    assert wire.vector_of(again).tobytes() == wire.vector_of(replies[-1]).tobytes()
    assert spent(private) == before
    assert [refusal(link.ask("site-0", r)) for r in (3, 4)] == ["REPEATED", None]
    assert refusal(link.ask("site-0", 3, attempt=6)) == "REPEATED"


def test_a_site_that_trusts_the_server_still_answers_a_round_once(small_data, tmp_path):
    link = DirectLink(
        write(tmp_path / "d", images(small_data, privacy=LOCAL | {"mode": "central"}))
    )
    assert [refusal(link.ask("site-0", 1, attempt=n)) for n in range(2)] == [None, "REPEATED"]


def test_a_site_stops_before_the_round_that_would_exceed_its_budget(private):
    edit(
        private / "site-0/site.toml", max_epsilon=(epsilon_of_rounds(2) + epsilon_of_rounds(3)) / 2
    )
    summary = DirectLink(private).run().summary
    answered = [next(iter(ledger_of(private / s).values()))["rounds"] for s in ("site-0", "site-1")]
    assert answered == [[1, 2], [1, 2, 3, 4]]
    assert spent(private) == pytest.approx(epsilon_of_rounds(2), rel=1e-3)
    assert summary["warnings"][-1] == (
        "site-0 was left out of 2 of the exchanges, because the round would exceed its budget."
    )


def test_a_budget_spans_runs_and_deployments(private, small_data, tmp_path):
    def filtered(rounds):
        event = DpEvent(law="gaussian", noise_multiplier=3.0)
        return filtered_epsilon([[{event: rounds}]], "replace", 1e-6)

    roomy = (filtered(7) + filtered(8)) / 2
    edit(private / "site-0/site.toml", max_epsilon=roomy)
    DirectLink(private).run()
    write_next(private, images(small_data, privacy=LOCAL))
    link = DirectLink(private)
    link.run()
    assert refusals(link) == {("site-1", "OVER_BUDGET")}
    assert spent(private) == filtered(6)

    other = write(tmp_path / "other", images(small_data, privacy=LOCAL))
    ledger = str(private / "site-0/state/ledger.json")
    edit(other / "site-0/site.toml", max_epsilon=roomy, ledger=ledger)
    link = DirectLink(other)
    assert [refusal(link.ask("site-0", r)) for r in (1, 2)] == [None, "OVER_BUDGET"]


def test_a_run_without_privacy_leaves_no_budget_for_a_later_one(small_data, tmp_path, private):
    plain = write(tmp_path / "plain", images(small_data))
    DirectLink(plain).run()
    edit(private / "site-0/site.toml", ledger=str(plain / "site-0/state/ledger.json"))
    assert refusal(DirectLink(private).ask("site-0", 1)) == "OVER_BUDGET"


def test_central_noise_is_charged_for_the_rounds_that_a_site_sits_out(small_data, tmp_path):
    sampled = {"rounds": 6, "sampling": {"rate": 0.3}}
    privacy = {"mode": "central", "epsilon": 2.0, "delta": 1e-5}
    folder = write(tmp_path / "d", images(small_data, privacy=privacy, **sampled))
    summary = DirectLink(folder).run().summary
    assert spent(folder) == pytest.approx(summary["privacy"][0]["epsilon"])
    write_next(folder, images(small_data, privacy=privacy, **sampled))
    with pytest.raises(fedpriv.RunError, match="would exceed its budget"):
        DirectLink(folder).run()


@pytest.mark.parametrize("name", ["ledger.json", "*.msgpack"])
def test_a_site_will_not_start_afresh_from_a_damaged_file(name, private):
    DirectLink(private).ask("site-0", 1)
    (path,) = (private / "site-0/state").glob(name)
    path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(fedpriv.InputError, match="Restore it from a copy"):
        node_app(private / "site-0")


def test_a_sites_file_is_a_store_of_one_client_and_is_refused_wherever_it_is_cut(tmp_path):
    state, path = SiteState(tmp_path, "run", 3, SECRET), tmp_path / "state/run.msgpack"
    state.records.update(half=wire.pack(np.ones(2)), keys=ConfigRecord({"key": STRANGERS_KEY}))
    state.take_turn(1, "train")
    state.save()
    (store := StateStore()).load(path)
    assert store[wire.node_of(3)]["half"] == state.records["half"]
    assert dict(SiteState(tmp_path, "run", 3, SECRET).records) == dict(state.records)
    whole = path.read_bytes()
    assert STRANGERS_KEY not in whole
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(fedpriv.InputError, match=r"run\.msgpack cannot be read"):
            SiteState(tmp_path, "run", 3, SECRET)


def test_a_stored_sites_arrays_and_turn_pass_into_its_new_file(tmp_path):
    party = shutil.copytree(ROOT / "tests/stored/0.1.0/deployment-local/site-1", tmp_path / "s")
    (old,) = party.glob("state/*.safetensors")
    expected = {f"client/1/{name}": values for name, values in load_file(old).items()}
    assert expected
    SiteState(party, old.stem, 1, SECRET).save()
    old.write_bytes(old.read_bytes()[:20])
    state = SiteState(party, old.stem, 1, SECRET)
    np.testing.assert_equal(named_arrays({wire.node_of(1): state.records}), expected)
    with pytest.raises(RefusedError, match="train in round 2"):
        state.take_turn(2, "train")
    old.with_suffix(".msgpack").unlink()
    with pytest.raises(fedpriv.InputError, match=f"{old.name} cannot be read"):
        SiteState(party, old.stem, 1, SECRET)


@pytest.mark.parametrize("name", ["cafcor", "private-fedrep"])
def test_momentum_and_heads_outlast_a_restart_before_every_message(name, small_data, tmp_path):
    experiment = five_strategies(small_data)[name]
    if name == "private-fedrep":
        experiment["strategy"]["warm_start"] = 0.5
    link = DirectLink(write(tmp_path / "d", experiment))
    link.meddle = lambda site, _: link.apps.update({site: node_app(link.folder / site)})
    link.run()
    assert largest_difference(link.folder, experiment) < 1e-5


def test_a_failure_in_training_looks_like_any_other_reply(small_data, tmp_path, caplog):
    (tmp_path / "net.py").write_text(
        "import os\nfrom torch import nn\n\n"
        "class Net(nn.Linear):\n"
        "    def forward(self, rows):\n"
        "        if os.path.exists('begun'):\n"
        "            raise ValueError('a private value')\n"
        "        return super().forward(rows.flatten(1))\n\n"
        "def make():\n    return Net(784, 10)\n"
    )
    tables = {"model": {"name": f"{tmp_path / 'net.py'}:make"}, "rounds": 3}
    link = DirectLink(write(tmp_path / "d", images(small_data, privacy=LOCAL, **tables)))
    link.ask("site-0", 1)
    (tmp_path / "begun").touch()
    reply = link.ask("site-0", 2)
    assert list(reply.content) == ["arrays"]
    assert np.std(wire.vector_of(reply)) == pytest.approx(1.5, rel=0.1)
    assert "a private value" in caplog.text
    assert refusal(link.ask("site-0", 3, kind="evaluate")) == "FAILED"


def swap_public_key(name, message):
    config = wire.config_of(message)
    if wire.PUBLIC_KEYS in config:
        config[wire.PUBLIC_KEYS] = [*config[wire.PUBLIC_KEYS][:-1], STRANGERS_KEY]


def swap_advertised_keys(name, message):
    if message.metadata.message_type == "query.share":
        keys = dict.fromkeys(wire.by_client(message, 96), 3 * STRANGERS_KEY)
        message.content[wire.PROTOCOL] = wire.pack_by_client(keys)


def swap_helper_key(name, message):
    if "helper_key" in wire.config_of(message):
        wire.config_of(message)["helper_key"] = STRANGERS_KEY


def swap_boxes(name, message):
    if message.metadata.message_type == "query.retrieve":
        parts = wire.unpack_state(message.content[wire.PROTOCOL])
        parts["boxes"][-1] = parts["boxes"][0]
        message.content[wire.PROTOCOL] = wire.pack_state(parts)


@pytest.mark.parametrize(
    ("name", "meddle", "refuser"),
    [
        ("cafcor", swap_public_key, "site-0"),
        ("fedavg", swap_advertised_keys, "site-0"),
        ("secemb", swap_helper_key, "site-0"),
        ("secemb", swap_boxes, "helper"),
    ],
)
def test_a_node_takes_no_key_on_the_servers_word(name, meddle, refuser, small_data, tmp_path):
    link = DirectLink(write(tmp_path / "d", five_strategies(small_data)[name]))
    link.meddle = meddle
    assert link.run().summary["cost"]["client_updates"] == 0
    assert (refuser, "UNKNOWN_KEY") in refusals(link)


def test_the_second_server_sums_no_words_that_the_first_has_changed(small_data, tmp_path):
    def shift_final_words(name, message):
        if message.metadata.message_type == "query.sum":
            parts = wire.unpack_state(message.content[wire.PROTOCOL])
            parts["final"][0] += 2**30
            message.content[wire.PROTOCOL] = wire.pack_state(parts)

    link = DirectLink(write(tmp_path / "d", five_strategies(small_data)["secemb"]))
    link.meddle = shift_final_words
    link.run()
    sums = [refusal(reply) for _, asked, reply in link.seen if wire.phase_of(asked) == "sum"]
    assert sums == ["UNKNOWN_KEY"] * 2


def test_sites_that_are_told_different_survivors_reveal_nothing(small_data, tmp_path):
    def leave_out_the_next(name, message):
        if wire.phase_of(message) == "confirm":
            survivors = np.delete(np.arange(4, dtype=np.int32), int(name[-1]) - 1)
            message.content[wire.PROTOCOL] = wire.pack_state({"survivors": survivors})

    privacy = LOCAL | {"mode": "distributed", "dropout_share": 0.25}
    link = DirectLink(write(tmp_path / "d", images(small_data, 4, rounds=1, privacy=privacy)))
    link.meddle = leave_out_the_next
    link.run()
    confirmed = [(n, m, r) for n, m, r in link.seen if wire.phase_of(m) == "confirm"]
    signatures = {c: s for *_, reply in confirmed for c, s in wire.by_client(reply, 64).items()}
    assert len(signatures) == 4
    for name, asked, _ in confirmed:
        content = RecordDict({**asked.content, wire.PROTOCOL: wire.pack_by_client(signatures)})
        (reply,) = link.send_and_receive([Message(content, link.ids[name], "query.reveal")])
        assert refusal(reply) == "DECLINED"


def test_sites_use_the_complete_graph_and_count_all_colluders_in_any_cohort(small_data, tmp_path):
    experiment = images(
        small_data, 40, rounds=1, privacy=LOCAL | {"mode": "distributed", "dropout_share": 0.0}
    )
    experiment["sampling"] = {"name": "fixed", "clients_per_round": 8}
    folder = write(tmp_path / "d", experiment)
    keys = ("neighbours", "threshold", "colluders", "min_cohort", "trusts_server")
    for run, expected, words in (
        (DirectLink(folder).run(), [7, 8, 2, 4, False], "even if it withholds messages"),
        (fedpriv.run(experiment), [2, 2, 0, 2, True], "if it follows the protocol"),
    ):
        assert [run.summary["mechanism"]["secure_aggregation"][key] for key in keys] == expected
        assert words in run._repr_html_()


def test_the_run_starts_without_a_site_only_if_the_server_allows_it(private):
    link = DirectLink(private)
    del link.apps["site-1"]
    with pytest.raises(fedpriv.RunError, match=r"site-1 \(it was not connected\).*min_sites"):
        link.run()
    assert link.run(min_sites=1).summary["cost"]["client_updates"] == 4


def test_a_silent_site_does_not_hold_up_the_run(private):
    link = DirectLink(private)
    link.meddle = lambda name, message: (
        (name, wire.config_of(message).get(wire.ROUND)) != ("site-1", 2)
    )
    summary = link.run().summary
    assert summary["cost"]["client_updates"] == 7
    assert (
        "site-1 was left out of 1 of the exchanges, because it did not" in summary["warnings"][-1]
    )


def test_a_stored_deployment_goes_on_where_it_stopped(tmp_path, with_report):
    """Version 0.1.0 wrote it, and its server was killed at the end of round 2 of 4."""
    folder = shutil.copytree(ROOT / "tests/stored/0.1.0/deployment-local", tmp_path / "d")
    assert 0 < spent(folder) < 4
    link = DirectLink(folder)
    assert refusal(link.ask("site-0", 2, size=6)) == "REPEATED"
    run = link.run()
    assert [line.get("lost", False) for line in run.metrics] == [False, True, False, False]
    assert run.summary["privacy"][1]["epsilon"] == pytest.approx(spent(folder))
    assert next(iter(ledger_of(folder / "site-1").values()))["rounds"] == [1, 2, 3, 4]
    assert fedpriv.verify(folder / "runs/experiment")
    assert run.summary["mechanism"]["simulated_because"] == ["dealt"]


def test_a_stored_secure_sum_goes_on_with_the_round_of_signatures(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/0.1.0/deployment-distributed", tmp_path / "d")
    link = DirectLink(folder)
    run = link.run()
    assert (run.summary["status"], refusals(link)) == ("completed", set())
    assert [wire.phase_of(asked) for _, asked, _ in link.seen[-6::3]] == ["confirm", "reveal"]
    assert not any("never unmasked" in warning for warning in run.summary["warnings"])
    assert fedpriv.verify(folder / "runs/experiment")
