"""What the attacks showed, in plain words."""

from collections.abc import Iterator, Mapping
from typing import Any

from fedpriv.attacks.findings import TAIL
from fedpriv.report.text import claim_text, counted, epsilon_text, metric_text, rounded_up

_Entry = Mapping[str, Any]
_OUTCOMES = {
    "leakage found": "It did measurably better than guessing, so something leaks.",
    "inconclusive": "It did not do measurably better than guessing.",
    "above the ceiling": "It did better than the guarantee allows, so the guarantee is false.",
}
_ONLY_IF_ALONE = (
    "Were it the only attack, that would count as a leak. Among several, it may be chance. To test "
    "it by itself, run it alone on a run with another seed."
)
_MEANINGS = {
    "auc": "The AUC is the chance that a true case scores above a false one.",
    "advantage": "The advantage is the true positive rate minus the false positive rate.",
    "psnr": "The figure is the median PSNR. Under about 15 dB, nothing has been recovered.",
    "cells_recovered": "A cell counts if it is within a tenth of its column's deviation.",
    "precision": "The precision is the share of the items named that the user did rate.",
}


def attack_title(found: _Entry) -> str:
    """Tells apart the entries of one attack, by the options that change what it asks."""
    options = found.get("options", {})
    marks = [options.get(key) for key in ("method", "construction", "unit", "input_randomizer")]
    marks.append(options.get("view"))
    usual = (None, "auto", "base", "support", "record", "client_update", "fully-connected")
    return ", ".join([found["attack"], *(str(mark) for mark in marks if mark not in usual)])


def result_text(found: _Entry) -> str:
    if found["value"] is None:
        return ": ".join(filter(None, (found["verdict"], found.get("reason"))))
    metric, control = found["metric"], found.get("control", {})
    text = f"{found['verdict']}: {metric_text(metric, found['value'], named=True)}"
    if interval := found.get("interval"):
        text += f" ({' to '.join(metric_text(metric, end) for end in interval)})"
    text += f", baseline {metric_text(metric, found['baseline'])}, "
    if found.get("ceiling") is None:
        text += "no ceiling"
    elif "ceiling_on" in found:
        text += f"recovered {found['share_recovered']:.0%}, ceiling {_share_up(found['ceiling'])}"
    else:
        text += f"ceiling {_ceiling_text(found)}"
    if control.get("value") is not None and not control.get("is_the_run"):
        text += f"; undefended {metric_text(metric, control['value'])}"
    if "found_if_alone" in found:
        text += "; above chance alone, but not among several tests"
    return f"{text}; on a seeded copy, not the run's own messages" if "on_a_copy" in found else text


def review_sentences(summary: _Entry) -> Iterator[str]:
    """Yields a line for each claim and each attack, and then what the attacks cannot show."""
    limit = "disproved claim" if _is_refuted(summary) else "proven limit"
    for claim in summary["privacy"][:2]:
        who = "the server" if claim["observer"] == "server" else "anyone who sees the models"
        if claim["epsilon"] is None:
            yield f"Against {who}, nothing is proven."
        else:
            yield (
                f"Against {who}, the {limit} is {claim_text(claim)}, "
                f"for one {claim['unit']} ({claim['adjacency']})."
            )
    for found in summary["leakage"]:
        outcome = " ".join(_outcome_sentences(found))
        yield f"{found.get('description', attack_title(found) + ':')} {outcome}"
    if (tests := sum("p_value" in found for found in summary["leakage"])) > 1:
        yield (
            f"The verdicts allow for {tests} tests at once, by Holm's method. If nothing leaks, "
            f'the chance that any of them reads "leakage found" is at most {TAIL:.1%}.'
        )
    yield (
        "An attack that succeeds shows a leak. One that fails shows only that this attack failed. "
        "Only a proven limit also covers attacks that were not tried."
    )


def leakage_sentences(found: _Entry) -> Iterator[str]:
    if "description" in found:
        yield found["description"]
    yield " ".join(_outcome_sentences(found))
    if found["value"] is None:
        return
    yield " ".join(_detail_sentences(found))
    if found.get("ceiling") is not None:
        yield _ceiling_sentence(found)


def _is_refuted(summary: _Entry) -> bool:
    entries = summary["leakage"]
    return any(e["verdict"] == "above the ceiling" and e.get("ceiling_from") for e in entries)


def _outcome_sentences(found: _Entry) -> Iterator[str]:
    if found["value"] is None:
        yield f"This does not apply here. {found.get('reason', '')}".strip()
        return
    metric, control = found["metric"], found.get("control")
    if "on_a_copy" in found:
        yield (
            "The run's own messages were not recorded, and its secure noise cannot be played "
            "again. So this attack saw a seeded copy of the run: the same data and settings, with "
            "other noise and cohorts."
        )
    yield (
        f"It reached {metric_text(metric, found['value'], named=True)}, where guessing gives "
        f"{metric_text(metric, found['baseline'])}."
    )
    yield _ONLY_IF_ALONE if "found_if_alone" in found else _OUTCOMES.get(found["verdict"], "")
    if control and control.get("is_the_run"):
        yield "The run has no defence against it, and so is its own control."
    elif control and control["value"] is not None:
        yield f"Without the defence it reached {metric_text(metric, control['value'])}."
    if found["verdict"] != "inconclusive" or "found_if_alone" in found:
        return
    if control and control["verdict"] == "leakage found":
        yield "The defence stopped this attack. That is inconclusive: a stronger one may succeed."
    elif control and not control.get("is_the_run"):
        yield "It failed there too, so this is inconclusive, and says nothing about the defence."
    else:
        yield "That is inconclusive: a stronger attack may succeed."


def _detail_sentences(found: _Entry) -> Iterator[str]:
    if meaning := _MEANINGS.get(found["metric"]):
        yield meaning
    if interval := found.get("interval"):
        ends = " to ".join(metric_text(found["metric"], end) for end in interval)
        yield f"The 95% interval is {ends}{_size_text(found)}."
    if "share_recovered" in found:
        ssim = f", and the median SSIM is {found['ssim']:.2f}" if "ssim" in found else ""
        yield f"Of the inputs, {found['share_recovered']:.0%} were {_recovered(found)}{ssim}."
    for rate, caught in found.get("tpr_at_fpr", {}).items():
        yield f"While wrongly accusing {float(rate):.1%} of the others, it caught {caught:.1%}."
    if "absent_users_score" in found:
        yield f"For users who had no part in it, it scores {found['absent_users_score']:.1%}."
    if (randomizer := found.get("input_randomizer", {})).get("negative_example"):
        yield f"{randomizer['name']} is a negative example, which does not keep its epsilon."
        if randomizer["beats_advertised_epsilon"]:
            yield "This result alone disproves the advertised one."


def _size_text(found: _Entry) -> str:
    if "members" in found:
        return f", from {found['members']:,} true and {found['non_members']:,} false cases"
    nouns = (noun for noun in ("game", "input", "user", "message") if f"{noun}s" in found)
    return next((f", from {counted(found[f'{noun}s'], noun)}" for noun in nouns), "")


def _recovered(found: _Entry) -> str:
    return "recovered above 20 dB" if found["metric"] == "psnr" else "recovered in 90% of the cells"


def _ceiling_sentence(found: _Entry) -> str:
    if rounded_up(found["ceiling"], 3) == "1":
        return "The guarantee is too weak to set a useful limit on this attack."
    limit = f"more than {_ceiling_text(found)}"
    if "ceiling_on" in found:
        limit = f"that more than {_share_up(found['ceiling'])} are {_recovered(found)}"
    if randomizer := found.get("input_randomizer"):
        return (
            f"No attack can expect {limit}, since {randomizer['name']} has a true epsilon of "
            f"{epsilon_text(randomizer['true_epsilon'])} at delta 0, for replacing one record, "
            "against the server."
        )
    claim, who = found["ceiling_from"], "No attack on this view"
    if found["metric"] not in ("auc", "advantage"):
        who = "No attack that fits other clients' data as rarely as this one"
    return (
        f"{who} can expect {limit}. That ceiling comes from this run's privacy curve against the "
        f"{claim['observer']} for replacing one {claim['unit']}, which has {claim_text(claim)}."
    )


def _ceiling_text(found: _Entry) -> str:
    is_share = metric_text(found["metric"], 0).endswith("%")
    return _share_up(found["ceiling"]) if is_share else rounded_up(found["ceiling"], 3)


def _share_up(share: float) -> str:
    return f"{rounded_up(100 * share, 3)}%"
