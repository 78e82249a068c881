"""The dates and times in a diary's cells, as people type them and as spreadsheets save them."""

import math
import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta, tzinfo

from mixres_shared.errors import MixresError
from mixres_shared.recordings.problems import quote
from mixres_shared.recordings.table.dates import DAY_SECONDS, parse_moment
from mixres_shared.recordings.table.time_units import is_epoch
from mixres_shared.recordings.table.zones import find_zone, utc_readings

STILL = datetime(9999, 1, 1, tzinfo=UTC)
"""The end of a span that has not ended."""
_OFFSET = re.compile(r":\d\d[\d.]* ?(Z|UTC|[-+]\d\d?(?::?\d\d)?)$")
_SERIAL = re.compile(r"(0|\d{5})(?:[.,](\d+))?")
_SERIAL_ZERO = datetime(1899, 12, 30)
_SERIAL_DAYS = range(36_526, 73_051)
"""The years 2000 to 2099, as a spreadsheet counts their days."""


def spell_serials(cells: list[str]) -> list[str]:
    """Write as text the dates and times that a spreadsheet saved as numbers of days, such as 45322.5 or 0.75.

    `cells` are all of one kind, such as every start and end. If any has a time of day, a whole number is midnight.
    """
    numbers = [float(f"{found[1]}.{found[2] or 0}") if (found := _SERIAL.fullmatch(each)) else -1.0 for each in cells]
    has_times = any(number % 1 for number in numbers)

    def spelled(cell: str, number: float) -> str:
        moment = _SERIAL_ZERO + timedelta(seconds=round(number * DAY_SECONDS))
        if int(number) in _SERIAL_DAYS:
            return moment.isoformat(" ") if has_times else moment.date().isoformat()
        return moment.time().isoformat() if has_times and 0 <= number < 1 else cell

    return list(map(spelled, cells, numbers))


def read_span(
    cells: dict[str, str], order: int | None, zone: tzinfo | None, *, may_be_point: bool
) -> tuple[datetime, datetime]:
    """Return a row's start and end."""
    zone = find_zone(cells["zone"]) if cells.get("zone") else zone
    day = cells.get("start_date") or cells.get("date", "")
    start, start_day = _moment(cells["start"], read_day(day, order), order, zone)
    if may_be_point and not cells.get("end"):
        end = start
    elif not cells["end"] and "label" not in cells:  # they have it still
        end = STILL
    else:
        end_day = read_day(cells.get("end_date", ""), order)
        zone = find_zone(offset[1]) if (offset := _OFFSET.search(cells["start"])) else zone
        end = _moment(cells["end"], start_day if end_day is None else end_day, order, zone, is_end=True)[0]
        if end < start and end_day is None:  # a time of day alone may be past midnight
            end = _moment(cells["end"], start_day + 1, order, zone, is_end=True)[0]
            if end - start > timedelta(hours=12):
                raise MixresError(
                    f"{quote(cells['end'])} may be that day or the next; write it in 24 hours, or with its date"
                )
    if end < start or (end == start and not may_be_point):
        raise MixresError("it does not end after it starts")
    return start, end


def _moment(
    cell: str, day: float | None, order: int | None, zone: tzinfo | None, *, is_end: bool = False
) -> tuple[datetime, float]:
    """A time, and its day as it was written, in days since 1970. A date alone is that whole day."""
    if re.fullmatch(r"\d{9,10}(\.\d+)?", cell) and is_epoch(float(cell)):
        return datetime.fromtimestamp(float(cell), UTC), float(cell) // DAY_SECONDS
    moment = parse_moment(cell)
    own_day = read_day(cell, order) if moment and moment.days else day
    if moment is None or own_day is None or moment.wraps_after != DAY_SECONDS or not 0 < own_day < 100_000:
        raise MixresError(f"{quote(cell)} is not a date and time, like 2024-01-31 10:00")
    seconds = own_day * DAY_SECONDS + (is_end * DAY_SECONDS if moment.seconds is None else moment.seconds)
    if not moment.zoned:
        if zone is None:
            raise MixresError(f"{quote(cell)} has no time zone; give one, as in --timezone Europe/Berlin")
        if len(readings := utc_readings(seconds, zone)) != 1:
            raise MixresError(f"the clocks of {zone} change at {quote(cell)}; write it with its offset, like +01:00")
        (seconds,) = readings
    return datetime.fromtimestamp(seconds, UTC), own_day


def read_day(cell: str, order: int | None) -> float | None:
    """Return a cell's date in days since 1970, or None if it is empty. `order` is what `date_order` returns."""
    if not cell:
        return None
    moment = parse_moment(cell)
    days = {day for day in (moment and moment.days) or () if not math.isnan(day)}
    if moment and moment.days and len(days) > 1:
        if order is None:
            raise MixresError(f"{quote(cell)} may be day first or month first; give --dates day-first or month-first")
        return moment.days[order]
    if not days:
        raise MixresError(f"{quote(cell)} is not a date")
    return days.pop()


def date_order(cells: Iterable[str], given: str | None) -> int | None:
    """0 for day first, 1 for month first. A date like 13/02/2024 settles it for the whole diary."""
    readings = [moment.days for cell in set(cells) if (moment := parse_moment(cell)) and moment.days]
    possible = [
        order
        for order, name in enumerate(("day-first", "month-first"))
        if given in (None, name) and not any(math.isnan(days[order]) for days in readings)
    ]
    if not possible:
        raise MixresError(f"its dates are not all {given or 'written in one order'}")
    return possible[0] if len(possible) == 1 else None
