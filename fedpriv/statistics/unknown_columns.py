"""Estimates the bounds or the categories of a column that is not declared."""

from fedpriv.data.tables.columns import setting_of
from fedpriv.errors import InputError
from fedpriv.privacy.plan import PrivacyPlan
from fedpriv.privacy.settings import PrivacySettings
from fedpriv.statistics.interface import Domain
from fedpriv.statistics.query import Ask, Query


def queries(column: str, domain: Domain, share: float, privacy: PrivacySettings) -> list[Query]:
    raise InputError(f"{setting_of(column)} gives neither bounds nor categories. Declare them.")


def least_units(column: str, domain: Domain, share: float, plan: PrivacyPlan) -> float:
    return 0


def estimate(
    ask: Ask, column: str, domain: Domain, share: float, privacy: PrivacySettings
) -> Domain | None:
    return None
