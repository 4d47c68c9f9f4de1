"""Rows that are deleted, added or edited at a site that has joined a run."""

import logging
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedpriv
from deployments import DirectLink, ledger_of, node_app, write
from fedpriv.deploy.adapting import SitesOwnFiles
from fedpriv.engine import wire

ROWS, SIZE = 20, 4
COLUMNS = {"age": {"bounds": [0, 100]}, "ill": {"categories": ["no", "yes"]}}

pytestmark = pytest.mark.usefixtures("without_image")


def patients(seed=0):
    ages = np.random.default_rng(seed).uniform(20, 90, ROWS).round(3)
    ills, ids = np.where(ages > 55, "yes", "no"), [f"mrn-{row // 2}" for row in range(ROWS)]
    return pd.DataFrame({"age": ages, "ill": ills, "patient": ids})


def joined(unit="record", *, rows=None, noise=1e-7, scores=0.0, out="d"):
    """Every unit is in every batch. Each site is agreed to have at most as many as `patients`."""
    privacy = {"mode": "local", "unit": unit, "noise_multiplier": noise, "clip_norm": 10.0}
    privacy |= {"scores_share": scores}
    privacy |= {"clients_per_person": 1} if unit == "person" else {}
    experiment = {
        "rounds": 9,
        "data": {"name": "table", "label": "ill", "person_column": "patient", "columns": COLUMNS},
        "training": {"steps": 1, "batch_size": ROWS, "learning_rate": 1.0},
        "privacy": privacy,
    }
    units = ROWS // 2 if unit == "person" else ROWS
    folder = write(Path(out).absolute(), experiment, own=SitesOwnFiles(rows=[units] * 2))
    for site in (0, 1):
        save(patients(site) if rows is None or site else rows, f"{out}/site-{site}")
    return DirectLink(folder)


def save(rows, party="d/site-0"):
    rows.to_csv(f"{party}/data.csv", index=False)


def update(link, round):
    return wire.vector_of(link.ask("site-0", round, SIZE))


def expected(rows):
    """One step from zero weights, where both classes have the chance 1/2, over the agreed count."""
    signs = np.where(rows.ill == "yes", 0.5, -0.5)
    weight, bias = (signs * (rows.age.to_numpy() / 50 - 1)).sum() / ROWS, signs.sum() / ROWS
    return pytest.approx([-weight, weight, -bias, bias], abs=1e-5)


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("unit", ["record", "person"])
def test_a_deleted_row_contributes_zeros_from_the_next_message_on(unit, restarts):
    link, rows = joined(unit), patients()
    assert update(link, 1) == expected(rows)
    for round, left in enumerate([rows[2:], rows[2:].drop([8, 9])[::-1], rows[:0], rows], start=2):
        save(left)
        if restarts:
            link.apps["site-0"] = node_app(link.folder / "site-0")
        assert update(link, round) == expected(left)


@pytest.mark.parametrize("unit", ["client", "record", "person"])
def test_deleting_shows_in_no_reply_and_no_charge(unit):
    link = joined(unit, noise=1.0, scores=0.1)
    link.meddle = lambda name, message: save(
        patients()[: ROWS - 5 * min(wire.config_of(message).get(wire.ROUND, 0), 4)]
    )
    summary = link.run().summary
    assert (summary["status"], summary["cost"]["client_updates"]) == ("completed", 20)
    assert not any("site-0" in warning for warning in summary["warnings"])
    forms = {
        site: [(wire.payload_bytes(r), list(r.content)) for name, _, r in link.seen if name == site]
        for site in link.apps
    }
    assert forms["site-0"] == forms["site-1"]
    assert ledger_of(link.folder / "site-0") == ledger_of(link.folder / "site-1")


def test_rows_that_are_added_or_edited_wait_for_the_next_run(caplog):
    link, rows = joined(rows=patients()[:15]), patients()
    assert update(link, 1) == expected(rows[:15])
    rows.loc[0, "age"] += 1
    save(pd.concat([rows, rows[3:4]]))
    assert update(link, 2) == expected(rows[1:15])
    assert "7 rows of" in caplog.text


def test_until_it_joins_a_site_may_change_its_file_freely():
    link = joined(rows=patients(5)[:3])
    save(patients())
    assert update(link, 1) == expected(patients())


def test_of_equal_rows_one_can_be_deleted():
    rows = pd.concat([patients()[:1]] * 3)
    link = joined(rows=rows)
    assert update(link, 1) == expected(rows)
    save(rows[:2])
    assert update(link, 2) == expected(rows[:2])


def test_a_file_that_cannot_be_read_counts_as_empty_but_must_be_there_at_the_start(caplog):
    link = joined()
    update(link, 1)
    Path("d/site-0/data.csv").unlink()
    assert update(link, 2) == expected(patients()[:0])
    assert any(r.levelno == logging.ERROR and "missing" in r.message for r in caplog.records)
    with pytest.raises(fedpriv.InputError, match=r"data\.csv is missing"):
        node_app(link.folder / "site-0")


def test_the_places_are_private_hold_no_cell_and_are_not_made_anew():
    stored = []
    for out in "de":
        update(joined("person", out=out), 1)
        (path,) = Path(out).glob("site-0/state/*.places")
        stored.append(path.read_bytes())
    assert path.stat().st_mode & 0o077 == 0
    inputs = (patients().age / 50 - 1).to_numpy(np.float32)
    assert not any(cell in stored[1] for cell in (b"mrn", b"yes", *map(np.float32.tobytes, inputs)))
    assert stored[0] != stored[1]
    for damaged in (stored[1][:-9], stored[1].replace(b'"format":"1"', b'"format":"2"')):
        path.write_bytes(damaged)
        with pytest.raises(fedpriv.InputError, match=r"\.places cannot be read"):
            node_app(Path("e/site-0"))
