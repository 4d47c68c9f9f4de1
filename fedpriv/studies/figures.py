"""A study's figures: which it has, and how each is drawn."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from matplotlib import ticker
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from fedpriv.report.plots import GREY, styled
from fedpriv.studies.scores import (
    OBSERVERS,
    ArmResult,
    Estimate,
    Form,
    Measure,
    attack_measures,
    score_title,
    sent_bytes,
)
from fedpriv.studies.tables import changes_text, setting_title, value_text

EPSILON = "privacy.epsilon"
_NOISE = "privacy.noise_multiplier"
_MOST_PANELS = 12

Points = Sequence[tuple[Any, Estimate]]

_MARKERS = "osD^vP*X"
_MOST_TICKS = 8
# From here on, level labels of neighbouring ticks run into each other.
_LONG_NUMBER = 10_000
# The ratio of the largest value to the least from which an axis is logarithmic
_WIDE_ACROSS, _WIDE_UP = 4, 30
_GROUP_WIDTH = 0.5
_LEGEND_CHARACTERS = 64


@dataclass(frozen=True)
class Panel:
    # The values that its results share
    fixed: dict[str, Any]
    results: list[ArmResult]


def key_across(results: list[ArmResult], swept: list[str]) -> str | None:
    varied = [key for key in swept if len(values_of(results, key)) > 1]
    return next((key for key in (EPSILON, _NOISE, *varied) if key in varied), None)


def values_of(results: list[ArmResult], key: str) -> list[Any]:
    return _distinct([result.arm.point[key] for result in results if key in result.arm.point])


def panels_of(results: list[ArmResult], across: str | None) -> list[Panel]:
    """In a panel, each variant has one result for each value across, and so makes a curve."""
    places = [(result.arm.variant, result.arm.point.get(across or "")) for result in results]
    if len(_distinct(places)) == len(places):
        return [Panel({}, results)]
    rests = _distinct([_without(result.arm.point, across) for result in results])
    # A variant that lacks a swept key shows in the panel of each of its values.
    fullest = [r for r in rests if not any(_is_within(r, other) for other in rests if other != r)]
    if len(fullest) > _MOST_PANELS:
        return [Panel({}, results)]
    return [
        Panel(fixed, [r for r in results if _is_within(_without(r.arm.point, across), fixed)])
        for fixed in fullest
    ]


def _without(point: dict[str, Any], left_out: str | None) -> dict[str, Any]:
    return {key: value for key, value in point.items() if key != left_out}


def _is_within(part: dict[str, Any], whole: dict[str, Any]) -> bool:
    return all(whole.get(key) == value for key, value in part.items())


def _distinct(values: list[Any]) -> list[Any]:
    """Swept values may be lists or tables, which no set takes."""
    return [value for place, value in enumerate(values) if value not in values[:place]]


class Chart:
    def __init__(self, variants: list[str], up: Measure) -> None:
        self._variants = variants
        self._up = up
        self._figure = Figure(figsize=(5.2, 3.9), layout="constrained")
        self._axes = styled(self._figure.add_subplot())
        self._axes.set_axisbelow(True)
        self._handles: dict[str, Any] = {}
        self._places: list[float] = []
        self._heights: list[Estimate] = []

    def points(self, variant: str, points: Points, line: str = "none") -> None:
        if not points:
            return
        places, heights = zip(*sorted(points, key=lambda point: point[0]), strict=True)
        number = self._variants.index(variant)
        # Hollow markers show through each other where variants agree.
        self._handles[variant] = self._axes.errorbar(
            places,
            [height.mean for height in heights],
            [height.margin or 0 for height in heights],
            color=self._colour(variant),
            marker=_MARKERS[number % len(_MARKERS)],
            markerfacecolor="none",
            linestyle=line,
            elinewidth=0.8,
            capsize=2,
        )[0]
        self._places += places
        self._heights += heights

    def curve(self, variant: str, points: Points) -> None:
        """A line would zigzag where two points share a place."""
        is_curve = len({place for place, _ in points}) == len(points) > 1
        self.points(variant, points, "-" if is_curve else "none")

    def beside_others(self, variant: str, points: Points) -> None:
        share = (self._variants.index(variant) + 0.5) / len(self._variants) - 0.5
        self.points(variant, [(place + share * _GROUP_WIDTH, height) for place, height in points])

    def level(self, variant: str, height: Estimate, label: str) -> None:
        line = self._axes.axhline(height.mean, color=self._colour(variant), linestyle=":")
        self._handles[label] = line
        self._heights.append(height)

    def guess(self, height: float) -> None:
        self._handles["a blind guess"] = self._axes.axhline(height, color=GREY, linestyle="--")

    def number_axis(self, title: str, values: Sequence[float]) -> None:
        self._axes.set_xlabel(title, parse_math=False)
        if _spans(values, _WIDE_ACROSS):
            self._axes.set_xscale("log")
            self._axes.xaxis.set_minor_locator(ticker.NullLocator())
        if len(ticks := sorted(set(values))) <= _MOST_TICKS:
            self._axes.set_xticks(ticks)
            if max(ticks, default=0) >= _LONG_NUMBER:
                self._axes.tick_params("x", labelrotation=45)
        self._axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))

    def name_axis(self, title: str, names: list[str]) -> None:
        self._axes.set_xlabel(title, parse_math=False)
        self._axes.set_xticks(range(len(names)), names, parse_math=False)
        self._axes.set_xlim(-0.5, len(names) - 0.5)
        self._axes.grid(False, axis="x")

    def measure_axis(self, across: Measure) -> None:
        self._axes.set_xlabel(across.title, parse_math=False)
        if _spans(self._places, _WIDE_UP):
            self._axes.set_xscale("log")
        elif across.form == "bytes":
            self._axes.set_xlim(0, 1.05 * self._axes.get_xlim()[1])
            self._axes.locator_params("x", nbins=5)
        _format(self._axes.xaxis, across.form)

    def finished(self) -> Figure:
        self._axes.set_ylabel(self._up.title, parse_math=False)
        means = [height.mean for height in self._heights]
        if self._up.form != "percent" and _spans(means, _WIDE_UP):
            self._axes.set_yscale("log")
            # An interval that reaches below zero has no lower end on this scale.
            self._axes.set_ylim(bottom=min(means) / 2)
        elif self._up.form == "percent":
            low, high = self._axes.get_ylim()
            self._axes.set_ylim(max(low, 0), min(high, 1.01))
        _format(self._axes.yaxis, self._up.form)
        self._add_legend()
        return self._figure

    def _add_legend(self) -> None:
        widest = max(map(len, self._handles), default=1)
        columns = min(max(_LEGEND_CHARACTERS // (widest + 5), 1), 3)
        # Labels are set afterwards, since matplotlib hides one that starts with an underscore.
        legend = self._figure.legend(
            self._handles.values(),
            [" "] * len(self._handles),
            loc="outside lower center",
            ncols=columns,
            frameon=False,
            fontsize=9,
        )
        for text, label in zip(legend.get_texts(), self._handles, strict=True):
            text.set(text=label, parse_math=False)

    def _colour(self, variant: str) -> str:
        return f"C{self._variants.index(variant) % 10}"


def _spans(values: Sequence[float], ratio: float) -> bool:
    return bool(values) and 0 < ratio * min(values) <= max(values)


def _format(axis: Axis, form: Form) -> None:
    if form == "percent":
        axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: f"{100 * value:g}%"))
    elif form == "bytes":
        axis.set_major_formatter(ticker.EngFormatter("B"))


@dataclass(frozen=True)
class Drawing:
    # The stem of its file
    name: str
    caption: str
    figure: Figure


def study_figures(
    results: list[ArmResult], swept: list[str], further: list[Measure]
) -> Iterator[Drawing]:
    objective = results[0].objective
    title = score_title(objective.title, results)
    utility = Measure(objective.name, title, objective.read, objective.form)
    further = [m for m in further if any(result.estimate(m.read) for result in results)]
    variants = list(dict.fromkeys(result.arm.variant for result in results))
    across, figures = key_across(results, swept), _Figures(variants, utility)
    attacks = [(a, view, replace(m, name="leakage")) for a, view, m in attack_measures(results)]
    for panel in panels_of(results, across):
        if across in (None, EPSILON) or _epsilon_varies(panel.results):
            yield from figures.against_epsilon(panel, further if across == EPSILON else [])
        if across and across != EPSILON:
            for measure in (utility, *further, *(measure for *_, measure in attacks)):
                yield figures.against_setting(panel, across, measure)
    for attack, view, measure in attacks:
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
        public, server = ([r.epsilon(who) for r in panel.results] for who in OBSERVERS)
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
