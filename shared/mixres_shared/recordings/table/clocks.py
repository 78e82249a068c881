"""Finds a table's time columns, and reads the best of them as seconds."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mixres_shared.errors import MixresError
from mixres_shared.recordings.problems import quote
from mixres_shared.recordings.recording import ReadOptions
from mixres_shared.recordings.table import names
from mixres_shared.recordings.table.columns import Chunk, Column, counts_rows, find_column, finite, is_constant, rises
from mixres_shared.recordings.table.dates import DAY_SECONDS, Moment, parse_moment
from mixres_shared.recordings.table.rate import typical_step
from mixres_shared.recordings.table.time_units import UNIT_NAMES, epoch_unit, is_epoch, likely_unit, unit_for_rate
from mixres_shared.recordings.table.zones import find_zone, utc_readings

_NO_DAYS = (math.nan, math.nan)


@dataclass(frozen=True)
class Clock:
    """A column that holds time, with the function that reads it as seconds."""

    column: Column
    read: Callable[[Chunk], NDArray[np.float64]]
    """Seconds since the first stamp; NaN where a row has none."""
    start_time: float | None = None
    wraps_after: float | None = None
    assumption: str | None = None


def time_columns(columns: list[Column], head: Chunk, options: ReadOptions) -> list[Column]:
    """Every column that is time, usable or not. None of them is a channel."""
    found = [column for column in columns if _is_time(column, head)]
    if options.time_column not in (None, "none"):
        chosen = find_column(columns, options.time_column, "--time-column")
        return [chosen, *(column for column in found if column != chosen)]
    if found or options.time_column == "none" or any(column.name for column in columns):
        return found
    # Without names, time is the first column of numbers that changes, if it rises steadily.
    numbers = [column for column in columns if column.kind == "number"]
    first = next((column for column in numbers[:-1] if not is_constant(head[column.index])), None)
    return [first] if first and _is_unnamed_time(head[first.index], options) else []


def _is_time(column: Column, head: Chunk) -> bool:
    if column.kind != "number":
        return column.kind == "moment" or names.is_time(column.name)
    if column.typed_time or names.is_time(column.name):
        return True
    return names.may_be_time(column.name, column.unit) and rises(head[column.index])


def _is_unnamed_time(values: NDArray[np.float64], options: ReadOptions) -> bool:
    step = typical_step(values)
    if step is None or not rises(values):
        return False
    if options.time_unit or epoch_unit(finite(values)[0], step):
        return True
    if counts_rows(values) or np.mean(np.diff(values) > 0) < 0.9:
        return False
    if options.rate_hz:
        return unit_for_rate(step, [options.rate_hz]) is not None
    return len(values) >= 4 and float(np.median(np.abs(np.diff(values) - step))) < step / 3


def choose_clock(
    columns: list[Column], head: Chunk, known_hz: list[float], options: ReadOptions, warnings: list[str]
) -> tuple[Clock | None, float | None]:
    """The time column with the surest unit and the steadiest steps, and the start time from any of them."""
    if options.time_column == "none":
        return None, None
    clocks: list[Clock] = []
    for column in columns[:1] if options.time_column else columns:
        if column.kind == "moment" and not _only_lends_dates(column, columns, head, options):
            clocks.append(_moment_clock(column, columns, head, options))
        elif column.kind == "number" and (clock := _number_clock(column, head, known_hz, options)):
            clocks.append(clock)
    if not options.time_column and (summed := _summed_clock(columns, clocks, head)):
        clocks = [summed]
    stamps = {clock: clock.read(head) for clock in clocks}
    usable = [clock for clock in clocks if rises(stamps[clock])]
    if not usable:
        _explain_no_clock(columns, head, list(stamps.values()), known_hz, options, warnings)
        return None, None

    best = min(usable, key=lambda clock: (clock.assumption is not None, _unsteadiness(stamps[clock])))
    if best.assumption:
        warnings.append(best.assumption)
    if len(usable) > 1:
        warnings.append(f"took time from {best.column}; choose another with --time-column")
    return best, next((clock.start_time for clock in [best, *usable] if clock.start_time is not None), None)


def _unsteadiness(seconds: NDArray[np.float64]) -> float:
    steps = np.diff(finite(seconds))
    step = typical_step(seconds) or math.inf
    return round(float(np.minimum(np.abs(steps / step - 1), 2).mean() + np.isnan(seconds).mean()), 3)


def _explain_no_clock(
    columns: list[Column],
    head: Chunk,
    stamps: list[NDArray[np.float64]],
    known_hz: list[float],
    options: ReadOptions,
    warnings: list[str],
) -> None:
    numbers = {column: head[column.index] for column in columns if column.kind == "number"}
    if any(rises(-values) for values in [*stamps, *numbers.values()]):
        raise MixresError("time runs backwards; sort the rows oldest first, or give --time-column none")
    for column, values in numbers.items():
        if rises(values) and not known_hz:
            raise MixresError(
                f"{column} goes up by {typical_step(values) or 0:g} a row, but the file does not say in what "
                "unit; give --time-unit s, ms, us or ns, or --rate HZ"
            )
    if options.time_column:
        raise MixresError(f"{columns[0]} does not hold rising times; choose another with --time-column")
    for column in [column for column in columns if column.kind != "empty"]:
        example = quote(str(head[column.index][0]))
        warnings.append(f"skipped {column}: its times, like {example}, give no rate; if it is a channel, rename it")


def _number_clock(column: Column, head: Chunk, known_hz: list[float], options: ReadOptions) -> Clock | None:
    values = head[column.index]
    step = typical_step(values)
    if step is None:
        return None
    first = float(finite(values)[0])
    assumption = None if column.name else f"took {column} as time; if it is a channel, give --time-column none"
    unit = (
        (None if column.typed_time else names.seconds_per(options.time_unit or ""))
        or names.stated_time_unit(column.name, column.unit)
        or epoch_unit(first, step)
    )
    dated = unit is not None and is_epoch(first * unit)
    unit = unit or unit_for_rate(step, known_hz)
    if unit is None:
        # A column that fits no known rate in any unit counts ticks, or rows.
        if known_hz or (unit := likely_unit(first, step)) is None:
            return None
        assumption = (
            f"took {column} as time in {UNIT_NAMES[unit]}, which gives {1 / (step * unit):.4g} Hz; "
            "if that is wrong, give --time-unit or --time-column"
        )
    scale = unit
    return Clock(
        column,
        lambda chunk: (chunk[column.index] - first) * scale,
        start_time=_in_utc(first * scale, not column.local, options) if dated else None,
        wraps_after=2**32 * scale if first < 2**32 and scale < 1 else None,  # A microcontroller's counter.
        assumption=assumption,
    )


def _moment_clock(column: Column, columns: list[Column], head: Chunk, options: ReadOptions) -> Clock:
    """A clock from dates and times. A time without a date takes it from a column of dates, if any."""
    firsts = {other: _first_moment(head, other) for other in columns if other.kind == "moment"}
    first = firsts[column]
    dates = next((other for other, moment in firsts.items() if moment.seconds is None), None)
    dates = dates if first.days is None else None
    first_days = (firsts[dates].days if dates else first.days) or _NO_DAYS

    def read(chunk: Chunk) -> NDArray[np.float64]:
        moments = [parse_moment(cell) for cell in chunk[column.index]]
        seconds = np.array([(moment.seconds or 0.0) if moment else math.nan for moment in moments])
        seconds -= first.seconds or 0.0
        if first_days is _NO_DAYS:
            return seconds
        if dates:
            moments = [parse_moment(cell) for cell in chunk[dates.index]]
        days = np.array([(moment and moment.days) or _NO_DAYS for moment in moments]) - first_days
        # From 01/02 to 02/02 is a day, or a month. In a recording it is the shorter.
        nearer = np.where(np.abs(days[:, 1]) < np.abs(days[:, 0]), days[:, 1], days[:, 0])
        elapsed: NDArray[np.float64] = np.where(np.isnan(nearer), days[:, 1], nearer) * DAY_SECONDS + seconds
        return elapsed

    readings = {day for day in first_days if not math.isnan(day)}
    zoned = first.zoned or re.search(r"(utc|gmt)[\])]?$", column.name, re.IGNORECASE)
    start_time = None
    if len(readings) == 1:
        start_time = _in_utc(min(readings) * DAY_SECONDS + (first.seconds or 0.0), bool(zoned), options)
    elif readings and options.timezone:
        raise MixresError(f"the dates of {column} may be day first or month first; write them like 2024-01-31")
    return Clock(column, read, start_time, first.wraps_after if first_days is _NO_DAYS else None)


def _in_utc(seconds: float, is_zoned: bool, options: ReadOptions) -> float | None:
    if is_zoned or options.timezone is None:
        return seconds if is_zoned else None
    if len(readings := utc_readings(seconds, find_zone(options.timezone))) != 1:
        raise MixresError("it starts while the clocks are being changed; give --timezone as an offset, like +01:00")
    return readings[0]


def _summed_clock(columns: list[Column], clocks: list[Clock], head: Chunk) -> Clock | None:
    """A clock spread over columns, like hour, minute and second, or a time and its milliseconds."""
    numbers = [column for column in columns if column.kind == "number"]
    parts = {column: unit for column in numbers if (unit := names.time_part(column.name))}
    if not any(np.any(np.diff(head[column.index]) < 0) for column in parts):  # A part starts again from zero.
        return None
    base = next((clock for clock in clocks if clock.column not in parts), None)
    base = base if max(parts.values()) < 1 else None

    def read(chunk: Chunk) -> NDArray[np.float64]:
        terms = [(chunk[column.index] - head[column.index][0]) * unit for column, unit in parts.items()]
        total: NDArray[np.float64] = np.sum([*terms, base.read(chunk)] if base else terms, axis=0)
        return total

    wraps_after = base.wraps_after if base else DAY_SECONDS
    steps = np.diff(read(head))
    is_steady = np.all((steps >= 0) | (steps < -DAY_SECONDS / 2))
    return Clock(min(parts, key=parts.__getitem__), read, wraps_after=wraps_after) if is_steady else None


def _only_lends_dates(column: Column, columns: list[Column], head: Chunk, options: ReadOptions) -> bool:
    has_clock = {other: _first_moment(head, other).seconds is not None for other in columns if other.kind == "moment"}
    return not has_clock[column] and any(has_clock.values()) and not options.time_column


def _first_moment(head: Chunk, column: Column) -> Moment:
    return next(filter(None, map(parse_moment, head[column.index])), Moment(None, 0.0))
