"""A study's figures: utility against epsilon, leakage against utility, and utility against cost."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedpriv.report.canvas import styled
from fedpriv.report.numbers import SCORE_NAMES, metric_name
from fedpriv.studies.scores import ArmResult, Estimate, score, score_name
from fedpriv.studies.tables import attack_names, leaked, sent_bytes

_Read = Callable[[ArmResult], Estimate | None]
_MARKERS = "osD^vP*X"


def study_figures(results: list[ArmResult], task: str) -> Iterator[tuple[str, str, Figure]]:
    """Yields each one's file name, its caption, and the figure."""
    name = SCORE_NAMES[score_name(task)]

    def utility(result: ArmResult) -> Estimate | None:
        return result.estimate(score)

    for observer in ("public", "server"):
        if any(result.epsilon(observer) for result in results):
            across = partial(_epsilon, observer)
            axes = _plot(
                results, across, utility, f"Epsilon against the {observer}", name, level=True
            )
            _logarithmic(axes, ticker.FormatStrFormatter("%g"))
            caption = (
                f"{name} against epsilon. A dotted level has no guarantee against the {observer}."
            )
            yield f"epsilon-{observer}", caption, _finished(axes)
    for attack in attack_names(results):
        title = f"{metric_name(attack[2])} of {attack[0]}"
        leakage = partial(ArmResult.estimate, read=partial(leaked, attack))
        caption = f"What {attack[0]} learnt from the view {attack[1]}. A low value proves nothing."
        yield "leakage", caption, _finished(_plot(results, utility, leakage, name, title))
    traffic = partial(ArmResult.estimate, read=sent_bytes)
    axes = _plot(results, traffic, utility, "Traffic of a run", name)
    axes.xaxis.set_major_formatter(ticker.EngFormatter("B"))
    axes.set_xlim(left=0, right=1.05 * axes.get_xlim()[1])
    yield "cost", f"{name} against the bytes sent up and down.", _finished(axes)


def _epsilon(observer: str, result: ArmResult) -> Estimate | None:
    return Estimate(epsilon, None) if (epsilon := result.epsilon(observer)) else None


def _plot(
    results: list[ArmResult], across: _Read, up: _Read, x: str, y: str, *, level: bool = False
) -> Axes:
    """With `level`, a variant that has one score and no place across is a horizontal line."""
    axes = Figure(figsize=(5.2, 3.9), layout="constrained").add_subplot()
    axes.set_xlabel(x, parse_math=False)
    axes.set_ylabel(y, parse_math=False)
    handles = {}
    for number, (variant, group) in enumerate(itertools.groupby(results, lambda r: r.arm.variant)):
        found = [(across(result), height) for result in group if (height := up(result))]
        points = sorted(((at.mean, h.mean, h.margin or 0) for at, h in found if at))
        colour, marker = f"C{number % 10}", _MARKERS[number % len(_MARKERS)]
        if points:
            places, heights, margins = zip(*points, strict=True)
            # Lines would zigzag where several settings are swept.
            is_curve = level and len(set(places)) == len(places)
            form = f"{colour}{marker}{'-' if is_curve else ''}"
            handles[variant] = axes.errorbar(places, heights, margins, fmt=form, capsize=2)[0]
        elif level and len(found) == 1:
            handles[variant] = axes.axhline(found[0][1].mean, color=colour, linestyle=":")
    # Labels are set afterwards, since matplotlib hides one that starts with an underscore.
    blanks = [" "] * len(handles)
    legend = axes.figure.legend(
        handles.values(), blanks, loc="outside lower center", ncols=3, frameon=False, fontsize=9
    )
    for text, variant in zip(legend.get_texts(), handles, strict=True):
        text.set(text=variant, parse_math=False)
    return axes


def _logarithmic(axes: Axes, formatter: ticker.Formatter) -> None:
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(formatter)


def _finished(axes: Axes) -> Figure:
    styled(axes)
    assert isinstance(axes.figure, Figure)
    return axes.figure
