"""A run's attacks share one chance of a false alarm, whatever their number and their views."""

from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import fedpriv
from fedpriv.attacks import findings
from fedpriv.attacks.findings import FOUND, TAIL, Finding, Truth, allow_for_several, auc_finding
from fedpriv.plugins import MessageAttack, ModelAttack
from support import FALSE_ALARM, LOCAL


def entry(p_value):
    found = Finding(
        metric="m",
        value=1,
        baseline=0,
        interval=(0, 1),
        beats_baseline=p_value is None or p_value <= TAIL,
        p_value=p_value,
    )
    return found.entry()


@pytest.mark.parametrize(
    ("p_values", "found"),
    [
        ([0.024], [True]),
        # Holm's steps are 0.025 over 3, 2 and 1. Bonferroni's method would keep only the least.
        ([0.024, 0.008, 0.012], [True, True, True]),
        ([0.013, 0.008, 0.02], [False, True, False]),
        ([0.009, 0.01, 0.011], [False, False, False]),
        ([0.02, None], [False, True]),
    ],
)
def test_the_verdicts_are_those_of_holms_method(p_values, found):
    entries = list(map(entry, p_values))
    allow_for_several([*entries, {"verdict": findings.NOT_APPLICABLE}])
    assert [one["verdict"] == FOUND for one in entries] == found
    assert ["found_if_alone" not in one for one in entries] == found


def test_nine_tests_of_three_kinds_raise_a_false_alarm_in_at_most_one_run_in_forty():
    generator, runs, alarms = np.random.default_rng(0), 400, np.zeros(2)
    truth = Truth(is_member=np.arange(60) < 30, ceiling=None)
    for _ in range(runs):
        entries = []
        for _ in range(3):
            entries.append(auc_finding(generator.normal(size=60), truth).entry())
            entries.append(entry(findings.sign_test(*generator.random((2, 100)))))
            entries.append(entry(findings.rank_test(*generator.random((2, 500)) < 0.3)))
        alarms[0] += any(one["verdict"] == FOUND for one in entries)
        allow_for_several(entries)
        alarms[1] += any(one["verdict"] == FOUND for one in entries)
    assert alarms[1] <= stats.binom.isf(FALSE_ALARM, runs, TAIL) < alarms[0]


class Blind:
    """It ignores its view, so whatever it finds is a false alarm."""

    def description(self):
        return "It tosses coins."

    def guess(self, view):
        return np.random.default_rng(self.draw).random(400)

    def score(self, guesses, truth):
        return auc_finding(guesses, Truth(is_member=np.arange(400) < 200, ceiling=None))


class BlindToModels(Blind, ModelAttack):
    draw: int


class BlindToMessages(Blind, MessageAttack):
    draw: int


def test_a_run_allows_for_all_its_attacks_on_all_views_and_says_so(tiny):
    # These draws are the first that pass a test of their own.
    truth = Truth(is_member=np.arange(400) < 200, ceiling=None)
    guesses = (np.random.default_rng(draw).random(400) for draw in range(200))
    lucky = [n for n, some in enumerate(guesses) if 0.01 < auc_finding(some, truth).p_value < 0.02]
    attacks = [
        {"name": BlindToModels, "draw": lucky[0]},
        {"name": BlindToMessages, "draw": lucky[0], "noise_sweep": [0.1, 0.2, 0.3]},
        {"name": BlindToMessages, "draw": lucky[0], "view": "aggregate"},
    ]
    (alone,) = fedpriv.run(tiny, overrides=LOCAL | {"attacks": attacks[:1]}).summary["leakage"]
    assert alone["verdict"] == alone["control"]["verdict"] == FOUND
    leakage = fedpriv.run(tiny, overrides=LOCAL | {"attacks": attacks}, out="r").summary["leakage"]
    tests = *leakage, *(found["control"] for found in leakage), *leakage[1]["noise_sweep"]
    assert {(one["verdict"], one["found_if_alone"]) for one in tests} == {("inconclusive", True)}
    page = Path("r/report.html").read_text()
    assert "allow for 3 tests at once" in page
    assert "Among several, it may be chance" in page


@pytest.mark.long
@pytest.mark.parametrize("mode", ["local", "distributed"])
def test_the_real_attacks_raise_no_more_false_alarms_where_updates_are_only_noise(mode):
    """With a step size of 0 nothing can leak. Correct code fails this once in a thousand tries."""
    attacks = [
        {"name": "membership", "method": "loss"},
        {"name": "inversion", "clients": 40},
        {"name": "inversion", "method": "labels"},
        {"name": "inversion", "view": "aggregate"},
        {"name": "property", "shadows": 4, "rounds": 1},
    ]
    experiment = {
        "rounds": 1,
        "data": {"name": "synthetic-classes", "clients": 40},
        "training": {"learning_rate": 0.0, "steps": 1},
        "privacy": {"mode": mode, "noise_multiplier": 1.0, "clip_norm": 1.0},
        "attacks": attacks,
    }
    runs = [fedpriv.run(experiment | {"seed": seed}).summary["leakage"] for seed in range(80)]
    assert all(found["p_value"] for leakage in runs for found in leakage)
    alarms = sum(any(found["verdict"] == FOUND for found in leakage) for leakage in runs)
    assert alarms <= stats.binom.isf(1e-3, len(runs), TAIL)
