"""Whole runs: the noise, bounds and counts in what is really released."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

import fedpriv
from support import (
    CENTRAL,
    FALSE_ALARM,
    LOCAL,
    charges_in,
    federation_of,
    has_normal_spread,
    weights_of,
)

# With zero updates and a zero start, the released linear model is the noise.
ONLY_NOISE = {"training.learning_rate": 0, "data.clients": 20, "rounds": 4}


def declared_std(charge):
    return float(charge["release"]["noise_multiplier"]) * float(charge["clip_norm"])


@pytest.mark.parametrize(
    ("sampling", "divisor"),
    [({}, 20), ({"rate": 0.3}, 6), ({"clients_per_round": 5}, 5), ({"rate": 0.001}, 0.02)],
    ids=["all", "poisson", "fixed", "empty-cohorts"],
)
@pytest.mark.parametrize(
    "amount", [{"privacy.epsilon": 3}, {"privacy.noise_multiplier": 1.5}], ids=str
)
def test_central_noise_in_the_model_is_what_the_ledger_declares(
    tiny, tmp_path, sampling, divisor, amount
):
    changes = ONLY_NOISE | amount | {"privacy.mode": "central", "sampling": sampling}
    noise = weights_of(fedpriv.run(tiny, overrides=changes, out="run"))
    std = math.hypot(*map(declared_std, charges_in(tmp_path / "run"))) / divisor
    assert has_normal_spread(noise, std)
    assert not has_normal_spread(noise, 1.1 * std)


def test_local_noise_in_the_model_is_that_of_every_charged_message(tiny, tmp_path):
    changes = LOCAL | ONLY_NOISE | {"sampling.rate": 0.5, "privacy.max_participations": 2}
    run = fedpriv.run(tiny, overrides=changes, out="run")
    charges = charges_in(tmp_path / "run")
    messages = sum(len(charge["clients"]) for charge in charges)
    assert messages == run.summary["cost"]["client_updates"]
    assert has_normal_spread(weights_of(run), declared_std(charges[0]) * math.sqrt(messages) / 10)


@pytest.mark.parametrize("privacy", [CENTRAL, LOCAL], ids=["central", "local"])
def test_laplace_noise_in_the_model_has_the_declared_scale(tiny, tmp_path, privacy):
    changes = (
        privacy | ONLY_NOISE | {"privacy.randomizer": "laplace", "rounds": 1, "data.clients": 1}
    )
    noise = weights_of(fedpriv.run(tiny, overrides=changes, out="run"))
    (charge,) = charges_in(tmp_path / "run")
    scale = declared_std(charge) / math.sqrt(2)
    assert charge["release"]["law"] == "laplace"
    assert stats.kstest(noise, stats.laplace(0, scale).cdf).pvalue > FALSE_ALARM
    assert stats.kstest(noise, stats.laplace(0, scale * math.sqrt(2)).cdf).pvalue < FALSE_ALARM


def test_adaptive_noise_follows_the_clip_norm_that_was_used(tiny, tmp_path):
    adaptive = {"privacy": {"clipping": "adaptive", "clip_learning_rate": 4, "clip_count_std": 0.5}}
    # Zero updates abstain, so half seem to fit, and the clip norm falls towards this quantile.
    adaptive["privacy"]["clip_quantile"] = 0.1
    noise = weights_of(fedpriv.run(tiny, overrides=CENTRAL | ONLY_NOISE | adaptive, out="run"))
    charges = charges_in(tmp_path / "run")
    clip_norms = [float(charge["clip_norm"]) for charge in charges]
    assert clip_norms[1] < clip_norms[0] / 2
    assert has_normal_spread(noise, math.hypot(*clip_norms) / 20)
    assert float(charges[0]["release"]["noise_multiplier"]) == pytest.approx(1 / math.sqrt(2))


def test_the_count_of_clipped_updates_carries_its_declared_noise(tiny, sample_plugins):
    privacy = {"clipping": "adaptive", "clip_learning_rate": 1e-4, "clip_count_std": 0.5}
    changes = CENTRAL | {"privacy": privacy | {"clip_norm": 1.0}, "strategy.name": "spread-norms"}
    # Half of the ten norms stay on either side of the clip norm, so only noise moves it.
    federation = federation_of(tiny, changes | {"rounds": 400, "data.clients": 10})
    clip_norms = [federation.run_round().clip_norm for _ in range(400)]
    count_noise = np.diff(np.log(clip_norms)) / 1e-4 * 10
    assert has_normal_spread(count_noise, 0.5)
    assert not has_normal_spread(count_noise, 0.75)


@pytest.mark.parametrize("start", [0.1, 10.0])
def test_the_adaptive_clip_norm_finds_the_median_from_both_sides(tiny, sample_plugins, start):
    changes = CENTRAL | {
        "privacy": {"clipping": "adaptive", "clip_norm": start, "noise_multiplier": 0.1},
        "strategy.name": "spread-norms",
        "data.clients": 40,
        "rounds": 60,
    }
    assert fedpriv.run(tiny, overrides=changes).metrics[-1]["clip_norm"] == pytest.approx(
        1, abs=0.08
    )


@pytest.mark.parametrize(("randomizer", "order"), [("gaussian", 2), ("laplace", 1)])
def test_all_of_a_models_tensors_share_one_clip_norm(tiny, randomizer, order):
    changes = {"model.name": "mlp", "data.clients": 1, "privacy.randomizer": randomizer}
    changes["training.learning_rate"] = 0.05
    federation = federation_of(tiny, changes | {"privacy.clip_norm": 0.05})
    before = federation.weights
    federation.run_round()
    assert np.linalg.norm(federation.weights - before, order) == pytest.approx(0.05, rel=1e-3)


@pytest.mark.parametrize("privacy", [CENTRAL, LOCAL], ids=["central", "local"])
def test_every_entry_is_noised_or_never_sent(tiny, privacy):
    changes = privacy | {"model.name": "sample_plugins:WithBatchNorm"}
    run = fedpriv.run(tiny, overrides=changes)
    assert run.model.norm.num_batches_tracked == 0
    assert run.summary["cost"]["bytes_up"] == 10 * 4 * (7850 + 40 + 1)
    untrained = fedpriv.run(tiny, overrides=changes | {"training.learning_rate": 0})
    assert untrained.model.temperature.item() != 1
    # Clipped to next to nothing, the statistics are as far from their start as the noise is large.
    faint = {"privacy.clip_norm": 1e-9, "privacy.noise_multiplier": 0}
    assert fedpriv.run(tiny, overrides=changes | faint).model.norm.running_mean.norm() <= 2e-9
    loud = faint | {"privacy.noise_multiplier": 1e9}
    norm = fedpriv.run(tiny, overrides=changes | loud).model.norm
    assert (norm.running_mean.abs() > 1e-4).all()
    assert torch.all((norm.running_var != 1) & (norm.running_var >= 0))


def test_a_client_that_is_not_finite_counts_as_zero(tiny, sample_plugins):
    changes = {"strategy.name": "one-not-finite", "privacy.clip_norm": 1.0}
    run = fedpriv.run(tiny, overrides=changes)
    assert weights_of(run)[:2] == pytest.approx([2 * 0.4 / 5, 0])
    assert any("2 updates were not finite" in warning for warning in run.summary["warnings"])


def test_a_client_that_is_not_finite_still_adds_its_noise(tiny, sample_plugins):
    changes = LOCAL | {"strategy.name": "one-not-finite", "data.clients": 3, "rounds": 1}
    assert has_normal_spread(weights_of(fedpriv.run(tiny, overrides=changes)), 0.5 / math.sqrt(3))


@pytest.mark.parametrize("privacy", [{}, CENTRAL, LOCAL], ids=["none", "central", "local"])
def test_empty_clients_give_no_nan(tiny, privacy):
    changes = privacy | {"data.clients": 100_000, "sampling.clients_per_round": 2}
    run = fedpriv.run(tiny, overrides=changes)
    assert run.summary["not_private"]["update_norm"]["p90"] == 0
    assert run.summary["status"] == "completed"
    assert np.isfinite(weights_of(run)).all()
    assert any("got no rows" in warning for warning in run.summary["warnings"])


@pytest.mark.parametrize("privacy", [CENTRAL, LOCAL], ids=["central", "local"])
def test_noise_that_overflows_stops_the_run_as_diverged(tiny, privacy):
    changes = privacy | {"privacy.noise_multiplier": 1e40, "data.clients": 2, "rounds": 20}
    run = fedpriv.run(tiny, overrides=changes, out="run")
    assert run.summary["status"] == "diverged"
    assert f"diverged in round {run.summary['rounds']}" in repr(run)
    assert run.summary["rounds"] < 20
    assert np.isfinite(weights_of(fedpriv.load("run"))).all()


def test_noise_that_only_ruins_the_model_is_not_divergence(tiny):
    run = fedpriv.run(tiny, overrides=CENTRAL | {"privacy.noise_multiplier": 1e20})
    assert run.summary["status"] == "completed"


@pytest.mark.parametrize(("clip_norm", "side", "share"), [(1e-4, "below", 1), (1e3, "above", 0)])
def test_a_clip_norm_far_from_the_norms_gets_a_warning(tiny, tmp_path, clip_norm, side, share):
    changes = CENTRAL | {"privacy.clip_norm": clip_norm}
    summary = fedpriv.run(tiny, overrides=changes, out="run").summary
    assert summary["not_private"]["clipped_share"] == share
    assert any(w.startswith("privacy.clip_norm") and side in w for w in summary["warnings"])
    assert "Diagnostics: not private" in (tmp_path / "run/report.html").read_text()


def test_each_local_client_has_its_own_count_and_epsilon(tiny, tmp_path):
    changes = LOCAL | {"privacy.noise_multiplier": 2, "privacy.max_participations": 10}
    changes |= {"rounds": 20, "data.clients": 100, "sampling.rate": 0.3}
    summary = fedpriv.run(tiny, overrides=changes, out="run").summary
    groups = {group["rounds"]: group for group in summary["participation"]}
    sent = [client for charge in charges_in(tmp_path / "run") for client in charge["clients"]]
    assert all(
        sent.count(client) == n for n, group in groups.items() for client in group["clients"]
    )
    assert max(groups) == 10
    assert groups[5]["epsilon"] == pytest.approx(11.480, abs=1e-3)
    assert groups[10]["epsilon"] == pytest.approx(17.857, abs=1e-3)
    assert [claim["epsilon"] for claim in summary["privacy"]] == [groups[10]["epsilon"]] * 2


def test_a_seed_repeats_a_run_unless_it_is_secure(tiny):
    def model(**changes):
        return weights_of(fedpriv.run(tiny, overrides=CENTRAL | changes)).tobytes()

    secure = {"privacy": {"randomness": "secure"}}
    assert model() == model() != model(seed=1)
    assert model(**secure) != model(**secure)


def test_secure_cohorts_do_not_follow_the_seed(tiny):
    changes = {"privacy.randomness": "secure", "data.clients": 300, "sampling.rate": 0.5}
    first, second = (weights_of(fedpriv.run(tiny, overrides=changes)) for _ in range(2))
    assert not np.array_equal(first, second)
