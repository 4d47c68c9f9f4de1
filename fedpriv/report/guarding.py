"""What the guard did, in words, from a run's summary."""

from collections.abc import Iterator, Mapping
from typing import Any

from fedpriv.guard import admission
from fedpriv.report.numbers import counted

_DEEDS = {
    "ABORT": "aborted the run",
    "STOP": "stopped the run",
    "SKIP": "withheld the model",
    "ISOLATE": "isolated clients",
    "RETIRE": "retired clients",
    "WARN": "warned",
}
_REMEDIES = {
    admission.BUDGET: "For more rounds, add noise or raise guard.max_epsilon in a new run.",
    admission.OVERSPENT: "More was charged than planned, so the promised epsilon does not hold.",
    admission.DRIFT: "A plugin or the checkpoint changed a setting that the claim rests on.",
    admission.NO_PROGRESS: (
        "Too few clients replied in each of those rounds. Tolerate more dropouts, or raise "
        "guard.abort_after_skips, in a new run."
    ),
}
_ON_PRIVATE_DATA = (
    "A guard rule fired on what the clients sent, which had no noise. Each dropped update counted "
    "as zero, and the noise and the divisor stayed. A claim covers the models alone, and not the "
    "fact that the rule fired, so keep the ledger and this report private."
)


def guard_lines(summary: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """A run that trained nothing has no lines."""
    if not (guard := summary.get("guard")):
        return
    rules = {rule["id"]: rule for rule in guard["rules"]}
    if not guard["fired"]:
        yield "Rules", f"none of the {len(rules)} fired"
    for fired in guard["fired"]:
        when = f"at round {fired['first_round']}"
        if fired["action"] in ("ABORT", "STOP") and guard["ending"]:
            when = f"at round {fired['last_round']}"
        elif fired["rounds"] > 1:
            when = f"in {fired['rounds']} rounds, first {when}"
        rule = rules[fired["rule"]]
        test = (
            f"{'next ' * (rule['on'] == 'next')}{rule['metric']} {rule['op']} {rule['threshold']:g}"
        )
        yield f"Rule {rule['id']}", f"{_DEEDS[fired['action']]} {when} ({test})"
    if isolated := guard.get("isolated"):
        yield "Isolated", f"{counted(len(isolated), 'client')}; summary.json names them"


def guard_warnings(guard: Mapping[str, Any]) -> Iterator[str]:
    fired = {one["rule"]: one for one in guard["fired"]}
    if guard["ending"] and guard["ending"]["rule"] != admission.DIVERGENCE:
        yield ending_sentence(guard["ending"])
    if bad := fired.pop(admission.BAD_MESSAGE, None):
        yield f"Malformed messages were dropped in {counted(bad['rounds'], 'round')}."
    for name, one in fired.items():
        if name not in admission.BUILT_IN and one["action"] not in ("ABORT", "STOP"):
            deed, rounds = _DEEDS[one["action"]], counted(one["rounds"], "round")
            yield f'The rule "{name}" {deed} in {rounds}.'
    if guard["fired_on_private_data"]:
        yield _ON_PRIVATE_DATA


def ending_sentence(ending: Mapping[str, Any]) -> str:
    if ending["rule"] == admission.DIVERGENCE:
        return (
            f"The run diverged in round {ending['round']}: the model was no longer finite. The "
            "model from before that round is kept. Lower the noise, privacy.clip_norm or "
            "strategy.server_learning_rate."
        )
    return (
        f'The rule "{ending["rule"]}" {_DEEDS[ending["action"]]} at round {ending["round"]}: '
        f"{ending['detail']}. The model from before that round is kept. "
        f"{_REMEDIES.get(ending['rule'], '')}"
    ).strip()


def fault_sentence(summary: Mapping[str, Any]) -> str | None:
    """Returns why a run that has ended counts as failed, if it does. One that stopped does not."""
    if summary["status"] not in ("aborted", "diverged"):
        return None
    unrecorded = {"rule": admission.DIVERGENCE, "round": summary["rounds"]}
    return ending_sentence(summary.get("guard", {}).get("ending") or unrecorded)
