"""Dates and times as days since 1970. pandas reads them, and is always told the format.

Left to itself it would follow the first cell of a column, or take 2024-01-02 for 1 February.
"""

import datetime
import math
import re
from collections.abc import Sequence

import numpy as np

from fedpriv.arrays import Doubles
from fedpriv.data.tables.cells import Cell, folded, spelled

_DAY_AND_TIME = re.compile(
    r"(\w{1,9}[-/. ]{1,2}\w{1,9}[-/., ]{1,2}\d{1,4})(?:(?:t|,? )(\d\d?:\d\d.{0,30}))?"
)
# Nobody who writes dates with full stops puts the month first.
_FULL_STOPS = re.compile(r"\d\d?\. ?\d")
_ENDINGS = re.compile(r"(?<=\d)(?:st|nd|rd|th)|(?<=sep)t\b")
_WHOLE_HOURS = re.compile(r"(?<=[+-]\d\d)$")
_MARKS = re.compile(r"[-/., ]+")

_IN_ONE_ORDER = (
    *("%Y %m %d", "%d.%m.%Y", "%d.%m.%y", "%Y %b %d", "%Y %B %d"),
    *("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y"),
    *("%d %b %y", "%d %B %y", "%b %d %y", "%B %d %y"),
)
_DAY_FIRST, _MONTH_FIRST = ("%d %m %Y", "%d %m %y"), ("%m %d %Y", "%m %d %y")
_TIMES = tuple(
    f"{hour}:%M{seconds}{half}{zone}"
    for hour, half in (("%H", ""), ("%I", "%p"), ("%H", "AM"), ("%H", "PM"))
    for zone in ("", "%z")
    for seconds in (":%S", "", ":%S.%f")
)
# A time without a date is put on 1 January 1900.
_DAY_OF_A_TIME = -25_567

_EPOCH = datetime.date(1970, 1, 1)
_SERIAL_OF_THE_EPOCH = 25_569
# A spreadsheet's numbers for the days from 1927 to 2119. A smaller one is more likely a year.
_SERIALS = (10_000, 80_000)


def date_readings(cells: Sequence[Cell]) -> Doubles:
    """Returns each cell's days if the day comes first, and if the month does, or else NaN.

    >>> date_readings(["1970-01-02 12:00", "02/01/1970", "soon"]).tolist()
    [[1.5, 1.5], [1.0, 31.0], [nan, nan]]
    """
    matches = (_DAY_AND_TIME.fullmatch(folded(spelled(cell))) for cell in cells)
    found = {place: match.groups("") for place, match in enumerate(matches) if match}
    readings = np.full((len(cells), 2), np.nan)
    if found:
        days, times = zip(*found.values(), strict=True)
        readings[list(found)] = _days(days) + _shares_of_a_day(times)[:, None]
    return readings


def numbered_dates(numbers: Doubles) -> Doubles:
    """Returns the days of a spreadsheet's serial numbers, and of those like 20240131."""
    digits = (spelled(number) for number in numbers.tolist())
    compact = _parsed([text if len(text) == 8 else "" for text in digits], ["%Y%m%d"])
    is_serial = (_SERIALS[0] <= numbers) & (numbers <= _SERIALS[1])
    return np.where(is_serial, numbers - _SERIAL_OF_THE_EPOCH, compact)


def date_of(days: float) -> datetime.date:
    """Inverts `date_readings`, and drops the time of day."""
    return _EPOCH + datetime.timedelta(math.floor(days))


def _days(texts: Sequence[str]) -> Doubles:
    bare = [_MARKS.sub("." if _FULL_STOPS.match(t) else " ", _ENDINGS.sub("", t)) for t in texts]
    return np.column_stack(
        [_parsed(bare, (*order, *_IN_ONE_ORDER)) for order in (_DAY_FIRST, _MONTH_FIRST)]
    )


def _shares_of_a_day(texts: Sequence[str]) -> Doubles:
    bare = [_WHOLE_HOURS.sub("00", text.replace(" ", "").replace("utc", "z")) for text in texts]
    # ISO 8601 allows 24:00 for the end of a day, and pandas does not.
    is_next_day = np.array([text.startswith("24:") for text in bare])
    shares = (
        _parsed([re.sub("^24:", "00:", text.upper()) for text in bare], _TIMES) - _DAY_OF_A_TIME
    )
    return np.where([not text for text in bare], 0, shares + is_next_day)


def _parsed(texts: Sequence[str], formats: Sequence[str]) -> Doubles:
    """Reads each text by the first format that fits it."""
    import pandas as pd

    given, days = np.array(texts, dtype=object), np.full(len(texts), np.nan)
    unread = given != ""
    for form in formats:
        if not unread.any():
            break
        moments = pd.to_datetime(given[unread], format=form, errors="coerce", utc=True)
        since = moments.tz_localize(None).to_numpy("datetime64[us]") - np.datetime64(_EPOCH)
        days[unread] = since / np.timedelta64(1, "D")
        unread &= np.isnan(days)
    return days
