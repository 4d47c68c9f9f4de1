"""A study's table: as numbers, as people read it, and as LaTeX."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from fedpriv.report.numbers import SCORE_NAMES, bytes_text, metric_name, rounded_up
from fedpriv.settings.validation import show
from fedpriv.studies.measures import Form, Measure, Summary
from fedpriv.studies.scores import (
    ArmResult,
    Estimate,
    global_score,
    personal_score,
    score_name,
    score_title,
)

Row = dict[str, Any]
_OBSERVERS = ("public", "server")
_MOST_DECIMALS = 7
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
_LATEX |= {"[": "{[}", "]": "{]}", "*": "{*}", "\n": " "} | {c: f"\\{c}" for c in "&%$#_{}"}


def attack_names(results: list[ArmResult]) -> list[tuple[str, str, str]]:
    found = (f for r in results for summary in r.summaries.values() for f in summary["leakage"])
    # An attack that does not apply to a run has no metric there.
    return list(dict.fromkeys((f["attack"], f["view"], f["metric"]) for f in found if f["metric"]))


def attack_title(attack: tuple[str, str, str]) -> str:
    return f"{metric_name(attack[2])} of the {attack[0]} attack"


def leaked(attack: tuple[str, str, str], summary: Summary, key: str = "value") -> float | None:
    found = (f for f in summary["leakage"] if (f["attack"], f["view"], f["metric"]) == attack)
    return next((f[key] for f in found), None)


def sent_bytes(summary: Summary) -> float:
    return summary["cost"]["bytes_up"] + summary["cost"]["bytes_down"]


def baseline_of(result: ArmResult, results: list[ArmResult]) -> ArmResult | None:
    """The first variant, at the same point of the sweep or at every point."""
    first = (r for r in results if r.arm.variant == results[0].arm.variant != result.arm.variant)
    point = result.arm.point
    return next((r for r in first if all(point.get(k) == v for k, v in r.arm.point.items())), None)


@dataclass(frozen=True)
class _Column:
    name: str
    title: str
    form: Form
    # One for each result
    estimates: list[Estimate | None]


class Table:
    def __init__(
        self, results: list[ArmResult], swept: list[str], further: list[Measure], task: str
    ) -> None:
        self._results = results
        self._swept = swept
        name = score_name(task)
        form: Form = "percent" if name == "accuracy" else "number"
        unit = score_title("accuracy" if name == "accuracy" else SCORE_NAMES[name], results)
        scores = [
            Measure(f"global_{name}", f"Global {unit}", global_score, form),
            Measure(f"personalised_{name}", f"Personalised {unit}", personal_score, form),
        ]
        attacks = [
            Measure(
                " ".join(a), f"{attack_title(a)} ({a[1].replace('_', ' ')})", partial(leaked, a)
            )
            for a in attack_names(results)
        ]
        leads = [
            r.lead_over(first) if (first := baseline_of(r, results)) else None for r in results
        ]
        self._columns = [
            *map(self._column, scores),
            _Column("lead_over_first", f"Minus {results[0].arm.variant}", form, leads),
            *map(self._column, [*further, *attacks]),
        ]

    def numeric_rows(self) -> list[Row]:
        rows = []
        for place, result in enumerate(self._results):
            row: Row = {"variant": result.arm.variant}
            row |= {key: result.arm.point.get(key) for key in self._swept}
            row |= {f"epsilon_{observer}": result.epsilon(observer) for observer in _OBSERVERS}
            row["simulated"] = result.is_simulated
            if any(other.scores_training_rows for other in self._results):
                row["tests_repeat_training"] = result.scores_training_rows
            for column in self._columns:
                found = column.estimates[place]
                row[column.name] = found and found.mean
                row[f"{column.name}_margin"] = found and found.margin
            seconds, size = result.estimate(_seconds), result.estimate(sent_bytes)
            row |= {"seconds": seconds and seconds.mean, "bytes": size and size.mean}
            row |= {"seeds": len(result.summaries), "failed": len(result.errors)}
            row |= {"trials": len(result.arm.candidates), "tuned": changes_text(result.tuned)}
            rows.append(row)
        return rows

    def readable_rows(self) -> list[list[str]]:
        """The first row is the header. A column that nothing fills is left out."""
        results = self._results
        tuned = dict.fromkeys(key for result in results for key in result.tuned)
        columns = [
            ["Variant", *(result.arm.variant for result in results)],
            *(
                [_swept_title(key), *(value_text(r.arm.point.get(key, "")) for r in results)]
                for key in self._swept
            ),
            *([f"Epsilon, {o}", *(_epsilon_text(r, o) for r in results)] for o in _OBSERVERS),
            *map(_cells, self._columns),
            _cells(self._column(Measure("bytes", "Traffic", sent_bytes, "bytes"))),
            ["Seconds", *(f"{s.mean:.1f}" if (s := r.estimate(_seconds)) else "" for r in results)],
            *(
                [f"Tuned {setting_title(key).lower()}", *(_tuned_text(r, key) for r in results)]
                for key in tuned
            ),
            ["Failed", *map(_failures_text, results)],
        ]
        filled = (column for column in columns if any(column[1:]))
        return [list(row) for row in zip(*filled, strict=True)]

    def _column(self, measure: Measure) -> _Column:
        estimates = [result.estimate(measure.read) for result in self._results]
        return _Column(measure.name, measure.title, measure.form, estimates)


def latex(rows: list[list[str]]) -> str:
    """Needs the package booktabs."""
    special = re.compile("|".join(map(re.escape, _LATEX)))
    header, *body = (
        " & ".join(special.sub(lambda found: _LATEX[found[0]], cell) for cell in row) + r" \\"
        for row in rows
    )
    start = rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}"
    return "\n".join(
        [start, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""]
    )


def changes_text(changes: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} = {show(value)}" for key, value in changes.items())


def setting_title(key: str) -> str:
    section, _, field = key.rpartition(".")
    return (section if field == "name" else field).replace("_", " ").capitalize()


def _swept_title(key: str) -> str:
    return "Target epsilon" if key == "privacy.epsilon" else setting_title(key)


def value_text(value: Any) -> str:
    return value if isinstance(value, str) else show(value)


def _seconds(summary: Summary) -> float:
    return summary["cost"]["training_seconds"]


def _epsilon_text(result: ArmResult, observer: str) -> str:
    epsilon = result.epsilon(observer)
    if epsilon is None:
        return "none" * bool(result.summaries)
    return f"{float(rounded_up(epsilon, 3)):,g}{result.mark}"


def _tuned_text(result: ArmResult, key: str) -> str:
    return value_text(result.tuned.get(key, "")) + "*" * result.is_at_an_end(key)


def _failures_text(result: ArmResult) -> str:
    seeds = result.errors.keys() | result.summaries.keys()
    return f"{len(result.errors)} of {len(seeds)}" if result.errors else ""


def _cells(column: _Column) -> list[str]:
    title = column.title + ", %" * (column.form == "percent")
    return [title, *(_estimate_text(e, column.form) if e else "" for e in column.estimates)]


def _estimate_text(found: Estimate, form: Form) -> str:
    if form == "bytes":
        return bytes_text(found.mean)
    numbers = [found.mean] if found.margin is None else [found.mean, found.margin]
    if form == "percent":
        return " ± ".join(f"{100 * number:z.1f}" for number in numbers)
    # Both get the decimals that give the larger three digits.
    decimals = 2 - math.floor(math.log10(max(map(abs, numbers)) or 100))
    spec = f"z.{decimals}f" if 0 <= decimals <= _MOST_DECIMALS else ".3g"
    return " ± ".join(format(number, spec) for number in numbers)
