"""The budget, and the rules that users write."""

import json

import pytest
import tomli_w
from faults import faults, rounds_with, small

import fedpriv
from fedpriv.attacks.harness import target_run
from fedpriv.engine import wire
from fedpriv.experiment.schema import load_experiment
from fedpriv.guard import admission
from fedpriv.ledger.entries import Ledger
from fedpriv.plugins import StepStrategy
from fedpriv.privacy.events import DpEvent
from support import federation_of, next_grid, read_lines, weights_of

NOISE = {"noise_multiplier": 2.0, "delta": 1e-5, "clip_norm": 0.5}
CENTRAL, LOCAL = NOISE | {"mode": "central"}, NOISE | {"mode": "local"}
CAPPED = small(40, privacy=CENTRAL, sampling={"rate": 0.25}, guard={"max_epsilon": 3})


def rule(metric, op, threshold, action, **more):
    return {
        "id": "mine",
        "metric": metric,
        "op": op,
        "threshold": threshold,
        "action": action,
    } | more


def ruled(*rules, **tables):
    return small(guard={"rules": list(rules)}, **tables)


def price(rounds, rate=0.25):
    sampling = "poisson" if rate < 1 else "all"
    return fedpriv.epsilon(
        sampling=sampling, rate=rate, noise_multiplier=2, rounds=rounds, delta=1e-5
    )


@pytest.mark.slow
def test_a_cap_of_3_stops_after_exactly_23_rounds(tmp_path, command):
    (tmp_path / "capped.toml").write_text(tomli_w.dumps(CAPPED))
    done = command("run", "capped.toml", "--out", "run")
    assert (done.status, "stopped after 23 rounds" in done.out) == (0, True)
    run, folder = fedpriv.load("run"), tmp_path / "run"
    assert run.summary["privacy"][0]["epsilon"] == pytest.approx(2.993, abs=1e-3)
    assert "epsilon would have been 3.05" in run.summary["guard"]["ending"]["detail"]
    assert rounds_with(folder, "charge") == rounds_with(folder, "release") == [*range(1, 24)]
    assert rounds_with(folder, "command", "STOP") == [24]
    assert run.metrics[-1]["epsilon"] == run.summary["privacy"][0]["epsilon"]
    assert "stopped the run at round 24" in (folder / "report.html").read_text()
    assert command("verify", "run").status == 0
    shorter = fedpriv.run(CAPPED, overrides={"rounds": 23, "guard": None})
    assert weights_of(run).tobytes() == weights_of(shorter).tobytes()
    ledger = (folder / "ledger.jsonl").read_bytes()
    assert fedpriv.run(out="run", resume=True).summary == run.summary
    assert (folder / "ledger.jsonl").read_bytes() == ledger
    for mode, rounds in (("covered", 0), ("retrain", 23)):
        assert command("forget", "run", "--client", "0", "--mode", mode, "--out", mode).status == 0
        assert len(rounds_with(tmp_path / mode, "release")) == rounds


@pytest.mark.parametrize(
    "tables",
    [
        {"privacy": LOCAL},
        {"privacy": LOCAL | {"unit": "record"}, "training": {"batch_size": 5}},
        {"privacy": CENTRAL | {"server_noise": "square-root"}},
        {"privacy": CENTRAL, "model": {"name": "subspace"}, "strategy": {"name": "private-fedrep"}},
    ],
    ids=["local", "records", "correlated server noise", "with an opening"],
)
def test_a_cap_lets_in_every_round_that_it_covers_and_no_other(tables):
    lines = fedpriv.run(small(**tables)).metrics
    cap = (lines[2]["epsilon"] + lines[3]["epsilon"]) / 2
    summary = fedpriv.run(small(guard={"max_epsilon": cap}, **tables)).summary
    assert (summary["status"], summary["rounds"]) == ("stopped", 3)
    assert summary["privacy"][0]["epsilon"] == lines[2]["epsilon"]


@pytest.mark.parametrize(
    ("privacy", "most"), [({"noise_multiplier": 30.0}, 12), ({"epsilon": 3}, 0)]
)
def test_epsilon_is_not_priced_round_by_round(monkeypatch, privacy, most):
    prices, price_one = [], admission.Forecast._price
    monkeypatch.setattr(admission.Forecast, "_price", lambda *a: prices.append(0) or price_one(*a))
    guard = {"max_epsilon": 2} if most else {}
    federation = federation_of(small(300, privacy={"mode": "central", **privacy}, guard=guard))
    while federation.goes_on():
        next_grid(federation)
        federation.round += 1
    assert federation.round > 200
    assert federation.guard.status == ("stopped" if most else "completed")
    assert len(prices) <= most


def test_a_charge_outside_the_plan_is_priced_and_aborts_the_run():
    ledger = Ledger("test")
    federation = federation_of(small(privacy={"mode": "central", "epsilon": 3}), ledger=ledger)
    federation.run_round()
    ledger.charge(1, DpEvent(law="gaussian", noise_multiplier=0.5), clip_norm=1, clients=None)
    assert not federation.goes_on()
    assert (federation.guard.status, federation.guard.memory.ending.rule) == (
        "aborted",
        "overspent",
    )


def test_a_client_past_its_own_budget_is_retired_once_and_never_asked_again(tmp_path):
    privacy = LOCAL | {"client_budget": 7.0}
    with faults() as asked:
        summary = fedpriv.run(small(12, privacy=privacy, sampling={"rate": 0.6}), out="run").summary
    cap = summary["mechanism"]["max_participations"]
    assert [sum(c == client for _, c in asked) for client in range(6)] == [cap] * 6
    assert summary["privacy"][1]["epsilon"] <= 7
    commands = [
        e["body"] for e in read_lines(tmp_path / "run/ledger.jsonl") if e["type"] == "command"
    ]
    assert sorted(client for body in commands for client in body["clients"]) == [*range(6)]
    assert (summary["status"], summary["guard"]["retired"]) == ("completed", 6)


def test_the_admit_entry_holds_the_built_in_rules_and_the_users(tmp_path):
    mine = rule("epsilon", ">", price(2, 1) + 0.01, "WARN", on="next", id="<b>half</b>")
    run = fedpriv.run(
        small(4, privacy=CENTRAL, guard={"max_epsilon": 9, "rules": [mine]}), out="run"
    )
    admitted = read_lines(tmp_path / "run/ledger.jsonl")[0]["body"]["rules"]
    budget = {"metric": "epsilon", "op": ">", "threshold": "9.0", "on": "next", "action": "STOP"}
    assert {"id": "budget", **budget} in admitted
    assert admitted[-1] == mine | {"threshold": repr(mine["threshold"])}
    assert (run.summary["status"], rounds_with(tmp_path / "run", "alert")) == ("completed", [3, 4])
    assert "&lt;b&gt;half" in (tmp_path / "run/report.html").read_text()
    again = load_experiment(tmp_path / "run/experiment.toml").rulebook.tables()
    assert again == run.summary["guard"]["rules"]


def test_an_experiment_without_the_table_has_the_content_that_it_always_had():
    assert "guard" not in load_experiment(small(guard={"rules": []})).content()


def test_a_skipped_model_leaves_no_trace_in_the_strategys_state():
    momentum = {"strategy": {"server_momentum": 0.9}, "privacy": CENTRAL}
    federation = federation_of(ruled(rule("model_change", ">", 0, "SKIP"), **momentum))
    before = federation.weights
    assert federation.run_round().is_withheld
    assert (federation.weights is before, federation.strategy.state) == (True, {})
    free = federation_of(small(**momentum))
    free.run_round()
    assert free.strategy.state


def test_of_several_rules_that_fire_the_gravest_decides(tmp_path):
    actions = ("WARN", "SKIP", "ABORT", "STOP")
    rules = [rule("replies", "<", 6, action, id=action) for action in actions]
    with faults({(2, 0): "silent"}):
        summary = fedpriv.run(ruled(*rules), out="run").summary
    entries = read_lines(tmp_path / "run/ledger.jsonl")
    assert [e["body"]["action"] for e in entries if e["type"] == "command"] == ["ABORT"]
    assert len(rounds_with(tmp_path / "run", "alert")) == 4
    assert (summary["status"], rounds_with(tmp_path / "run", "release")) == ("aborted", [1])


class Reporting(StepStrategy):
    guard_metrics = ("spread",)
    third: str = "number"

    def step(self, model, update):
        self.state["rounds"] = self.state.get("rounds", wire.octets(b"\0").sum()) + 1
        return model + update

    def metrics(self):
        third = {"number": {"spread": 9}, "nan": {"spread": "nan"}, "missing": {}}[self.third]
        return third if self.state["rounds"] == 3 else {"spread": 0}


@pytest.mark.parametrize(
    ("third", "status"), [("number", "completed"), ("nan", "aborted"), ("missing", "aborted")]
)
def test_a_rule_that_cannot_be_evaluated_aborts_whatever_its_action(tmp_path, third, status):
    strategy = {"name": Reporting, "third": third}
    with faults():
        run = fedpriv.run(
            ruled(rule("strategy.spread", ">", 1, "WARN"), strategy=strategy), out="run"
        )
    assert (run.summary["status"], rounds_with(tmp_path / "run", "alert")) == (status, [3])
    assert (3 in rounds_with(tmp_path / "run", "release")) == (status == "completed")
    assert fedpriv.verify("run").passed


FIXED = {"privacy": CENTRAL, "sampling": {"clients_per_round": 3}}
SQUARE_ROOT = {"privacy": CENTRAL | {"server_noise": "square-root"}}


@pytest.mark.parametrize(
    ("experiment", "words"),
    [
        (ruled(rule("epsilon", ">", 1, "STOP")), "has no epsilon"),
        (small(guard={"max_epsilon": 1}), "has nothing to limit"),
        (small(privacy=CENTRAL, guard={"max_epsilon": 0.1}), "does not cover one round"),
        (ruled(rule("replys", "<", 2, "SKIP")), 'Did you mean "replies"'),
        (ruled(rule("__import__('os').abort()", ">", 1, "WARN")), "which this run lacks"),
        (ruled(rule("strategy.spread", ">", 1, "WARN")), "which this run lacks"),
        (ruled(rule("participations", ">", 1, "RETIRE"), privacy=CENTRAL), "only where clients"),
        (ruled(rule("loss", "<", 1, "STOP"), privacy=LOCAL), "without noise"),
        (ruled(rule("replies", "<", 2, "SKIP"), privacy=CENTRAL), "stay secret"),
        (ruled(rule("cohort", "<", 2, "WARN"), privacy=CENTRAL), "stay secret"),
        (ruled(rule("bad_messages", ">", 0, "ABORT"), privacy=CENTRAL), "each client has"),
        (ruled(rule("model_change", "<", 1, "STOP"), privacy=LOCAL), "understate its cost"),
        (ruled(rule("bad_messages", ">", 0, "ISOLATE"), **FIXED), "displaced"),
        (small(guard={"isolate_after": 1}, **FIXED), "displaced"),
        (ruled(rule("round", "==", 2, "SKIP"), **SQUARE_ROOT), "take back"),
        (ruled(rule("replies", "<", 2, "ISOLATE")), "names no client"),
        (ruled(rule("replies", "<", 2, "SKIP", on="next")), "no forecast"),
        (ruled(rule("round", ">", 2, "WARN", id="drift")), "a built-in rule"),
        (ruled(*[rule("round", ">", 2, "WARN")] * 2), "two rules"),
        (ruled(rule("round", "<", 9, "STOP")), "before its first round"),
        (ruled(rule("round", "=>", 2, "WARN")), "guard.rules.0.op"),
        (ruled(rule("round", ">", 2, "stop")), '"STOP"'),
        (ruled(rule("round", ">", "2", "WARN")), "guard.rules.0.threshold"),
        (ruled(rule("round", ">", float("nan"), "WARN")), "finite number"),
        (small(guard={"rules": rule("round", ">", 2, "WARN")}), "[[guard.rules]]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_rule_that_cannot_be_kept_or_would_weaken_the_claim_is_refused(
    tmp_path, experiment, words
):
    with pytest.raises(fedpriv.InputError) as refused:
        fedpriv.run(experiment, out="run")
    assert words in str(refused.value)
    assert not (tmp_path / "run").exists()


def test_a_control_without_noise_plays_as_many_rounds_as_the_capped_run():
    control = target_run.undefended(load_experiment(CAPPED), keeps_clip=True)
    assert (control.plan.guarantee.mode, control.rulebook.last_round()) == ("none", 23)


def test_a_later_attack_plays_a_run_with_a_skipped_round_again(tiny):
    fedpriv.run(tiny | {"guard": {"rules": [rule("round", "==", 0, "SKIP")]}}, out="run")
    attack = {"name": "inversion", "method": "labels", "first_round": 2}
    summary = fedpriv.attack("run", attacks=[attack], replay=True).summary
    assert summary["leakage"][0]["value"] is not None
    assert not any("Played again" in told for told in summary["warnings"])


def test_a_study_scores_a_stopped_run_and_says_that_it_stopped():
    base = small(privacy=CENTRAL, guard={"max_epsilon": 6})
    variants = [{"name": "capped"}, {"name": "loose", "set": {"guard.max_epsilon": 99}}]
    study = fedpriv.compare({"base": base, "seeds": [0], "variants": variants})
    epsilons = [
        max(row)
        for row in json.loads(study.table.filter(like="epsilon").fillna(0).to_json(orient="values"))
    ]
    assert epsilons[0] <= 6 < epsilons[1]
    assert "stopped the run" in study._repr_html_()
