"""What one cell can mean: a number, a date, a category or a gap.

A number or a date has two readings, one for each convention, and NaN stands for none.
"""

import datetime
import math
import re
import unicodedata
from contextlib import suppress
from decimal import Decimal
from typing import Any

# Workbooks, Parquet files and DataFrames hold real numbers, which need no reading.
Cell = str | int | float
Readings = tuple[float, float]

BLANKS = frozenset({"", "?"})
GAPS = BLANKS | {"na", "n/a", "n.a", "nan", "nat", "null", "<na>", "\\n", "#n/a", "#na"}
GAPS |= {"#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}
# Among categories, these may well be answers.
GAPS_AMONG_NUMBERS = GAPS | {"-", "--", "\u2013", "\u2014", ".", "none", "missing", "unknown"}

_NEITHER = (math.nan, math.nan)
_INVISIBLE = dict.fromkeys(map(ord, "\0\ufeff\u200b"))
_PLAIN = re.compile(r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d{1,3})?")
_SIGNS = re.compile(r"[$€£¥₹%]")
_SPACED_GROUPS = re.compile(r"[+-]?[1-9]\d{0,2}(?:[ '\u2019]\d{3})+(?:[.,]\d*)?")
_COMMA_GROUPS = re.compile(r"[+-]?[1-9]\d{0,2}(?:,\d{2,3})*,\d{3}(?:\.\d*)?")
_SWAPPED_MARKS = str.maketrans(".,", ",.")
_LONGEST_NUMBER = 400

_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july"),
    *("august", "september", "october", "november", "december"),
)
_DATE = re.compile(
    r"(?P<a>\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?(?P<mark>[-/.]|\.? )(?P<b>\d{1,2}|[a-z]{3,9})"
    r"(?:st|nd|rd|th)?(?:[-/.]|[.,]? )(?P<c>\d{1,4})"
    r"(?:(?:t|,? )(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))? ?"
    r"(?P<half>[ap]m)? ?(?:z|utc|(?P<sign>[+-])(?P<ahead>\d\d):?(?P<further>\d\d)?)?)?"
)
_EPOCH = datetime.date(1970, 1, 1).toordinal()
_SERIAL_OF_THE_EPOCH = 25_569
# A spreadsheet's numbers for the days from 1927 to 2119. A smaller one is more likely a year.
_SERIALS = (10_000, 80_000)


def as_cell(value: Any) -> Cell:
    """Takes what a workbook or a DataFrame holds."""
    if isinstance(value, str):
        return value.strip()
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
    """Is one for "Yes", "yes" and "yes.", and one for 7, "7.0" and "007"."""
    text = _folded(spelled(cell))
    for number in (text, text.replace(",", ".") if text.endswith((",0", ",00")) else ""):
        if len(number) < _LONGEST_NUMBER and _PLAIN.fullmatch(number):
            # A Decimal keeps every digit of a long id.
            exact = Decimal(number)
            return str(int(exact)) if exact == int(exact) else repr(float(exact))
    return text.removesuffix(".") or text


def name_key(name: str) -> str:
    """Is one for "patient_id", "Patient ID" and "patientId"."""
    return re.sub(r"[\s_-]", "", _folded(tidy(name))) or name


def natural_order(key: str) -> tuple[Any, ...]:
    """Sorts numbers by size, before text, and "site 2" before "site 10"."""
    if len(key) < _LONGEST_NUMBER and _PLAIN.fullmatch(key):
        return (0, Decimal(key), key)
    return (1, re.sub(r"\d+", lambda digits: digits[0].zfill(20), key), key)


def is_gap(cell: Cell, gaps: frozenset[str]) -> bool:
    return isinstance(cell, str) and ((key := _folded(tidy(cell))) in gaps or key[:-1] == "n.a")


def has_leading_zero(cell: Cell) -> bool:
    return isinstance(cell, str) and len(cell) > 1 and cell[0] == "0" and cell.isdecimal()


def number_readings(cell: Cell) -> Readings:
    """Returns the number with a decimal point, and with a decimal comma.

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


def date_readings(cell: Cell) -> Readings:
    """Returns the days since 1970 if the day comes first, and if the month does."""
    found = _DATE.fullmatch(_folded(tidy(cell))) if isinstance(cell, str) else None
    if not found:
        return _NEITHER
    a, b, c = found["a"], found["b"], found["c"]
    if a.isalpha():
        orders = [(c, a, b)] * 2
    elif len(a) == 4:
        orders = [(a, b, c)] * 2
    elif b.isalpha() or found["mark"][0] == ".":
        # Nobody who writes dates with full stops puts the month first.
        orders = [(c, b, a)] * 2
    else:
        orders = [(c, b, a), (c, a, b)]
    clock = _share_of_a_day(found) if found["hour"] else 0
    return _days(*orders[0]) + clock, _days(*orders[1]) + clock


def numbered_date(number: float) -> float:
    """Returns the days since 1970 of a spreadsheet's serial number, or of one like 20240131."""
    if _SERIALS[0] <= number <= _SERIALS[1]:
        return number - _SERIAL_OF_THE_EPOCH
    digits = spelled(number)
    is_compact = len(digits) == 8 and digits.isdecimal()
    return _days(digits[:4], digits[4:6], digits[6:]) if is_compact else math.nan


def date_of(days: float) -> datetime.date:
    """Inverts `date_readings`, and drops the time of day."""
    return datetime.date.fromordinal(_EPOCH + math.floor(days))


def is_value(cell: Cell) -> bool:
    """Tells a number or a date from text."""
    return not all(map(math.isnan, (*number_readings(cell), *date_readings(cell))))


def _folded(text: str) -> str:
    return text.lower() if text.isascii() else unicodedata.normalize("NFKC", text).casefold()


def _bare_number(text: str) -> str:
    """Removes currency and percent signs and spaced groups, and puts a minus sign first."""
    # NFKC would turn a power such as 10² into 102.
    text = "".join(c if c.isdigit() else unicodedata.normalize("NFKC", c) for c in tidy(text))
    text = _SIGNS.sub("", text, count=1).replace("\u2212", "-").strip()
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


def _days(year: str, month: str, day: str) -> float:
    names = (number for number, name in enumerate(_MONTHS, 1) if name.startswith(month))
    with suppress(ValueError):
        if len(year) in (2, 4):
            # Two digits follow POSIX: 69 is 1969, and 68 is 2068.
            whole = int(year) if len(year) == 4 else 1969 + (int(year) - 69) % 100
            return datetime.date(whole, next(names, 0) or int(month), int(day)).toordinal() - _EPOCH
    return math.nan


def _share_of_a_day(found: re.Match[str]) -> float:
    hour, minute, second = int(found["hour"]), int(found["minute"]), float(found["second"] or 0)
    if hour > 24 or minute > 59 or second >= 61:
        return math.nan
    if found["half"]:
        hour = hour % 12 + 12 * (found["half"] == "pm")
    ahead = 60 * int(found["ahead"] or 0) + int(found["further"] or 0)
    minutes = 60 * hour + minute - (-ahead if found["sign"] == "-" else ahead)
    return (60 * minutes + second) / 86_400
