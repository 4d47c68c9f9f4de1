"""Names the best arm within the user's limits, or says why there is none."""

from dataclasses import dataclass

from fedpriv.report.numbers import epsilon_text, score_text
from fedpriv.studies.reading import Limits
from fedpriv.studies.scores import CONFIDENCE, ArmResult, merit, score, score_name, score_title


@dataclass(frozen=True)
class Verdict:
    best: ArmResult | None
    sentences: list[str]


def judge(results: list[ArmResult], limits: Limits, task: str) -> Verdict:
    name, observer = score_name(task), limits.observer or "public"
    means = {r.arm.label: found.mean for r in results if (found := r.estimate(score))}
    whole = [r for r in results if not r.errors and r.arm.label in means]
    left_out = ["Whatever has a failed run was not considered."] * (len(whole) < len(results))
    fitting = [r for r in whole if _is_within(r, means[r.arm.label], limits)]
    if not fitting:
        return Verdict(None, [f"No variant meets the limits: {limits_text(limits)}.", *left_out])
    best, *others = sorted(fitting, key=lambda r: -merit(means[r.arm.label], task))
    epsilon = best.epsilon(observer)
    text = epsilon_text(epsilon)
    guarantee = text if epsilon is None else f"epsilon {text}{best.mark}"
    sentences = [
        f"The best within the limits is {best.arm.label}: {score_title(name, [best])} "
        f"{score_text(name, means[best.arm.label])}, with {guarantee} against the {observer}."
    ]
    leads = [(other.arm.label, best.lead_over(other)) for other in others]
    close = [label for label, lead in leads if lead and abs(lead.mean) <= (lead.margin or 0)]
    if len(best.summaries) == 1 and others:
        sentences.append("With one seed, its lead cannot be told from noise. Add seeds.")
    elif close:
        sentences.append(
            f"Its lead over {'; '.join(close)} is within noise, by paired {CONFIDENCE:.0%} "
            "intervals. More seeds may tell them apart."
        )
    elif others:
        sentences.append(
            f"Its lead over each other one is outside a paired {CONFIDENCE:.0%} interval."
        )
    return Verdict(best, sentences + left_out)


def limits_text(limits: Limits) -> str:
    parts = []
    if limits.observer or limits.epsilon is not None:
        bound = "a guarantee" if limits.epsilon is None else f"epsilon at most {limits.epsilon:g}"
        parts.append(f"{bound} against the {limits.observer or 'public'}")
    if limits.accuracy is not None:
        parts.append(f"accuracy at least {limits.accuracy:.1%}")
    if limits.error is not None:
        parts.append(f"an error of at most {limits.error:g}")
    return ", and ".join(parts) or "none were set"


def _is_within(result: ArmResult, mean: float, limits: Limits) -> bool:
    if limits.observer or limits.epsilon is not None:
        epsilon = result.epsilon(limits.observer or "public")
        if epsilon is None or (limits.epsilon is not None and epsilon > limits.epsilon):
            return False
    is_accurate = limits.accuracy is None or mean >= limits.accuracy
    return is_accurate and (limits.error is None or mean <= limits.error)
