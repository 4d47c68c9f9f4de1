"""A study's table: as numbers, as people read it, and as LaTeX."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from fedpriv.report.numbers import SCORE_NAMES, bytes_text, metric_name, rounded_up
from fedpriv.settings.validation import show
from fedpriv.studies.scores import (
    ArmResult,
    Estimate,
    Summary,
    global_score,
    personal_score,
    score_name,
)

Row = dict[str, Any]
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
_LATEX |= {"[": "{[}", "]": "{]}", "*": "{*}", "\n": " "} | {c: f"\\{c}" for c in "&%$#_{}"}


def attack_names(results: list[ArmResult]) -> list[tuple[str, str, str]]:
    found = (f for r in results for summary in r.summaries.values() for f in summary["leakage"])
    return list(dict.fromkeys((f["attack"], f["view"], f["metric"]) for f in found))


def leaked(attack: tuple[str, str, str], summary: Summary) -> float | None:
    found = (f for f in summary["leakage"] if (f["attack"], f["view"], f["metric"]) == attack)
    return next((f["value"] for f in found), None)


def sent_bytes(summary: Summary) -> float:
    return summary["cost"]["bytes_up"] + summary["cost"]["bytes_down"]


def baseline_of(result: ArmResult, results: list[ArmResult]) -> ArmResult | None:
    """The first variant, at the same point of the sweep or at every point."""
    first = (r for r in results if r.arm.variant == results[0].arm.variant != result.arm.variant)
    point = result.arm.point
    return next((r for r in first if all(point.get(k) == v for k, v in r.arm.point.items())), None)


def numeric_rows(results: list[ArmResult], swept: list[str], task: str) -> list[Row]:
    name, attacks, rows = score_name(task), attack_names(results), []
    for result in results:
        baseline = baseline_of(result, results)
        estimates = {
            f"global_{name}": result.estimate(global_score),
            f"personalised_{name}": result.estimate(personal_score),
            "lead_over_first": baseline and result.lead_over(baseline),
            **{" ".join(attack): result.estimate(partial(leaked, attack)) for attack in attacks},
        }
        row: Row = {"variant": result.arm.variant, **{k: result.arm.point.get(k) for k in swept}}
        row |= {f"epsilon_{who}": result.epsilon(who) for who in ("public", "server")}
        for column, found in estimates.items():
            row |= {column: found and found.mean, f"{column}_margin": found and found.margin}
        seconds = result.estimate(lambda summary: summary["cost"]["training_seconds"])
        size = result.estimate(sent_bytes)
        row |= {"seconds": seconds and seconds.mean, "bytes": size and size.mean}
        row |= {"seeds": len(result.summaries), "failed": len(result.errors)}
        rows.append(
            row | {"trials": len(result.arm.candidates), "tuned": changes_text(result.tuned)}
        )
    return rows


def readable_rows(results: list[ArmResult], swept: list[str], task: str) -> list[list[str]]:
    """The first row is the header. A column that nothing fills is left out."""
    name, attacks = score_name(task), attack_names(results)
    shown, unit = partial(_estimate_text, in_percent=name == "accuracy"), SCORE_NAMES[name]
    tuned = list(dict.fromkeys(key for result in results for key in result.tuned))
    unit = "accuracy, %" if name == "accuracy" else unit
    rows = [
        [
            *("Variant", *swept, "Epsilon, public", "Epsilon, server"),
            *(f"Global {unit}", f"Personalised {unit}", f"Minus {results[0].arm.variant}"),
            *(f"{attack} ({view}), {metric_name(metric)}" for attack, view, metric in attacks),
            *("Traffic", "Seconds"),
            *(f"Tuned {key.rpartition('.')[2].replace('_', ' ')}" for key in tuned),
            "Failed",
        ]
    ]
    for result, numbers in zip(results, numeric_rows(results, swept, task), strict=True):
        baseline, point, ran = (
            baseline_of(result, results),
            result.arm.point,
            bool(result.summaries),
        )
        epsilons = (result.epsilon(observer) for observer in ("public", "server"))
        rows.append(
            [
                result.arm.variant,
                *(_value_text(point, key) for key in swept),
                *(
                    "none" * ran if epsilon is None else rounded_up(epsilon, 3)
                    for epsilon in epsilons
                ),
                *(shown(result.estimate(read)) for read in (global_score, personal_score)),
                shown(result.lead_over(baseline) if baseline else None),
                *(_estimate_text(result.estimate(partial(leaked, attack))) for attack in attacks),
                bytes_text(numbers["bytes"]) if ran else "",
                f"{numbers['seconds']:.1f}" if ran else "",
                *(_value_text(result.tuned, key) for key in tuned),
                f"{len(result.errors)} of {len(result.errors) + len(result.summaries)}"
                * bool(result.errors),
            ]
        )
    filled = [place for place in range(len(rows[0])) if any(row[place] for row in rows[1:])]
    return [[row[place] for place in filled] for row in rows]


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


def _value_text(changes: Mapping[str, Any], key: str) -> str:
    if key not in changes:
        return ""
    return changes[key] if isinstance(changes[key], str) else show(changes[key])


def _estimate_text(found: Estimate | None, *, in_percent: bool = False) -> str:
    if found is None:
        return ""
    numbers = [found.mean] if found.margin is None else [found.mean, found.margin]
    return " ± ".join(f"{100 * n:.1f}" if in_percent else f"{n:.3g}" for n in numbers)
