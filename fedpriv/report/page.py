"""Renders `report.html`: one file, which loads nothing from anywhere."""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import groupby
from typing import Any

import jinja2
import tomli_w

from fedpriv.data.withdrawals import without_marks
from fedpriv.report import leakage, plots, text, trust
from fedpriv.report.baselines import baseline_section, baselines_in
from fedpriv.report.figures import BASELINES, PRIVATE_SCORES, figure_rows
from fedpriv.report.per_client import client_section
from fedpriv.report.scores import scores_html
from fedpriv.report.statistics import render_statistics


def render_page(
    summary: Mapping[str, Any], metrics: Sequence[Mapping[str, Any]], experiment: Mapping[str, Any]
) -> str:
    page = templates().get_template("page.html.jinja")
    return page.render(_context(summary, metrics, experiment))


def render_body(
    summary: Mapping[str, Any], metrics: Sequence[Mapping[str, Any]], experiment: Mapping[str, Any]
) -> str:
    """Returns the report without a document around it, for a notebook."""
    body = templates().get_template("body.html.jinja")
    return body.render(_context(summary, metrics, experiment))


@cache
def templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fedpriv.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        epsilon=text.epsilon_text, counted=text.counted, simulated_mark=text.simulated_mark
    )
    return environment


def _context(
    summary: Mapping[str, Any], metrics: Sequence[Mapping[str, Any]], experiment: Mapping[str, Any]
) -> dict[str, Any]:
    # A report gets passed around, and the seed would give away a seeded run's noise.
    settings = {key: value for key, value in without_marks(experiment).items() if key != "seed"}
    scores = summary.get("scores"), summary.get("not_private", {}).get("scores")
    # These have sections of their own.
    sections = "Statistics", BASELINES, scores[0] and PRIVATE_SCORES
    return {
        "summary": summary,
        "baselines": baseline_section(summary) if baselines_in(summary) else None,
        "baselines_plot": plots.baselines_plot(summary) if baselines_in(summary) else None,
        "groups": [
            (group, list(rows))
            for group, rows in groupby(figure_rows(summary), lambda r: r.group)
            if group not in sections
        ],
        "statistics": render_statistics(asked) if (asked := summary.get("statistics")) else "",
        "scores": scores_html(*scores) if any(scores) else None,
        "review": list(leakage.review_sentences(summary)) if summary["leakage"] else [],
        "protection": list(trust.protection_sentences(summary)),
        "round_plots": plots.round_plots(summary, metrics),
        "per_client": client_section(summary) if "per_client" in summary else None,
        "clients_plot": plots.clients_plot(summary) if "per_client" in summary else None,
        "weights_plot": plots.weights_plot(summary) if "rule_weights" in summary else None,
        "bytes_plot": plots.bytes_plot(summary) if "per_user" in summary["cost"] else None,
        "attacks": [
            {
                "title": leakage.attack_title(found),
                "verdict": found["verdict"],
                "sentences": list(leakage.leakage_sentences(found)),
                "plots": list(plots.attack_plots(found, summary["mechanism"])),
                "galleries": list(plots.galleries(found)),
            }
            for found in summary["leakage"]
        ],
        "settings": tomli_w.dumps(settings),
    }
