"""Who gets which of a user's own rows in a deployment, and what its parties may claim."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

import fedpriv
from deployments import DirectLink, images, largest_difference, node_app
from fedpriv.deploy.adapting import adapt
from fedpriv.deploy.agreement import Agreement
from fedpriv.deploy.holdings import load_party

COLUMNS = {"age": {"bounds": [0, 100]}, "ill": {"categories": ["no", "yes"]}}
NOISE = {"noise_multiplier": 1.0, "clip_norm": 1.0}
BY_HOSPITAL = {"client_column": "hospital"}
DEALT = {"clients": 2, "columns": COLUMNS | {"hospital": {"type": "ignore"}}}

pytestmark = pytest.mark.usefixtures("without_image")


def patients(count=60, seed=0):
    """No two rows have one age. Each patient has two rows, at one hospital."""
    ages = np.random.default_rng(seed).uniform(20, 90, count)
    return pd.DataFrame(
        {
            "age": ages,
            "ill": np.where(ages > 55, "yes", "no"),
            "hospital": np.repeat(["Northfield", "Southgate"], count // 2),
            "patient": [f"p{row // 2}" for row in range(count)],
        }
    )


def trial(rows, data=BY_HOSPITAL, **privacy):
    rows.to_csv("secret-ward.csv", index=False)
    table = {"path": "secret-ward.csv", "label": "ill", "person_column": "patient"}
    return {
        "rounds": 2,
        "data": table | {"columns": COLUMNS} | data,
        "training": {"steps": 1, "batch_size": 8},
        "privacy": {"mode": "local", **NOISE} | privacy,
    }


def ages_at(party):
    return np.sort(50 + 50 * load_file(party / "data.safetensors")["inputs"][:, 0])


def servers_files(folder):
    files = {path.name: path.read_bytes() for path in folder.glob("server/**/*") if path.is_file()}
    federation_file = Agreement.read(folder / "server").federation_file.model_dump(
        exclude={"run_id", "sites"}
    )
    fresh = ("ca.crt", "executor.secret", "federation.json")
    return federation_file, {name: content for name, content in files.items() if name not in fresh}


@pytest.mark.parametrize("unit", ["client", "record", "person"])
def test_the_servers_bundle_is_the_same_whatever_the_sites_hold(unit, init, tmp_path):
    rows, others = patients(), patients(80 if unit == "client" else 60, seed=1)
    others.loc[[0, 1, 40], "ill"] = None
    said = init(trial(rows, unit=unit))
    assert 'the sites are "Northfield", "Southgate"' in said.out
    # Two clients cannot hide each other's scores.
    assert ("utility will not be measured" in said.err) == (unit == "client")
    assert init(trial(others, unit=unit), out="e").status == 0
    assert servers_files(tmp_path / "d") == servers_files(tmp_path / "e")
    assert not any(
        word in repr(servers_files(tmp_path / "d")) for word in ("secret-ward", "Northfield")
    )
    assert not len(ages_at(tmp_path / "d/server"))
    assert ages_at(tmp_path / "d/site-0") == pytest.approx(np.sort(rows.age[:30]), abs=1e-4)
    assert DirectLink(tmp_path / "e").run().summary["status"] == "completed"


def test_test_rows_within_the_sites_files_are_not_the_servers(init, tmp_path):
    for seed, name in enumerate("ab"):
        x = np.random.default_rng(seed).normal(size=(30, 3))
        y = (x[:, 0] > 0).astype(int)
        np.savez(f"{name}.npz", x_train=x[:20], y_train=y[:20], x_test=x[20:], y_test=y[20:])
    data = {"path": ["a.npz", "b.npz"], "shape": [3], "columns": {"label": {"categories": [0, 1]}}}
    assert "given to nobody" in init({"data": data, "privacy": {"mode": "none"}}).err
    assert not load_file(tmp_path / "d/server/data.safetensors")["labels"].size
    assert DirectLink(tmp_path / "d").run().summary["cost"]["client_updates"] > 0


def test_users_keep_all_their_ratings(init, tmp_path):
    lines = (f"{user},{item},{1 + (user + item) % 5}" for user in range(3) for item in range(20))
    (tmp_path / "ratings.csv").write_text("\n".join(["user,item,rating", *lines]))
    experiment = {
        "rounds": 1,
        "data": {"name": "ratings", "path": "ratings.csv"},
        "privacy": {"mode": "distributed", **NOISE},
        "strategy": {"name": "secemb", "min_cohort": 2},
    }
    assert "Set data.catalogue" in init(experiment).err
    (tmp_path / "items.csv").write_text("\n".join(["item", *map(str, range(20))]))
    assert init(experiment, "--set", "data.catalogue=items.csv").status == 0
    held = (load_file(file)["labels"].size for file in tmp_path.glob("d/*/data.safetensors"))
    assert Counter(held) == {20: 3, 0: 1}
    assert DirectLink(tmp_path / "d").run().summary["cost"]["client_updates"] == 3


@pytest.mark.parametrize("flags", [["--test", "test.csv"], ["--set", "data.test_path=test.csv"]])
def test_the_server_gets_the_test_rows_that_are_given_unless_sites_train_on_them(
    flags, init, tmp_path
):
    experiment, tests = trial(patients(), BY_HOSPITAL | {"test_share": 0.5}), patients(20, seed=1)
    patients()[10:40].to_csv("test.csv", index=False)
    done = init(experiment, *flags)
    assert (done.status, "30 of the test rows" in done.err) == (2, True), done.err
    assert not (tmp_path / "d").exists()
    tests.to_csv("test.csv", index=False)
    assert init(experiment).status == 0
    done = init(experiment, "--next", *flags)
    assert (done.status, "test rows" in done.err) == (0, False), done.err
    assert ages_at(tmp_path / "d/server") == pytest.approx(np.sort(tests.age), abs=1e-4)
    assert "accuracy" in DirectLink(tmp_path / "d").run().summary["utility"]


def test_a_named_set_takes_test_rows_from_a_file_too(small_data, init, tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(7, 28, 28), dtype=np.uint8)
    np.savez("test.npz", x=pixels, y=np.arange(7))
    assert init(images(small_data), "--test", "test.npz").status == 0
    assert load_file(tmp_path / "d/server/data.safetensors")["labels"].tolist() == [*range(7)]


def test_no_scale_is_fitted_to_the_sites_rows_and_handed_on(init, tmp_path):
    done = init(trial(patients().assign(income=lambda rows: rows.age**2), noise_multiplier=0.0))
    assert (done.status, 'lacks "income"' in done.err) == (2, True), done.err
    assert not (tmp_path / "d").exists()


@pytest.mark.parametrize(
    ("data", "privacy", "simulated", "adjacency"),
    [
        (BY_HOSPITAL, {}, False, "zero-out"),
        (BY_HOSPITAL, {"population": 5}, False, "add-remove"),
        (DEALT, {}, True, "add-remove"),
        (DEALT, {"unit": "record"}, False, "zero-out"),
        (DEALT | {"partition": "dirichlet"}, {"unit": "record"}, True, "zero-out"),
        (DEALT, {"unit": "person", "population": 40}, False, "add-remove"),
    ],
)
def test_every_party_derives_the_terms_that_init_did(
    data, privacy, simulated, adjacency, init, tmp_path
):
    experiment = trial(patients(), data, mode="central", **privacy)
    assert ("only simulated" in init(experiment).err) == simulated
    planned = adapt(experiment, {}, None).plan
    assert (planned.guarantee.simulated, planned.guarantee.adjacency) == (
        simulated,
        adjacency,
    )
    federation_file = Agreement.read(tmp_path / "d/server").federation_file
    assert bool(federation_file.data.sizes) == (privacy.keys() == {"unit"})
    for name in ("server", "site-0", "site-1"):
        plan = load_party(tmp_path / "d" / name, federation_file).plan
        assert (plan.guarantee, plan.events) == (planned.guarantee, planned.events)
        assert plan.noise_std_on_sum == planned.noise_std_on_sum
    claim = DirectLink(tmp_path / "d").run().summary["privacy"][0]
    assert (claim["simulated"], claim["adjacency"]) == (simulated, adjacency)


def test_sites_own_files_earn_no_add_remove_under_the_name_of_a_public_set(small_data, init):
    experiment = images(small_data, privacy={"mode": "central", "adjacency": "add-remove", **NOISE})
    assert init(experiment).status == 0
    assert "privacy.population" in init(experiment, "--own-data", out="e").err


@pytest.mark.parametrize("brings_file", [False, True], ids=["dealt", "own file"])
@pytest.mark.parametrize(("unit", "count"), [("record", 30), ("person", 15)])
def test_a_row_without_a_label_is_counted_and_adds_zeros(unit, count, brings_file, init, tmp_path):
    """Every row is in every batch and there is no noise, so the simulation gives the model."""
    rows = patients()
    rows.loc[[0, 1, 2, 7, 40], "ill"] = None
    patients(20, seed=1).to_csv("test.csv", index=False)
    privacy = {"unit": unit, "noise_multiplier": 0.0}
    privacy |= {"clients_per_person": 1} if unit == "person" else {}
    experiment = trial(rows, BY_HOSPITAL | {"test_path": "test.csv"}, **privacy)
    experiment["training"]["batch_size"] = 30
    flags = ["--own-data", "--rows", f"{count},{count}"] if brings_file else []
    assert init(experiment, *flags).status == 0
    for site, (_, own) in enumerate(rows.groupby("hospital") if brings_file else ()):
        own.to_csv(tmp_path / f"d/site-{site}/data.csv", index=False)
    assert Agreement.read(tmp_path / "d/server").federation_file.data.sizes == [count, count]
    DirectLink(tmp_path / "d").run()
    assert largest_difference(tmp_path / "d", experiment) < 1e-5


def test_under_a_claim_a_site_does_not_guess_its_decimal_mark(init, tmp_path):
    experiment = trial(patients(), {"clients": 2})
    assert init(experiment, "--own-data").status == 0
    assert init(experiment, "--own-data", "--set", "data.decimal=,", out="e").status == 0
    for folder in "de":
        text = "age;ill;patient\n41,250;no;a\n60,5;yes;b\n"
        (tmp_path / folder / "site-0/data.csv").write_text(text)
    with pytest.raises(fedpriv.InputError, match=r"Set data\.decimal"):
        node_app(tmp_path / "d/site-0")
    node_app(tmp_path / "e/site-0")
