import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import fedpriv
from fedpriv.attacks import findings
from fedpriv.attacks.findings import Truth
from fedpriv.attacks.interface import FinalModelView
from fedpriv.attacks.methods.membership import Membership
from fedpriv.data.images import named
from fedpriv.data.images.named import FILES, FashionMnist12k
from fedpriv.randomness import Randomness
from support import CENTRAL, FALSE_ALARM, leakage_of, write_idx

ATTACK = {"attacks": [{"name": "membership"}]}
SCORES = st.lists(st.integers(0, 6), min_size=1, max_size=30).map(np.array)


@given(members=SCORES, others=SCORES, rate=st.sampled_from([0.01, 0.1, 0.35, 1.0]))
def test_the_roc_matches_its_definition_also_with_ties(members, others, rate):
    pairs = stats.mannwhitneyu(members, others).statistic
    assert findings.auc_with_interval(members, others)[0] == pytest.approx(
        pairs / members.size / others.size
    )
    best = max(np.mean(members >= t) for t in range(8) if np.mean(others >= t) <= rate)
    assert findings.true_positive_rates(members, others, np.array([rate]))[0] == pytest.approx(best)


def test_the_interval_covers_the_true_auc_95_times_in_100():
    generator, truth = np.random.default_rng(0), stats.norm.cdf(0.3 / math.sqrt(2))
    samples = ((generator.normal(0.3, 1, 1000), generator.normal(0, 1, 300)) for _ in range(2000))
    intervals = (findings.auc_with_interval(*sample) for sample in samples)
    covered = sum(low <= truth <= high for _, low, high in intervals)
    assert stats.binomtest(covered, 2000, 0.95).pvalue > FALSE_ALARM


# Two records, each in two of four references. These are their labels' probabilities.
TARGET = np.array([0.9, 0.3])
REFERENCES = np.array([[0.8, 0.2], [0.4, 0.5], [0.7, 0.1], [0.5, 0.6]])
INSIDE = np.array([[True, False], [False, True]] * 2)


def guesses(owners=(0, 1), **options):
    def logits(chances):
        return np.log(np.stack([chances, 1 - chances], axis=-1))

    view = FinalModelView(
        logits=logits(TARGET),
        labels=np.zeros(2, dtype=int),
        candidate_of_record=np.array(owners),
        reference_logits=logits(REFERENCES),
        in_reference=INSIDE,
    )
    return Membership(**options).guess(view)


def test_the_loss_and_base_follow_their_formulas():
    assert guesses(method="loss") == pytest.approx(np.log(TARGET))
    assert guesses() == pytest.approx(np.log(TARGET / [0.6, 0.35]))
    assert guesses(offline=True) == pytest.approx(np.log(TARGET / np.power([0.45, 0.15], 0.33)))
    assert guesses(owners=(0, 0)) == pytest.approx([guesses().mean()])


def test_lira_is_a_ratio_of_normal_densities_with_pooled_variances():
    odds, fits = special.logit(TARGET), []
    for side in (INSIDE, ~INSIDE):
        values = special.logit(REFERENCES).T[side.T].reshape(2, 2)
        fits.append(stats.norm(values.mean(axis=1), np.sqrt(values.var(axis=1, ddof=1).mean())))
    assert guesses(method="lira") == pytest.approx(fits[0].logpdf(odds) - fits[1].logpdf(odds))
    assert stats.norm.cdf(guesses(method="lira", offline=True)) == pytest.approx(fits[1].cdf(odds))


def test_rmia_is_the_share_of_records_with_a_lower_ratio():
    assert guesses(method="rmia").tolist() == [0.5, 0]


def test_a_failed_attack_is_inconclusive_and_a_rare_rate_is_left_out():
    truth = Truth(is_member=np.arange(4000) < 2000, ceiling=None)
    found = Membership().score(np.zeros(4000), truth).entry()
    assert (found["value"], found["verdict"], found["ceiling"]) == (0.5, "inconclusive", None)
    assert found["tpr_at_fpr"] == {"0.01": 0}


OVERFITTING = {"rounds": 10, "training": {"epochs": 20, "learning_rate": 0.5}}


def test_it_finds_the_members_of_a_model_that_overfits(tiny):
    (found,) = fedpriv.run(tiny, overrides=ATTACK | OVERFITTING).summary["leakage"]
    assert (found["members"], found["non_members"], found["baseline"]) == (300, 100, 0.5)
    assert found["verdict"] == "leakage found"
    assert found["value"] > 0.7


def test_it_finds_nothing_in_a_model_that_is_noise(tiny):
    changes = ATTACK | CENTRAL | {"training.learning_rate": 0}
    (found,) = fedpriv.run(tiny, overrides=changes).summary["leakage"]
    deviation = math.sqrt((300 + 100 + 1) / (12 * 300 * 100))
    assert abs(found["value"] - 0.5) < stats.norm.isf(FALSE_ALARM / 2) * deviation


def test_the_ceiling_comes_from_replacing_a_client(tiny):
    changes = ATTACK | CENTRAL | {"privacy.noise_multiplier": 4, "rounds": 4}
    summary = fedpriv.run(tiny, overrides=changes).summary
    (found,) = summary["leakage"]
    assert summary["privacy"][0]["epsilon"] == pytest.approx(1.993, abs=1e-3)
    assert found["ceiling_from"]["epsilon"] == pytest.approx(4.377, abs=1e-3)
    assert found["ceiling"] == pytest.approx(stats.norm.cdf(1 / math.sqrt(2)), abs=1e-3)


def test_it_finds_whole_clients_and_a_guarantee_for_records_gives_that_no_ceiling(tiny):
    attack = {"name": "membership", "unit": "client"}
    privacy = {"mode": "local", "unit": "record", "noise_multiplier": 0.01, "clip_norm": 10.0}
    changes = {"data__clients": 30, "privacy": privacy, "training__epochs": 3, "rounds": 12}
    found = leakage_of(tiny, attack, training__learning_rate=0.5, **changes)
    assert (found["members"], found["non_members"], found["ceiling"]) == (30, 10, None)
    assert found["value"] > 0.8
    assert leakage_of(tiny, attack, data__clients=2)["verdict"] == "not applicable"


@pytest.mark.slow
def test_every_method_on_a_model_that_memorises_wrong_labels(tmp_path, monkeypatch):
    source, is_wrong = FashionMnist12k().usual_folder(), np.arange(2000) % 20 == 0
    images, labels = (named.read(source, name) for name in FILES[:2])
    order = np.random.default_rng(0).permutation(len(labels))
    for names, rows in ((FILES[:2], order[:2000]), (FILES[2:], order[2000:4000])):
        write_idx(tmp_path / names[0], images[rows])
        write_idx(tmp_path / names[1], (labels[rows] + is_wrong * (1 + rows % 9)) % 10)
    experiment = {
        "rounds": 20,
        "data": {"name": "fashion-mnist", "path": str(tmp_path), "clients": 5},
        "model": {"name": "mlp", "hidden": [128]},
        "training": {"epochs": 5, "learning_rate": 0.2},
        "privacy": {"mode": "none"},
        "evaluation": {"every": 0},
        "engine": {"backend": "local"},
    }
    scored, real = [], Membership.score
    monkeypatch.setattr(Membership, "score", lambda *given: scored.append(given) or real(*given))
    options = [{"references": 2}, {"method": "rmia", "references": 2}, {"method": "loss"}]
    options += [
        {"method": "lira"},
        *({"method": m, "offline": True} for m in ("base", "lira", "rmia")),
    ]
    base, rmia, loss, *others = leakage_of(
        experiment, *({"name": "membership"} | o for o in options)
    )
    assert base["value"] > 0.68
    assert base["tpr_at_fpr"]["0.01"] > 0.06 > 2 * loss["tpr_at_fpr"]["0.01"]
    assert rmia["value"] == pytest.approx(base["value"], abs=0.005)
    assert all(found["value"] > loss["value"] + 0.03 for found in others)
    _, scores, truth = scored[0]
    stream = Randomness(0).public("candidates")
    _, candidate_of_row = stream.permutation(4000), stream.permutation(4000)
    canaries = candidate_of_row[np.tile(is_wrong, 2)]
    among_canaries = Truth(is_member=truth.is_member[canaries], ceiling=None)
    assert findings.auc_finding(scores[canaries], among_canaries).value > 0.95
    shuffled = Truth(is_member=np.random.default_rng(0).permutation(truth.is_member), ceiling=None)
    assert findings.auc_finding(scores, shuffled).value == pytest.approx(0.5, abs=0.04)
