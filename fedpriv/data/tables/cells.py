"""What one cell can mean: a number, a category or a gap.

A number has two readings, one for each decimal mark, and NaN stands for none.
"""

import math
import re
import unicodedata
from decimal import Decimal
from typing import Any

import numpy as np

# Workbooks, Parquet files and DataFrames hold real numbers, which need no reading.
Cell = str | int | float
Readings = tuple[float, float]

BLANKS = frozenset({"", "?"})
GAPS = BLANKS | {"na", "n/a", "n.a", "nan", "nat", "null", "<na>", "\\n", "#n/a", "#na"}
GAPS |= {"#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}
# Among categories, these may well be answers.
GAPS_AMONG_NUMBERS = GAPS | {"-", "--", "\u2013", "\u2014", ".", "none", "missing", "unknown"}

# Percent, and the currencies.
SIGN = re.compile(r"[%£¥\u20a0-\u20c0]|(?:US|[ACR]|NZ|HK)?\$|USD|EUR|GBP|JPY|CNY|INR|CHF|CAD|AUD")
_SIGN_OF = {"us$": "$", "usd": "$", "eur": "€", "gbp": "£", "jpy": "¥", "cny": "¥", "inr": "₹"}

_NEITHER = (math.nan, math.nan)
_INVISIBLE = dict.fromkeys(map(ord, "\0\ufeff\u200b"))
_PLAIN = re.compile(r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d{1,3})?")
_SPACED_GROUPS = re.compile(r"[+-]?[1-9]\d{0,2}(?:[ '\u2019]\d{3})+(?:[.,]\d*)?")
_COMMA_GROUPS = re.compile(r"[+-]?[1-9]\d{0,2}(?:,\d{2,3})*,\d{3}(?:\.\d*)?")
_SWAPPED_MARKS = str.maketrans(".,", ",.")
_LONGEST_NUMBER = 400


def as_cell(value: Any) -> Cell:
    """Takes what a workbook or a DataFrame holds."""
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float | Decimal):
        is_whole = isinstance(value, int) and abs(value) < 1e300
        return value if is_whole else float(Decimal(value))  # type: ignore[return-value]
    return "" if value is None else str(value)


def tidy(text: str) -> str:
    """Removes the differences that nobody can see."""
    if not (text.isascii() and text.isprintable()):
        text = unicodedata.normalize("NFC", text).translate(_INVISIBLE)
    return " ".join(text.split())


def spelled(cell: Cell) -> str:
    if isinstance(cell, str):
        return tidy(cell)
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)


def category_key(cell: Cell) -> str:
    """Is one for "Yes", "yes" and "yes.", and one for 7, "7.0", "007" and "700%"."""
    # A workbook's dates always have a time of day.
    text = folded(spelled(cell)).removesuffix(" 00:00:00")
    if text.endswith("%") and _PLAIN.fullmatch(fraction := f"{text[:-1].strip()}e-2"):
        text = fraction
    for number in (text, text.replace(",", ".") if text.endswith((",0", ",00")) else ""):
        if len(number) < _LONGEST_NUMBER and _PLAIN.fullmatch(number):
            # A Decimal keeps every digit of a long id.
            exact = Decimal(number)
            return str(int(exact)) if exact == int(exact) else repr(float(exact))
    return text.removesuffix(".") or text


def name_key(name: str) -> str:
    """Is one for "patient_id", "Patient ID" and "patientId"."""
    return re.sub(r"[\s_-]", "", folded(tidy(name))) or name


def natural_order(key: str) -> tuple[Any, ...]:
    """Sorts numbers by size, before text, and "site 2" before "site 10"."""
    if len(key) < _LONGEST_NUMBER and _PLAIN.fullmatch(key):
        return (0, Decimal(key), key)
    return (1, re.sub(r"\d+", lambda digits: digits[0].zfill(20), key), key)


def is_gap(cell: Cell, gaps: frozenset[str]) -> bool:
    return isinstance(cell, str) and ((key := folded(tidy(cell))) in gaps or key[:-1] == "n.a")


def has_leading_zero(cell: Cell) -> bool:
    return isinstance(cell, str) and len(cell) > 1 and cell[0] == "0" and cell.isdecimal()


def number_readings(cell: Cell) -> Readings:
    """Returns the number with a decimal point, and with a decimal comma, bare of any sign.

    >>> number_readings("1,234"), number_readings("(1.234,5)")
    ((1234.0, 1.234), (nan, -1234.5))
    """
    if not isinstance(cell, str):
        return (cell, cell) if math.isfinite(cell) else _NEITHER
    if len(cell) > _LONGEST_NUMBER:
        return _NEITHER
    if not _PLAIN.fullmatch(cell):
        cell = _bare_number(cell)
    point = _with_a_point(cell)
    if "." not in cell and "," not in cell:
        return point, point
    return point, _with_a_point(cell.translate(_SWAPPED_MARKS))


def sign_of(cell: Cell) -> str:
    """Returns the percent or currency sign of a number, or ""."""
    found = isinstance(cell, str) and SIGN.search(unicodedata.normalize("NFKC", cell))
    return as_unit(found[0]) if found else ""


def as_unit(text: str) -> str:
    """Is one for "kg" and "[KG]", and one for "€" and "EUR"."""
    key = folded(tidy(text)).strip("()[] ")
    return _SIGN_OF.get(key) or (key.upper() if SIGN.fullmatch(key.upper()) else key)


def folded(text: str) -> str:
    return text.lower() if text.isascii() else unicodedata.normalize("NFKC", text).casefold()


def _bare_number(text: str) -> str:
    """Removes currency and percent signs and spaced groups, and puts a minus sign first."""
    # NFKC would turn a power such as 10² into 102.
    text = "".join(c if c.isdigit() else unicodedata.normalize("NFKC", c) for c in tidy(text))
    text = SIGN.sub("", text, count=1).replace("\u2212", "-").strip()
    if text.startswith("(") and text.endswith(")"):
        text = f"-{text[1:-1]}"
    elif text.endswith("-"):
        text = f"-{text[:-1]}"
    return re.sub("[ '\u2019]", "", text) if _SPACED_GROUPS.fullmatch(text) else text


def _with_a_point(text: str) -> float:
    if not _PLAIN.fullmatch(text):
        if not _COMMA_GROUPS.fullmatch(text):
            return math.nan
        text = text.replace(",", "")
    return number if math.isfinite(number := float(text)) else math.nan
