"""The neighbour test on every byte of a release.

Two inputs differ in one unit. With the noisy releases held equal, so must the folders be.
"""

import json
from pathlib import Path

import neighbours
import pandas as pd
import pytest
from neighbours import Case
from releasable import files_in

import fedpriv
from fedpriv.engine import wire
from fedpriv.engine.cohort import CohortGrid, SummingGrid
from fedpriv.ledger.entries import Ledger
from fedpriv.ledger.signatures import write_new_key
from fedpriv.releases import releasing, synthetic_audit

RARE = {"drug": "Kurumab", "b": 0.123456789, "label": 7654321}
POISSON = {"name": "poisson", "rate": 0.5}


class HeldEqual:
    """Records what a run's server gets and what its queries answer, and plays that to the next."""

    def __init__(self):
        self._replies, self._answers = [], {}

    def run(self, experiment, out):
        exchanges = iter(list(self._replies))

        def exchange(real):
            def held(grid, *given):
                replies = real(grid, *given)
                usable = [reply for reply in replies if wire.has_vector(reply)]
                self._replies.append([wire.vector_of(reply).copy() for reply in usable])
                for reply, vector in zip(usable, next(exchanges, self._replies[-1]), strict=True):
                    reply.content[wire.ARRAYS] = wire.pack(vector)
                return replies

            return held

        def answer(ledger, name, value, real=Ledger.answer):
            return real(ledger, name, self._answers.setdefault(name, value))

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Ledger, "answer", answer)
            for grid in (SummingGrid, CohortGrid):
                patch.setattr(grid, "exchange", exchange(grid.exchange))
            return fedpriv.run(experiment, out=out)


def released(held, rows, case, name, change):
    """Each input lies at a place of its own, and is run with secret noise."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(neighbours, "FOLDER", Path(f"{name}-files"))
        content = neighbours.experiment_of(case, neighbours.saved(rows, case))
    del content["privacy"]["randomness"]
    content["privacy"]["noise_multiplier"] = 1.0
    content["seed"] = 987654321
    change(content)
    run = held.run(content, f"{name}-run")
    fedpriv.release(f"{name}-run", out=name, key="owner.key")
    return run, files_in(name)


def check(case, change=lambda content: None, rows=None):
    write_new_key(Path("owner.key"))
    rows, held = neighbours.everyone() if rows is None else rows, HeldEqual()
    one, first = released(held, rows, case, "first", change)
    changed = neighbours.neighbour_of(rows, case, one.summary["privacy"][0]["adjacency"])
    _, second = released(held, changed, case, "second", change)

    assert not rows.equals(changed)
    dates = {json.loads(files["certificate.json"])["date"] for files in (first, second)}
    if len(dates) > 1:
        pytest.skip("Midnight came between the two releases.")
    # One key signs equal certificates alike, so even the signatures are equal.
    assert [name for name in first | second if first.get(name) != second.get(name)] == []
    admitted = json.loads(Path("first-run/ledger.jsonl").read_text().splitlines()[0])
    secrets = [admitted["run"], admitted["body"]["manifest"]["data_hmac"], "987654321"]
    secrets += [str(Path.cwd()), "first-", "birch", "cedar", *map(str, RARE.values())]
    everything = b"".join(first.values()).lower()
    assert [secret for secret in secrets if secret.lower().encode() in everything] == []
    return first


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize(
    "case",
    [
        Case(population=10, sampling=POISSON),
        Case(unit="person", population=70, who="last"),
        Case(mode="local", unit="record", adjacency="replace", who="extreme"),
        Case(mode="local", unit="person", source="files"),
        Case(mode="distributed", source="amounts", who="only holder of a category"),
        Case(mode="correlated", source="arrays"),
        Case(mode="local", source="images", holdout={"rows": 0.2}),
        Case(strategy={"name": "private-fedrep"}),
    ],
    ids=lambda case: f"{case.mode}-{case.unit}-{case.source}",
)
def test_neighbours_give_the_same_folder(case):
    check(case)


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize("rounds", [0, 2])
def test_so_are_the_statistics(rounds):
    def add_statistics(content):
        content["rounds"] = rounds
        content["privacy"]["noise_multiplier"] = 0.2
        content["statistics"] = [
            {"name": "mean", "column": "a"},
            {"name": "histogram", "column": "ward"},
        ]
        if not rounds:
            for table in ("model", "training", "sampling", "strategy", "evaluation"):
                del content[table]
            del content["privacy"]["clip_norm"], content["data"]["label"]

    files = check(Case(mode="local", unit="record", adjacency="replace"), add_statistics)
    assert b"Histogram of ward" in files["report.html"]
    assert ("model.safetensors" in files) == bool(rounds)


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize("mode", ["central", "local"])
def test_a_value_that_one_patient_alone_has_is_nowhere(mode, monkeypatch):
    """Nothing is declared, and the patient is the only one with a drug, a figure and a class."""

    def undeclared(content):
        content["data"]["columns"] = {"item": {"type": "ignore"}, "label": {"type": "category"}}
        content["privacy"]["noise_multiplier"] = 0.2
        content["statistics"] = [{"name": "frequent-values", "column": "drug"}]

    def without_the_values(rows, *_):
        return rows.assign(**{name: [*rows[name][1:2], *rows[name][1:]] for name in RARE})

    rows = pd.concat([neighbours.everyone()] * 4, ignore_index=True).assign(drug="Aspirin")
    rows.loc[0, list(RARE)] = list(RARE.values())
    monkeypatch.setattr(neighbours, "neighbour_of", without_the_values)
    files = check(Case(mode=mode, unit="record", adjacency="replace"), undeclared, rows)
    assert b"aspirin" in files["report.html"].lower()
    assert json.loads(files["preprocessing.json"])["estimated"]


@pytest.mark.slow
def test_so_are_the_onnx_file_and_the_audit(monkeypatch):
    monkeypatch.setattr(synthetic_audit, "_TRIALS", 100)
    files = check(Case(mode="local", unit="record", adjacency="replace"))
    assert "model.onnx" in files and json.loads(files["certificate.json"])["audit"]


@pytest.mark.usefixtures("quick")
def test_it_finds_a_score_without_noise(monkeypatch):
    gather = releasing._certificate

    def leaking(run, *others):
        return gather(run, *others).model_copy(update={"title": str(run.summary["not_private"])})

    monkeypatch.setattr(releasing, "_certificate", leaking)
    with pytest.raises(AssertionError, match=r"report\.html"):
        check(Case())
