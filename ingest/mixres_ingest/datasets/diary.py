"""Reading a diary, from CSV or XLSX: a target's values over time, or who had which device."""

import math
import re
import warnings
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from mixres_shared.annotation import LABEL, SUBJECT, Value
from mixres_shared.errors import MixresError
from mixres_shared.recordings.formats.text import read_rows
from mixres_shared.recordings.problems import blame, quote
from mixres_shared.recordings.table import names
from mixres_shared.recordings.table.cells import PADDING, clean_label
from mixres_shared.recordings.table.dates import DAY_SECONDS, parse_moment
from mixres_shared.recordings.table.headings import find_header
from mixres_shared.recordings.table.time_units import is_epoch
from mixres_shared.recordings.table.zones import find_zone, utc_readings
from mixres_shared.recordings.targets import POINT_IN_TIME, parse_target, roles_for, value_reader
from mixres_shared.stream import MAX_TEXT_LENGTH

MAX_ROWS = 200_000
NO_LABEL = "(unlabelled)"
_MAX_WORKBOOK_BYTES = 200 * 2**20
_STILL = datetime(9999, 1, 1, tzinfo=UTC)
_ZONE_IN_HEADING = re.compile(r"(?<![a-z])(?:utc|gmt)(?![a-z]) ?([-+] ?[\d:]+)?", re.IGNORECASE)
_OFFSET = re.compile(r":\d\d[\d.]* ?(Z|UTC|[-+]\d\d?(?::?\d\d)?)$")
_ROLES = {
    "subject": "subject|participant|person|patient|user|wearer|site|id",
    "device": "device|sensor",
    "zone": "time ?zone|zone|tz",
    "start_date": "start ?date|begin date|from date|start day",
    "end_date": "end ?date|stop date|to date|end day",
    "start": "start|starttime|begin|onset|from",
    "end": "end|endtime|stop|finish|until|to",
    "date": "date|day",
    "label": "label|activity|class|event|behaviou?r",
}


@dataclass(frozen=True)
class Entry:
    """One row of a diary: a value of a subject or a device, from `start` to `end`, which a point event has equal."""

    row: int
    subject: str | None
    """None if the row annotates a device."""
    device: str | None
    start: datetime
    end: datetime
    value: Value
    """None if the row says that the span has no value. In a diary that assigns devices, it is the subject."""


@dataclass(frozen=True)
class Diary:
    """A diary's rows, and the heading of the column that was taken for each role."""

    columns: dict[str, str]
    """Each role's heading."""
    entries: list[Entry]
    without_label: list[int]
    """The rows that are passed over for that."""
    target: str = LABEL

    @property
    def assigns_devices(self) -> bool:
        """Whether the diary says who had which device, rather than giving labels."""
        return self.target == SUBJECT


def read_diary(path: Path, timezone: str | None, dates: str | None, target: str | None = None) -> Diary:
    """Read a CSV or XLSX diary, refusing it whole if any row is wrong or ambiguous.

    `timezone` is the zone of times that have none, and `dates` is "day-first", "month-first" or None. `target`
    names the column of values. With one, a row may lack its end, and a device column says which device a row is about.
    """
    if dates not in (None, "day-first", "month-first"):
        raise MixresError(f"--dates takes day-first or month-first, not {dates!r}.")
    is_named, target = target is not None, parse_target(target)
    zone, rows = find_zone(timezone) if timezone else None, _cells(path, target)
    with blame(path):
        at, columns = _find_named_columns(rows, target) if is_named else _find_columns(rows)
        header = rows[at]
        numbered = {
            number: {role: row[index] if index < len(row) else "" for role, index in columns.items()}
            for number, row in enumerate(rows, start=1)
            if number > at + 1 and row != header
        }
        numbered = {number: cells for number, cells in numbered.items() if any(cells.values())}
        if not 0 < len(numbered) <= MAX_ROWS:
            raise MixresError(f"a diary has 1 to {MAX_ROWS:,} rows")
        if stated := _ZONE_IN_HEADING.search(header[columns["start"]]):
            zone = find_zone((stated[1] or "UTC").replace(" ", ""))
        order = _date_order(list(numbered.values()), dates)
        headings = {role: header[index] for role, index in columns.items()}
        diary = Diary(headings, [], [], target if "label" in columns else SUBJECT)
        column = "subject" if diary.assigns_devices else "label"
        read_value = value_reader(target, {cells[column] for cells in numbered.values()} - {NO_LABEL})
        owners = ["subject", "device"] if diary.assigns_devices else ["subject" if "subject" in columns else "device"]
        for number, cells in numbered.items():
            try:
                value = None if cells[column] == NO_LABEL else read_value(cells[column])
                if value is None and cells[column] != NO_LABEL and not diary.assigns_devices:
                    diary.without_label.append(number)
                    continue
                whose = {role: _name(cells, role) for role in owners}
                start, end = _span(cells, order, zone, may_be_point=is_named)
                diary.entries.append(Entry(number, whose.get("subject"), whose.get("device"), start, end, value))
            except MixresError as error:
                raise MixresError(f"row {number}: {error}") from None
    next_starts: dict[str | None, datetime] = {}
    for at, entry in sorted(enumerate(diary.entries), key=lambda pair: pair[1].start, reverse=True):
        if entry.end == _STILL and next_starts.get(entry.device, entry.start) > entry.start:
            diary.entries[at] = replace(entry, end=next_starts[entry.device])
        next_starts[entry.device] = entry.start
    return diary


def _find_columns(rows: list[list[str]]) -> tuple[int, dict[str, int]]:
    """Return the header's index and each role's column, in a diary of labels or of who had which device."""
    at, columns = find_header(rows, _ROLES, lambda found: {"subject"} < found and bool(found & {"start", "start_date"}))
    columns = _with_dates_as_times(columns)
    if "end" not in columns or not columns.keys() & {"label", "device"}:
        raise MixresError(
            "its header should name subject, start, end and label; or subject, start, end and device. "
            "For another column of values, or for events without an end, give --target"
        )
    return at, columns


def _find_named_columns(rows: list[list[str]], target: str) -> tuple[int, dict[str, int]]:
    """Return the header's index and each role's column, in a diary whose column of values is named."""
    roles = roles_for(target, _ROLES)
    for start in (roles["start"], POINT_IN_TIME, roles["date"]):
        at, columns = find_header(
            rows,
            roles | {"start": start},
            lambda found: all(found & either for either in ({"label"}, {"subject", "device"}, {"start", "start_date"})),
        )
        if columns:
            if "device" in columns:
                columns.pop("subject", None)
            return at, _with_dates_as_times(columns)
    raise MixresError(f"its header should name subject or device, start or time, and {quote(target)}")


def _with_dates_as_times(columns: dict[str, int]) -> dict[str, int]:
    """Take a `start date` that stands alone as the start, and likewise an `end date`."""
    alone = {f"{role}_date": role for role in ("start", "end") if role not in columns}
    return {alone.get(role, role): index for role, index in columns.items()}


def _name(cells: dict[str, str], role: str) -> str:
    if not 0 < len(name := clean_label(cells[role]) or "") <= MAX_TEXT_LENGTH:
        raise MixresError(f"its {role} is missing, or over {MAX_TEXT_LENGTH} characters long")
    return name


def _span(
    cells: dict[str, str], order: int | None, zone: tzinfo | None, *, may_be_point: bool
) -> tuple[datetime, datetime]:
    """Return a row's start and end."""
    zone = find_zone(cells["zone"]) if cells.get("zone") else zone
    day = cells.get("start_date") or cells.get("date", "")
    start, start_day = _moment(cells["start"], _day(day, order), order, zone)
    if may_be_point and not cells.get("end"):
        end = start
    elif not cells["end"] and "label" not in cells:  # they have it still
        end = _STILL
    else:
        end_day = _day(cells.get("end_date", ""), order)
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
    own_day = _day(cell, order) if moment and moment.days else day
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


def _day(cell: str, order: int | None) -> float | None:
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


def _date_order(rows: list[dict[str, str]], given: str | None) -> int | None:
    """0 for day first, 1 for month first. A date like 13/02/2024 settles it for the whole diary."""
    cells = {cell for row in rows for role, cell in row.items() if role.startswith(("start", "end", "date"))}
    readings = [moment.days for cell in cells if (moment := parse_moment(cell)) and moment.days]
    possible = [
        order
        for order, name in enumerate(("day-first", "month-first"))
        if given in (None, name) and not any(math.isnan(days[order]) for days in readings)
    ]
    if not possible:
        raise MixresError(f"its dates are not all {given or 'written in one order'}")
    return possible[0] if len(possible) == 1 else None


def _cells(path: Path, target: str) -> list[list[str]]:
    with blame(path), path.open("rb") as file:
        start = file.read(4)
        if start == b"\xd0\xcf\x11\xe0":
            raise MixresError("this is an old or a locked workbook; save it as XLSX or CSV")
        if start == b"PK\x03\x04":
            return _sheet(file, target)
    return read_rows(path)


def _sheet(file: Any, target: str) -> list[list[str]]:
    """The one sheet that looks like a diary."""
    import openpyxl

    if sum(each.file_size for each in ZipFile(file).infolist()) > _MAX_WORKBOOK_BYTES:
        raise MixresError(f"the workbook unpacks to over {_MAX_WORKBOOK_BYTES:,} bytes")
    with warnings.catch_warnings(action="ignore"):
        workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
        sheets = {}
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()  # some programs state them wrongly
            rows = [list(map(_text, row)) for row in sheet.iter_rows(max_col=64)]
            if any(_is_heading(cell, target) for row in rows[:30] for cell in row):
                sheets[sheet.title] = rows
    if len(sheets) > 1:
        raise MixresError(f"the sheets {', '.join(sheets)} all look like diaries; save each as a file of its own")
    return next(iter(sheets.values()), [])


def _is_heading(cell: str, target: str) -> bool:
    telling = _ROLES["start"] if target == LABEL else roles_for(target, _ROLES)["label"]
    return bool(re.match(rf"({telling})\b", names.words(cell)))


def _text(cell: Any) -> str:
    if isinstance(value := cell.value, datetime):
        is_date_alone = value.time() == time() and "h" not in cell.number_format.lower()
        return value.date().isoformat() if is_date_alone else value.isoformat(" ")
    if isinstance(value, timedelta):
        value = (datetime.min + value % timedelta(days=1)).time()
    return "" if value is None else value.isoformat() if isinstance(value, date | time) else str(value).strip(PADDING)
