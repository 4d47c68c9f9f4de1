"""A run's main figures as rows of text, for the terminal and for the report alike."""

import statistics
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from fedpriv.report.forgetting import forgetting_lines
from fedpriv.report.guarding import guard_lines
from fedpriv.report.leakage import attack_title, result_text
from fedpriv.report.numbers import (
    FURTHER_SCORES,
    SCORE_NAMES,
    bytes_text,
    counted,
    epsilon_text,
    headline_score,
    score_text,
    scores_training_rows,
    simulated_mark,
)
from fedpriv.report.per_client import client_lines

_MASKS = {"pairwise": "pairwise masks", "skipped": "simulated, with the masks skipped"}
_LAYOUTS = {
    "bucketed": "two servers, neither of which sees a user's items or update",
    "flat": "two servers, neither of which sees a user's items or update",
    "ideal": "the two servers' sums, simulated in the clear",
    "plain": "one server, which sees each user's items and update",
}


class Row(NamedTuple):
    group: str
    label: str
    text: str


def figure_rows(summary: Mapping[str, Any]) -> list[Row]:
    clients = (Row("Per client", *line) for line in client_lines(summary))
    forgetting = (Row("Forgetting", *line) for line in forgetting_lines(summary))
    guarding = (Row("Guard", *line) for line in guard_lines(summary))
    measured = [*_utility(summary), *clients, *_privacy(summary), *guarding, *_leakage(summary)]
    return [*forgetting, *measured, *_cost(summary)]


def status_text(summary: Mapping[str, Any]) -> str:
    if summary["status"] == "diverged":
        return f"diverged in round {summary['rounds']}"
    return f"{summary['status']} after {counted(summary['rounds'], 'round')}"


def claim_row(claim: Mapping[str, Any]) -> Row:
    observer, _, condition = claim["observer"].partition(", ")
    if condition:
        return Row("Privacy", "For comparison", f"{claim['observer']}: {_row_text(claim)}")
    return Row("Privacy", f"Against the {observer}", _row_text(claim))


def _row_text(claim: Mapping[str, Any]) -> str:
    if claim["epsilon"] is None:
        return epsilon_text(None)
    return (
        f"epsilon {epsilon_text(claim['epsilon'])}, delta {claim['delta']:g} "
        f"(one {claim['unit']}, {claim['adjacency']}){', simulated' * bool(simulated_mark(claim))}"
    )


def _utility(summary: Mapping[str, Any]) -> Iterator[Row]:
    yield Row("Utility", "Status", status_text(summary))
    scores, data = summary["utility"], summary["data"]
    if score := headline_score(scores):
        where = counted(data["test_rows"], "test row") if score != "mse" else "the distribution"
        label = SCORE_NAMES[score]
        if scores_training_rows(summary):
            label = f"{label}, training score"
            where = f"{where}, among which training rows are repeated"
        if summary["model"].get("personal"):
            part = "vector" if data.get("task") == "ratings" else "head"
            where = f"{where}, with each client's own {part}"
        yield Row("Utility", label, f"{score_text(score, scores[score])} on {where}")
    elif not scores and summary["status"] in ("completed", "stopped"):
        yield Row("Utility", "Score", "not measured, since the server has no test set")
    further = (key for key in FURTHER_SCORES if scores.get(key) is not None)
    if texts := [f"{FURTHER_SCORES[key]} {score_text(key, scores[key])}" for key in further]:
        yield Row("Utility", "Other scores", ", ".join(texts))
    if (shared := scores.get("global_accuracy")) is not None:
        yield Row("Utility", "Before fine-tuning", score_text("accuracy", shared))
    if data.get("synthetic"):
        yield Row("Utility", "Data", "synthetic: made up from the seed, and about nobody")
    if poisoning := summary.get("poisoning"):
        text = f"{poisoning['name']}, by {counted(len(poisoning['clients']), 'client')}"
        if "rule_weights" in summary:
            means = {
                side: f"{statistics.fmean(weights.values()):.2f}"
                for side, weights in weights_by_side(summary).items()
            }
            text += f"; mean weight {' against '.join(f'{w} {side}' for side, w in means.items())}"
        yield Row("Utility", "Poisoning", text)


def weights_by_side(summary: Mapping[str, Any]) -> dict[str, dict[int, float]]:
    """Returns the rule's weight for each client, under "malicious" and "honest" if there is any."""
    malicious = set(summary.get("poisoning", {}).get("clients", ()))
    sides: dict[str, dict[int, float]] = {"malicious": {}, "honest": {}}
    judged = summary["rule_weights"]
    for client, weight in zip(judged["clients"], judged["weights"], strict=True):
        sides["malicious" if client in malicious else "honest"][client] = weight
    return {side: weights for side, weights in sides.items() if weights}


def _privacy(summary: Mapping[str, Any]) -> Iterator[Row]:
    yield from map(claim_row, summary["privacy"])
    mechanism = summary["mechanism"]
    if mechanism["mode"] != "none":
        noise = (
            f"{mechanism['mode']}, {mechanism['randomizer']}, multiplier "
            f"{mechanism['noise_multiplier']:.5g}, {mechanism['randomness']}"
        )
        if "masks" in mechanism:
            noise += f"; {mechanism['masks']} masks of {mechanism['correlated_multiplier']:.5g}"
        if "start" in mechanism:
            noise += f"; {mechanism['start']['noise_multiplier']:.5g} for the start"
        yield Row("Privacy", "Noise", noise)
    if secure := mechanism.get("secure_aggregation"):
        masks = _MASKS[secure["masks"]]
        yield Row("Privacy", "Secure aggregation", f"{masks}; {mechanism['value_bits']}-bit values")
    if layout := mechanism.get("layout"):
        yield Row("Privacy", "Layout", f"{layout}: {_LAYOUTS[layout]}")
    if groups := summary.get("participation"):
        spent = (
            f"at most {counted(max(group['rounds'] for group in groups), 'round')} each, "
            f"under a cap of {mechanism['max_participations']}"
        )
        yield Row("Privacy", "Participation", spent)


def _leakage(summary: Mapping[str, Any]) -> Iterator[Row]:
    if not summary["leakage"]:
        yield Row("Leakage", "Attacks", "none was run")
    for found in summary["leakage"]:
        yield Row("Leakage", f"Attack: {attack_title(found)}", result_text(found))


def _cost(summary: Mapping[str, Any]) -> Iterator[Row]:
    cost, engine = summary["cost"], summary["engine"]
    # A run that was killed never recorded its cost.
    if summary["status"] == "incomplete":
        return
    yield Row(
        "Cost", "Time", f"{cost['seconds']:.1f} s, of which training {cost['training_seconds']:.1f}"
    )
    traffic = (
        f"{counted(cost['client_updates'], 'update')}; {bytes_text(cost['bytes_up'])} up, "
        f"{bytes_text(cost['bytes_down'])} down"
    )
    yield Row("Cost", "Traffic", traffic)
    if each := cost.get("per_user"):
        yield Row("Cost", "Each user a round", _beside_dense(each))
    yield Row("Cost", "Engine", f"backend {engine['backend']}; kernel {engine['kernel']}")


def _beside_dense(each: Mapping[str, Any]) -> str:
    up, down, dense = each["bytes_up"], each["bytes_down"], each["dense_bytes"]
    return (
        f"{bytes_text(up)} up and {bytes_text(down)} down, from the {each['counted_from']}; dense "
        f"secure aggregation needs {bytes_text(dense)} each way, {dense / (up or 1):.3g} and "
        f"{dense / (down or 1):.3g} times as much"
    )
