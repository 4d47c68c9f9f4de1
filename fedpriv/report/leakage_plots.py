"""An attack's pictures: its ROC curve, its sweeps, and originals beside what it recovered."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.image import imsave
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from fedpriv.report.canvas import BLUE, GREEN, GREY, ORANGE, Plot, data_url, finished, new_axes
from fedpriv.report.numbers import metric_name

_Entry = Mapping[str, Any]
_BOUNDS = {
    "upper": ("Upper bound", ORANGE, "-"),
    "exact": ("Exact formula", GREEN, "-"),
    "lower": ("Lower bound", ORANGE, "--"),
}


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
