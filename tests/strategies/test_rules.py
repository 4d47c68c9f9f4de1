import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fedpriv
from fedpriv.settings import plugins
from fedpriv.strategies import caf, rules
from support import CENTRAL, LOCAL, reference_cases, weights_of

CASES = pytest.mark.parametrize(
    "case", reference_cases("aggregators.json"), ids=lambda c: c["name"]
)
ROBUST = sorted(set(plugins.installed("rule")) - {"mean"})
BY_REFERENCE_NAME = {
    "caf": rules.Caf(),
    "mean": rules.Mean(),
    "median": rules.Median(),
    "trimmed_mean": rules.TrimmedMean(),
    "krum": rules.Krum(),
    "multi_krum": rules.MultiKrum(),
    "geometric_median_T3": rules.GeometricMedian(),
    "geometric_median_T200": rules.GeometricMedian(steps=200, smoothing=1e-6),
    "centered_clipping": rules.CenteredClipping(steps=3, radius=2),
    "smea": rules.Smea(),
}


@CASES
def test_reference_aggregates(case):
    rows, expected = np.array(case["x"]), case["expected"]
    verdicts = {
        name: rule.aggregate(rows, case["f"], {})
        for name, rule in BY_REFERENCE_NAME.items()
        if name in expected
    }
    verdicts["nnm_then_trimmed_mean"] = rules.after_mixing(rules.TrimmedMean(), rows, case["f"], {})
    for name, verdict in verdicts.items():
        assert verdict.update == pytest.approx(expected[name], abs=1e-7, rel=1e-9), name
        assert verdict.weights.sum() == pytest.approx(1)
    assert verdicts["caf"].weights == pytest.approx(expected["caf_weights"], abs=1e-7)
    assert verdicts["caf"].spread == pytest.approx(expected["caf_lambda"], abs=1e-7)
    assert caf(torch.tensor(rows), case["f"]).numpy() == pytest.approx(expected["caf"], abs=1e-7)
    assert np.array_equal(rows, case["x"])


@settings(max_examples=300)
@given(
    count=st.integers(3, 29),
    share=st.floats(0, 1),
    size=st.integers(1, 12),
    distance=st.floats(0, 30) | st.floats(0, 1e30),
    scatter=st.sampled_from([0, 0.1, 3]),
    seed=st.integers(0, 1000),
)
def test_caf_meets_its_robustness_bound(count, share, size, distance, scatter, seed):
    generator = np.random.default_rng(seed)
    bad = 1 + int(share * ((count - 1) // 2 - 1))
    honest = generator.standard_normal((count - bad, size)) * generator.uniform(0.1, 3, size)
    attack = distance * generator.standard_normal(size)
    attack = attack + scatter * generator.standard_normal((bad, size))
    error = caf(generator.permutation(np.vstack([honest, attack])), bad) - honest.mean(axis=0)
    kappa = 6 * bad / (count - bad) * (1 + bad / (count - 2 * bad)) ** 2
    spread = np.linalg.eigvalsh(np.atleast_2d(np.cov(honest.T, ddof=0)))[-1]
    assert error @ error <= kappa * spread


def test_caf_in_the_cases_where_a_power_iteration_stalls():
    rows = np.random.default_rng(0).standard_normal((9, 3000)).astype(np.float32)
    assert caf(rows, 0) == pytest.approx(rows.mean(axis=0), abs=1e-6)
    assert caf(np.ones((5, 2), dtype=int), 2).tolist() == [1, 1]
    for far in (np.float32(3e38), np.float64(1e300)):
        assert np.abs(caf(np.vstack([rows, np.full((1, 3000), far)]), 1)).max() < 5


def test_caf_drops_rows_that_are_not_finite_and_counts_them_as_malicious():
    rows = np.random.default_rng(0).standard_normal((7, 4))
    spoilt = np.vstack([rows, [[np.nan, 0, 0, 0], [np.inf, 0, 0, 0]]])
    assert np.array_equal(caf(spoilt, 3), caf(rows, 1))


@pytest.mark.parametrize(
    ("updates", "malicious"), [(np.ones((4, 2)), 2), (np.ones(4), 1), (np.ones((4, 2)), -1)]
)
def test_caf_refuses_what_it_cannot_serve(updates, malicious):
    with pytest.raises(fedpriv.InputError, match=f"malicious = {malicious}"):
        caf(updates, malicious)


def test_centered_clipping_goes_on_from_its_last_result():
    rule, state, rows = rules.CenteredClipping(radius=1), {}, np.full((3, 1), 10.0)
    assert [rule.aggregate(rows, 1, state).update[0] for _ in range(2)] == pytest.approx([1, 2])


@pytest.mark.parametrize("mixing", [False, True])
@pytest.mark.parametrize("rule", ROBUST)
def test_each_rule_withstands_an_attack_that_ruins_the_mean(tiny, rule, mixing):
    attack = {"poisoning": {"name": "foe", "tau": 100, "clients": 1}, "rounds": 4}
    strategy = {"rule": rule, "mix_neighbours": mixing}
    if rule == "centered-clipping":
        strategy["rule_options"] = {"radius": 0.3}
    summary = fedpriv.run(tiny, overrides=attack | {"strategy": strategy}).summary
    attacker, *honest = summary["rule_weights"]["weights"]
    assert attacker < 0.2 < max(honest)
    assert summary["utility"]["accuracy"] > 0.3
    assert fedpriv.run(tiny, overrides=attack).summary["utility"]["accuracy"] < 0.1


@pytest.mark.parametrize("value", ["nan", "infinity"])
@pytest.mark.parametrize("rule", ["mean", *ROBUST])
def test_the_model_stays_finite_under_every_rule(tiny, rule, value):
    attack = {"poisoning": {"name": "non-finite", "value": value, "clients": 2}}
    run = fedpriv.run(tiny, overrides=attack | {"strategy.rule": rule})
    assert run.summary["status"] == "completed"
    assert 0 < np.linalg.norm(weights_of(run)) < 10


def test_a_rule_after_local_noise_costs_no_privacy(tiny):
    ruled = LOCAL | {"strategy": {"rule": "median", "malicious": 1}}
    claims = [fedpriv.run(tiny, overrides=each).summary["privacy"] for each in (LOCAL, ruled)]
    assert claims[0] == claims[1]


def test_a_round_without_an_honest_majority_is_skipped(tiny):
    changes = {"strategy": {"rule": "krum", "malicious": 1}, "sampling.rate": 0.5, "rounds": 12}
    run = fedpriv.run(tiny, overrides=changes)
    small = [line["round"] for line in run.metrics[1:] if line["not_private"]["updates"] <= 2]
    assert small
    assert all(run.metrics[round - 1]["loss"] == run.metrics[round - 2]["loss"] for round in small)
    assert any("skipped" in warning for warning in run.summary["warnings"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (CENTRAL | {"strategy.rule": "caf"}, "sized for a mean"),
        (CENTRAL | {"strategy.mix_neighbours": True}, "sized for a mean"),
        (CENTRAL | {"strategy.name": "cafcor"}, "sized for a mean"),
        ({"strategy": {"rule": "caf", "malicious": 3}, "data.clients": 6}, "2f < n"),
        ({"strategy": {"rule": "caf", "malicious": 1}, "sampling.clients_per_round": 2}, "2f < n"),
        ({"strategy": {"rule": "smea", "malicious": 5}, "data.clients": 100}, 'Use "caf"'),
        ({"strategy.rule": "trimmed_mean"}, '^strategy.rule = .* Did you mean "trimmed-mean"'),
        ({"strategy.rule_options.radius": 1}, "^strategy.rule_options.radius = 1 is not a known"),
    ],
)
def test_an_unsound_or_impossible_rule_is_refused(tiny, changes, message):
    with pytest.raises(fedpriv.InputError, match=message):
        fedpriv.run(tiny, overrides=changes)
