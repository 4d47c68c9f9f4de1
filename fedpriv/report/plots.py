"""The report's plots of training."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fedpriv.report.canvas import BLUE, GREY, ORANGE, Plot, finished, new_axes
from fedpriv.report.figures import weights_by_side
from fedpriv.report.numbers import SCORE_NAMES, bytes_text, scores_training_rows, simulated_mark
from fedpriv.report.per_client import MODELS

_MOST_MARKED_POINTS = 25
_MOST_CLIENTS_DRAWN = 2000


def round_plots(summary: Mapping[str, Any], metrics: Sequence[Mapping[str, Any]]) -> list[Plot]:
    plots, share = [], next((m["scored_share"] for m in metrics if "scored_share" in m), None)
    sampled = f", before the last on a random {100 * share:.2g}% of the tests" if share else ""
    scored = "Test"
    if scores_training_rows(summary):
        scored, sampled = "Training", f"{sampled}, as a training score"
    if axes := _by_round(metrics, "accuracy", f"{scored} accuracy"):
        axes.set_ylim(0, 1)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        plots.append(finished(axes, f"Accuracy by round{sampled}"))
    key = "rmse" if any("rmse" in line for line in metrics) else "mse"
    if axes := _by_round(metrics, key, SCORE_NAMES[key]):
        # An error falls by orders of magnitude, or by a few hundredths.
        axes.set_yscale("log" if key == "mse" else "linear")
        axes.autoscale(axis="y")
        plots.append(finished(axes, f"{SCORE_NAMES[key]} by round{sampled}"))
    if summary["mechanism"]["mode"] != "none" and (
        axes := _by_round(metrics, "epsilon", "Epsilon so far")
    ):
        claim = summary["privacy"][0]
        caption = (
            f"Epsilon by round, against the public (one {claim['unit']}, {claim['adjacency']}, "
            f"delta {claim['delta']}){simulated_mark(claim)}"
        )
        plots.append(finished(axes, caption))
    if summary["mechanism"]["clipping"] == "adaptive" and (
        axes := _by_round(metrics, "clip_norm", "Clip norm")
    ):
        plots.append(finished(axes, "The adaptive clip norm by round"))
    return [*plots, *_strategy_plots(metrics)]


def clients_plot(summary: Mapping[str, Any]) -> Plot:
    found = summary["per_client"]
    axes = new_axes("Clients, from the worst served to the best", SCORE_NAMES[found["metric"]])
    axes.axvspan(0, 0.1, color="#fff6e5", label="Worst tenth")
    for model, colour in zip(MODELS, (ORANGE, BLUE), strict=True):
        if model in found:
            scores = found[model]["worst_to_best"]
            axes.plot(np.linspace(0, 1, len(scores)), scores, color=colour, label=MODELS[model])
    axes.set(xlim=(0, 1), ylim=(0, 1.02 if found["metric"] == "accuracy" else None))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    if found["metric"] == "accuracy":
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False)
    return finished(axes, "The spread of the final score over clients")


def weights_plot(summary: Mapping[str, Any]) -> Plot:
    axes = new_axes("Client", "Mean weight (1 is an equal share)")
    for side, weights in weights_by_side(summary).items():
        style = ("x", ORANGE) if side == "malicious" else ("o", BLUE)
        step = math.ceil(len(weights) / _MOST_CLIENTS_DRAWN)
        points = list(weights)[::step], list(weights.values())[::step]
        label = side.capitalize() + (f" (one in {step})" if step > 1 else "")
        axes.plot(*points, style[0], color=style[1], markersize=4, label=label)
    axes.axhline(1, color=GREY, linestyle=":")
    top = max(1, *summary["rule_weights"]["weights"])
    axes.set_ylim(-0.05 * top, 1.3 * top)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.legend(frameon=False, loc="upper center", ncols=2)
    return finished(axes, "Whom the rule kept, and who was really malicious")


def bytes_plot(summary: Mapping[str, Any]) -> Plot:
    each = summary["cost"]["per_user"]
    sizes = {"Upload": each["bytes_up"], "Download": each["bytes_down"]}
    sizes["Dense,\neach way"] = each["dense_bytes"]
    axes = new_axes("", "kB for one user in one round")
    bars = axes.bar(list(sizes), [s / 1e3 for s in sizes.values()], color=(BLUE, BLUE, GREY))
    axes.bar_label(bars, list(map(bytes_text, sizes.values())))
    axes.set_ylim(0, 1.12e-3 * max(sizes.values()))
    axes.grid(visible=False)
    return finished(axes, "This run beside dense secure aggregation")


def _strategy_plots(metrics: Sequence[Mapping[str, Any]]) -> Iterator[Plot]:
    """Plots the strategy's own numbers. Those named "group/line" share their group's plot."""
    groups: defaultdict[str, defaultdict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for line in metrics:
        for name, value in line.get("strategy", {}).items():
            group, _, label = name.partition("/")
            if not isinstance(value, list):
                groups[group][label].append((line["round"], value))
    for group, curves in groups.items():
        axes = new_axes("Round", "")
        lines = [axes.plot(*zip(*points, strict=True), marker=".")[0] for points in curves.values()]
        values = [value for points in curves.values() for _, value in points]
        axes.set(xlim=(0, None), ylim=(min(0, *values), 1.1 * max(0, *values) or 1))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        if any(curves):
            # A user's layer name must not be read as mathematics.
            for text in axes.legend(lines, list(curves), frameon=False).get_texts():
                text.set_parse_math(False)
        yield finished(axes, f"{group}, by round")


def _by_round(metrics: Sequence[Mapping[str, Any]], key: str, label: str) -> Axes | None:
    points = [(line["round"], line[key]) for line in metrics if line.get(key) is not None]
    if not points:
        return None
    axes = new_axes("Round", label)
    marker = "o" if len(points) <= _MOST_MARKED_POINTS else ""
    axes.plot(*zip(*points, strict=True), color=BLUE, marker=marker, markersize=3)
    axes.set_xlim(left=0)
    axes.set_ylim(0, 1.08 * max(value for _, value in points) or 1)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    return axes
