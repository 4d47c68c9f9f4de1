"""How a forgotten client shows among a run's main figures."""

from collections.abc import Iterator, Mapping
from typing import Any

from fedpriv.report.numbers import counted, epsilon_text, simulated_mark

_MODES = {
    "covered": "already covered by client-level DP",
    "estimate": "a surrogate estimate",
    "verified": "verified and certified",
    "retrain": "retrained from the start",
}


def forgetting_lines(summary: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields labels and texts, if `forget` wrote this summary."""
    if not (step := summary.get("forgetting")):
        return
    client = f"id {step['client']}" + (f', named "{step["name"]}"' if step["name"] else "")
    if earlier := [str(other) for other in step["forgotten"] if other != step["client"]]:
        client += f"; before it {', '.join(earlier)}"
    yield "Client", client
    rounds = f", in {counted(summary['rounds'], 'round')}" if summary["rounds"] else ""
    yield "Mode", f"{step['mode']}: {_MODES[step['mode']]}{rounds}"
    if (guarantee := step["guarantee"]) is None:
        yield "Guarantee", "none"
    elif step["mode"] == "retrain":
        yield "Guarantee", "exact: no row of the client was trained on"
    else:
        figures = f"epsilon {epsilon_text(guarantee['epsilon'])}, delta {guarantee['delta']:g}"
        mark = simulated_mark(guarantee)
        yield "Guarantee", f"{figures}{mark} from {guarantee['compared_with']}"
