"""Dates and clock times, as text."""

import math
import re
from datetime import date
from functools import lru_cache
from typing import NamedTuple

DAY_SECONDS = 86400.0

_CLOCK = re.compile(
    r"(?<![\d:])(?P<first>\d{1,3}):(?P<second>\d\d?)(?::(?P<third>\d\d?))?(?:[.,:](?P<fraction>\d+))?"
    r"(?:\s*(?P<half>[ap])\.?m\b\.?)?"
    r"(?P<zone>\s*(?:Z|UTC|GMT)?\s*(?P<sign>[-+])(?P<hours>\d\d?):?(?P<minutes>\d\d)?|\s*(?:Z|UTC|GMT))?",
    re.IGNORECASE,
)
# Where colons are not wanted, as in file names: 2024-01-31T10.00.00.250, 2024-01-31_10-00-00.
_CLOCK_WITHOUT_COLONS = re.compile(r"(?<=\d[T_ ])(\d\d)[-._](\d\d)[-._](\d\d)(?:[-._](\d+))?$")
_NUMERIC_DATE = re.compile(r"(\d{4}|\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d?)\.?")
_COMPACT_DATE = re.compile(r"((?:19|20)\d\d)(\d\d)(\d\d)")
_ZONE_NAME = re.compile(r"\b(?:[A-Z]{1,3}[SDE]T)\b")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_EPOCH = date(1970, 1, 1)


class Moment(NamedTuple):
    """A date, a clock time, or both."""

    days: tuple[float, float] | None
    """Days since 1970, read day first and read month first. NaN for a reading that is no date."""
    seconds: float | None
    """Since midnight, less the zone's offset."""
    zoned: bool = False
    wraps_after: float = DAY_SECONDS
    """When the clock, if it has no date beside it, starts again from zero."""
    offset: float | None = None
    """The seconds by which its zone is ahead of UTC, if it writes them out."""


def parse_moment(text: str) -> Moment | None:
    """Read a date, a clock time or both, or return None if the text is neither."""
    text = text.strip(" []'")
    if not 4 <= len(text) <= 64:
        return None
    if ":" not in text:
        text = _CLOCK_WITHOUT_COLONS.sub(lambda match: "{}:{}:{}.{}".format(*match.groups("0")), text)
    clock = _CLOCK.search(text)
    if clock is None:
        days = _parse_date(text)
        return Moment(days, None) if days else None
    rest = text[: clock.start()].rstrip("T_-, ") + " " + text[clock.end() :]
    days = _parse_date(rest)
    if days is None and not rest.isspace():
        return None
    first, second, third, fraction, half, zone, sign, zone_hours, zone_minutes = clock.groups()
    part = float("." + fraction) if fraction else 0.0
    if fraction and text[clock.start("fraction") - 1] == ":" and len(fraction) < 3:
        part = int(fraction) / 1000  # After a colon it is a count of milliseconds, perhaps unpadded.
    if third is None and fraction and days is None:  # Spreadsheets shorten a time to minutes and seconds.
        return Moment(None, int(first) * 60 + int(second) + part, wraps_after=3600.0)
    hours = int(first) % 12 + 12 * (half in "pP") if half else int(first)
    seconds = hours * 3600 + int(second) * 60 + int(third or 0) + part
    offset = int(sign + "1") * (int(zone_hours) * 3600 + int(zone_minutes or 0) * 60) if sign else None
    return Moment(days, seconds - (offset or 0), zone is not None, offset=offset)


@lru_cache(maxsize=256)
def _parse_date(text: str) -> tuple[float, float] | None:
    text = _ZONE_NAME.sub("", text).strip()
    if match := _COMPACT_DATE.fullmatch(text):
        readings = (_days(*match.groups()),) * 2
    elif match := re.fullmatch(r"(\d+) days?", text):  # A duration, as pandas and Python write it.
        readings = (float(match[1]),) * 2
    elif match := _NUMERIC_DATE.fullmatch(text):
        first, mark, second, third = match.groups()
        if len(first) == 4:
            readings = (_days(first, second, third),) * 2
        else:
            readings = (_days(third, second, first), math.nan if mark == "." else _days(third, first, second))
    else:
        words = re.findall(r"[a-z]+", text.lower())
        months = [str(_MONTHS.index(word[:3]) + 1) for word in words if word[:3] in _MONTHS]
        numbers = re.findall(r"\d+", text)
        if len(months) != 1 or len(numbers) != 2 or len(words) > 3:
            return None
        year, day = numbers if len(numbers[0]) == 4 else reversed(numbers)
        readings = (_days(year, months[0], day),) * 2
    return None if all(map(math.isnan, readings)) else readings


def _days(year: str, month: str, day: str) -> float:
    if len(year) not in (2, 4):
        return math.nan
    try:
        return (date(int(year) + (2000 if len(year) == 2 else 0), int(month), int(day)) - _EPOCH).days
    except (ValueError, OverflowError):
        return math.nan
