"""Decides which swept key runs across a study's figures, and which keys get a figure a value."""

from dataclasses import dataclass
from typing import Any

from fedpriv.studies.scores import ArmResult

EPSILON = "privacy.epsilon"
_NOISE = "privacy.noise_multiplier"
_MOST_PANELS = 12


@dataclass(frozen=True)
class Panel:
    # The values that its results share
    fixed: dict[str, Any]
    results: list[ArmResult]


def key_across(results: list[ArmResult], swept: list[str]) -> str | None:
    varied = [key for key in swept if len(values_of(results, key)) > 1]
    return next((key for key in (EPSILON, _NOISE, *varied) if key in varied), None)


def values_of(results: list[ArmResult], key: str) -> list[Any]:
    return _distinct([result.arm.point[key] for result in results if key in result.arm.point])


def panels_of(results: list[ArmResult], across: str | None) -> list[Panel]:
    """In a panel, each variant has one result for each value across, and so makes a curve."""
    places = [(result.arm.variant, result.arm.point.get(across or "")) for result in results]
    if len(_distinct(places)) == len(places):
        return [Panel({}, results)]
    rests = _distinct([_without(result.arm.point, across) for result in results])
    # A variant that lacks a swept key shows in the panel of each of its values.
    fullest = [r for r in rests if not any(_is_within(r, other) for other in rests if other != r)]
    if len(fullest) > _MOST_PANELS:
        return [Panel({}, results)]
    return [
        Panel(fixed, [r for r in results if _is_within(_without(r.arm.point, across), fixed)])
        for fixed in fullest
    ]


def _without(point: dict[str, Any], left_out: str | None) -> dict[str, Any]:
    return {key: value for key, value in point.items() if key != left_out}


def _is_within(part: dict[str, Any], whole: dict[str, Any]) -> bool:
    return all(whole.get(key) == value for key, value in part.items())


def _distinct(values: list[Any]) -> list[Any]:
    """Swept values may be lists or tables, which no set takes."""
    return [value for place, value in enumerate(values) if value not in values[:place]]
