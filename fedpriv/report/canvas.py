"""What all of the report's plots share. Each is an image that needs no other file."""

import base64
import io
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

BLUE, ORANGE, GREY, GREEN = "#1f5fa8", "#c8571b", "#777777", "#2e7d4f"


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
    """Returns the figure as "svg" or "pdf", without the date."""
    image = io.BytesIO()
    figure.savefig(image, format=kind, metadata={"Date" if kind == "svg" else "CreationDate": None})
    return image.getvalue()


def data_url(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
