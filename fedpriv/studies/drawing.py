"""Draws one figure of a study. A variant has the same colour and marker in all of them."""

from collections.abc import Sequence
from typing import Any

from matplotlib import ticker
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from fedpriv.report.canvas import GREY, styled
from fedpriv.studies.measures import Form, Measure
from fedpriv.studies.scores import Estimate

Points = Sequence[tuple[Any, Estimate]]

_MARKERS = "osD^vP*X"
_MOST_TICKS = 8
# From here on, level labels of neighbouring ticks run into each other.
_LONG_NUMBER = 10_000
# The ratio of the largest value to the least from which an axis is logarithmic
_WIDE_ACROSS, _WIDE_UP = 4, 30
_GROUP_WIDTH = 0.5
_LEGEND_CHARACTERS = 64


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
