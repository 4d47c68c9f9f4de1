"""A column's unit, as its signs, a workbook's formats or a row under the header give it."""

from collections.abc import Iterator

import numpy as np

from fedpriv.data.tables.cells import SIGN, as_unit
from fedpriv.data.tables.columns import Column, Parts, gaps_in, setting_of
from fedpriv.data.tables.table import Cells, Table
from fedpriv.errors import InputError
from fedpriv.settings.base import show

# Percentages and fractions differ by a factor of 100, and values of one kind seldom by this much.
_TIMES_LARGER = 20
# Growth by 300% is still an ordinary fraction.
_LARGEST_FRACTION = 5


def unit_of(parts: Parts, column: Column) -> str | None:
    """Returns the one unit that the files and the `column` agree on, or raises InputError."""
    # A sign is not compared with words, as "€" and "euros a month" do not disagree.
    first: dict[bool, tuple[str, str]] = {}
    if column.unit and parts:
        unit = as_unit(column.unit)
        setting = setting_of(parts[0][1].name, "unit")
        first[bool(SIGN.fullmatch(unit))] = unit, f"the model's column ({setting})"
    for table, cells in parts:
        for unit, place in _units_in(table, cells, column):
            known, known_place = first.setdefault(bool(SIGN.fullmatch(unit)), (unit, place))
            if unit != known:
                raise InputError(
                    f"{place} has the unit {show(unit)}, and {known_place} has {show(known)}. "
                    "Convert the amounts to one unit, and write it alike everywhere."
                )
    return first[max(first)][0] if first else None


def require_one_scale(parts: Parts, column: Column, reach: float) -> None:
    """Raises InputError where 12%, which is 0.12, meets a 12 that seems to mean the same.

    `reach` is the size of the values that the column's encoding expects.
    """
    signed, bare = list[tuple[float, str]](), list[tuple[float, str]]()
    for table, cells in parts:
        if table.ignores_units:
            return
        sizes = np.fmin(*np.abs(cells.numbers.T)) * ~gaps_in(cells, column, "number")
        is_signed = cells.signs == "%"
        sizes[is_signed] /= 100
        # A workbook holds the fraction, and only shows it with the sign.
        is_signed |= "%" in table.units.get(cells.name, ())
        for found, own in ((signed, sizes * is_signed), (bare, sizes * ~is_signed)):
            if (largest := np.nan_to_num(own).max(initial=0)) > 0:
                found.append((largest, ": ".join(table.place_of(cells, own == largest))))
    if signed and bare and max(bare)[0] > max(1, _TIMES_LARGER * max(signed)[0]):
        raise InputError(
            f"{max(bare)[1]} has no percent sign, and {max(signed)[1]} has one, which makes it "
            "100 times smaller. Write all with the sign, or all without."
        )
    if column.unit == "%":
        if bare and max(bare)[0] > max(1, _TIMES_LARGER * reach):
            raise InputError(
                f"{max(bare)[1]} has no percent sign, in a column of percentages. Write 12% or "
                "0.12, and not 12."
            )
    elif signed and reach >= max(_LARGEST_FRACTION, _TIMES_LARGER * max(signed)[0]):
        raise InputError(
            f"{max(signed)[1]} is a fraction, as 12% is 0.12, and the column's values are to reach "
            f"{reach:.3g}. Remove the signs, give its bounds as fractions, or if both are right, "
            f'set {setting_of(parts[0][1].name, "unit")} = "%".'
        )


def _units_in(table: Table, cells: Cells, column: Column) -> Iterator[tuple[str, str]]:
    """Yields each unit, with the first place that has it."""
    if table.ignores_units:
        return
    for unit, row in table.units.get(cells.name, {}).items():
        yield unit, f"{table.origin}, row {row}, column {show(cells.name)}"
    signs = np.where(gaps_in(cells, column, "number"), "", cells.signs)
    for sign in filter(None, dict.fromkeys(signs.tolist())):
        yield sign, table.place_of(cells, signs == sign)[0]
