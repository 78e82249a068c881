"""Reading a diary, from CSV or XLSX: a target's values over time, or who had which device."""

import re
import warnings
from dataclasses import dataclass, replace
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from mixres_ingest.datasets.diary_times import STILL, date_order, read_span, spell_serials
from mixres_ingest.datasets.sleep_log import FirstTime, is_sleep_log, read_sleep_log
from mixres_shared.annotation import LABEL, SUBJECT, Value
from mixres_shared.errors import MixresError
from mixres_shared.recordings.formats.text import read_rows
from mixres_shared.recordings.problems import blame, quote
from mixres_shared.recordings.table import names
from mixres_shared.recordings.table.cells import PADDING, clean_label
from mixres_shared.recordings.table.headings import are_units, find_header
from mixres_shared.recordings.table.zones import find_zone
from mixres_shared.recordings.targets import POINT_IN_TIME, parse_target, roles_for, value_reader
from mixres_shared.stream import MAX_TEXT_LENGTH

MAX_ROWS = 200_000
NO_LABEL = "(unlabelled)"
_MAX_WORKBOOK_BYTES = 200 * 2**20
_ZONE_IN_HEADING = re.compile(r"(?<![a-z])(?:utc|gmt)(?![a-z]) ?([-+] ?[\d:]+)?", re.IGNORECASE)
_TIMES = {"start", "end", "date", "start_date", "end_date"}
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
    where: str
    """Its place in the diary, such as "row 2", or "row 2, night 3" in a sleep log."""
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
    passed_over: list[str]
    """The place of each span that is incomplete, with what it lacks."""
    target: str = LABEL

    @property
    def assigns_devices(self) -> bool:
        """Whether the diary says who had which device, rather than giving labels."""
        return self.target == SUBJECT


def read_diary(path: Path, timezone: str | None, dates: str | None, target: str | None, first_time: FirstTime) -> Diary:
    """Read a CSV or XLSX diary, refusing it whole if any row is wrong or ambiguous.

    `timezone` is the zone of times that have none, and `dates` is "day-first", "month-first" or None. `target`
    names the column of values. With one, a row may lack its end, and a device column says which device a row is about.
    `first_time` dates the nights of a sleep log that has no dates.
    """
    if dates not in (None, "day-first", "month-first"):
        raise MixresError(f"--dates takes day-first or month-first, not {dates!r}.")
    is_named, target = target is not None, parse_target(target)
    zone, rows = find_zone(timezone) if timezone else None, _cells(path, target)
    with blame(path):
        if log := read_sleep_log(rows, dates, zone, first_time):
            spans, diary = log.spans, Diary(log.columns, [], log.passed_over, target)
        else:
            headings, spans = _read_table(rows, target, is_named=is_named)
            diary = Diary(headings, [], [], target if "label" in headings else SUBJECT)
        if not (spans or diary.passed_over) or len(spans) > MAX_ROWS:
            raise MixresError(f"a diary has 1 to {MAX_ROWS:,} rows")
        if stated := _ZONE_IN_HEADING.search(diary.columns["start"]):
            zone = find_zone((stated[1] or "UTC").replace(" ", ""))
        order = date_order((cells[role] for _, _, cells in spans for role in cells.keys() & _TIMES), dates)
        column = "subject" if diary.assigns_devices else "label"
        read_value = value_reader(target, {cells[column] for _, _, cells in spans} - {NO_LABEL})
        owner = "subject" if "subject" in diary.columns else "device"
        owners = ["subject", "device"] if diary.assigns_devices else [owner]
        for number, place, cells in spans:
            where = f"row {number}, {place}" if place else f"row {number}"
            try:
                value = None if cells[column] == NO_LABEL else read_value(cells[column])
                if value is None and cells[column] != NO_LABEL and not diary.assigns_devices:
                    diary.passed_over.append(f"{where}: it has no {diary.target}")
                    continue
                whose = {role: _name(cells, role) for role in owners}
                start, end = read_span(cells, order, zone, may_be_point=is_named)
                diary.entries.append(Entry(number, where, whose.get("subject"), whose.get("device"), start, end, value))
            except MixresError as error:
                raise MixresError(f"{where}: {error}") from None
    next_starts: dict[str | None, datetime] = {}
    for at, entry in sorted(enumerate(diary.entries), key=lambda pair: pair[1].start, reverse=True):
        if entry.end == STILL and next_starts.get(entry.device, entry.start) > entry.start:
            diary.entries[at] = replace(entry, end=next_starts[entry.device])
        next_starts[entry.device] = entry.start
    return diary


def _read_table(
    rows: list[list[str]], target: str, *, is_named: bool
) -> tuple[dict[str, str], list[tuple[int, str, dict[str, str]]]]:
    """Return each role's heading, and the spans of a diary that has one in each row, in the form of `SleepLog`."""
    at, columns = _find_named_columns(rows, target) if is_named else _find_columns(rows)
    header = rows[at]
    headings = {role: header[index] for role, index in columns.items()}
    spans = [
        (number, "", cells)
        for number, row in enumerate(rows[at + 1 :], start=at + 2)
        if row != header
        and any((cells := {role: row[index] if index < len(row) else "" for role, index in columns.items()}).values())
    ]
    if spans and are_units([spans[0][2][role] for role in columns.keys() & _TIMES]):
        headings["start"] += f" {spans.pop(0)[2]['start']}"  # which may name the zone
    for roles in ({"start", "end"}, _TIMES - {"start", "end"}):
        places = [(cells, role) for _, _, cells in spans for role in roles & columns.keys()]
        for (cells, role), text in zip(places, spell_serials([cells[role] for cells, role in places]), strict=True):
            cells[role] = text
    return headings, spans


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
            if any(is_sleep_log(row) or any(_is_heading(cell, target) for cell in row) for row in rows[:30]):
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
