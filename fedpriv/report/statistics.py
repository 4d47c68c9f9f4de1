"""The summary's `statistics` as rows of text, and as HTML with plots. It reads nothing else."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from fedpriv.statistics.interface import day_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from fedpriv.report.plots import Plot

Entry = Mapping[str, Any]

_MOST_IN_A_LINE = 6
_MOST_GROUPS_DRAWN, _MOST_BARS, _MOST_TICKS, _LONGEST_TICK = 8, 20, 5, 22
_MOST_ROWS_OPEN = 12
_COLOURS = ("#1f5fa8", "#c8571b", "#2e7d4f", "#7a4fa3", "#b8860b", "#0f8b8d", "#b5336b", "#777777")


def render_statistics(entries: Sequence[Entry]) -> str:
    """Returns a part of a page, without a heading: for each statistic a plot and a table."""
    from fedpriv.report.page import templates

    sections = [
        {
            "title": _title(groups[0]),
            "notes": list(_notes(groups[0])),
            "plot": _plot(groups),
            "by": groups[0]["by"],
            "has_labels": bool(groups[0].get("labels")),
            "rows": (rows := [row for entry in groups for row in _table_rows(entry)]),
            "is_open": len(rows) <= _MOST_ROWS_OPEN,
        }
        for groups in _by_statistic(entries)
    ]
    return templates().get_template("statistics.html.jinja").render(sections=sections)


def statistics_lines(entries: Sequence[Entry]) -> Iterator[tuple[str, str]]:
    """Yields a label and a text for each statistic and group. Long lists are cut short."""
    for groups in _by_statistic(entries):
        for entry in groups:
            group = "" if entry["group"] is None else f", {entry['by']} = {entry['group']}"
            yield f"{_title(entry, with_by=not group)}{group}", _line(entry)
    if any(entry["interval"] is not None for entry in entries):
        yield "In brackets", "the 95% interval of the noise alone, without sampling error"


def _by_statistic(entries: Sequence[Entry]) -> list[list[Entry]]:
    return [list(groups) for _, groups in groupby(entries, lambda entry: entry["number"])]


def _title(entry: Entry, *, with_by: bool = True) -> str:
    # A plugin may be named by its file's path.
    name = entry["name"].rpartition(":")[2].replace("-", " ")
    level = f" {entry['level']:g}" if "level" in entry else ""
    of = f" of {entry['column']}" if entry["column"] else ""
    by = f" by {entry['by']}" if with_by and entry["by"] else ""
    return f"{name[:1].upper()}{name[1:]}{level}{of}{by}"


def _notes(entry: Entry) -> Iterator[str]:
    if entry["unit"] != "record":
        yield f"Each {entry['unit']} counts once, with the mean of its rows."
    for column, (low, high) in entry["bounds"].items():
        whence = "estimated with noise" if column in entry["estimated"] else "declared"
        low, high = (end if isinstance(end, str) else f"{end:.6g}" for end in (low, high))
        yield f"The bounds of {column} are {low} and {high}, as {whence}."
    for column in entry["estimated"]:
        if column not in entry["bounds"]:
            yield f"Only values of {column} that many {entry['unit']}s have are named."
    if entry.get("asymptotic"):
        yield "The interval is asymptotic, and may miss more often than one time in twenty."
    if "p_value" in entry:
        yield f"It {_verdict(entry)}."


def _verdict(entry: Entry) -> str:
    return f"favours the {entry['favours']}; the null's p-value is at most {entry['p_value']:.2g}"


def _line(entry: Entry) -> str:
    if entry["value"] is None:
        return entry["note"]
    rows = list(_table_rows(entry))
    places: Sequence[int] = range(min(len(rows), _MOST_IN_A_LINE))
    if entry.get("is_curve"):
        places = _spread(len(rows), _MOST_IN_A_LINE)
    elif entry.get("labels") and "edges" not in entry and not entry.get("is_of_column"):
        places = _largest([entry], _MOST_IN_A_LINE)
    parts = [
        f"{label}{label and ': '}{value}{interval and f' ({interval})'}"
        for _, label, value, interval in (rows[place] for place in places)
    ]
    if more := len(rows) - len(parts):
        parts.append(f"{more:,} more in the report")
    if "p_value" in entry:
        parts.append(_verdict(entry))
    return "; ".join(parts) or "none is frequent enough to be shown"


def _table_rows(entry: Entry) -> Iterator[tuple[str, str, str, str]]:
    """Yields the group, the label, the value and the interval of each number."""
    group, values, intervals = entry["group"] or "", entry["value"], entry["interval"]
    if values is None:
        yield group, "", entry["note"], ""
    elif intervals is None:
        yield from ((group, "", str(value), "") for value in values)
    else:
        pairs = zip(np.atleast_1d(values), np.reshape(intervals, (-1, 2)), strict=True)
        for label, (value, (low, high)) in zip(_labels(entry), pairs, strict=True):
            texts = [_number(one, high - low, entry) for one in (value, low, high)]
            yield group, label, texts[0], f"{texts[1]} to {texts[2]}" if low < high else ""


def _labels(entry: Entry) -> Sequence[str]:
    if not isinstance(entry["value"], list):
        return [""]
    return entry.get("labels") or [str(place + 1) for place in range(len(entry["value"]))]


def _number(value: float, width: float, entry: Entry) -> str:
    """Returns as many digits as the interval's width leaves a meaning."""
    if entry.get("in_days"):
        return day_text(value)
    if not 1e-9 < width < 1e15:
        return f"{value:,.7g}"
    return f"{value:z,.{max(1 - int(np.floor(np.log10(width))), 0)}f}"


def _spread(count: int, most: int) -> list[int]:
    return np.unique(np.linspace(0, count - 1, most).round().astype(int)).tolist()


def _largest(groups: Sequence[Entry], most: int) -> list[int]:
    totals = np.sum([entry["value"] for entry in groups], axis=0)
    return sorted(np.argsort(-totals, kind="stable")[:most].tolist())


def _plot(groups: Sequence[Entry]) -> "Plot | None":
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    from fedpriv.report import plots

    first = groups[0]
    is_list = isinstance(first["value"], list)
    if first["interval"] is None or not (first["value"] if is_list else len(groups) > 1):
        return None
    drawn = groups[: _MOST_GROUPS_DRAWN if is_list else _MOST_BARS]
    caption = f"{_title(first)}, with 95% intervals"
    if len(drawn) < len(groups):
        caption += f"; the first {len(drawn)} groups"
    # A name that holds dollar signs stays text, and equal results give equal bytes.
    with rc_context({"text.parse_math": False, "svg.hashsalt": "fedpriv"}):
        axes = plots.styled(Figure(figsize=(4.6, 3.1), layout="constrained").add_subplot())
        axes.set_axisbelow(True)
        if first.get("is_curve"):
            handles = _draw_curves(axes, drawn)
        else:
            handles = _draw_points(axes, drawn) if is_list else _draw_groups(axes, drawn)
            if is_list and len(first["value"]) > _MOST_BARS and "edges" not in first:
                caption += f"; the {_MOST_BARS} largest"
        if is_list and first["by"]:
            names = [_short(entry["group"]) for entry in drawn]
            axes.legend(handles, names, frameon=False, title=_short(first["by"]), fontsize="small")
        return plots.finished(axes, caption)


def _short(text: str) -> str:
    return text if len(text) <= _LONGEST_TICK else f"{text[: _LONGEST_TICK - 1]}…"


def _draw_curves(axes: "Axes", groups: Sequence[Entry]) -> list[Any]:
    labels, handles = _labels(groups[0]), []
    places = np.arange(len(labels))
    for entry, colour in zip(groups, _COLOURS, strict=False):
        low, high = np.transpose(entry["interval"])
        axes.fill_between(places, low, high, color=colour, alpha=0.18, linewidth=0)
        handles += axes.plot(places, entry["value"], color=colour)
    axes.set_ylim(bottom=min(axes.get_ylim()[0], 0))
    ticks = _spread(len(labels), _MOST_TICKS - 1)
    axes.set_xticks(ticks, [_short(labels[place]) for place in ticks])
    axes.set_xlabel(_short(groups[0].get("along", "")))
    return handles


def _draw_points(axes: "Axes", groups: Sequence[Entry]) -> list[Any]:
    """Draws a row for each label: bars for amounts, and dots for values of the column."""
    first, labels, handles = groups[0], _labels(groups[0]), list[Any]()
    kept = list(range(len(labels))) if "edges" in first else _largest(groups, _MOST_BARS)
    height = 0.8 / len(groups)
    for number, (entry, colour) in enumerate(zip(groups, _COLOURS, strict=False)):
        places = np.arange(len(kept)) - 0.4 + (number + 0.5) * height
        values, ends = np.array(entry["value"])[kept], np.array(entry["interval"])[kept]
        if first.get("is_of_column"):
            handles += axes.plot(values, places, "o", color=colour, markersize=4)
        else:
            handles.append(axes.barh(places, values, height, color=colour, alpha=0.55))
        axes.hlines(places, *ends.T, color=colour)
    ticks = _spread(len(kept), _MOST_BARS)
    _name_rows(axes, ticks, [labels[kept[place]] for place in ticks], first)
    return handles


def _draw_groups(axes: "Axes", groups: Sequence[Entry]) -> list[Any]:
    places, colour = list(range(len(groups))), _COLOURS[0]
    axes.hlines(places, *np.transpose([entry["interval"] for entry in groups]), color=colour)
    handles = axes.plot([entry["value"] for entry in groups], places, "o", color=colour)
    _name_rows(axes, places, [entry["group"] for entry in groups], groups[0])
    return list(handles)


def _name_rows(axes: "Axes", places: list[int], names: list[str], first: Entry) -> None:
    axes.set_yticks(places, list(map(_short, names)), fontsize="small")
    axes.set_ylim(places[-1] + 0.6, -0.6)
    axes.locator_params(axis="x", nbins=3 if first.get("in_days") else _MOST_TICKS)
    if first.get("in_days"):
        axes.xaxis.set_major_formatter(lambda day, _: day_text(day))
    if first.get("is_of_column"):
        axes.set_xlabel(_short(first["column"] or ""))
