"""The results for each client, in words, as a table and as a plot."""

from collections.abc import Iterator, Mapping
from typing import Any

from fedpriv.report.text import SCORE_NAMES, counted, score_text, scores_training_rows

MODELS = {"personal": "Own model", "shared": "Shared model"}

_MOST_SHOWN = 20
_GAPS = {
    "out_of_sample": ("Out-of-sample gap", "participants' unseen rows against their training rows"),
    "participation": ("Participation gap", "held-out clients against participants' unseen rows"),
}
_SOURCES = {
    "held-out rows": "its own held-out rows",
    "own test rows": "its own test rows",
    "matched test rows": "test rows that are drawn to match its labels",
}


def client_lines(summary: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields each label and its text."""
    if not (found := summary.get("per_client")):
        return
    metric = found["metric"]
    for model in (model for model in MODELS if model in found):
        text = {
            key: score_text(metric, found[model][key])
            for key in ("mean", "std", "worst_tenth", "worst", "best")
        }
        yield (
            MODELS[model],
            f"mean {_score_name(metric)} {text['mean']}, deviation {text['std']}; worst tenth "
            f"{text['worst_tenth']}; from {text['worst']} to {text['best']} over "
            f"{counted(found['clients'], 'client')}{_repeats(summary)} (not private)",
        )
    gaps = found.get("gaps", {})
    for key, (label, _) in _GAPS.items():
        if gap := gaps.get(key):
            interval = "no interval from one client"
            if gap["interval"]:
                low, high = gap["interval"]
                interval = f"{gaps['level']:.0%} interval {low:+.3g} to {high:+.3g}"
            yield label, f"{gap['value']:+.3g} in {gaps['loss']} ({interval})"


def client_section(summary: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what the report's template shows."""
    found, names = summary["per_client"], summary["data"].get("client_names")
    each, metric = found["each"], found["metric"]
    models = [model for model in MODELS if model in found]
    gaps = found.get("gaps", {})
    return {
        "source": _SOURCES[found["scored_on"]] + _repeats(summary),
        "median_rows": found["median_rows"],
        "clients": found["clients"],
        "gaps": [f"{label}: {meaning}." for key, (label, meaning) in _GAPS.items() if key in gaps],
        "lacks_participation": "participation" not in gaps,
        "columns": [f"{MODELS[model]}: {_score_name(metric)}" for model in models],
        "rows": [
            [
                names[client] if names else client,
                f"{each['rows'][place]:,}",
                *(score_text(metric, each[model][place]) for model in models),
            ]
            for place, client in enumerate(each["client"][: _shown(found["clients"])])
        ],
    }


def _repeats(summary: Mapping[str, Any]) -> str:
    is_on_tests = summary["per_client"]["scored_on"] != "held-out rows"
    return ", as a training score" if is_on_tests and scores_training_rows(summary) else ""


def _shown(clients: int) -> int:
    return clients if clients <= _MOST_SHOWN else _MOST_SHOWN // 2


def _score_name(metric: str) -> str:
    return "accuracy" if metric == "accuracy" else SCORE_NAMES[metric]
