"""The start of a recording and the order of its dates, as the lines above its table state them."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

import numpy as np

from mixres_shared.errors import MixresError
from mixres_shared.recordings.formats.start import start_in_utc, wall_clock
from mixres_shared.recordings.problems import quote
from mixres_shared.recordings.recording import ReadOptions
from mixres_shared.recordings.table import names
from mixres_shared.recordings.table.cells import parse_number
from mixres_shared.recordings.table.columns import Chunk, Column, Table
from mixres_shared.recordings.table.dates import DAY_SECONDS, Moment, parse_moment
from mixres_shared.recordings.table.time_units import is_epoch
from mixres_shared.recordings.table.zones import find_zone

_DATE_FORMAT = re.compile(r"date[ _]?format\W*((d+|m+|y+)\W(d+|m+|y+)\W(d+|m+|y+))\b", re.IGNORECASE)
_DATE = re.compile(r"(?<![\d:.])(\d{1,4})([-/.])(\d\d?)\2(\d{1,4})(?!\d)")
_JSON_PAIR = re.compile(r'"([^"]{1,40})"\s*:\s*"?([^",{}\[\]]+)')
_MONTH = r"(?:mon|tue|wed|thu|fri|sat|sun|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\b"
_PAIR = re.compile(rf"\W*(\D{{2,60}}?)[\s:=,;|\"]+((?:\d|{_MONTH}).*)", re.IGNORECASE)
_ZONE = re.compile(r"\W*time[ _]?zone[\s:=,;\"]+([\w/:+ -]+)\W*", re.IGNORECASE)
_FILLER = re.compile(
    r"recording|record|measurement|session|acquisition|logging|log|data|collection|capture|test|trial|experiment"
    r"|gegevensverzameling|of|the|at|on|and|local|utc|gmt|unix|epoch|s|ms|iso"
)
_WHEN = r"(date|time|date ?time|time ?stamp|datum|zeit|uhrzeit|tijd)"
_START = re.compile(
    rf"({_WHEN} )?(start(ed)?|begin|beginn|recorded|first sample|aufzeichnungs|aufnahme) ?{_WHEN}?"
    r"|date d enregistrement|fecha de registro"
)


def with_stated_date_order(table: Table) -> Table:
    """Return the table with its dates written year first, if the lines above it state their order."""
    dated = [column.index for column in table.columns if column.kind == "moment"]
    if not dated or not (order := _date_order(table.preamble)):
        return table

    def convert(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        for chunk in chunks:
            yield [
                np.array([_year_first(cell, order) for cell in cells], dtype=object) if index in dated else cells
                for index, cells in enumerate(chunk)
            ]

    return table.converted(convert)


def stated_start(
    lines: list[str], timed: list[Column], head: Chunk, options: ReadOptions, warnings: list[str]
) -> float | None:
    """Return the start that the lines above a table state, in seconds since 1970, if they settle it.

    A table whose columns of time, `timed`, have dates takes no start from above. One with clock times takes the day.
    """
    firsts = [next(filter(None, map(parse_moment, head[each.index])), None) for each in timed if each.kind == "moment"]
    if any(first and first.days for first in firsts) or not (stated := _start(lines)):
        return None
    text, moment = stated
    days, seconds = {day for day in moment.days or () if not math.isnan(day)}, moment.seconds
    if (first := next(filter(None, firsts), None)) and first.seconds is not None and not moment.zoned:
        # A time near the stated one is the first row's time of day. One that is not counts from the start.
        ahead = (first.seconds - (seconds or 0) + DAY_SECONDS / 2) % DAY_SECONDS - DAY_SECONDS / 2
        seconds = first.seconds if seconds is None else seconds + ahead * (abs(ahead) < 3600 and first.seconds > 1)
    if seconds is None or not days:
        return None
    if len(days) > 1:
        warnings.append(f"its start, {quote(text)}, may be day first or month first, so its windows have no time")
        return None
    wall = days.pop() * DAY_SECONDS + seconds
    if moment.zoned:
        return wall
    return start_in_utc(wall_clock(wall), replace(options, timezone=options.timezone or _zone(lines)), warnings)


def _start(lines: list[str]) -> tuple[str, Moment] | None:
    """Find the start, as one value or as a date and a time. A key that says `start` outranks a bare `date`."""
    order = _date_order(lines)
    found: list[tuple[bool, str, Moment]] = []
    for line in (line for line in lines if len(line) < 20_000):
        for key, value in _JSON_PAIR.findall(line) or _PAIR.findall(line)[:1]:
            words = names.words(re.sub(r"[\[(].*[\])]", "", key)).split()
            name = " ".join(word for word in words if not _FILLER.fullmatch(word))
            if not (is_sure := bool(_START.fullmatch(name))) and not re.fullmatch(_WHEN, name):
                continue
            text = " ".join(re.sub(r"(?<!:\d\d),|,(?!\d)|[;|\"]", " ", value).split())
            moment = parse_moment(_year_first(text, order) if order else text)
            if moment is None and (number := parse_number(text)):
                unix = next(filter(is_epoch, (number, number / 1e3, number / 1e6, number / 1e9)), None)
                moment = None if unix is None else Moment((0, 0), unix, zoned=True)
            if moment:
                is_utc = bool(re.search(r"utc|gmt", key, re.IGNORECASE)) and moment.seconds is not None
                found.append((is_sure, text, moment._replace(zoned=moment.zoned or is_utc)))
    found.sort(key=lambda each: not each[0])
    if (dated := next((each for each in found if each[2].days), None)) is None:
        return None
    is_sure, text, moment = dated
    times = [each for each in found if not each[2].days and (each[0] or not is_sure or moment.seconds is None)]
    if times and (moment.seconds is None or (times[0][0] and not is_sure)):
        return f"{text} {times[0][1]}", times[0][2]._replace(days=moment.days)
    return text, moment


def _zone(lines: list[str]) -> str | None:
    for match in filter(None, map(_ZONE.fullmatch, lines)):
        with suppress(MixresError):
            find_zone(name := match[1].replace(" ", ""))
            return name
    return None


def _date_order(lines: list[str]) -> str | None:
    """Return the order that a line such as `date format M/d/yyyy` states, as "mdy"."""
    match = next(filter(None, map(_DATE_FORMAT.search, lines)), None)
    order = "".join(part[0] for part in match.groups()[1:]).lower() if match else ""
    return order if sorted(order) == ["d", "m", "y"] else None


def _year_first(cell: str, order: str) -> str:
    return _DATE.sub(lambda date: _reordered(date[0], order), cell, count=1)


@lru_cache(maxsize=16)
def _reordered(date: str, order: str) -> str:
    """Write a date year first. One that does not fit the stated order, as after a spreadsheet saved it, stays."""
    parts = dict(zip(order, re.split(r"[-/.]", date), strict=True))
    if len(parts["d"]) > 2 or int(parts["m"]) > 12 or len(parts["y"]) not in (2, 4):
        return date
    return f"{'20' * (len(parts['y']) == 2)}{parts['y']}-{parts['m']:0>2}-{parts['d']:0>2}"
