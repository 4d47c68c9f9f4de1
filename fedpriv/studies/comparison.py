"""A finished study: its best arm within the user's limits, and the files that report it."""

import itertools
from collections.abc import Sequence
from contextlib import chdir
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import tomli_w

from fedpriv.errors import InputError
from fedpriv.experiment.reading import apply_overrides, dotted
from fedpriv.experiment.schema import load_experiment
from fedpriv.report.page import templates
from fedpriv.report.plots import Plot, data_url, drawn
from fedpriv.report.text import csv_text, epsilon_text, score_text
from fedpriv.studies import store, tables
from fedpriv.studies.figures import Drawing, study_figures
from fedpriv.studies.scores import (
    CONFIDENCE,
    ArmResult,
    measure_named,
    merit,
    score,
    score_name,
    score_title,
)
from fedpriv.studies.study import Limits, Study

_RANDOMNESS = "privacy.randomness"
# Each has values that only seeded noise allows. Those whose loss changes least come first.
_OF_A_SIMULATION = ("privacy.masks", "strategy.layout", "privacy.adjacency", "poisoning")


@dataclass(frozen=True)
class Recommendation:
    best: ArmResult | None
    sentences: list[str]


def judge(results: list[ArmResult], limits: Limits, task: str) -> Recommendation:
    name, observer = score_name(task), limits.observer or "public"
    means = {r.arm.label: found.mean for r in results if (found := r.estimate(score))}
    whole = [r for r in results if not r.errors and r.arm.label in means]
    left_out = ["Whatever has a failed run was not considered."] * (len(whole) < len(results))
    fitting = [r for r in whole if _is_within(r, means[r.arm.label], limits)]
    if not fitting:
        return Recommendation(
            None, [f"No variant meets the limits: {limits_text(limits)}.", *left_out]
        )
    best, *others = sorted(fitting, key=lambda r: -merit(means[r.arm.label], task))
    epsilon = best.epsilon(observer)
    text = epsilon_text(epsilon)
    guarantee = text if epsilon is None else f"epsilon {text}{best.mark}"
    sentences = [
        f"The best within the limits is {best.arm.label}: {score_title(name, [best])} "
        f"{score_text(name, means[best.arm.label])}, with {guarantee} against the {observer}."
    ]
    leads = [(other.arm.label, best.lead_over(other)) for other in others]
    close = [label for label, lead in leads if lead and abs(lead.mean) <= (lead.margin or 0)]
    if len(best.summaries) == 1 and others:
        sentences.append("With one seed, its lead cannot be told from noise. Add seeds.")
    elif close:
        sentences.append(
            f"Its lead over {'; '.join(close)} is within noise, by paired {CONFIDENCE:.0%} "
            "intervals. More seeds may tell them apart."
        )
    elif others:
        sentences.append(
            f"Its lead over each other one is outside a paired {CONFIDENCE:.0%} interval."
        )
    return Recommendation(best, sentences + left_out)


def limits_text(limits: Limits) -> str:
    parts = []
    if limits.observer or limits.epsilon is not None:
        bound = "a guarantee" if limits.epsilon is None else f"epsilon at most {limits.epsilon:g}"
        parts.append(f"{bound} against the {limits.observer or 'public'}")
    if limits.accuracy is not None:
        parts.append(f"accuracy at least {limits.accuracy:.1%}")
    if limits.error is not None:
        parts.append(f"an error of at most {limits.error:g}")
    return ", and ".join(parts) or "none were set"


def _is_within(result: ArmResult, mean: float, limits: Limits) -> bool:
    if limits.observer or limits.epsilon is not None:
        epsilon = result.epsilon(limits.observer or "public")
        if epsilon is None or (limits.epsilon is not None and epsilon > limits.epsilon):
            return False
    is_accurate = limits.accuracy is None or mean >= limits.accuracy
    return is_accurate and (limits.error is None or mean <= limits.error)


def for_real_use(best: ArmResult, folder: Path) -> dict[str, Any]:
    """Returns its settings, less the seeding and the fewest others that would stop it running."""
    (written,) = (each.content for each in best.arm.candidates if each.tuned == best.tuned)
    unseeded = [] if best.settings["privacy"].get("randomness") == "secure" else [_RANDOMNESS]
    choices = (
        [*unseeded, *some]
        for count in range(len(_OF_A_SIMULATION) + 1)
        for some in itertools.combinations(_OF_A_SIMULATION, count)
    )
    # Where none helps, running it gives the user the reason.
    dropped = next((keys for keys in choices if _loads(_without(written, keys), folder)), unseeded)
    return _without(best.settings, ["engine", *dropped])


def _without(content: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    present = {*content, *dict(dotted(content))}
    return apply_overrides(content, {key: None for key in keys if key in present})


def _loads(content: dict[str, Any], folder: Path) -> bool:
    try:
        with chdir(folder):
            load_experiment(content)
    except InputError:
        return False
    return True


class Comparison:
    """What `fedpriv.compare` returns; only it makes one.

    `table` has a row for each variant and point of the sweep. `best` is the recommended
    experiment as a dict, or None. `errors` has a message for each run that failed.
    """

    def __init__(
        self, study: Study, results: list[ArmResult], task: str, *, tests_differ: bool
    ) -> None:
        self._study = study
        self._results = results
        self._task = task
        self._verdict = (
            judge(results, study.limits, task) if study.limits else Recommendation(None, [])
        )
        self._further = [measure_named(name, task) for name in study.settings.columns]
        table = tables.StudyTable(results, study.swept, self._further, task)
        self._rows = table.readable_rows()
        self._notes = tables.main_notes(study, results, self._further, tests_differ=tests_differ)
        self.table = pd.DataFrame(table.numeric_rows())
        self.best: dict[str, Any] | None = None
        if best := self._verdict.best:
            self.best = for_real_use(best, study.base.folder)
        self.errors = [
            f"{result.arm.label}, seed {seed}: {error}"
            for result in results
            for seed, error in result.errors.items()
        ]

    def __repr__(self) -> str:
        header, *rows = self._rows
        text = pd.DataFrame(rows, columns=header).to_string(index=False)
        return "\n\n".join([text, "\n".join(self._notes), *self._verdict.sentences])

    def _repr_html_(self) -> str:
        return templates().get_template("study.html.jinja").render(self._context())

    def _write(self, folder: store.Store) -> None:
        folder.clear_results()
        folder.write("table.csv", csv_text(self.table).encode())
        folder.write("table.tex", tables.latex(self._rows).encode())
        for number, (drawing, svg) in enumerate(self._figures, start=1):
            for kind, image in (("svg", svg), ("pdf", drawn(drawing.figure, "pdf"))):
                folder.write(f"{store.FIGURES}/{number}-{drawing.name}.{kind}", image)
        if self.best:
            folder.write(store.BEST, tomli_w.dumps(self.best).encode())
        page = templates().get_template("page.html.jinja")
        context = self._context() | {"body": "study.html.jinja"}
        folder.write(store.REPORT, page.render(context).encode())

    @cached_property
    def _figures(self) -> list[tuple[Drawing, bytes]]:
        """Each with its SVG."""
        if not any(result.summaries for result in self._results):
            return []
        drawings = study_figures(self._results, self._study.swept, self._further, self._task)
        return [(drawing, drawn(drawing.figure, "svg")) for drawing in drawings]

    def _context(self) -> dict[str, Any]:
        changes = self._study.overrides.items()
        return {
            "summary": {"title": self._study.title},
            "description": self._study.settings.description,
            "changes": [
                f"{key} removed" if value is None else tables.changes_text({key: value})
                for key, value in changes
            ],
            "verdict": self._verdict.sentences,
            "rows": self._rows,
            "notes": [*self._notes, *tables.further_notes(self._results)],
            "plots": [Plot(d.caption, data_url("svg+xml", svg)) for d, svg in self._figures],
            "warnings": tables.warnings_of(self._results),
            "errors": self.errors,
        }
