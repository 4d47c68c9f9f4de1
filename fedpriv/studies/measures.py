"""The further results that a study may ask for, each read from a run's summary."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

Summary = Mapping[str, Any]
Form = Literal["number", "percent", "bytes"]
MeasureName = Literal[
    "gap",
    "worst-tenth",
    "auc",
    "subspace-distance",
    "upload",
    "download",
    "upload-saving",
    "download-saving",
]


@dataclass(frozen=True)
class Measure:
    # Its column in the DataFrame, and the name of its figure
    name: str
    title: str
    read: Callable[[Summary], float | None]
    form: Form = "number"
    # Reads what a guess would score, for an attack
    read_baseline: Callable[[Summary], float | None] | None = None


def measure_named(name: MeasureName, task: str) -> Measure:
    score_form: Form = "percent" if task == "classification" else "number"
    score = "Accuracy" if task == "classification" else "RMSE"
    measures: dict[MeasureName, tuple[str, Callable[[Summary], float | None], Form]] = {
        "gap": ("Test minus training loss", _gap, "number"),
        "worst-tenth": (f"{score} of the worst tenth", _worst_tenth, score_form),
        "auc": ("AUC of the model", partial(_utility, "auc"), "number"),
        "subspace-distance": (
            "Subspace distance",
            partial(_utility, "subspace_distance"),
            "number",
        ),
        "upload": ("Upload of a turn", partial(_bytes_a_turn, "bytes_up"), "bytes"),
        "download": ("Download of a turn", partial(_bytes_a_turn, "bytes_down"), "bytes"),
        "upload-saving": ("Dense over upload", partial(_saving, "bytes_up"), "number"),
        "download-saving": ("Dense over download", partial(_saving, "bytes_down"), "number"),
    }
    return Measure(name.replace("-", "_"), *measures[name])


def _gap(summary: Summary) -> float | None:
    gaps = summary.get("per_client", {}).get("gaps")
    return gaps["out_of_sample"]["value"] if gaps else None


def _worst_tenth(summary: Summary) -> float | None:
    found = summary.get("per_client")
    return (found.get("personal") or found["shared"])["worst_tenth"] if found else None


def _utility(key: str, summary: Summary) -> float | None:
    return summary["utility"].get(key)


def _bytes_a_turn(key: str, summary: Summary) -> float | None:
    cost = summary["cost"]
    return cost[key] / cost["client_updates"] if cost["client_updates"] else None


def _saving(key: str, summary: Summary) -> float | None:
    each = summary["cost"].get("per_user")
    return each["dense_bytes"] / each[key] if each and each[key] else None
