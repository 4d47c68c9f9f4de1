"""`fedpriv forget`: which mode a run gets, what each one gives, and what the new folder claims."""

import shutil
import tomllib
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from torch import nn
from visits import COLUMNS, experiment_for, saved, visits

import fedpriv
from deployments import DirectLink, images, run_folder, write
from fedpriv.data.files import anchor_paths
from fedpriv.experiment.schema import load_experiment
from fedpriv.forgetting import forget, newton
from fedpriv.forgetting.request import client_id
from fedpriv.ledger.entries import read_ledger
from fedpriv.ledger.forgetting import Account, accounts_in, joint_claims
from fedpriv.privacy.claims import Guarantee
from fedpriv.privacy.events import DpEvent
from fedpriv.runs import runner
from fedpriv.runs.checkpointer import Checkpointer
from support import CENTRAL, LOCAL, ROOT, are_uncorrelated, has_normal_spread, weights_of

RIDGE = {"training.weight_decay": 0.05}
ESTIMATING = {
    "privacy": {"mode": "local", "unit": "record", "epsilon": 30.0, "randomness": "seeded"},
    "training.epochs": 1,
    "training.batch_size": 600,
}
ONLY_CLASSES = {"outcome": COLUMNS["outcome"]}
ADULT = ROOT.parent / "shared/data"


@pytest.fixture(autouse=True)
def _without_plots(monkeypatch, request):
    """Drawing a report takes longer than the rest of a run."""
    if "command" not in request.fixturenames:
        for module in (runner, forget):
            monkeypatch.setattr(module, "render_page", lambda *_: "")


def trained(overrides=None, *, frame=None, out="run", **data):
    table = {"label": "outcome", "client_column": "hospital", "columns": COLUMNS} | data
    path = saved(visits(150) if frame is None else frame, f"{out}.csv")
    experiment = experiment_for(path=path, **{k: v for k, v in table.items() if v is not None})
    return fedpriv.run(experiment | {"rounds": 3}, overrides=overrides, out=out)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def mode_of(run):
    return run.summary["forgetting"]["mode"]


def epsilons(run):
    return [claim["epsilon"] for claim in run.summary["privacy"]]


def population_in(folder):
    return load_experiment(f"{folder}/experiment.toml").population


def pooled_optimum(population, ridge):
    """Softmax over two classes is logistic regression in their difference, with half the ridge."""
    data, rows = population.data, population.partition.rows
    inputs = np.column_stack([data.inputs[rows].astype(np.float64), np.ones(len(rows))])
    model = LogisticRegression(
        C=2 / (ridge * len(rows)), fit_intercept=False, solver="newton-cholesky", tol=1e-12
    )
    half = model.fit(inputs, data.labels[rows]).coef_[0] / 2
    return np.concatenate([-half[:-1], half[:-1], [-half[-1], half[-1]]])


def frozen_front(input_shape, classes):
    front = nn.Sequential(nn.Linear(input_shape[0], 6), nn.ReLU()).requires_grad_(False)
    return nn.Sequential(front, nn.Linear(6, classes))


def squashed(input_shape, classes):
    return nn.Sequential(nn.Linear(input_shape[0], classes), nn.Tanh())


@pytest.mark.parametrize(
    ("overrides", "data", "mode", "reason"),
    [
        (CENTRAL, {}, "covered", None),
        (CENTRAL | {"privacy.adjacency": "replace"}, {}, "retrain", "not add-remove"),
        (CENTRAL | {"privacy.adjacency": "zero-out"}, {}, "covered", None),
        (CENTRAL | {"privacy.unit": "record", "training.steps": 1}, {}, "retrain", "one record"),
        (CENTRAL | RIDGE, {"columns": ONLY_CLASSES}, "covered", None),
        (RIDGE, {"columns": None}, "retrain", "preprocessing was fitted"),
        (LOCAL | RIDGE, {}, "retrain", "would end the run's DP guarantee"),
        (RIDGE | {"model.name": "test_forgetting:frozen_front"}, {}, "verified", "no DP"),
        (RIDGE | {"model.name": "test_forgetting:squashed"}, {}, "retrain", "linear layer"),
        (RIDGE | {"model.name": "subspace"}, {}, "retrain", "linear layer"),
        (RIDGE | {"training.loss": "torch.nn:MultiMarginLoss"}, {}, "retrain", "training.loss"),
        (RIDGE | {"sampling.dropout_rate": 0.1}, {}, "retrain", "must answer"),
        (RIDGE | {"poisoning": {"name": "label-flip", "clients": 1}}, {}, "retrain", "poisoners"),
        ({}, {}, "retrain", "strongly convex"),
    ],
)
def test_the_cheapest_mode_with_a_guarantee_is_chosen(overrides, data, mode, reason):
    trained(overrides, **data)
    step = fedpriv.forget("run", "North").summary["forgetting"]
    assert (step["mode"], step["client"], step["certified"]) == (mode, 1, mode == "verified")
    assert reason is None or reason in " ".join(step["passed_over"].values())


@pytest.mark.parametrize(
    ("adjacency", "compared_with"),
    [("add-remove", "a run without the client"), ("zero-out", "in which the client sent zeros")],
)
def test_a_covered_client_is_told_which_run_the_model_is_near(tiny, adjacency, compared_with):
    fedpriv.run(tiny, overrides=CENTRAL | {"privacy.adjacency": adjacency}, out="run")
    step = fedpriv.forget("run", 0).summary["forgetting"]
    assert compared_with in step["guarantee"]["compared_with"]
    assert compared_with in step["statements"][0]


def test_a_covered_client_leaves_the_model_and_the_claim_and_needs_no_data():
    run = trained(CENTRAL)
    assert mode_of(fedpriv.forget("run", 0, epsilon=0.5)) == "retrain"
    Path("run.csv").unlink()
    fedpriv.forget("run", 0, out="first")
    fedpriv.forget("first", "South", out="second")
    second = fedpriv.load("second")
    assert (mode_of(second), second.summary["forgetting"]["forgotten"]) == ("covered", [0, 2])
    assert second.summary["privacy"] == run.summary["privacy"]
    assert np.array_equal(weights_of(second), weights_of(run))
    assert not Path("second/checkpoint.safetensors").exists()
    with pytest.raises(fedpriv.InputError, match="already left"):
        fedpriv.forget("second", "East")
    with pytest.raises(fedpriv.InputError, match="run's last"):
        fedpriv.forget("second", "North")
    with pytest.raises(fedpriv.InputError, match="no training of its own"):
        fedpriv.attack("second")


def test_a_verified_model_is_the_remaining_clients_optimum_and_has_no_dp_guarantee():
    before = trained(CENTRAL | RIDGE | {"privacy.adjacency": "replace"})
    for origin, client, out in (("run", 1, "first"), ("first", 0, "second")):
        mode = "verified" if origin == "run" else "auto"
        run = fedpriv.forget(origin, client, out=out, tolerance=1e-6, mode=mode)
        wanted = pooled_optimum(population_in(out), 0.05)
        assert mode_of(run) == "verified"
        assert np.linalg.norm(weights_of(fedpriv.load(out)) - wanted) < 1e-4
        assert np.linalg.norm(weights_of(before) - wanted) > 0.1
        assert epsilons(run) == [None, None]
        assert bool(run.summary["warnings"]) == (origin == "run")


def test_a_client_that_has_gone_is_asked_for_nothing(monkeypatch):
    trained(RIDGE)
    monkeypatch.setattr(newton, "estimate", Mock(side_effect=AssertionError))
    run = fedpriv.forget("run", 1, out="new", tolerance=1e-6, client_gone=True)
    assert mode_of(run) == "verified"
    assert np.linalg.norm(weights_of(run) - pooled_optimum(population_in("new"), 0.05)) < 1e-4
    remaining = run.summary["data"]["clients"] - 1
    assert run.summary["cost"]["client_updates"] == remaining * run.summary["rounds"]
    with pytest.raises(fedpriv.InputError, match="that client has gone"):
        fedpriv.forget("run", 1, mode="estimate", client_gone=True)


def test_a_certificate_has_the_gaussian_mechanisms_noise_and_it_does_not_follow_the_seed():
    """Correct code fails twice in 10^6 tries. With 1,202 weights, 20% less noise is caught."""
    inputs = np.random.default_rng(0).normal(size=(60, 600)).astype(np.float32) / 25
    np.savez("wide.npz", inputs=inputs, labels=np.arange(60) % 2)
    experiment = experiment_for(path="wide.npz", clients=3) | {"rounds": 1}
    fedpriv.run(experiment, overrides=RIDGE, out="run")
    runs = [fedpriv.forget("run", 0, out=out, tolerance=0.01) for out in ("a", "b")]
    noises = [weights_of(run) - pooled_optimum(population_in("a"), 0.05) for run in runs]
    # The least deviation for sensitivity 1 at epsilon 1 and delta 1e-5 is 3.7306.
    assert 0.037306 <= runs[0].summary["forgetting"]["guarantee"]["noise_std"] < 0.03735
    assert has_normal_spread(noises[0], 0.037306)
    assert are_uncorrelated(noises)


def test_nothing_is_certified_at_the_round_cap():
    trained(RIDGE)
    with pytest.raises(fedpriv.RunError, match="Nothing is certified"):
        fedpriv.forget("run", 0, mode="verified", max_rounds=1, out="new")
    assert not Path("new").exists()
    assert mode_of(fedpriv.forget("run", 0, max_rounds=1)) == "retrain"


@pytest.mark.parametrize("mode", ["estimate", "verified"])
def test_an_mlp_gets_neither_an_estimate_nor_a_certificate(mode):
    trained(RIDGE | {"model.name": "mlp"})
    with pytest.raises(fedpriv.InputError, match="not known to be convex"):
        fedpriv.forget("run", 0, mode=mode)


def test_the_estimate_removes_most_of_the_distance_and_claims_nothing():
    frame = visits(900)
    frame.loc[(frame.hospital == "North") & (frame.ward == "Cardiology"), "outcome"] = "sick"
    descent = {
        "rounds": 60,
        "training.steps": 1,
        "training.batch_size": 900,
        "sampling.name": "all",
    }
    before = trained(RIDGE | descent | {"training.learning_rate": 2.0}, frame=frame)
    run = fedpriv.forget("run", "North", mode="estimate", out="new")
    wanted = pooled_optimum(population_in("new"), 0.05)
    left, at_first = (np.linalg.norm(weights_of(one) - wanted) for one in (run, before))
    assert left < at_first / 2
    step = run.summary["forgetting"]
    assert (step["guarantee"], step["certified"], epsilons(run)) == (None, False, [None, None])


@pytest.mark.parametrize("noise", [{}, ESTIMATING], ids=["fitted", "estimated"])
def test_a_retrained_model_and_its_preprocessing_do_not_depend_on_the_clients_rows(noise):
    other = visits(600)
    north = other.hospital == "North"
    other.loc[north, ["weight", "ward", "outcome"]] = 300.0, "Maternity", "pregnant"
    for name, frame in (("a", visits(600)), ("b", other)):
        run = trained(noise | RIDGE, frame=frame, columns=None, out=name)
        assert (len(run.summary["data"]["class_names"]), name) in ((2, "a"), (3, "b"))
        for mode in ("estimate", "verified"):
            with pytest.raises(fedpriv.InputError, match="rows that include the client's"):
                fedpriv.forget(name, "North", mode=mode)
        fedpriv.forget(name, "North", out=f"{name}2")
    for file in ("model.safetensors", "preprocessing.json"):
        assert Path("a", file).read_bytes() != Path("b", file).read_bytes()
        assert Path("a2", file).read_bytes() == Path("b2", file).read_bytes()
    again = fedpriv.run("a2/experiment.toml")
    assert np.array_equal(weights_of(again), weights_of(fedpriv.load("a2")))


def test_a_class_that_the_settings_count_on_stays_and_the_certificate_says_so():
    frame = visits(150)
    frame.loc[frame.hospital == "North", "outcome"] = "pregnant"
    trained({"training.class_weights": [1, 2, 3]}, frame=frame, columns=None)
    summary = fedpriv.forget("run", "North").summary
    assert "pregnant" in summary["data"]["class_names"]
    assert any("keeps its name" in line for line in summary["forgetting"]["statements"])


def test_a_covered_folder_is_retrained_with_estimates_of_its_own():
    by_person = ESTIMATING | {"privacy.unit": "person"}
    run = trained(by_person, frame=visits(600), columns=None, person_column="patient_id")
    covered = fedpriv.forget("run", person=7, out="first")
    assert (mode_of(covered), covered._preprocessing) == ("covered", run._preprocessing)
    again = fedpriv.forget("first", "North", out="second")
    assert (mode_of(again), again._preprocessing["estimated"]) == ("retrain", True)
    assert again._preprocessing != run._preprocessing
    assert epsilons(again)[0] > 1.3 * epsilons(run)[0]


def test_other_clients_keep_their_ids_and_rows():
    dealt = {"clients": 5, "partition": "dirichlet", "rows_per_client": 20, "holdout": 0.2}
    columns = COLUMNS | {"weight": {"type": "number"}, "hospital": {"type": "ignore"}}
    trained(client_column=None, columns=columns, **dealt)
    fedpriv.forget("run", 2, out="new")
    before, after = population_in("run"), population_in("new")
    for part in ("partition", "held_out"):
        for client in range(5):
            old, new = (p.data.inputs[getattr(p, part).rows_of(client)] for p in (before, after))
            # The last input is the weight, whose scale was fitted again.
            assert np.array_equal(new[:, :-1], old[: 0 if client == 2 else None, :-1])
    assert before.partition.sizes[2] + before.held_out.sizes[2] > 0
    assert after.data.preprocessing != before.data.preprocessing


def test_retraining_draws_new_noise_and_composes_with_every_earlier_run(tiny):
    only_noise = CENTRAL | {"training.learning_rate": 0, "privacy.adjacency": "replace"}
    runs = [fedpriv.run(tiny, overrides=only_noise | {"sampling.rate": 0.5}, out="0")]
    runs += [fedpriv.forget(str(client), client, out=str(client + 1)) for client in (0, 1)]
    assert are_uncorrelated([weights_of(run) for run in runs])
    common = {"sampling": "poisson", "rate": 0.5, "noise_multiplier": 1.0, "delta": 1e-5}
    for count, run in enumerate(runs, start=1):
        wanted = fedpriv.epsilon(**common, rounds=2 * count, adjacency="replace")
        assert epsilons(run) == [pytest.approx(wanted), None]
    assert runs[2].summary["forgetting"]["retraining_alone"] == runs[0].summary["privacy"]
    stored = joint_claims(accounts_in(read_ledger(Path("2/ledger.jsonl"))))
    assert [claim.epsilon for claim in stored] == epsilons(fedpriv.load("2"))


@pytest.mark.parametrize("second", [2.0, 3.0])
def test_runs_under_a_cap_compose_each_at_its_own_cap(second):
    guarantee = Guarantee(
        mode="local", unit="client", adjacency="zero-out", delta=1e-5, max_participations=4
    )
    accounts = [
        Account(guarantee, [(DpEvent(law="gaussian", noise_multiplier=z), 10)], [], 3)
        for z in (2.0, second)
    ]
    common = {"sampling": "all", "rate": 1, "delta": 1e-5}
    exact = fedpriv.epsilon(**common, noise_multiplier=(4 / 4 + 4 / second**2) ** -0.5, rounds=1)
    costlier_twice = fedpriv.epsilon(**common, noise_multiplier=2.0, rounds=8)
    for claim in joint_claims(accounts):
        assert exact - 1e-6 <= claim.epsilon <= 1.01 * costlier_twice


def test_retraining_after_an_estimate_has_no_joint_guarantee():
    run = trained(CENTRAL | RIDGE)
    fedpriv.forget("run", 0, mode="estimate", out="first")
    second = fedpriv.forget("first", 1, mode="retrain")
    assert epsilons(second) == [None, None]
    assert second.summary["forgetting"]["retraining_alone"] == run.summary["privacy"]


def test_a_forgotten_poisoner_poisons_no_more():
    trained({"poisoning": {"name": "sign-flip", "clients": [1]}})
    assert fedpriv.forget("run", 1).summary["poisoning"]["clients"] == []


@pytest.mark.slow
def test_a_deployed_run_is_covered_or_refused(small_data):
    folders = {}
    for mode in ("central", "local"):
        experiment = images(small_data, privacy={"mode": mode, "noise_multiplier": 2.0})
        DirectLink(write(Path(mode).absolute(), experiment)).run()
        folders[mode] = run_folder(Path(mode, "server"))
    assert mode_of(fedpriv.forget(folders["central"], "site-1", out="new")) == "covered"
    assert epsilons(fedpriv.load("new")) == epsilons(fedpriv.load(folders["central"]))
    for name, mode in (("local", "auto"), ("central", "estimate"), ("central", "retrain")):
        with pytest.raises(fedpriv.InputError, match=r"not at hand.*new deployment"):
            fedpriv.forget(folders[name], 0, mode=mode)


def test_data_from_memory_is_given_again():
    frame = visits()
    experiment = experiment_for(frame=frame, label="outcome", client_column="hospital")
    fedpriv.run(experiment | {"rounds": 1}, out="run")
    with pytest.raises(fedpriv.InputError, match="overrides"):
        fedpriv.forget("run", 0)
    with pytest.raises(fedpriv.InputError, match="data is no longer"):
        fedpriv.forget("run", 0, overrides={"data.frame": frame[1:]})
    assert mode_of(fedpriv.forget("run", 0, overrides={"data.frame": frame})) == "retrain"


def test_a_name_that_is_also_another_clients_id_must_be_marked():
    among = {"clients": 3, "names": ["1", "2", "30"]}
    found = [client_id(given, **among) for given in ("name:2", "id:2", 30, np.int64(0))]
    assert found == [1, 2, 2, 0]
    with pytest.raises(fedpriv.InputError, match='"name:2" or "id:2"'):
        client_id(2, **among)
    with pytest.raises(fedpriv.InputError, match="file of ratings"):
        client_id(2, clients=3, names=[], hides_names=True)


def test_bad_input_and_damage_get_a_clear_error_and_change_nothing():
    trained(RIDGE)
    before = contents("run")
    for client, options, words in (
        (3, {}, "no client .3.. Give an id from 0 to 2"),
        (-1, {}, "no client"),
        ("Nort", {}, 'Did you mean "North"'),
        (True, {}, "not an id or a name"),
        (0, {"delta": 1}, "delta = 1"),
        (0, {"tolerance": float("nan")}, "tolerance"),
        (0, {"mode": "verify"}, "verified"),
        (0, {"mode": "covered"}, "no DP guarantee"),
        (0, {"out": "run"}, "never overwrites"),
        (0, {"overrides": {"rounds": 9}}, "no longer"),
        (0, {"overrides": {"training.class_weights": [1, 2]}}, "no longer"),
    ):
        with pytest.raises(fedpriv.InputError, match=words):
            fedpriv.forget("run", client, **{"out": "new"} | options)
    for name, damage, words in (
        ("model.safetensors", lambda old: old[:-1] + bytes([old[-1] ^ 1]), "not the model"),
        ("model.safetensors", None, "damaged"),
        ("ledger.jsonl", lambda old: old.split(b"\n", 1)[1], "as a ledger"),
        ("ledger.jsonl", lambda old: old[:-20], "damaged"),
        ("summary.json", lambda old: old[:50], "whole run"),
        ("summary.json", lambda old: old.replace(b'"data"', b'"date"'), "lacks its data"),
        ("summary.json", lambda old: old.replace(b"completed", b"interrupted"), "--resume"),
        ("experiment.toml", lambda old: old.replace(b"= 0.05", b"= 0.5"), "training in"),
        ("experiment.toml", lambda old: old.replace(b"seed = 0", b"seed = 1"), "no longer"),
        ("preprocessing.json", None, "missing"),
    ):
        file = shutil.copytree("run", Path("copy"), dirs_exist_ok=True) / name
        file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
        with pytest.raises(fedpriv.InputError, match=words):
            fedpriv.forget("copy", 0, out="new")
    assert contents("run") == before
    assert not Path("new").exists()


def test_an_interrupted_retraining_leaves_no_folder(monkeypatch):
    trained()
    monkeypatch.setattr(Checkpointer, "save", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        fedpriv.forget("run", 0, out="new")
    assert not Path("new").exists()


@pytest.mark.slow
def test_the_command_writes_folders_that_load_predict_and_report(command):
    trained(CENTRAL | RIDGE | {"evaluation.per_client": False})
    before = contents("run")
    for mode in ("covered", "estimate", "verified", "retrain"):
        done = command("forget", "run", "--client", "East", "--mode", mode, "--out", mode)
        assert (done.status, f"{mode}: " in done.out) == (0, True)
        page = Path(mode, "report.html").read_text()
        assert "still contain the client" in page
        assert ("is certified" in page) == (mode == "verified")
        assert ("outside the run&#39;s DP budget" in page) == (mode in ("estimate", "verified"))
        assert command("predict", mode, "run.csv").out.count("\n") == 151
    assert command("forget", "run", "--client", "2").status == 0
    assert mode_of(fedpriv.load("run-without-2")) == "covered"
    assert command("forget", "run", "--client", "West").status == 2
    assert contents("run") == before


@pytest.mark.long
@pytest.mark.skipif(not ADULT.is_dir(), reason=f"there is no {ADULT}")
@pytest.mark.parametrize("partition", ["iid", "dirichlet"])
def test_on_adult_verifying_takes_five_rounds_and_matches_retraining(partition):
    experiment = tomllib.loads((ROOT / "experiments/real/adult.toml").read_text())
    anchor_paths(experiment["data"], ADULT)
    experiment["data"]["partition"] = partition
    quiet = {"training.weight_decay": 1e-3, "evaluation.every": 0, "engine.backend": "local"}
    fedpriv.run(experiment | {"privacy": {"mode": "none"}}, overrides=quiet, out="run")
    verified = fedpriv.forget("run", 0, out="new").summary
    assert (verified["forgetting"]["mode"], verified["rounds"] <= 5) == ("verified", True)
    population = population_in("new")
    data, optimum = population.data, pooled_optimum(population, 1e-3)
    logits = data.inputs[data.test_rows] @ optimum[:-2].reshape(2, -1).T + optimum[-2:]
    retrained = [np.mean(logits.argmax(axis=1) == data.labels[data.test_rows])]
    # With uneven clients the run's own 40 rounds do not converge, with or without this client.
    if partition == "iid":
        retrained.append(fedpriv.forget("run", 0, mode="retrain").summary["utility"]["accuracy"])
    assert np.abs(np.subtract(retrained, verified["utility"]["accuracy"])).max() < 0.005
