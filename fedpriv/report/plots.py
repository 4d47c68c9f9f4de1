"""The report's plots, of training and of attacks. Each is an image that needs no other file."""

import base64
import io
import math
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import imsave
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from fedpriv.report import baselines
from fedpriv.report.figures import weights_by_side
from fedpriv.report.per_client import MODELS
from fedpriv.report.text import (
    SCORE_NAMES,
    bytes_text,
    metric_name,
    score_text,
    scores_training_rows,
    simulated_mark,
)

BLUE, ORANGE, GREY, GREEN = "#1f5fa8", "#c8571b", "#777777", "#2e7d4f"

_MOST_MARKED_POINTS = 25
_MOST_CLIENTS_DRAWN = 2000

_Entry = Mapping[str, Any]
_BOUNDS = {
    "upper": ("Upper bound", ORANGE, "-"),
    "exact": ("Exact formula", GREEN, "-"),
    "lower": ("Lower bound", ORANGE, "--"),
}


class Plot(NamedTuple):
    caption: str
    source: str


def new_axes(horizontal: str, vertical: str) -> Axes:
    # A bare Figure needs no display, and leaves the caller's pyplot alone.
    axes = Figure(figsize=(4.6, 3.1)).add_axes((0.19, 0.16, 0.77, 0.8))
    axes.set(xlabel=horizontal, ylabel=vertical)
    return styled(axes)


def styled(axes: Axes) -> Axes:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e6e6e6")
    return axes


def finished(axes: Axes, caption: str) -> Plot:
    figure = axes.get_figure()
    assert isinstance(figure, Figure)
    return Plot(caption, data_url("svg+xml", drawn(figure, "svg")))


def drawn(figure: Figure, kind: str) -> bytes:
    """Returns the figure as "svg" or "pdf", without the date and without random ids."""
    image, undated = io.BytesIO(), {"Date" if kind == "svg" else "CreationDate": None}
    with rc_context({"svg.hashsalt": "fedpriv"}):
        figure.savefig(image, format=kind, metadata=undated)
    return image.getvalue()


def data_url(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def baselines_plot(summary: Mapping[str, Any]) -> Plot:
    metric, scores = baselines.baselines_in(summary)["metric"], baselines.scores_in(summary)
    colours = {baselines.RUN: BLUE, baselines.ALONE: ORANGE, baselines.TRIVIAL: GREY}
    is_error = baselines.error_of(metric, 0.5) < baselines.error_of(metric, 1)
    axes = styled(Figure(figsize=(4.6, 0.9 + 0.42 * len(scores)), layout="tight").add_subplot())
    names = [textwrap.fill(baselines.NAMES[name], 17) for name in scores]
    bars = axes.barh(names, list(scores.values()), color=[colours.get(n, GREEN) for n in scores])
    axes.bar_label(bars, [score_text(metric, score) for score in scores.values()], padding=3)
    better = "lower" if is_error else "higher"
    axes.set(xlabel=f"{baselines.metric_title(metric)}: {better} is better", xticks=[])
    axes.set_xlim(0, 1.22 * max(scores.values()) or 1)
    axes.spines["bottom"].set_visible(False)
    axes.invert_yaxis()
    axes.grid(visible=False)
    rows = "training" if scores_training_rows(summary) else "test"
    return finished(axes, f"Exact scores on the {rows} rows. No guarantee covers them.")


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
    if axes := _by_round(metrics, "perplexity", f"{scored} perplexity"):
        axes.set_yscale("log")
        axes.autoscale(axis="y")
        plots.append(finished(axes, f"Perplexity by round{sampled}"))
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


def attack_plots(found: _Entry, mechanism: _Entry) -> Iterator[Plot]:
    if "roc" in found:
        yield _roc_plot(found)
    if points := _measured(found.get("noise_sweep", ())):
        yield _noise_plot(found, points, mechanism)
    if "bounds" in found:
        own = {"epsilon": found["input_randomizer"]["advertised_epsilon"], **found}
        by_epsilon = {p["epsilon"]: p for p in (*_measured(found.get("epsilon_sweep", ())), own)}
        yield _bounds_plot(found, [by_epsilon[epsilon] for epsilon in sorted(by_epsilon)])


def galleries(found: _Entry) -> Iterator[dict[str, Any]]:
    """Yields the examples of the run, and then those of its control."""
    for title, entry in (("In this run", found), ("Without the defence", found.get("control", {}))):
        if examples := entry.get("examples"):
            are_images = "shape" in examples[0]
            shown = list(map(_as_pictures, examples)) if are_images else examples
            yield {"title": title, "are_images": are_images, "examples": shown}


def _as_pictures(example: _Entry) -> dict[str, Any]:
    pictures = {"score": example["score"]}
    for key in ("original", "recovered"):
        pixels = np.frombuffer(base64.b64decode(example[key]), np.uint8).reshape(example["shape"])
        image = io.BytesIO()
        colours = np.broadcast_to(pixels, (3, *pixels.shape[1:])).transpose(1, 2, 0).copy()
        imsave(image, colours, format="png", metadata={"Software": None})  # type: ignore[dict-item]
        pictures[key] = data_url("png", image.getvalue())
    return pictures


def _measured(points: Sequence[_Entry]) -> list[_Entry]:
    return [point for point in points if point["value"] is not None]


def _roc_plot(found: _Entry) -> Plot:
    curve = found["roc"]
    rates = curve["fpr"]
    axes = new_axes("False positive rate", "True positive rate")
    if curve["ceiling"]:
        axes.plot(rates, curve["ceiling"], color=ORANGE, label="Ceiling from the guarantee")
    if bare := found.get("control", {}).get("roc"):
        axes.plot(
            bare["fpr"], bare["tpr"], color=GREEN, linestyle="--", label="Without the defence"
        )
    axes.plot(rates, curve["tpr"], color=BLUE, label="This attack")
    axes.plot(rates, rates, color=GREY, linestyle=":", label="Guessing")
    axes.set(xscale="log", yscale="log", xlim=(rates[0], 1), ylim=(rates[0] / 2, 1.1))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axis.set_minor_formatter(NullFormatter())
    axes.legend(frameon=False, loc="lower right", fontsize=8)
    return finished(axes, f"ROC curve of the {found['attack']} attack, on log scales")


def _noise_plot(found: _Entry, points: list[_Entry], mechanism: _Entry) -> Plot:
    mode = points[0]["mode"]
    axes = new_axes(f"Noise multiplier, {mode}", metric_name(found["metric"]))
    own = {"noise_multiplier": mechanism["noise_multiplier"], **found}
    shows_run = mode == mechanism["mode"] and own["noise_multiplier"] > 0
    points = sorted([*points, own] if shows_run else points, key=lambda p: p["noise_multiplier"])
    _with_intervals(axes, points, "noise_multiplier", "-")
    if shows_run:
        axes.plot(own["noise_multiplier"], own["value"], "*", color=BLUE, ms=13, label="This run")
    if "ceiling_on" not in found and all(point["ceiling"] is not None for point in points):
        ceilings = [(point["noise_multiplier"], point["ceiling"]) for point in points]
        axes.plot(*zip(*ceilings, strict=True), color=ORANGE, label="Ceiling")
    if (bare := found["control"]["value"]) is not None:
        axes.axhline(bare, color=GREEN, linestyle="--", label="Without the defence")
    axes.axhline(found["baseline"], color=GREY, linestyle=":", label="Guessing")
    axes.set_xscale("log")
    axes.legend(frameon=False, fontsize=8)
    return finished(axes, "Leakage against noise, with 95% intervals")


def _bounds_plot(found: _Entry, points: list[_Entry]) -> Plot:
    axes = new_axes("Advertised epsilon for one record", "Advantage")
    for key, (label, colour, style) in _BOUNDS.items():
        if key in found["bounds"]:
            bounds = [(point["epsilon"], point["bounds"][key]) for point in points]
            axes.plot(*zip(*bounds, strict=True), style, color=colour, marker="_", label=label)
    _with_intervals(axes, points, "epsilon", "")
    axes.set_ylim(top=1.4)
    axes.set_yticks([0, 0.25, 0.5, 0.75, 1])
    axes.legend(frameon=False, fontsize=8, loc="upper center", ncols=2, columnspacing=0.8)
    name = found["input_randomizer"]["name"]
    return finished(axes, f"Advantage against {name}, beside the paper's bounds")


def _with_intervals(axes: Axes, points: list[_Entry], key: str, line: str) -> None:
    places = [point[key] for point in points]
    axes.plot(places, [p["value"] for p in points], f"o{line}", color=BLUE, ms=4, label="Measured")
    axes.vlines(places, *zip(*(point["interval"] for point in points), strict=True), color=BLUE)
