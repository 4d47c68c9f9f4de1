"""`[data.columns]`: what the user states in public about each column."""

import datetime
import json
import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field

from fedpriv.data.limits import MOST_CATEGORIES, MOST_COLUMNS
from fedpriv.data.spellings import as_cell, category_key, date_readings, spelled
from fedpriv.errors import InputError
from fedpriv.settings.base import Settings
from fedpriv.settings.validation import show, validate

Kind = Literal["number", "date", "category"]
_Value = str | int | float | bool
_Values = Annotated[list[_Value], Field(max_length=MOST_CATEGORIES)]


class Column(Settings):
    type: Literal["number", "date", "category", "ignore"] | None = None
    """By default what `bounds`, `categories` or `mapping` imply, or else a guess from the rows."""
    bounds: list[float | str] | None = None
    """Two numbers, or two dates such as `"2020-01-01"`. Inputs are clipped to them, and mapped to
    -1 to 1."""
    categories: _Values | None = None
    """The values, in order. Any other is refused."""
    mapping: dict[str, _Value] | None = None
    """Renames and joins values, as in `{ 0 = "healthy", 1 = "ill", 2 = "ill" }`."""
    missing: _Values | None = None
    """Further codes for a missing value, such as `[0]`."""
    exact: bool | None = None
    """If true, spellings such as `a` and `A`, or `7` and `007`, stay apart. If false, they are
    joined without a warning."""

    @property
    def is_public(self) -> bool:
        """Tells whether a row can be encoded without a look at any other."""
        return bool(self.type == "ignore" or self.bounds or self.categories)

    def key_of(self, value: _Value) -> str:
        return spelled(as_cell(value)) if self.exact else category_key(as_cell(value))

    def limits(self) -> tuple[float, float]:
        """Returns the bounds as numbers, which for dates are days."""
        assert self.bounds
        low, high = (date_readings(b)[0] if isinstance(b, str) else b for b in self.bounds)
        return low, high

    def settled(self, name: str) -> Self:
        """Fills in what the other keys imply, or raises InputError if they disagree."""
        categories = self.categories
        if categories is None and self.mapping:
            categories = list({self.key_of(to): to for to in self.mapping.values()}.values())
        implied = [] if categories is None else ["category"]
        if self.bounds is not None:
            implied.append(self._kind_of_bounds(name))
        kinds = {*implied, self.type} - {None}
        if len(kinds) > 1 and self.type != "ignore":
            raise InputError(
                f"{setting_of(name)} = {show(self.table())} mixes types. Give bounds to a number "
                "or a date, and categories or a mapping to a category."
            )
        keys = set(map(self.key_of, categories or ()))
        if categories is not None and not 0 < len(keys) == len(categories):
            raise InputError(
                f"{setting_of(name, 'categories')} = {show(categories)} is empty or holds a value "
                f"twice. List each once, or set {setting_of(name, 'exact')} = true if spellings "
                "such as a and A differ."
            )
        if strays := [to for to in (self.mapping or {}).values() if self.key_of(to) not in keys]:
            raise InputError(
                f"{setting_of(name, 'mapping')} leads to {show(strays[0])}, which is not among "
                "the column's categories. Add it to them."
            )
        kind = self.type or (implied[0] if implied else None)
        return self.model_copy(update={"type": kind, "categories": categories})

    def _kind_of_bounds(self, name: str) -> str:
        assert self.bounds is not None
        texts = [bound for bound in self.bounds if isinstance(bound, str)]
        if len(self.bounds) == 2 and len(texts) != 1 and all(t[:4].isdecimal() for t in texts):
            low, high = self.limits()
            if low < high and math.isfinite(high - low) and (high - low) / 2 > 0:
                return "date" if texts else "number"
        raise InputError(
            f"{setting_of(name, 'bounds')} = {show(self.bounds)} is not valid. Give the least and "
            'then a greater value, as in [0, 120] or ["2020-01-01", "2025-12-31"].'
        )


def _as_columns(given: Any) -> Any:
    if not isinstance(given, dict) or len(given) > MOST_COLUMNS:
        raise ValueError(
            f"is not a table of at most {MOST_COLUMNS:,} columns. Start each like "
            "[data.columns.age]."
        )
    return {name: _as_column(name, table) for name, table in given.items()}


def _as_column(name: str, table: Any) -> Column:
    if not isinstance(table, dict):
        raise InputError(
            f"{setting_of(name)} = {show(table)} is not a table. Write it like "
            '{bounds = [0, 120]}, {categories = ["no", "yes"]} or {type = "ignore"}.'
        )
    if isinstance(bounds := table.get("bounds"), list):
        # TOML has dates of its own, and the ledger's JSON has not.
        table = table | {"bounds": [str(b) if isinstance(b, datetime.date) else b for b in bounds]}
    if isinstance(table.get("type"), str) and table["type"] == "text":
        table = table | {"type": "category"}
    return validate(Column, table, setting_of(name)).settled(name)


Columns = Annotated[dict[str, Column], BeforeValidator(_as_columns)]


def toml_key(name: str) -> str:
    if re.fullmatch("[A-Za-z0-9_-]+", name):
        return name
    return json.dumps(name, ensure_ascii=False).replace("\x7f", "\\u007f")


def setting_of(column: str, key: str = "") -> str:
    return f"data.columns.{toml_key(column)}{key and '.'}{key}"
