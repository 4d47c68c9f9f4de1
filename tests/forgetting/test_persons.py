"""`fedpriv forget --person`: when a claim covers a person, and what is left of them otherwise."""

from pathlib import Path

import numpy as np
import pytest
from dp_accounting import GaussianDpEvent
from dp_accounting.pld import PLDAccountant
from sklearn.linear_model import LogisticRegression
from visits import COLUMNS, experiment_for, saved, visits

import fedpriv
from deployments import DirectLink, run_folder, write
from fedpriv.experiment.schema import load_experiment
from fedpriv.forgetting import forget
from fedpriv.randomness import stable_ids
from fedpriv.runs import runner
from support import weights_of

LEAVER, ROVER, SINGLE = "mrn-0003", "mrn-0005", "mrn-0007"
NOISE = {"privacy.mode": "central", "privacy.noise_multiplier": 4.0, "privacy.clip_norm": 1.0}
NOISE |= {"training.steps": 1, "training.epochs": None, "privacy.delta": 1e-5}


@pytest.fixture(autouse=True)
def _without_plots(monkeypatch, request):
    if "command" not in request.fixturenames:
        for module in (runner, forget):
            monkeypatch.setattr(module, "render_page", lambda *_: "")


def patients():
    """Each has two visits at one hospital, but for one who went to two, and two who came once."""
    rows = visits(120).assign(patient_id=lambda rows: rows.patient_id.map("mrn-{:04}".format))
    rows.loc[9, "hospital"], rows.loc[13, "patient_id"] = "East", "mrn-9999"
    return rows


def trial(rows, name="run", columns=COLUMNS):
    data = {"label": "outcome", "client_column": "hospital", "person_column": "patient_id"}
    data |= {"columns": columns} if columns else {}
    return experiment_for(path=saved(rows, f"{name}.csv"), **data) | {"rounds": 3}


def trained(overrides=None, *, rows=None, out="run", **options):
    rows = patients() if rows is None else rows
    return fedpriv.run(trial(rows, out, **options), overrides=overrides, out=out)


def persons_in(folder, side="train_rows"):
    data = load_experiment(f"{folder}/experiment.toml").population.data
    return set(data.persons[getattr(data, side)].tolist())


def someone_in(folder, side):
    names = patients().patient_id.unique().tolist()
    ids = persons_in(folder, side)
    return next(name for name, id in zip(names, stable_ids(names), strict=True) if id in ids)


@pytest.mark.parametrize(
    ("privacy", "person", "reason"),
    [
        ({"unit": "person"}, ROVER, None),
        ({"unit": "person", "adjacency": "replace"}, LEAVER, "not add-remove"),
        ({"unit": "record"}, SINGLE, None),
        ({"unit": "record"}, LEAVER, "the person has several"),
        ({"unit": "client"}, LEAVER, None),
        ({"unit": "client"}, ROVER, "the person is at several"),
    ],
)
def test_a_claim_covers_a_person_whom_its_unit_contains(privacy, person, reason):
    run = trained(NOISE | {f"privacy.{key}": value for key, value in privacy.items()})
    after = fedpriv.forget("run", person=person, out="after")
    step = after.summary["forgetting"]
    assert step["mode"] == ("retrain" if reason else "covered")
    assert np.array_equal(weights_of(after), weights_of(run)) == (reason is None)
    assert reason is None or reason in step["passed_over"]["covered"]
    assert fedpriv.verify("after").passed


def test_within_a_client_a_person_costs_what_replacing_its_update_does():
    run = trained(NOISE)
    guarantee = fedpriv.forget("run", person=LEAVER).summary["forgetting"]["guarantee"]
    at_twice_the_distance = PLDAccountant().compose(GaussianDpEvent(4.0 / 2), 3).get_epsilon(1e-5)
    assert guarantee["epsilon"] == pytest.approx(at_twice_the_distance, rel=0.01)
    limit = 1.5 * run.summary["privacy"][0]["epsilon"]
    with pytest.raises(fedpriv.InputError, match="more than was asked for"):
        fedpriv.forget("run", person=LEAVER, mode="covered", epsilon=limit)


@pytest.mark.parametrize("side", ["train_rows", "test_rows"])
def test_a_retrained_run_is_the_same_whatever_the_person_held(side):
    """The scales and categories are fitted, and the person alone was in the second file's ward."""
    before = trained(columns=None)
    person, others = someone_in("run", side), patients()
    others.loc[others.patient_id == person, ["weight", "ward", "outcome"]] = [
        900.5,
        "Burns",
        "sick",
    ]
    assert trained(rows=others, out="other", columns=None).metrics != before.metrics
    one, other = (
        fedpriv.forget(run, person=person, mode="retrain", out=f"{run}-after")
        for run in ("run", "other")
    )
    assert np.array_equal(weights_of(one), weights_of(other))
    assert one.summary["utility"] == other.summary["utility"]
    assert not any(b"Burns" in path.read_bytes() for path in Path("other-after").iterdir())
    assert persons_in("run", side) - persons_in("run-after", side) == set(stable_ids([person]))


def test_verifying_reaches_the_optimum_of_the_other_persons():
    trained({"training.weight_decay": 0.05})
    person = someone_in("run", "train_rows")
    after = fedpriv.forget("run", person=person, out="after", tolerance=1e-7)
    assert after.summary["forgetting"]["mode"] == "verified"
    data = load_experiment("run/experiment.toml").population.data
    rows = data.train_rows[data.persons[data.train_rows] != stable_ids([person])]
    inputs = np.column_stack([data.inputs[rows].astype(np.float64), np.ones(len(rows))])
    model = LogisticRegression(C=2 / (0.05 * len(rows)), fit_intercept=False, tol=1e-12)
    half = model.fit(inputs, data.labels[rows]).coef_[0] / 2
    optimum = np.concatenate([-half[:-1], half[:-1], [-half[-1], half[-1]]])
    assert weights_of(after) == pytest.approx(optimum, abs=1e-5)
    tested = someone_in("run", "test_rows")
    assert fedpriv.forget("run", person=tested, mode="estimate").summary["status"] == "completed"


def test_only_the_experiment_marks_the_person_and_no_file_or_output_names_them(command):
    trained(NOISE | {"privacy.unit": "person"})
    done = command("forget", "run", "--person", " MRN-0003")
    assert (done.status, "0003" in done.out + done.err) == (0, False), done.err
    fedpriv.forget("run-without-a-person", person=ROVER, mode="retrain", out="second")
    marks = fedpriv.load("second")._experiment["data"]["forgotten_persons"]
    for folder in ("run-without-a-person", "second"):
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        telling = [b"mrn-", *(str(id).encode() for id in stable_ids([LEAVER, ROVER]))]
        assert not any(word in content for word in telling for content in files.values())
        assert [name for name in files if marks[0].encode() in files[name]] == ["experiment.toml"]
        assert fedpriv.verify(folder).passed
    assert fedpriv.load("second").summary["forgetting"]["persons"] == 2


def test_persons_stay_forgotten_when_a_client_leaves_or_the_file_is_changed():
    trained()
    fedpriv.forget("run", person=LEAVER, mode="retrain", out="first")
    fedpriv.forget("first", "North", mode="retrain", out="second")
    everyone = set(stable_ids(patients().patient_id.tolist()))
    saved(patients()[::-1], "run.csv")
    kept = persons_in("first") | persons_in("first", "test_rows")
    assert everyone - kept == set(stable_ids([LEAVER]))
    assert persons_in("second") < kept
    saved(patients().query("patient_id != @LEAVER"), "run.csv")
    assert persons_in("first") | persons_in("first", "test_rows") == kept


def test_each_retraining_has_noise_of_its_own():
    trained(NOISE | {"privacy.randomness": "seeded", "training.learning_rate": 0.0})
    one, other = (fedpriv.forget("run", person=p, mode="retrain") for p in (LEAVER, ROVER))
    assert not np.array_equal(weights_of(one), weights_of(other))


def test_a_request_that_names_nobody_is_refused(tiny):
    trained()
    fedpriv.forget("run", person=LEAVER, mode="retrain", out="after")
    fedpriv.run(tiny, out="public")
    for folder, who, message in [
        ("run", {}, "either one client or one person"),
        ("run", {"client": 0, "person": LEAVER}, "either one client or one person"),
        ("run", {"person": "mrn-7777"}, 'no person "mrn-7777".*"patient_id"'),
        ("run", {"person": 1.5}, "is not an id"),
        ("after", {"person": LEAVER}, "has already left"),
        ("public", {"person": 3}, "names no persons"),
    ]:
        with pytest.raises(fedpriv.InputError, match=message):
            fedpriv.forget(folder, **who, out="new")
    assert not Path("new").exists()


@pytest.mark.parametrize("unit", ["person", "record"])
def test_a_deployed_run_covers_a_person_only_as_its_unit(unit, tmp_path, monkeypatch):
    monkeypatch.setattr("fedpriv.deploy.image.write_image", lambda *_: None)
    privacy = {"mode": "local", "unit": unit, "noise_multiplier": 1.0, "clip_norm": 1.0}
    DirectLink(write(tmp_path / "d", trial(patients()) | {"privacy": privacy})).run()
    folder = run_folder(tmp_path / "d/server")
    if unit == "person":
        assert fedpriv.forget(folder, person=SINGLE).summary["forgetting"]["mode"] == "covered"
    else:
        with pytest.raises(fedpriv.InputError, match="sites delete the person's rows"):
            fedpriv.forget(folder, person=SINGLE)


@pytest.mark.parametrize("mode", ["covered", "retrain"])
def test_a_release_after_forgetting_has_scores_and_no_mark_of_the_person(mode):
    trained(NOISE | {"privacy.unit": "person"}, columns={"outcome": COLUMNS["outcome"]})
    after = fedpriv.forget("run", person=LEAVER, mode=mode, out="after")
    released = fedpriv.release("after", out="shared")
    assert released.summary["scores"] == after.summary["scores"]
    assert fedpriv.verify("shared").privacy == after.summary["privacy"]
    (mark,) = after._experiment["data"]["forgotten_persons"]
    assert not any(mark.encode() in path.read_bytes() for path in Path("shared").iterdir())
