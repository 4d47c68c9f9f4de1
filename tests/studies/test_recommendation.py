"""Which of a study's arms is recommended, and what its table says of itself."""

from itertools import pairwise

import pytest

import fedpriv
from fedpriv.studies.arms import Arm
from fedpriv.studies.recommendation import judge
from fedpriv.studies.scores import ArmResult, Objective
from fedpriv.studies.study import Limits

SECURE = {"typical_cohort": 40, "dropouts": 4, "colluders": 2}
MECHANISMS = {
    "none": {"mode": "none"},
    "central": {"mode": "central"},
    "hidden central": {"mode": "central", "secure_aggregation": SECURE},
    "two servers": {"mode": "distributed", "layout": "bucketed"},
    "distributed": {"mode": "distributed", "secure_aggregation": SECURE},
    "correlated": {"mode": "correlated", "malicious": 5, "min_cohort": 40},
    "local": {"mode": "local"},
}
TOP, TIED = [0.80, 0.82, 0.84], [0.81, 0.80, 0.82]


def arm(name, epsilon, accuracies):
    mechanism = MECHANISMS[name]
    epsilons = {"public": epsilon, "server": None if mechanism["mode"] == "central" else epsilon}
    privacy = [{"observer": o, "epsilon": e, "simulated": False} for o, e in epsilons.items()]
    known = {"mechanism": mechanism, "privacy": privacy, "data": {}}
    return ArmResult(
        arm=Arm(variant=f"{name} {epsilon}", point={}, candidates=[]),
        summaries={n: known | {"utility": {"accuracy": a}} for n, a in enumerate(accuracies)},
        errors={},
        tuned={},
        settings={},
        objective=Objective.usual("classification"),
    )


def choice(*arms, **limits):
    verdict = judge(list(arms), Limits(**limits))
    return verdict.best.arm.label, " ".join(verdict.sentences)


def test_of_those_that_tie_the_smaller_epsilon_wins_and_then_the_weaker_trust():
    top = arm("none", None, TOP)
    tied = arm("local", 8, TIED), arm("central", 3.97, TIED), arm("distributed", 4, TIED)
    best, said = choice(top, *tied)
    assert best == "distributed 4"
    assert "with a smaller epsilon and less need for trust than none None" in said
    assert "survives 4 dropouts and 2 colluders in a cohort of 40" in said
    assert choice(top, *tied, arm("central", 1, TIED))[0] == "central 1"
    assert choice(top, *tied, arm("central", 1, TIED), observer="server")[0] == "distributed 4"


def test_trust_is_ranked_from_a_trusted_server_down_to_nobody():
    names = list(MECHANISMS)[1:]
    for stronger, weaker in pairwise(names):
        assert choice(arm(stronger, 4, TOP), arm(weaker, 4, TIED))[0] == f"{weaker} 4"
        assert choice(arm(weaker, 4, TOP), arm(stronger, 4, TIED))[0] == f"{weaker} 4"


def test_a_clear_lead_and_a_wide_gap_are_no_ties():
    behind = [accuracy - 0.01 for accuracy in TOP]
    assert choice(arm("central", 8, TOP), arm("local", 1, behind))[0] == "central 8"
    best, said = choice(arm("central", 8, TOP), arm("local", 1, [0.3, 0.8, 0.6]))
    assert (best, "not counted as a tie" in said) == ("central 8", True)
    assert choice(arm("central", 8, [0.8]), arm("local", 1, [0.799]))[0] == "central 8"
    assert choice(arm("central", 8, [0.8]), arm("local", 1, [0.8]))[0] == "local 1"


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("central", "any number of dropouts, but no collusion by the server"),
        ("correlated", "5 colluders with the server, in a cohort of at least 40"),
        ("local", "any number of dropouts and of colluders"),
    ],
)
def test_it_says_what_its_choice_survives(name, words):
    assert words in choice(arm(name, 4, TOP))[1]


def test_a_real_study_writes_the_safer_twin_and_captions_its_table(tiny, tmp_path):
    privacy = {"mode": "central", "epsilon": 4.0, "delta": 1e-6, "clip_norm": 0.3}
    base = tiny | {"rounds": 1, "privacy": privacy, "data": tiny["data"] | {"clients": 20}}
    # A secure sum changes the model by no more than its rounding.
    hidden = {"privacy.secure_aggregation": True, "privacy.masks": "simulated"}
    variants = [{"name": "open"}, {"name": "hidden", "set": hidden}]
    study = {"base": base, "seeds": [3, 7], "variants": variants, "limits": {}}
    comparison = fedpriv.compare(study, out="s")
    assert comparison.best["privacy"]["secure_aggregation"]
    assert "survives 6 dropouts and 1 colluder in a cohort of 20" in repr(comparison)
    tex, page = ((tmp_path / "s" / name).read_text() for name in ("table.tex", "report.html"))
    captions = tex.split(r"\caption{")[1].split("}\n")[0], page.split("caption>")[1]
    for caption in (*captions, repr(comparison)):
        for part in ("delta 1e-06", "one client", "replace", "public", "server", "seeds 3, 7"):
            assert part in caption
    assert comparison.table.loc[0, ["delta", "unit", "adjacency"]].tolist() == [
        *(1e-6, "client", "replace")
    ]
