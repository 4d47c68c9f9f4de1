"""A finished study as Python sees it, and the files in which it is reported."""

from collections import defaultdict
from functools import cached_property
from typing import Any

import pandas as pd
import tomli_w
from matplotlib.figure import Figure

from fedpriv.report.canvas import Plot, data_url, drawn
from fedpriv.report.page import templates
from fedpriv.report.spreadsheet import csv_text
from fedpriv.studies import store, tables
from fedpriv.studies.arms import trials_of
from fedpriv.studies.figures import study_figures
from fedpriv.studies.reading import Study
from fedpriv.studies.scores import CONFIDENCE, ArmResult
from fedpriv.studies.verdict import Verdict, judge

_BEST_HEADER = '# Set privacy.randomness = "secure" before you release a model. Deployments do.\n'


class Comparison:
    """What `fedpriv.compare` returns; only it makes one.

    `table` has a row for each variant and point of the sweep. `best` is the recommended
    experiment as a dict, or None. `errors` has a message for each run that failed.
    """

    def __init__(self, study: Study, results: list[ArmResult], task: str) -> None:
        self._study = study
        self._results = results
        self._task = task
        self._verdict = judge(results, study.limits, task) if study.limits else Verdict(None, [])
        self.table = pd.DataFrame(tables.numeric_rows(results, list(study.sweep), task))
        self.best: dict[str, Any] | None = None
        if best := self._verdict.best:
            self.best = {key: value for key, value in best.settings.items() if key != "engine"}
        self.errors = [
            f"{result.arm.label}, seed {seed}: {error}"
            for result in results
            for seed, error in result.errors.items()
        ]

    def __repr__(self) -> str:
        header, *rows = self._rows
        text = pd.DataFrame(rows, columns=header).to_string(index=False)
        return "\n\n".join([text, *self._notes()[:2], *self._verdict.sentences])

    def _repr_html_(self) -> str:
        return templates().get_template("study.html.jinja").render(self._context())

    def _write(self, folder: store.Store) -> None:
        folder.clear_results()
        folder.write("table.csv", csv_text(self.table).encode())
        folder.write("table.tex", tables.latex(self._rows).encode())
        for number, (name, _, figure, svg) in enumerate(self._figures, start=1):
            for kind, image in (("svg", svg), ("pdf", drawn(figure, "pdf"))):
                folder.write(f"{store.FIGURES}/{number}-{name}.{kind}", image)
        if self.best:
            folder.write(store.BEST, (_BEST_HEADER + tomli_w.dumps(self.best)).encode())
        page = templates().get_template("page.html.jinja")
        context = self._context() | {"body": "study.html.jinja"}
        folder.write(store.REPORT, page.render(context).encode())

    @cached_property
    def _rows(self) -> list[list[str]]:
        return tables.readable_rows(self._results, list(self._study.sweep), self._task)

    @cached_property
    def _figures(self) -> list[tuple[str, str, Figure, bytes]]:
        """Each one's name, caption, figure and SVG."""
        has_results = any(result.summaries for result in self._results)
        figures = study_figures(self._results, self._task) if has_results else ()
        return [(name, caption, figure, drawn(figure, "svg")) for name, caption, figure in figures]

    def _context(self) -> dict[str, Any]:
        warned = defaultdict(list)
        for result in self._results:
            summaries = result.summaries.values()
            told = [sentence for summary in summaries for sentence in summary["warnings"]]
            if any(summary["status"] == "diverged" for summary in summaries):
                told.append("A run diverged, and is scored on its last finite model.")
            for sentence in dict.fromkeys(told):
                warned[sentence].append(result.arm.label)
        return {
            "summary": {"title": self._study.title},
            "verdict": self._verdict.sentences,
            "rows": self._rows,
            "notes": self._notes(),
            "plots": [
                Plot(caption, data_url("svg+xml", svg)) for _, caption, _, svg in self._figures
            ],
            "warnings": warned,
            "errors": self.errors,
        }

    def _notes(self) -> list[str]:
        settings, summaries = (
            self._study.settings,
            (s for r in self._results for s in r.summaries.values()),
        )
        claims = [c for summary in summaries for c in summary["privacy"][:2] if c["epsilon"]]
        notes = ["No variant has a DP guarantee, unless it sends nothing."]
        if claims:
            notes = [
                f"Each epsilon is for one {claims[0]['unit']}, under {claims[0]['adjacency']}, at "
                f"delta {claims[0]['delta']:g}, and for a single run. Neither tuning nor choosing "
                "among these results is inside it."
            ]
        notes.append(
            f"Figures are means over the seeds {settings.seeds}, with {CONFIDENCE:.0%} t "
            "intervals. Differences are paired by seed, since variants share each seed's partition."
        )
        if any(len(result.arm.candidates) > 1 for result in self._results):
            notes.append(
                f"Each variant was allowed {trials_of(self._study)} trials at each point, scored "
                "on validation data and never on the test rows. The final runs train on all rows."
            )
        if any(s["model"]["personal"] for r in self._results for s in r.summaries.values()):
            notes.append(
                "A personalised score is that of each client's own model, on rows like its own. "
                "Differences, figures and the recommendation use it where a variant has one."
            )
        mechanisms = (s["mechanism"] for r in self._results for s in r.summaries.values())
        if any(_skips_protocol(mechanism) for mechanism in mechanisms):
            notes.append(
                "Masks were simulated, so traffic and time leave out keys and shares. "
                'privacy.masks = "pairwise" runs the whole protocol.'
            )
        return notes


def _skips_protocol(mechanism: dict[str, Any]) -> bool:
    return mechanism.get("secure_aggregation", mechanism).get("masks") in ("skipped", "simulated")
