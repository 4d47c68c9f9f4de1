"""Picks a study's arm within the user's limits: the safest of those that tie for the best score."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from fedpriv.report.text import counted, epsilon_text, score_text
from fedpriv.studies.scores import CONFIDENCE, ArmResult, score, score_title
from fedpriv.studies.study import Limits

# Over a few seeds even a large gap can be within noise. Past this share of the score it is no tie.
_WIDEST_TIE = 0.05
# Noise is calibrated to 99 to 100% of a target, so epsilons this close had the same one.
_SAME_EPSILON = 1.02
# Who must be honest, from the weakest trust to the strongest.
_NOBODY, _SOME_CLIENTS, _ONE_OF_TWO_SERVERS, _THE_SERVER_WITH_SUMS, _THE_SERVER = range(5)


@dataclass(frozen=True)
class Recommendation:
    best: ArmResult | None
    sentences: list[str]


class _Trust(NamedTuple):
    """Whom an arm's clients rely on."""

    honest: int
    # What it survives, as words that follow "survives".
    limits: str
    colluders: int = 0
    dropouts: int = 0

    @property
    def strength(self) -> tuple[int, int, int]:
        return self.honest, -self.colluders, -self.dropouts


def judge(results: list[ArmResult], limits: Limits) -> Recommendation:
    objective = results[0].objective
    name, observer = objective.name, limits.observer or "public"
    means = {r.arm.label: found.mean for r in results if (found := r.estimate(objective.read))}
    whole = [r for r in results if not r.errors and r.arm.label in means]
    left_out = ["Whatever has a failed run was not considered."] * (len(whole) < len(results))
    fitting = [r for r in whole if _is_within(r, limits)]
    if not fitting:
        return Recommendation(
            None, [f"No variant meets the limits: {_limits_text(limits)}.", *left_out]
        )

    def figures(result: ArmResult) -> str:
        epsilon = result.epsilon(observer)
        guarantee = epsilon_text(epsilon)
        guarantee = guarantee if epsilon is None else f"epsilon {guarantee}{result.mark}"
        return (
            f"{score_title(name, [result])} {score_text(name, means[result.arm.label])}, with "
            f"{guarantee} against the {observer}"
        )

    top, *others = sorted(fitting, key=lambda r: -objective.merit(means[r.arm.label]))
    close = [other for other in others if _is_within_noise(top, other)]
    highest = means[top.arm.label]
    tied = [r for r in close if abs(means[r.arm.label] - highest) <= _WIDEST_TIE * abs(highest)]
    best = _safest([top, *tied], observer)
    sentences = [f"The best within the limits is {best.arm.label}: {figures(best)}."]
    if best is not top:
        sentences.append(
            f"It is the safest of those that tie, with {_why_safer(best, top, observer)} than "
            f"{top.arm.label}, which scored best: {figures(top)}."
        )
    if others:
        sentences += _leads(top, close, tied, subject="Its" if best is top else "That one's")
    sentences.append(f"The choice survives {_trust_in(best).limits}.")
    return Recommendation(best, sentences + left_out)


def _is_within_noise(top: ArmResult, other: ArmResult) -> bool:
    lead = top.lead_over(other)
    return lead is not None and abs(lead.mean) <= (lead.margin or 0)


def _epsilon(result: ArmResult, observer: str) -> float:
    epsilon = result.epsilon(observer)
    return math.inf if epsilon is None else epsilon


def _safest(tied: list[ArmResult], observer: str) -> ArmResult:
    """Takes the least epsilon, then the weakest trust, and then the first."""
    least = min(_epsilon(result, observer) for result in tied)
    smallest = [result for result in tied if _epsilon(result, observer) <= _SAME_EPSILON * least]
    return min(smallest, key=lambda result: _trust_in(result).strength)


def _why_safer(best: ArmResult, top: ArmResult, observer: str) -> str:
    gains = {
        "a smaller epsilon": _SAME_EPSILON * _epsilon(best, observer) < _epsilon(top, observer),
        "less need for trust": _trust_in(best).strength < _trust_in(top).strength,
    }
    return " and ".join(gain for gain in gains if gains[gain]) or "a slightly smaller epsilon"


def _leads(
    top: ArmResult, close: list[ArmResult], tied: list[ArmResult], *, subject: str
) -> Iterator[str]:
    if len(top.summaries) == 1:
        yield "With one seed, no lead can be told from noise, so only equal scores tie. Add seeds."
    elif not close:
        yield f"{subject} lead over each other one is outside a paired {CONFIDENCE:.0%} interval."
    else:
        yield (
            f"{subject} lead over {_labels(close)} is within noise, by paired {CONFIDENCE:.0%} "
            "intervals. More seeds may tell them apart."
        )
    if far := [result for result in close if result not in tied]:
        yield (
            f"The lead over {_labels(far)} is more than {_WIDEST_TIE:.0%} of the score, so that "
            "was not counted as a tie."
        )


def _labels(results: list[ArmResult]) -> str:
    return "; ".join(result.arm.label for result in results)


def _trust_in(result: ArmResult) -> _Trust:
    mechanism = next(iter(result.summaries.values()))["mechanism"]
    holds_against_server = result.epsilon("server") is not None
    if mechanism.get("layout", "plain") != "plain":
        return _Trust(
            _ONE_OF_TWO_SERVERS,
            "any number of dropouts that leaves its least cohort, and any number of colluding "
            "clients. Its two servers must not collude",
        )
    if holds_against_server and mechanism["mode"] == "correlated":
        return _Trust(
            _SOME_CLIENTS,
            f"{counted(mechanism['malicious'], 'colluder')} with the server, in a cohort of at "
            f"least {mechanism['min_cohort']:,}. Its guarantee survives any number of dropouts, "
            "but each one's masks stay in the sum as noise",
            colluders=mechanism["malicious"],
        )
    if secure := mechanism.get("secure_aggregation"):
        return _of_a_secure_sum(secure, mechanism["mode"], holds_against_server)
    if holds_against_server:
        return _Trust(_NOBODY, "any number of dropouts and of colluders, the server among them")
    colluders = "no collusion by the server, which must be trusted"
    if result.epsilon("public") is None:
        colluders = "no colluder, since it has no guarantee against anyone"
    return _Trust(_THE_SERVER, f"any number of dropouts, but {colluders}")


def _of_a_secure_sum(secure: Mapping[str, Any], mode: str, holds_against_server: bool) -> _Trust:
    dropouts, colluders = secure["dropouts"], secure["colluders"]
    honest, beyond = _SOME_CLIENTS, "its guarantee fails"
    if mode == "local" and holds_against_server:
        honest, beyond = _NOBODY, "single updates show, and its guarantee still holds"
    elif not holds_against_server:
        honest = _THE_SERVER_WITH_SUMS
        beyond = "single updates show. It has no guarantee against the server, which sees the sums"
    limits = (
        f"{counted(dropouts, 'dropout')} and {counted(colluders, 'colluder')} in a cohort of "
        f"{secure['typical_cohort']:,}. With more dropouts a round is lost, and with more "
        f"colluders {beyond}"
    )
    return _Trust(honest, limits, colluders, dropouts)


def _limits_text(limits: Limits) -> str:
    parts = []
    if limits.observer or limits.epsilon is not None:
        bound = "a guarantee" if limits.epsilon is None else f"epsilon at most {limits.epsilon:g}"
        parts.append(f"{bound} against the {limits.observer or 'public'}")
    if limits.accuracy is not None:
        parts.append(f"accuracy at least {limits.accuracy:.1%}")
    if limits.error is not None:
        parts.append(f"an error of at most {limits.error:g}")
    return ", and ".join(parts) or "none were set"


def _is_within(result: ArmResult, limits: Limits) -> bool:
    """The limits are on the usual score, whatever the objective is."""
    mean = usual.mean if (usual := result.estimate(score)) else math.nan
    if limits.observer or limits.epsilon is not None:
        epsilon = result.epsilon(limits.observer or "public")
        if epsilon is None or (limits.epsilon is not None and epsilon > limits.epsilon):
            return False
    is_accurate = limits.accuracy is None or mean >= limits.accuracy
    return is_accurate and (limits.error is None or mean <= limits.error)
