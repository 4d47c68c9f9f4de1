"""What a reader must know to take a study's table rightly."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from fedpriv.report.numbers import counted, rounded_up
from fedpriv.studies.arms import trials_of
from fedpriv.studies.measures import Measure, Summary
from fedpriv.studies.reading import Study
from fedpriv.studies.scores import CONFIDENCE, ArmResult
from fedpriv.studies.tables import value_text


def main_notes(
    study: Study, results: list[ArmResult], further: list[Measure], *, tests_differ: bool
) -> list[str]:
    """Returns those that go wherever the table goes."""
    return [
        *_data(results),
        *_tests(results, differ=tests_differ),
        *_terms(results),
        *_simulation(results),
        _seeds(study.settings.seeds),
        *_tuning(study, results),
        *(
            f"No run has the column {measure.name}."
            for measure in further
            if not any(result.estimate(measure.read) for result in results)
        ),
    ]


def further_notes(results: list[ArmResult]) -> Iterator[str]:
    summaries = _summaries(results)
    if any(summary["model"]["personal"] for summary in summaries):
        yield (
            "A personalised score is that of each client's own model, on rows like its own. "
            "Differences, figures and the recommendation use it where a variant has one."
        )
    if any(_skips_protocol(summary["mechanism"]) for summary in summaries):
        yield (
            "Masks were simulated, so traffic and time leave out keys and shares. "
            'privacy.masks = "pairwise" runs the whole protocol.'
        )
    if any(summary["leakage"] for summary in summaries):
        yield (
            "An attack that scores low is inconclusive, as a stronger one may succeed. An empty "
            "cell means that the attack does not apply, and not that nothing leaks."
        )


def warnings_of(results: list[ArmResult]) -> dict[str, list[str]]:
    """Returns each of the runs' warnings once, with the variants or the rows that it is about."""
    warned = defaultdict(list)
    for result in results:
        summaries = result.summaries.values()
        told = [sentence for summary in summaries for sentence in summary["warnings"]]
        if any(summary["status"] in ("diverged", "aborted") for summary in summaries):
            told.append("A run diverged or was aborted, and is scored on its last released model.")
        for sentence in dict.fromkeys(told):
            warned[sentence].append(result)
    return {sentence: _labels(some, results) for sentence, some in warned.items()}


def _labels(some: list[ArmResult], results: list[ArmResult]) -> list[str]:
    """Names each variant once, and its points unless all of them are meant."""
    points = defaultdict(list)
    for arm in (result.arm for result in some):
        points[arm.variant].append(" with ".join(map(value_text, arm.point.values())))
    rows = Counter(result.arm.variant for result in results)
    return [
        variant if len(found) == rows[variant] else f"{variant} at {', '.join(found)}"
        for variant, found in points.items()
    ]


def _summaries(results: list[ArmResult]) -> list[Summary]:
    return [summary for result in results for summary in result.summaries.values()]


def _data(results: list[ArmResult]) -> Iterator[str]:
    found = [summary["data"] for summary in _summaries(results)]
    names = dict.fromkeys(map(_data_name, found))
    if sizes := sorted({data["clients"] for data in found}):
        least = f"{sizes[0]:,} to " * (len(sizes) > 1)
        yield f"The data is {' or '.join(names)}, among {least}{counted(sizes[-1], 'client')}."


def _data_name(data: dict[str, Any]) -> str:
    is_unsaid = data["synthetic"] and "synthetic" not in data["name"]
    return f"synthetic {data['name']}" if is_unsaid else data["name"]


def _tests(results: list[ArmResult], *, differ: bool) -> Iterator[str]:
    if any(result.scores_training_rows for result in results):
        yield (
            "The test rows repeat training rows, so these are training scores, which favour a "
            "model that memorises. Give test rows of their own."
        )
    if differ:
        yield (
            "The variants were scored on different test rows, because their privacy settings "
            "decide how the data is split. Give test rows of their own, as with data.test_path."
        )


def _simulation(results: list[ArmResult]) -> Iterator[str]:
    simulated = _summaries([result for result in results if result.is_simulated])
    reasons = {why for summary in simulated for why in summary["mechanism"]["simulated_because"]}
    if "seeded" in reasons:
        yield (
            "An epsilon is simulated where the noise follows the seed, so that the study repeats. "
            "A study releases no model. On your own data, a run of its own has secret noise."
        )
    if "dealt" in reasons:
        yield (
            "An epsilon is simulated, also outside a study, where your rows were dealt out to "
            "made-up clients. Name the real clients, as with data.client_column."
        )


def _terms(results: list[ArmResult]) -> Iterator[str]:
    claims = [c for summary in _summaries(results) for c in summary["privacy"] if c["epsilon"]]
    if not claims:
        yield "No variant has a DP guarantee, unless it sends nothing."
        return
    yield (
        f"Each epsilon is for one {claims[0]['unit']}, under {claims[0]['adjacency']}, at delta "
        f"{claims[0]['delta']:g}, and for a single run. Neither tuning nor choosing among these "
        "results is inside it."
    )
    would_hold = defaultdict(list)
    for result in (result for result in results if result.epsilon("public") is None):
        listed = (c for summary in result.summaries.values() for c in summary["privacy"])
        for observer in {claim["observer"] for claim in listed}:
            if epsilon := result.epsilon(observer):
                would_hold[observer, rounded_up(epsilon, 3) + result.mark].append(result)
    for (observer, text), some in would_hold.items():
        yield (
            f"There is no guarantee for {'; '.join(_labels(some, results))}. Its noise is that of "
            f"epsilon {text} against the {observer}."
        )


def _seeds(seeds: list[int]) -> str:
    if len(seeds) == 1:
        return f"Figures are from the one seed {seeds[0]}, so they have no intervals."
    return (
        f"Figures are means over the seeds {seeds}, with {CONFIDENCE:.0%} t intervals. "
        "Differences are paired by seed, since variants share each seed's partition."
    )


def _tuning(study: Study, results: list[ArmResult]) -> Iterator[str]:
    if all(len(result.arm.candidates) == 1 for result in results):
        return
    trials = trials_of(study)
    fewer = [result for result in results if len(result.arm.candidates) < trials]
    note = (
        f"Each variant was allowed {trials} trials at each point, scored on validation data and "
        "never on the test rows. The final runs train on all rows."
    )
    if fewer:
        note += f" These had fewer settings to try: {'; '.join(_labels(fewer, results))}."
    if any(result.is_at_an_end(key) for result in results for key in result.tuned):
        note += " A star marks a value at an end of those tried, so one further out may do better."
    yield note


def _skips_protocol(mechanism: dict[str, Any]) -> bool:
    return mechanism.get("secure_aggregation", mechanism).get("masks") in ("skipped", "simulated")
