"""Turns what the user asks for into the noise, bounds and caps that a run will use."""

import bisect
import math
from dataclasses import replace

from fedpriv.errors import InputError
from fedpriv.privacy import adaptive, correlated, exact
from fedpriv.privacy.adaptive import AdaptiveClipping
from fedpriv.privacy.analysis import decide_terms
from fedpriv.privacy.calibration import calibrate
from fedpriv.privacy.claims import Terms, privacy_curve
from fedpriv.privacy.correlation import Correlation, usual_separation
from fedpriv.privacy.hidden_sums import SecureSum, plan_secure_sum, plan_words
from fedpriv.privacy.plan import PrivacyPlan
from fedpriv.privacy.protocol import Protocol
from fedpriv.privacy.settings import PrivacySettings
from fedpriv.settings import plugins

_USUAL_CLIP_NORM = 0.3
_ENCODER, _SERVER_NOISE = "privacy.encoder", "privacy.server_noise"


def plan_privacy(privacy: PrivacySettings, protocol: Protocol) -> PrivacyPlan:
    """Calibrates the noise if there is a target. Raises InputError for unsound settings."""
    plan = _plan(privacy, replace(protocol, correlation=_correlation(privacy, protocol)))
    if plan.draws_exactly:
        _require_room_for_exact_noise(plan)
    if privacy.encoder is None:
        return plan
    options = privacy.encoder_options
    return replace(plan, encoder=plugins.build("encoder", privacy.encoder, options, key=_ENCODER))


def _plan(privacy: PrivacySettings, protocol: Protocol) -> PrivacyPlan:
    terms = decide_terms(privacy, protocol)
    if terms.sends_nothing:
        return PrivacyPlan(terms=terms, protocol=protocol, clip_norm=None)
    secure_sum, clip_norm = None, privacy.clip_norm
    if privacy.sums_securely and not protocol.rows:
        secure_sum = plan_secure_sum(privacy, protocol, terms.delta or 0)
        terms = _with_secure_sum(terms, secure_sum, protocol)
    is_encoded = bool(secure_sum or (protocol.rows and protocol.rows.is_encoded))
    if terms.mode != "none" or protocol.rows:
        clip_norm = clip_norm or protocol.usual_clip_norm or _USUAL_CLIP_NORM

    def with_noise(noise: float) -> PrivacyPlan:
        masks = privacy.correlated_multiplier
        if masks is None:
            masks = correlated.usual_correlated_std(noise, protocol.malicious)
        plan = PrivacyPlan(
            terms=terms,
            protocol=protocol,
            clip_norm=clip_norm,
            noise_multiplier=float(noise),
            correlated_multiplier=masks if terms.mode == "correlated" else 0.0,
            secure_sum=secure_sum,
            draws_exactly=_draws_exactly(privacy, protocol),
        )
        return _with_opening(plan)

    if privacy.epsilon:
        plan = with_noise(calibrate(lambda noise: _price(with_noise(noise)), privacy.epsilon))
    else:
        plan = with_noise(privacy.noise_multiplier or 0)
    if privacy.client_budget and terms.holds_against_server:
        plan = _within_budget(plan, privacy.client_budget)
    if is_encoded and protocol.population:
        return _with_words(plan, privacy)
    if terms.mode == "correlated":
        return _with_side_claims(plan, privacy.colluding)
    return _with_adaptive_clipping(plan, privacy) if privacy.clipping == "adaptive" else plan


def _correlation(privacy: PrivacySettings, protocol: Protocol) -> Correlation | None:
    name, rounds = privacy.server_noise, max(protocol.rounds, 1)
    if name is None or privacy.mode != "central":
        return None
    noise = plugins.build("server_noise", name, privacy.server_noise_options, key=_SERVER_NOISE)
    separation = usual_separation(
        rounds=rounds, rate=protocol.rate, max_participations=privacy.max_participations
    )
    return Correlation.of(noise, name, rounds=rounds, separation=separation)


def _draws_exactly(privacy: PrivacySettings, protocol: Protocol) -> bool:
    """The analyses of masks, and of noise across rounds, need weighted sums of real draws."""
    if not privacy.is_secure or protocol.law != "gaussian" or protocol.correlation:
        return False
    two_servers = privacy.mode == "distributed" and protocol.rows is not None
    return privacy.mode in ("local", "central") or two_servers


def _require_room_for_exact_noise(plan: PrivacyPlan) -> None:
    multipliers = (
        plan.noise_multiplier,
        plan.opening.noise_multiplier if plan.opening else 0,
        2 * plan.adaptive.count_std if plan.adaptive else 0,
    )
    if max(multipliers) > exact.MOST_MULTIPLIER:
        raise InputError(
            f'privacy.randomness = "secure" draws noise in whole numbers, which reach '
            f"{exact.MOST_MULTIPLIER:g} times the bound, and this run needs {max(multipliers):g}. "
            "Lower privacy.noise_multiplier or privacy.clip_count_std."
        )


def _price(plan: PrivacyPlan, rounds: int | None = None) -> float:
    curve = privacy_curve(plan.terms, plan.forecast(rounds))
    return plan.terms.epsilon_of(curve) if curve else math.inf


def _with_secure_sum(terms: Terms, secure_sum: SecureSum, protocol: Protocol) -> Terms:
    if terms.mode == "distributed":
        breaches = protocol.sums * secure_sum.tolerance.breach_probability
        terms = replace(terms, breach_probability=breaches)
    return terms if terms.mode == "central" else replace(terms, min_cohort=secure_sum.min_cohort)


def _with_opening(plan: PrivacyPlan) -> PrivacyPlan:
    """Scales the opening's noise, so that it takes its share of all that a client is charged."""
    protocol = plan.protocol
    if protocol.opening is None:
        return plan
    exchanges = (plan.terms.max_participations or protocol.rounds) * protocol.exchanges_per_round
    factor = math.sqrt((1 - protocol.opening.share) / (protocol.opening.share * exchanges))
    opening = replace(
        plan,
        protocol=replace(protocol, exchanges_per_round=1),
        clip_norm=plan.clip_norm and protocol.opening.clip_norm,
        noise_multiplier=factor * plan.noise_multiplier,
        correlated_multiplier=factor * plan.correlated_multiplier,
    )
    return replace(plan, opening=opening)


def _with_words(plan: PrivacyPlan, privacy: PrivacySettings) -> PrivacyPlan:
    words = plan_words(privacy, plan.protocol, plan.secure_sum, plan.noise_multiplier)
    return replace(plan, words=words, opening=plan.opening and _with_words(plan.opening, privacy))


def _within_budget(plan: PrivacyPlan, budget: float) -> PrivacyPlan:
    counts = range(1, (plan.terms.max_participations or 0) + 1)
    affordable = bisect.bisect_right(counts, budget, key=lambda count: _price(plan, count))
    if not affordable:
        raise InputError(
            f"privacy.client_budget = {budget} does not cover one round, which costs epsilon "
            f"{_price(plan, 1):.4g}. Raise it, or raise privacy.noise_multiplier."
        )
    return replace(plan, terms=replace(plan.terms, max_participations=affordable))


def _with_side_claims(plan: PrivacyPlan, colluding: int | None) -> PrivacyPlan:
    malicious = plan.protocol.malicious
    charged = plan.masked_multiplier(colluding=malicious)
    factors = {"server, had it every pair's secret": plan.noise_multiplier / charged}
    if colluding is not None and colluding < malicious:
        # An upload holds its sender's masks, so even a malicious client that keeps its secrets
        # gives most of them away by taking part.
        observer = f"server, were {colluding} to collude and {malicious - colluding} to stay silent"
        factors[observer] = plan.masked_multiplier(colluding=colluding) / charged
    return replace(plan, terms=replace(plan.terms, side_claims=factors))


def _with_adaptive_clipping(plan: PrivacyPlan, privacy: PrivacySettings) -> PrivacyPlan:
    noise = plan.noise_multiplier
    # The paper's default, a twentieth of the cohort, would spend a small cohort's whole budget
    # on the count. With the floor, the updates need at most 16% more noise.
    usual = max(plan.protocol.cohort_size / 20, noise) if noise else 0.0
    count_std = privacy.clip_count_std or usual
    if privacy.epsilon:
        if 2 * count_std <= noise:
            raise InputError(
                f"privacy.clip_count_std = {count_std} spends all of privacy.epsilon on the count "
                f"of clipped updates. Set it well above {noise / 2:.4g}, or remove it."
            )
        noise = adaptive.update_multiplier(noise, count_std)
    clipping = AdaptiveClipping(
        quantile=privacy.clip_quantile,
        learning_rate=privacy.clip_learning_rate,
        count_std=count_std,
    )
    return replace(plan, noise_multiplier=noise, adaptive=clipping)
