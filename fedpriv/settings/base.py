"""The base class of every table of settings, and the marks and types that its fields use."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field

# Far above any sensible value, and low enough that products of settings stay finite.
_LARGEST_NUMBER = 1e100
_LARGEST_COUNT = 10**9

Positive = Annotated[float, Field(gt=0, le=_LARGEST_NUMBER)]
NonNegative = Annotated[float, Field(ge=0, le=_LARGEST_NUMBER)]
Count = Annotated[int, Field(ge=1, le=_LARGEST_COUNT)]
Rate = Annotated[float, Field(gt=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]


class OnlyWith:
    """Marks a setting that has a meaning only while the setting `key` has one of `values`.

    The value None stands for a `key` that is left out. `otherwise` words a second way.
    """

    def __init__(self, key: str, *values: str | None, otherwise: str = "") -> None:
        self.key = key
        self.values = values
        self.otherwise = otherwise


def default_by(key: str, value: str, then: Any, otherwise: Any) -> Any:
    """Returns a field whose default depends on whether the earlier setting `key` has `value`."""
    return Field(default_factory=lambda given: then if given.get(key) == value else otherwise)


class Settings(BaseModel):
    """One table of an experiment. Nothing is coerced: `true` and "4" are not numbers."""

    model_config = ConfigDict(
        strict=True, frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=()
    )

    # Two ways to say one thing. A table may hold either, and overriding one drops the other.
    alternatives: ClassVar[tuple[tuple[str, str], ...]] = ()

    @classmethod
    def unmet_condition(cls, key: str, table: Mapping[str, Any]) -> OnlyWith | None:
        """Returns the condition that makes `key` meaningless in `table`, if there is one."""
        field = cls.model_fields.get(key)
        for mark in field.metadata if field else ():
            if isinstance(mark, OnlyWith):
                if table.get(mark.key, cls.model_fields[mark.key].default) not in mark.values:
                    return mark
                return cls.unmet_condition(mark.key, table)
        return None

    def table(self) -> dict[str, Any]:
        """Returns every setting that has a value and a meaning, defaults included."""
        values = self.model_dump(exclude_none=True)
        return {key: values[key] for key in values if not self.unmet_condition(key, values)}
