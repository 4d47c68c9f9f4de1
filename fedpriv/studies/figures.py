"""Which figures a study has: results against epsilon or the swept key, leakage, and cost."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from matplotlib.figure import Figure

from fedpriv.report.numbers import SCORE_NAMES
from fedpriv.studies.drawing import Chart
from fedpriv.studies.measures import Measure
from fedpriv.studies.panels import EPSILON, Panel, key_across, panels_of, values_of
from fedpriv.studies.scores import ArmResult, score, score_name, score_title
from fedpriv.studies.tables import (
    attack_names,
    attack_title,
    changes_text,
    leaked,
    sent_bytes,
    setting_title,
    value_text,
)

_OBSERVERS = ("public", "server")


@dataclass(frozen=True)
class Drawing:
    # The stem of its file
    name: str
    caption: str
    figure: Figure


def study_figures(
    results: list[ArmResult], swept: list[str], further: list[Measure], task: str
) -> Iterator[Drawing]:
    name = score_name(task)
    title = score_title(SCORE_NAMES[name], results)
    utility = Measure(name, title, score, "percent" if name == "accuracy" else "number")
    further = [m for m in further if any(result.estimate(m.read) for result in results)]
    variants = list(dict.fromkeys(result.arm.variant for result in results))
    across, figures = key_across(results, swept), _Figures(variants, utility)
    attacks = [
        Measure(
            "leakage",
            attack_title(a),
            partial(leaked, a),
            "number",
            partial(leaked, a, key="baseline"),
        )
        for a in attack_names(results)
    ]
    for panel in panels_of(results, across):
        if across in (None, EPSILON) or _epsilon_varies(panel.results):
            yield from figures.against_epsilon(panel, further if across == EPSILON else [])
        if across and across != EPSILON:
            for measure in (utility, *further, *attacks):
                yield figures.against_setting(panel, across, measure)
    for (attack, view, _), measure in zip(attack_names(results), attacks, strict=True):
        caption = (
            f"What the {attack} attack learnt from the view {view}. A low value proves nothing."
        )
        yield Drawing("leakage", caption, figures.scatter(results, utility, measure))
    traffic = Measure("cost", "Traffic of a run", sent_bytes, "bytes")
    caption = f"{utility.title} against the bytes sent up and down."
    yield Drawing("cost", caption, figures.scatter(results, traffic, utility))


@dataclass(frozen=True)
class _Figures:
    variants: list[str]
    utility: Measure

    def against_epsilon(self, panel: Panel, further: list[Measure]) -> Iterator[Drawing]:
        public, server = ([r.epsilon(who) for r in panel.results] for who in _OBSERVERS)
        if any(public):
            whom = "the public and the server" if public == server else "the public"
            for measure in (self.utility, *further):
                yield self._against_epsilon(panel, "public", whom, measure)
        if any(server) and public != server:
            yield self._against_epsilon(panel, "server", "the server", self.utility)

    def against_setting(self, panel: Panel, key: str, measure: Measure) -> Drawing:
        chart, values = self._chart(panel.results, measure), values_of(panel.results, key)
        are_numbers = all(type(value) in (int, float) for value in values)
        for variant, group in self._groups(panel.results):
            heights = [(r.arm.point.get(key), h) for r in group if (h := r.estimate(measure.read))]
            if key not in group[0].arm.point:
                for _, height in heights:
                    chart.level(variant, height, variant)
            elif are_numbers:
                chart.curve(variant, heights)
            else:
                chart.beside_others(variant, [(values.index(at), h) for at, h in heights])
        if are_numbers:
            chart.number_axis(setting_title(key), values)
        else:
            chart.name_axis(setting_title(key), list(map(value_text, values)))
        caption = f"{measure.title} against {setting_title(key).lower()}{_where(panel)}."
        return Drawing(f"{measure.name}-by-setting", caption, chart.finished())

    def scatter(self, results: list[ArmResult], across: Measure, up: Measure) -> Figure:
        chart = self._chart(results, up)
        for variant, group in self._groups(results):
            found = ((r.estimate(across.read), r.estimate(up.read)) for r in group)
            chart.points(variant, [(at.mean, height) for at, height in found if at and height])
        chart.measure_axis(across)
        return chart.finished()

    def _against_epsilon(self, panel: Panel, observer: str, whom: str, measure: Measure) -> Drawing:
        chart, epsilons, left_out = Chart(self.variants, measure), [], []
        for variant, group in self._groups(panel.results):
            found = [(r.epsilon(observer), h) for r in group if (h := r.estimate(measure.read))]
            if placed := [(epsilon, height) for epsilon, height in found if epsilon]:
                chart.curve(variant, placed)
                epsilons += [epsilon for epsilon, _ in placed]
            elif len(found) == 1:
                claim = "no guarantee" if found[0][0] is None else "epsilon 0"
                chart.level(variant, found[0][1], f"{variant} ({claim})")
            elif found:
                left_out.append(variant)
        mark = max(result.mark for result in panel.results)
        chart.number_axis(f"Epsilon{mark} against {whom}", [float(f"{e:.2g}") for e in epsilons])
        caption = f"{measure.title} against epsilon{mark}{_where(panel)}."
        if left_out:
            caption += f" Left out, with no guarantee against {whom}: {', '.join(left_out)}."
        name = "epsilon" if measure is self.utility else f"{measure.name}-epsilon"
        return Drawing(f"{name}-{observer}", caption, chart.finished())

    def _chart(self, results: list[ArmResult], up: Measure) -> Chart:
        chart = Chart(self.variants, up)
        if read := up.read_baseline:
            guesses = [found.mean for result in results if (found := result.estimate(read))]
            if guesses:
                chart.guess(statistics.fmean(guesses))
        return chart

    def _groups(self, results: list[ArmResult]) -> Iterator[tuple[str, list[ArmResult]]]:
        for variant in self.variants:
            if group := [result for result in results if result.arm.variant == variant]:
                yield variant, group


def _epsilon_varies(results: list[ArmResult]) -> bool:
    """Calibration lands a little under its target, so two digits are compared."""
    return len({f"{epsilon:.2g}" for r in results if (epsilon := r.epsilon("public"))}) > 1


def _where(panel: Panel) -> str:
    return f", where {changes_text(panel.fixed)}" if panel.fixed else ""
