import numpy as np
import pytest
from flwr.app import ConfigRecord

import fedpriv
from fedpriv.clients import poisoners
from fedpriv.engine import wire
from fedpriv.engine.strategy import received_updates
from fedpriv.experiment.schema import load_experiment
from fedpriv.robustness import Scene
from fedpriv.strategies import caf
from support import CENTRAL, LOCAL, federation_of, next_grid, reference_cases, weights_of

HONEST = np.random.default_rng(0).standard_normal((18, 6)) + 1
READING = ["alie", "foe", "sign-flip", "mimic", "hidden-ascent"]


def scene(honest=HONEST, rule=None, descent=None):
    return Scene(size=6, attackers=2, honest=honest, rule=rule, clean_descent=lambda: descent)


def uploads(experiment, changes):
    federation = federation_of(experiment, changes | {"strategy.rule": "median"})
    arrays, grid = wire.pack(federation.weights), next_grid(federation)
    asked = federation.strategy.configure_train(1, arrays, ConfigRecord(), grid)
    return received_updates(grid.send_and_receive(asked))[1]


@pytest.mark.parametrize("case", reference_cases("aggregators.json"), ids=lambda c: c["name"])
def test_reference_attacks(case):
    attacks = {
        "alie": poisoners.ALittleIsEnough,
        "ipm": poisoners.FallOfEmpires,
        "sign_flip": poisoners.SignFlip,
    }
    for name, attack in attacks.items():
        forged = attack(clients=2).forge(scene(np.array(case["x"])))
        assert forged == pytest.approx(case["expected"][name], abs=1e-7, rel=1e-9)


@pytest.mark.parametrize("attack", [poisoners.ALittleIsEnough, poisoners.FallOfEmpires])
def test_a_tuned_attack_moves_the_rule_more_than_a_blunt_one(attack):
    def rule(forged):
        return caf(np.vstack([HONEST, forged, forged]), 2)

    def damage(tau):
        forged = attack(clients=2, tau=tau).forge(scene(rule=rule))
        return np.linalg.norm(rule(forged) - HONEST.mean(axis=0))

    assert damage("tuned") >= max(damage(0.1), damage(100.0))
    assert damage("tuned") > damage(100.0)


def test_hidden_ascent_climbs_as_far_as_the_honest_spread_allows():
    forged = poisoners.HiddenAscent(clients=2).forge(scene(descent=7 * np.eye(6)[0]))
    spread = np.linalg.eigvalsh(np.cov(HONEST.T, ddof=0))[-1]
    assert forged - HONEST.mean(axis=0) == pytest.approx(-0.9 * np.sqrt(spread * 10) * np.eye(6)[0])


def test_the_named_clients_attack_and_the_others_are_untouched(tiny):
    clean = uploads(tiny, {})
    attacked = uploads(tiny, {"poisoning": {"name": "mimic", "clients": [3, 0]}})
    assert np.array_equal(attacked, clean[[1, 1, 2, 1, 4]])


def test_label_flippers_train_on_flipped_labels(tiny):
    # From a zero start, flipping the labels mirrors the classes' rows of the update.
    clean = uploads(tiny, {})
    flipped = uploads(tiny, {"poisoning": {"name": "label-flip", "clients": [2]}})
    assert flipped[2, :7840].reshape(10, -1) == pytest.approx(
        clean[2, :7840].reshape(10, -1)[::-1], abs=1e-6
    )
    assert np.delete(flipped, 2, axis=0) == pytest.approx(np.delete(clean, 2, axis=0))


def test_the_report_sets_whom_the_rule_kept_beside_who_attacked(tiny):
    changes = {"poisoning": {"name": "foe", "tau": 50, "clients": [0, 3]}, "data.clients": 8}
    changes |= {"strategy.rule": "multi-krum", "sampling.clients_per_round": 7, "rounds": 4}
    run = fedpriv.run(tiny, overrides=changes)
    weights = dict(zip(*run.summary["rule_weights"].values(), strict=True))
    assert run.summary["poisoning"]["clients"] == [c for c in weights if not weights[c]] == [0, 3]
    assert "mean weight 0.00 malicious against" in repr(run)
    assert "Whom the rule kept" in run._repr_html_()


def test_a_tuned_attack_leaves_the_rules_state_alone(tiny):
    federation = federation_of(tiny, {"strategy": {"rule": "centered-clipping", "malicious": 1}})
    federation.strategy.preview(np.ones((5, 7850), dtype=np.float32))
    assert federation.strategy.state == {}
    changes = {"strategy.rule": "caf", "poisoning": {"name": "alie", "tau": "tuned", "clients": 2}}
    assert np.isfinite(weights_of(fedpriv.run(tiny, overrides=changes))).all()


@pytest.mark.parametrize("name", READING)
def test_reading_honest_replies_voids_a_claim_that_rests_on_the_sum(tiny, name):
    changes = {"privacy": {"mode": "central", "epsilon": 8}, "attacks": [{"name": "membership"}]}
    run = fedpriv.run(tiny, overrides=changes | {"poisoning": {"name": name, "clients": 1}})
    public, server, without = run.summary["privacy"]
    assert (public["observer"], public["epsilon"], server["epsilon"]) == ("public", None, None)
    assert without["observer"] == "public, were there no poisoners"
    assert 7.92 <= without["epsilon"] <= 8
    assert run.summary["leakage"][0]["ceiling"] is None
    assert run.metrics[-1]["epsilon"] is None


@pytest.mark.parametrize(
    ("privacy", "poisoning"),
    [
        (CENTRAL, {"name": "label-flip", "clients": 1}),
        (CENTRAL, {"name": "non-finite", "clients": 1}),
        (CENTRAL, {"name": "alie", "clients": 0}),
        (LOCAL, {"name": "alie", "clients": 1}),
    ],
)
def test_other_claims_stand(tiny, privacy, poisoning):
    changes = (privacy, privacy | {"poisoning": poisoning})
    clean, poisoned = (fedpriv.run(tiny, overrides=each).summary["privacy"] for each in changes)
    assert poisoned == clean
    assert clean[0]["epsilon"] > 0


def test_a_poisoner_that_declares_no_reading_is_shown_nothing(tiny, monkeypatch):
    seen = []
    monkeypatch.setattr(poisoners.NonFinite, "forge", lambda _, scene: seen.append(scene))
    fedpriv.run(tiny, overrides={"poisoning": {"name": "non-finite", "clients": 1}})
    assert len(seen[0].honest) == 0
    with pytest.raises(ValueError, match="reads_honest_replies"):
        seen[0].rule(np.zeros(7850))


@pytest.mark.parametrize(
    ("poisoning", "message"),
    [
        ({"name": "alie", "clients": 6}, "up to 5"),
        ({"name": "alie", "clients": [0, 5]}, "from 0 to 4"),
        ({"name": "alie", "clients": [1, 1]}, "distinct"),
        ({"name": "alie", "clients": True}, "a whole number .*, or a list"),
        ({"name": "alie"}, "poisoning.clients is missing"),
        ({"name": "alie", "clients": 1, "tau": "best"}, 'or "tuned"'),
        ({"clients": 1}, "poisoning.name is missing"),
    ],
)
def test_bad_poisoning_is_refused(tiny, poisoning, message):
    with pytest.raises(fedpriv.InputError, match=message):
        load_experiment(tiny | {"poisoning": poisoning})
