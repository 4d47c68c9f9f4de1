"""A small made-up table of hospital visits, and the ways in which people save one."""

import csv
import io
from pathlib import Path

import numpy as np
import pandas as pd

from fedpriv.data.population import Population
from fedpriv.experiment.sections import read_named
from fedpriv.randomness import Randomness

COLUMNS = {
    "day": {"bounds": ["2024-01-01", "2024-12-31"]},
    "age": {"bounds": [20, 100], "missing": ["?"]},
    "weight": {"bounds": [40, 120]},
    "ward": {"categories": ["Cardiology", "Général care", "Surgery, minor"]},
    "outcome": {"categories": ["healthy", "sick"]},
}


def visits(count=60):
    """The old and heavy are sick. Each patient has two visits, at one hospital."""
    generator = np.random.default_rng(0)
    age, weight = generator.integers(20, 100, count), generator.uniform(40, 120, count).round(2)
    frame = pd.DataFrame(
        {
            "patient_id": np.arange(count) // 2 + 1,
            "hospital": np.array(["East", "North", "South"])[np.arange(count) // 2 % 3],
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(count) * 5 % 366, "D"),
            "age": pd.array(age, dtype="Int64"),
            "weight": weight,
            "ward": generator.choice(COLUMNS["ward"]["categories"], count),
            "outcome": np.where(age + weight > 140, "sick", "healthy"),
        }
    )
    frame.loc[3, "age"] = None
    return frame


def rows_of(frame):
    return list(csv.reader(io.StringIO(frame.to_csv(index=False))))


def text_of(rows, separator=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, **{"lineterminator": "\n"} | options).writerows(rows)
    return text.getvalue()


def saved(content, name="visits.csv"):
    """Writes a frame, rows, text or bytes into the test's folder."""
    content = rows_of(content) if isinstance(content, pd.DataFrame) else content
    content = text_of(content) if isinstance(content, list) else content
    path = Path(name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


def source_of(**table):
    return read_named("data", table).plugin


def population_of(seed=0, **table):
    return Population(source_of(**table), Randomness(seed))


def loaded(content, name="visits.csv", **table):
    usual = {"path": saved(content, name), "label": "outcome", "client_column": "hospital"}
    return population_of(**{k: v for k, v in (usual | table).items() if v is not None}).data


def experiment_for(**data):
    return {
        "rounds": 8,
        "data": data,
        "training": {"learning_rate": 0.5, "epochs": 3},
        "privacy": {"mode": "none"},
        "evaluation": {"every": 0},
    }
