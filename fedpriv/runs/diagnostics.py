"""What a simulator can tell about the clients' updates. No privacy claim covers any of it."""

from typing import Any

import numpy as np

from fedpriv.engine.federation import RoundResult

# A clip norm this many times off the median norm is unlikely to be meant.
_FAR = 100


def round_diagnostics(result: RoundResult, *, clips_updates: bool) -> dict[str, Any]:
    norms = result.update_norms[np.isfinite(result.update_norms)]
    found: dict[str, Any] = {
        "updates": len(result.update_norms),
        "non_finite_updates": len(result.update_norms) - len(norms),
    }
    if len(norms):
        quantiles = np.quantile(norms, [0.1, 0.5, 0.9]).tolist()
        found["update_norm"] = dict(zip(("p10", "median", "p90"), quantiles, strict=True))
        if clips_updates and result.clip_norm is not None:
            found["clipped_share"] = float(np.mean(norms > result.clip_norm))
    return found


def overall_diagnostics(metrics: list[dict[str, Any]]) -> dict[str, Any]:
    """Sums up the rounds. Each quantile is the median of the rounds' own."""
    rounds = [line["not_private"] for line in metrics]
    found: dict[str, Any] = {"non_finite_updates": sum(r["non_finite_updates"] for r in rounds)}
    if normed := [r["update_norm"] for r in rounds if "update_norm" in r]:
        found["update_norm"] = {
            name: float(np.median([norms[name] for norms in normed])) for name in normed[0]
        }
    if clipped := [r for r in rounds if "clipped_share" in r]:
        weights = [r["updates"] - r["non_finite_updates"] for r in clipped]
        shares = [r["clipped_share"] for r in clipped]
        found["clipped_share"] = float(np.average(shares, weights=weights))
    return found


def diagnostic_warnings(metrics: list[dict[str, Any]], *, adds_noise: bool) -> list[str]:
    overall = overall_diagnostics(metrics)
    warnings = []
    if lost := overall["non_finite_updates"]:
        warnings.append(
            f"{lost} updates were not finite, and were replaced by zero. Lower "
            "training.learning_rate, or the noise."
        )
    median = overall.get("update_norm", {}).get("median")
    if median and "clipped_share" in overall:
        # An adaptive clip norm is judged by where it spent the run, not by where it began.
        ratio = median / float(np.median([line["clip_norm"] for line in metrics]))
        setting = f"privacy.clip_norm = {metrics[0]['clip_norm']:g}"
        if ratio > _FAR:
            warnings.append(
                f"{setting} is {ratio:,.0f} times below the median update's norm, {median:.3g}, "
                "so the steps are tiny. Raise it, or strategy.server_learning_rate."
            )
        elif ratio < 1 / _FAR and adds_noise:
            warnings.append(
                f"{setting} is {1 / ratio:,.0f} times above the median update's norm, "
                f"{median:.3g}, so the noise is far larger than it need be. Lower it."
            )
    return warnings
