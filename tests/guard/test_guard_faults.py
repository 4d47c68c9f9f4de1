"""What the guard does about faulty clients and strategies, in whole runs."""

import hashlib
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from faults import OF_CLIENTS, OF_THE_SERVER, faults, rounds_with, small
from flower_apps import ForeignGrid, flat, shifting_client, zeros
from hypothesis import example, given, settings
from hypothesis import strategies as st
from resumable import differences, results_in, stopped

import fedpriv
from deployments import DirectLink, images, write
from fedpriv.deploy import keys
from fedpriv.engine import wire
from fedpriv.flower import PrivateStrategy
from fedpriv.guard.guard import first_illegal
from fedpriv.privacy.samplers import FixedSize
from support import federation_of, read_lines, weights_of

NOISE = {"noise_multiplier": 2.0, "clip_norm": 0.5}
CENTRAL, LOCAL = NOISE | {"mode": "central"}, NOISE | {"mode": "local"}
DISTRIBUTED = NOISE | {"mode": "distributed", "dropout_share": 0.2}
MASKED = NOISE | {"mode": "correlated"}
ROBUST = {"strategy": {"rule": "median", "malicious": 2}}


def silence(*rounds, clients=(0, 1)):
    return {(round, client): "silent" for round in rounds for client in clients}


@pytest.mark.parametrize("fault", ["nan", "short", "twice", "stale"])
@pytest.mark.parametrize(
    "tables",
    [
        {},
        {"privacy": CENTRAL},
        {"privacy": LOCAL, **ROBUST},
        {"privacy": DISTRIBUTED},
        {"privacy": MASKED},
    ],
    ids=["none", "central", "robust", "distributed", "correlated"],
)
def test_the_second_bad_message_isolates_its_sender(tables, fault):
    with faults({(1, 3): fault, (3, 3): fault, (2, 4): fault}) as asked:
        summary = fedpriv.run(small(5, **tables)).summary
    assert {round for round, client in asked if client == 3} == {1, 2, 3}
    assert {round for round, client in asked if client == 4} == {1, 2, 3, 4, 5}
    guard = summary["guard"]
    assert (summary["status"], guard.get("not_private", guard)["isolated"]) == ("completed", [3])


def test_a_cohort_that_isolation_makes_too_small_is_neither_sent_nor_charged(tmp_path):
    with faults({(1, 3): "short", (2, 3): "short"}):
        summary = fedpriv.run(small(privacy=DISTRIBUTED | {"min_cohort": 6}), out="run").summary
    assert rounds_with(tmp_path / "run", "charge") == [1, 2]
    assert (summary["guard"]["ending"]["rule"], summary["rounds"]) == ("no-progress", 5)


def test_a_bad_key_in_a_secure_sum_counts_like_a_bad_update():
    experiment = small(3, privacy=DISTRIBUTED | {"masks": "pairwise"})
    with faults({(1, 3): "garbled", (2, 3): "garbled"}) as asked:
        guard = fedpriv.run(experiment).summary["guard"]
    assert (guard["isolated"], (3, 3) in asked) == ([3], False)


def test_isolated_clients_still_count_as_the_malicious_that_a_rule_allows_for(tmp_path):
    with faults({(round, client): "nan" for round in (1, 2) for client in (0, 1)}):
        summary = fedpriv.run(small(**ROBUST), out="run").summary
    assert summary["guard"]["isolated"] == [0, 1]
    assert rounds_with(tmp_path / "run", "release") == [*range(1, 7)]


def test_under_central_dp_a_bad_update_is_a_zero_and_the_ledger_names_nobody(tmp_path):
    experiment = small(8, privacy=CENTRAL, sampling={"rate": 0.8})
    with faults({(round, client): "nan" for round in range(9) for client in (0, 1)}):
        bad = fedpriv.run(experiment, out="bad")
    with faults(silence(*range(9))):
        absent = fedpriv.run(experiment)
    assert weights_of(bad).tobytes() == weights_of(absent).tobytes()
    assert bad.summary["privacy"] == absent.summary["privacy"]
    assert bad.summary["guard"]["not_private"]["isolated"] == [0, 1]
    flags = [run.summary["guard"]["fired_on_private_data"] for run in (bad, absent)]
    assert flags == [True, False]
    assert any("covers the models alone" in told for told in bad.summary["warnings"])
    entries = [
        e for e in read_lines(tmp_path / "bad/ledger.jsonl") if e["type"] in ("alert", "command")
    ]
    assert {key for entry in entries for key in entry["body"]} == {"rule", "action", "private"}
    # Nor does the number of entries count the clients.
    assert len({(e["round"], e["type"], e["body"]["rule"]) for e in entries}) == len(entries)


def test_where_a_fixed_cohort_is_secret_bad_updates_are_dropped_and_nobody_is_isolated():
    experiment = small(privacy=CENTRAL, sampling={"clients_per_round": 5})
    with faults({(round, 0): "nan" for round in range(7)}) as asked:
        guard = fedpriv.run(experiment).summary["guard"]
    assert guard["fired"][0]["rounds"] == sum(client == 0 for _, client in asked) > 2
    assert (guard["not_private"]["isolated"], guard["fired_on_private_data"]) == ([], True)


@pytest.mark.parametrize(("adjacency", "has_claim"), [("zero-out", True), ("add-remove", False)])
def test_a_lost_sum_under_central_dp_is_noise_alone_and_voids_a_claim_that_ignored_it(
    tmp_path, adjacency, has_claim
):
    privacy = CENTRAL | {"secure_aggregation": True, "masks": "simulated", "adjacency": adjacency}
    with faults(silence(1, 2, 3, 4, clients=(0, 1, 2))):
        summary = fedpriv.run(small(4, privacy=privacy), out="run").summary
    assert rounds_with(tmp_path / "run", "release") == [1, 2, 3, 4]
    assert summary["guard"]["fired_on_private_data"]
    assert (summary["privacy"][0]["epsilon"] is not None) == has_claim
    assert any("no guarantee" in told for told in summary["warnings"]) != has_claim
    assert fedpriv.verify("run").passed


@pytest.mark.parametrize(
    "tables", [{"privacy": DISTRIBUTED}, {"privacy": LOCAL, **ROBUST}], ids=["sum", "rule"]
)
def test_a_round_without_quorum_is_skipped_and_the_third_in_a_row_aborts(tmp_path, tables):
    with faults(silence(1, 2, 4, 5, 6)):
        summary = fedpriv.run(small(8, **tables), out="run").summary
        patient = fedpriv.run(small(8, guard={"abort_after_skips": 4}, **tables)).summary
    folder = tmp_path / "run"
    assert (summary["status"], summary["rounds"], patient["status"]) == ("aborted", 6, "completed")
    assert rounds_with(folder, "command", "SKIP") == [1, 2, 4, 5]
    assert (rounds_with(folder, "release"), rounds_with(folder, "charge")) == ([3], [*range(1, 7)])


def test_an_aborted_run_exits_1_verifies_and_stays_as_it_is(tmp_path, command):
    experiment = small(9, privacy=DISTRIBUTED, sampling={"dropout_rate": 0.95})
    (tmp_path / "hopeless.toml").write_text(tomli_w.dumps(experiment))
    with faults():
        for resume in ([], ["--resume"]):
            done = command("run", "hopeless.toml", "--out", "run", *resume)
            assert (done.status, '"no-progress" aborted the run at round 3' in done.err) == (
                1,
                True,
            )
    assert rounds_with(tmp_path / "run", "charge") == [1, 2, 3]
    assert command("verify", "run").status == 0
    with pytest.raises(fedpriv.InputError, match="abort"):
        fedpriv.forget("run", client=0, mode="estimate")


@pytest.mark.parametrize(
    "tables",
    [
        {"privacy": DISTRIBUTED, "sampling": {"dropout_rate": 0.35}},
        {"strategy": {"rule": "median", "malicious": 1}, "sampling": {"rate": 0.35}},
    ],
    ids=["simulated dropouts", "small draws"],
)
def test_skips_that_the_experiment_asks_for_abort_nothing(tables):
    run = fedpriv.run(small(30, **tables))
    skips = "".join("x" if line.get("withheld") else "." for line in run.metrics)
    assert ("xxx" in skips, "." in skips, run.summary["status"]) == (True, True, "completed")


@pytest.mark.parametrize(
    ("setting", "meddle"),
    [
        ("noise", lambda f: object.__setattr__(f.strategy.facts.plan, "noise_multiplier", 0.1)),
        ("clip_norm", lambda f: setattr(f.noise, "clip_norm", 50.0)),
        ("sampling", lambda f: vars(f.sampler.plugin).update(clients_per_round=6)),
    ],
)
def test_a_drifted_setting_aborts_before_anything_is_sent(setting, meddle):
    federation = federation_of(small(privacy=CENTRAL, sampling={"clients_per_round": 3}))
    federation.run_round()
    meddle(federation)
    weights = federation.weights
    assert federation.run_round().is_withheld
    assert (federation.guard.status, federation.weights is weights) == ("aborted", True)
    assert f"({setting})" in federation.guard.memory.ending.detail
    assert federation.transport.traffic.client_updates == 3


def test_a_sampler_that_draws_more_than_it_promised_is_drift(monkeypatch):
    monkeypatch.setattr(FixedSize, "draw", lambda self, population, stream: [*range(population)])
    summary = fedpriv.run(small(privacy=CENTRAL, sampling={"clients_per_round": 3})).summary
    assert (summary["guard"]["ending"]["rule"], summary["cost"]["client_updates"]) == ("drift", 0)


TROUBLE = {(1, 5): "short", (3, 5): "short", (2, 4): "short", (6, 4): "short"} | silence(4, 5, 6)


@pytest.mark.parametrize("place", [("charge", 3), ("command", 3), ("charge", 5), ("ack", 6)])
def test_strikes_isolations_and_skips_outlast_a_kill(tmp_path, place):
    experiment = small(8, privacy=DISTRIBUTED)
    with faults(TROUBLE):
        guard = fedpriv.run(experiment, out="whole").summary["guard"]
        with stopped(*place):
            fedpriv.run(experiment, out="run")
        fedpriv.run(out="run", resume=True)
    assert (guard["isolated"], guard["ending"]["round"]) == ([5], 6)
    # An aborted run keeps whichever checkpoint it had made last.
    changed = differences(tmp_path / "run", results_in(tmp_path / "whole"))
    assert [name for name in changed if not name.startswith("checkpoint")] == []


@pytest.mark.parametrize("place", [("charge", 2), ("command", 4), ("ack", 4)])
def test_a_killed_secure_run_gets_no_refund_and_obeys_a_command_that_it_had_given(tmp_path, place):
    experiment = small(privacy=CENTRAL | {"randomness": "secure"}, guard={"max_epsilon": 4})
    with faults():
        with stopped(*place):
            fedpriv.run(experiment, out="run")
        summary = fedpriv.run(out="run", resume=True).summary
    folder = tmp_path / "run"
    assert (summary["status"], rounds_with(folder, "charge")) == ("stopped", [1, 2, 3])
    assert rounds_with(folder, "command", "STOP") == [4]
    assert fedpriv.verify("run").passed


def test_a_private_strategy_is_guarded_too():
    def shift(node, round):
        return np.nan if node == 0 else 0.01

    grid = ForeignGrid(shifting_client(shift), 3)
    strategy = PrivateStrategy(num_nodes=3, privacy=CENTRAL, guard={"max_epsilon": 12}, seed=0)
    result = strategy.start(grid, zeros(), num_rounds=40)
    last = strategy.guard["ending"]["round"] - 1
    assert (strategy.claims[0]["epsilon"] <= 12, np.isfinite(flat(result.arrays)).all()) == (
        True,
        True,
    )
    assert 2 < last < 40
    assert len(grid.asked) == 2 * last + 2
    never = {"id": "all", "metric": "replies", "op": "<", "threshold": 3, "action": "ABORT"}
    strict = PrivateStrategy(num_nodes=3, privacy={"mode": "none"}, guard={"rules": [never]})
    with pytest.raises(fedpriv.RunError, match='"all" aborted the run at round 1'):
        strict.start(grid, zeros())


@pytest.mark.slow
def test_a_deployed_site_with_wrong_signatures_is_isolated_and_the_rest_go_on(small_data, tmp_path):
    experiment = images(small_data, 4, rounds=3, privacy=DISTRIBUTED | {"dropout_share": 0.25})
    link = DirectLink(write(tmp_path / "d", experiment))
    answer = link.apps["site-2"].answer

    def answer_unsigned(message, bundle):
        reply = answer(message, bundle)
        reply.content.pop(keys.SIGNATURES, None)
        return reply

    link.apps["site-2"].answer = answer_unsigned
    with faults():
        run = link.run()
    rounds = {
        wire.config_of(asked).get(wire.ROUND) for name, asked, _ in link.seen if name == "site-2"
    }
    assert (run.summary["guard"]["isolated"], rounds - {None}) == ([2], {1, 2})
    assert not any(line.get("withheld") for line in run.metrics)


ROUNDS = 7
SETTINGS = [
    {},
    {"privacy": CENTRAL, "guard": {"max_epsilon": 5.5}},
    {"privacy": LOCAL | {"max_participations": 4}, "sampling": {"rate": 0.9}, **ROBUST},
    {"privacy": DISTRIBUTED, "strategy": {"server_momentum": 0.5}},
    {"privacy": MASKED | {"min_cohort": 4}, "sampling": {"rate": 0.7}},
    {
        "guard": {
            "rules": [
                {"id": "few", "metric": "replies", "op": "<", "threshold": 5, "action": "SKIP"},
                {"id": "fewer", "metric": "replies", "op": "<", "threshold": 3, "action": "STOP"},
            ]
        }
    },
]
A_ROUND = st.integers(1, ROUNDS)


@pytest.mark.slow
@settings(max_examples=40)
@given(
    tables=st.sampled_from(SETTINGS),
    of_clients=st.dictionaries(
        st.tuples(A_ROUND, st.integers(0, 5)), st.sampled_from(OF_CLIENTS), min_size=4, max_size=30
    ),
    of_the_server=st.dictionaries(A_ROUND, st.sampled_from(OF_THE_SERVER), max_size=1),
)
@example(tables=SETTINGS[1], of_clients={}, of_the_server={})
@example(tables=SETTINGS[3], of_clients=silence(2, 3, 4), of_the_server={})
@example(tables=SETTINGS[4], of_clients={(1, 0): "nan", (2, 0): "nan"}, of_the_server={})
def test_under_any_faults_a_run_ends_and_releases_nothing_that_a_rule_withheld(
    tables, of_clients, of_the_server
):
    with tempfile.TemporaryDirectory() as name, faults(of_clients, of_the_server) as asked:
        run, folder = fedpriv.run(small(ROUNDS, **tables), out=name), Path(name)
        entries, released = read_lines(folder / "ledger.jsonl"), rounds_with(folder, "release")
        skips, *endings = (rounds_with(folder, "command", a) for a in ("SKIP", "STOP", "ABORT"))
        assert fedpriv.verify(folder).passed
    ended = [round for rounds in endings for round in rounds]
    assert (entries[-1]["type"], first_illegal(entries)) == ("final", None)
    assert (run.summary["status"] == "completed") == (not ended)
    # Each round until the end was either released or withheld, and nothing came after the end.
    assert sorted(released + skips + ended) == [*range(1, min(ended, default=ROUNDS) + 1)]
    assert max((round or 0 for round, _ in asked), default=0) <= min(ended, default=ROUNDS)
    assert not of_the_server.keys() & set(released)
    if released:
        digests = [
            entry["body"]["weights_sha256"] for entry in entries if entry["type"] == "release"
        ]
        assert hashlib.sha256(weights_of(run).astype(np.float32)).hexdigest() == digests[-1]
