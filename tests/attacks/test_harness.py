"""What holds for every attack: what it can reach, what it changes, and how it is judged."""

import base64
import gc
import io
import json
import re
import types

import numpy as np
import pytest
from matplotlib.image import imread

import fedpriv
from fedpriv.attacks import findings
from fedpriv.attacks.methods.active_membership import ActiveMembership
from fedpriv.attacks.methods.inversion import Inversion
from fedpriv.attacks.methods.membership import Membership
from fedpriv.attacks.methods.property_inference import PropertyInference
from fedpriv.privacy.accountant import Ceiling
from support import CENTRAL, LOCAL, leakage_of, local_noise, played, uploads_in

GAMES = {"name": "active-membership", "features": 4, "games": 200}
EVERY_KIND = [
    {"name": "membership", "references": 2},
    {"name": "inversion"},
    {"name": "inversion", "method": "imprint", "view": "aggregate", "bins": 8},
    {"name": "property", "shadows": 4},
    GAMES,
]
ONE_IMAGE_EACH = {"data__clients": 300, "training__steps": 1}


def spy_on(monkeypatch, kind, method):
    views, real = [], getattr(kind, method)
    monkeypatch.setattr(kind, method, lambda self, view: views.append(view) or real(self, view))
    return views


def reachable_from(root):
    found, waiting = {}, [root]
    while waiting:
        thing = waiting.pop()
        if id(thing) not in found and not isinstance(thing, type | types.ModuleType):
            found[id(thing)] = thing
            waiting += [thing.base] if isinstance(thing, np.ndarray) else gc.get_referents(thing)
    return list(found.values())


def test_a_view_leads_to_no_training_row_no_part_of_the_run_and_no_seed(tiny, monkeypatch):
    kinds = {
        Membership: "guess",
        Inversion: "guess",
        PropertyInference: "guess",
        ActiveMembership: "trap",
    }
    spies = [spy_on(monkeypatch, kind, method) for kind, method in kinds.items()]
    leakage_of(tiny, *EVERY_KIND, privacy=local_noise(1.0), seed=987654321, data__clients=9)
    assert all(spies)
    things = reachable_from(spies)
    homes = {type(thing).__module__ for thing in things}
    assert {home for home in homes if home.startswith(("fedpriv", "flwr"))} == {
        "fedpriv.attacks.interface",
        "fedpriv.attacks.methods.inversion",
        "fedpriv.randomness",
    }
    assert not any(isinstance(thing, types.FunctionType | types.MethodType) for thing in things)
    assert not any(isinstance(thing, int) and thing == 987654321 for thing in things)
    images = [t for t in things if isinstance(t, np.ndarray) and t.shape[1:] == (1, 28, 28)]
    assert {len(some) for some in images} == {100}


def test_the_order_of_the_candidates_tells_nothing(tiny, sample_plugins):
    for unit in ("record", "client"):
        found = leakage_of(tiny, {"name": "by-position", "unit": unit}, data__clients=300)
        assert abs(found["value"] - 0.5) < 0.17


@pytest.mark.parametrize("strategy", ["fedavg", "cafcor", "private-fedrep"])
def test_a_view_holds_the_messages_really_sent_and_no_others(tiny, monkeypatch, strategy):
    changes = LOCAL | {"strategy.name": strategy, "model.name": "mlp", "data.clients": 300}
    _, exchanged = played(tiny, changes)
    sent = np.concatenate(
        [np.atleast_2d(rows) for _, rows in sorted(uploads_in(exchanged).items())]
    )
    views = spy_on(monkeypatch, Inversion, "guess")
    attacks = {"name": "inversion", "clients": 3}, {"name": "inversion", "view": "aggregate"}
    leakage_of(tiny, *attacks, **changes)
    single, _, summed, _ = (view.sightings for view in views)
    assert len(single) == 3
    assert all(np.array_equal(seen.update, sent[seen.clients[0]]) for seen in single)
    assert [len(seen.clients) for seen in summed] == [300]
    assert summed[0].update == pytest.approx(sent.sum(axis=0), abs=1e-3)


def test_a_plugin_that_watches_the_models_is_shown_no_client(tiny, sample_plugins):
    found = leakage_of(tiny, {"name": "watching-models"}, **CENTRAL)
    assert (found["observer"], found["ceiling_from"]["observer"]) == ("public", "public")
    assert (found["value"], found["clients_seen"]) == (2, 0)


@pytest.mark.parametrize("mode", [CENTRAL, LOCAL | {"privacy.mode": "correlated"}])
def test_attacks_change_nothing_in_the_run(tiny, tmp_path, mode):
    changes = mode | {"model.name": "sample_plugins:with_dropout", "sampling.rate": 0.8}
    plain = fedpriv.run(tiny, overrides=changes, out="plain")
    attacked = fedpriv.run(tiny, overrides=changes | {"attacks": EVERY_KIND}, out="attacked")
    assert "not applicable" not in {found["verdict"] for found in attacked.summary["leakage"]}
    for name in ("model.safetensors", "ledger.jsonl", "metrics.jsonl", "checkpoint.safetensors"):
        ours, theirs = ((tmp_path / run / name).read_bytes() for run in ("plain", "attacked"))
        assert ours == theirs
    assert plain.summary["cost"]["bytes_up"] == attacked.summary["cost"]["bytes_up"]
    assert not (tmp_path / "plain/views.safetensors").exists()


@pytest.mark.parametrize(
    "changes",
    [
        CENTRAL | {"privacy.secure_aggregation": True},
        CENTRAL | {"privacy.mode": "distributed"},
        LOCAL
        | {
            "strategy.name": "local-only",
            "privacy.mode": "correlated",
            "privacy.masks": "pairwise",
        },
    ],
)
def test_a_view_that_the_run_does_not_expose_is_not_applicable(tiny, changes):
    names = "inversion", "property", "rated-items"
    attacks = ({"name": name, "view": "client_update"} for name in names)
    for found in leakage_of(tiny, *attacks, GAMES, **changes):
        assert (found["verdict"], found["value"]) == ("not applicable", None)
        assert found["reason"]


@pytest.mark.parametrize(
    ("changes", "view"),
    [
        (LOCAL, "client_update"),
        (CENTRAL | {"privacy.secure_aggregation": True}, "aggregate"),
        (CENTRAL | {"privacy.mode": "distributed"}, "aggregate"),
    ],
)
def test_an_attack_that_names_no_view_takes_the_one_that_the_run_exposes(tiny, changes, view):
    attacks = {"name": "inversion", "method": "labels"}, {"name": "property", "shadows": 4}
    for found in leakage_of(tiny, *attacks, **changes):
        assert (found["view"], found["options"]["view"]) == (view, view)
        assert found["verdict"] != "not applicable"


def test_the_usual_attacks_get_through_a_secure_sum_without_noise(tiny):
    hidden = {"privacy.secure_aggregation": True, "privacy.clip_norm": 1.0}
    changes = hidden | {"data.clients": 10, "data.rows_per_client": 2}
    fedpriv.run(tiny, overrides=changes, out="run")
    model, *on_messages = fedpriv.attack("run").summary["leakage"]
    assert [found["view"] for found in on_messages] == ["aggregate"] * 3
    assert "not applicable" not in {found["verdict"] for found in (model, *on_messages)}
    assert (on_messages[1]["active"], on_messages[1]["verdict"]) == (True, "leakage found")


def test_data_without_test_rows_leaves_the_attacker_nothing_of_its_own():
    found = leakage_of("private-fedrep", {"name": "inversion"}, data__clients=20, rounds=1)
    assert "no test rows" in found["reason"]


def test_a_trusted_server_has_no_ceiling_and_a_sweep_shows_what_local_noise_would_do(tiny):
    attack = {"name": "inversion", "noise_sweep": [1.0]}
    found = leakage_of(tiny, attack, **CENTRAL | ONE_IMAGE_EACH)
    assert (found["verdict"], found["ceiling"]) == ("leakage found", None)
    (point,) = found["noise_sweep"]
    assert (point["mode"], point["verdict"]) == ("local", "inconclusive")
    assert point["ceiling_from"]["observer"] == "server"


@pytest.mark.parametrize("attack", [GAMES, {"name": "inversion", "clients": 200}])
def test_a_result_above_its_ceiling_fails_the_run_loudly(tiny, sample_plugins, tmp_path, attack):
    privacy = {"mode": "local", "epsilon": 1.0, "randomizer": "no-noise"}
    changes = {"attacks": [attack], "privacy": privacy, "data.clients": 300}
    with pytest.raises(fedpriv.RunError, match="the claim is false"):
        fedpriv.run(tiny, overrides=changes, out="run")
    summary = fedpriv.load("run").summary
    assert (summary["status"], summary["leakage"][0]["verdict"]) == ("failed", "above the ceiling")
    assert "the claim is false" in summary["warnings"][0]
    assert "disproved claim" in (tmp_path / "run/report.html").read_text()
    with pytest.raises(fedpriv.RunError, match="the claim is false"):
        fedpriv.attack("run")


@pytest.mark.parametrize(("epsilon", "sets_a_limit"), [(1.0, True), (60.0, False)])
def test_the_report_says_when_a_guarantee_limits_nothing(tiny, tmp_path, epsilon, sets_a_limit):
    changes = {"attacks": [GAMES], "privacy": {"mode": "local", "epsilon": epsilon}}
    fedpriv.run(tiny, overrides=changes, out="run")
    page = (tmp_path / "run/report.html").read_text()
    assert ("can expect more than" in page) == sets_a_limit
    assert ("too weak to set a useful limit" in page) != sets_a_limit


def test_a_test_that_sits_exactly_at_its_ceiling_raises_no_alarm():
    generator, rate = np.random.default_rng(0), 1 / (1 + np.e)
    for _ in range(300):
        hits, false_hits = generator.random((2, 500)) < [[1 - rate], [rate]]
        assert not findings.against_ceiling(hits, false_hits, Ceiling.pure(1.0))[1]


def test_recorded_views_stay_within_their_limit_however_long_the_run(tiny, tmp_path):
    attacks = [{"name": "inversion", "clients": 300}, {"name": "membership", "references": 2}]
    changes = {"rounds": 12, "data.clients": 300, "sampling.rate": 0.1, "attacks": attacks}
    run = fedpriv.run(tiny, overrides=changes | {"evaluation.view_megabytes": 0.5}, out="run")
    assert 0.45e6 < (tmp_path / "run/views.safetensors").stat().st_size < 0.51e6
    assert run.summary["leakage"][0]["messages"] == 14
    assert "view_megabytes" in run.summary["warnings"][-1]


@pytest.mark.parametrize(
    ("attack", "changes", "named"),
    [
        ({"name": "inversion", "first_round": 3}, {}, "first_round = 3"),
        ({"name": "inversion", "view": "final_model"}, {}, "attacks.view"),
        (
            {"name": "inversion", "method": "imprint", "first_round": 2},
            {},
            "Remove attacks.first_round",
        ),
        ({"name": "membership", "method": "lira", "references": 2}, {}, "at least 4"),
        (
            {"name": "membership", "noise_sweep": [1e-9]},
            CENTRAL | {"privacy.mode": "distributed"},
            "noise_sweep",
        ),
    ],
)
def test_an_attack_that_cannot_be_run_is_refused_before_any_work(
    tiny, tmp_path, attack, changes, named
):
    with pytest.raises(fedpriv.InputError, match=named):
        fedpriv.run(tiny, overrides=changes | {"attacks": [attack]}, out="run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_ready_experiment_recovers_images_only_without_noise(command, tmp_path):
    quicker = [f"--unset=attacks.{number}.noise_sweep" for number in (1, 2)]
    assert command("run", "leakage", "--set=attacks.3.epsilon_sweep=[4]", *quicker).status == 0
    summary = json.loads((tmp_path / "runs/leakage/summary.json").read_text())
    images, _, with_noise, with_grr = summary["leakage"]
    assert 7.9 < summary["privacy"][1]["epsilon"] <= 8
    assert images["control"]["interval"][0] > 40
    assert (images["verdict"], images["share_recovered"]) == ("inconclusive", 0)
    assert with_noise["verdict"] == with_grr["verdict"] == "leakage found"
    page = (tmp_path / "runs/leakage/report.html").read_text()
    for part in ("For a privacy reviewer", "Leakage against noise", "paper&#39;s bounds"):
        assert part in page
    pictures = [
        imread(io.BytesIO(base64.b64decode(text)))
        for text in re.findall('data:image/png;base64,([^"]+)', page)
    ]
    originals, noisy, same_originals, recovered = np.reshape(pictures, (4, 6, -1))
    assert np.array_equal(originals, same_originals)
    assert np.abs(recovered - originals).max() < 0.01 < np.abs(noisy - originals).mean()
