"""A file of intervals: a table of start, end and value, a table of point events, or an Audacity label track."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from mixres_shared.annotation import LABEL, Value
from mixres_shared.errors import MixresError
from mixres_shared.recordings.formats.text import read_rows
from mixres_shared.recordings.problems import blame, quote
from mixres_shared.recordings.recording import Recording
from mixres_shared.recordings.table import names
from mixres_shared.recordings.table.cells import parse_number
from mixres_shared.recordings.table.dates import DAY_SECONDS, parse_moment
from mixres_shared.recordings.table.headings import find_header
from mixres_shared.recordings.table.table import clean_label
from mixres_shared.recordings.table.time_units import is_epoch
from mixres_shared.recordings.targets import POINT_IN_TIME, parse_target, roles_for, value_reader

_ROLES = {
    "file": "file|filename|path|recording|audio file|begin file",
    "start": "start|starttime|begin|onset|from|tstart|tmin",
    "end": "end|endtime|stop|offset|to|until|tend|tmax",
    "duration": "duration|length",
    "label": "label|activity|class|annotation|behaviou?r|species|trial type|event|text",
}
_ENDINGS = {"end", "duration"}
_LATEST_SECONDS = 1e11
"""No time lies further from zero, so that any of them counts samples in 64 bits."""


@dataclass(frozen=True)
class Interval:
    """A value from `start` to `end`, in seconds. A point event ends where it starts."""

    start: float
    end: float
    value: Value
    is_dated: bool = False
    """Whether the seconds count from 1970, rather than from the recording's first sample."""


class Intervals:
    """One recording's intervals of one target, in seconds since its first sample."""

    def __init__(self, target: str, written: Iterable[Interval], slack: float) -> None:
        self.target = target
        self.written = sorted(written, key=lambda each: (each.start, each.end))
        """The intervals as the file has them, in order of time."""
        spans = [(str(each.value), each.start, each.end) for each in self.written if each.end > each.start]
        merged: list[tuple[str, float, float]] = []
        for label, start, end in sorted(spans if target == LABEL else ()):
            if merged and merged[-1][0] == label and start <= merged[-1][2] + 2 * slack:
                merged[-1] = (label, merged[-1][1], max(end, merged[-1][2]))
            else:
                merged.append((label, start, end))
        self._labels = [label for label, _, _ in merged]
        self._starts, self._ends = (np.array([each[side] for each in merged]) for side in (1, 2))
        self._slack = slack

    def label(self, start: float, end: float) -> str | None:
        """Return the label that covers all of a span, if no other touches it. Intervals of a label that touch join."""
        start, end = start + self._slack, end - self._slack
        touching = np.flatnonzero((self._starts <= end) & (self._ends >= start))
        if len(touching) == 1 and self._starts[touching[0]] <= start and end <= self._ends[touching[0]]:
            return self._labels[int(touching[0])]
        return None


def labels_path(labels: str, recording: Path) -> Path:
    """`{stem}` and `{name}` stand for the recording's, and make the path start at its folder."""
    filled = re.sub(r"\{(stem|name)\}", lambda field: str(getattr(recording, field[1])), labels)
    return Path(labels) if filled == labels else recording.parent / filled


def is_per_recording(labels: str) -> bool:
    """Return whether `--labels` names a file beside each recording, rather than one for all."""
    return "{stem}" in labels or "{name}" in labels


def intervals_for(recording: Recording, labels: str, target: str | None) -> Intervals | None:
    """Read a recording's intervals, or return None if it should have a file of its own and has none."""
    if recording.rate_hz is None:
        raise MixresError(f"{recording.path}: an image has no time for --labels; label it with --pattern")
    path = labels_path(labels, recording.path)
    if is_per_recording(labels) and not path.exists():
        recording.warnings.append("it has no file of labels beside it")
        return None
    with blame(path):
        version = path.stat().st_mtime_ns
    target = parse_target(target)
    by_file = _read(path, target, version)
    places = (
        place
        for each in (recording.path.absolute(), recording.path.resolve())
        for place in (each, each.with_suffix(""))
    )
    keys = {"", *(_file_key("/".join(place.parts[start:])) for place in places for start in range(len(place.parts)))}
    own = [interval for key in sorted(keys) for interval in by_file.get(key, ())]
    if recording.start_time is None and any(interval.is_dated for interval in own):
        raise MixresError(
            f"{path} gives dates, but {recording.path} does not say when it starts in UTC; "
            "give --timezone, or the intervals in seconds since its first sample"
        )
    shifts = [(recording.start_time or 0.0) * interval.is_dated for interval in own]
    spans = [
        replace(each, start=each.start - shift, end=each.end - shift, is_dated=False)
        for each, shift in zip(own, shifts, strict=True)
    ]
    if not spans and target != LABEL:
        recording.warnings.append(f"the file of intervals gives it no value of '{target}'")
    return Intervals(target, spans, slack=0.51 / recording.rate_hz)


def _file_key(path: str) -> str:
    return path.replace("\\", "/").removeprefix("./").lstrip("/").casefold()


@lru_cache(maxsize=2)
def _read(path: Path, target: str, _version: int) -> dict[str, list[Interval]]:
    """The intervals by the file that each names; under "" those that name none."""
    rows = read_rows(path)
    by_file: defaultdict[str, list[Interval]] = defaultdict(list)
    with blame(path):
        at, columns = _find_columns(rows, target)
        header = rows[at] if at >= 0 else list(columns)
        headings = {role: header[index] for role, index in columns.items()}
        numbered: dict[int, dict[str, str]] = {}
        for number, row in enumerate(rows[at + 1 :], start=at + 2):
            cells = {role: row[index] if index < len(row) else "" for role, index in columns.items()}
            # Audacity puts a label's frequency range on a line of its own, after a backslash.
            if not row or row == header or row[0] == "\\" or row[0].startswith("# "):
                continue
            if not numbered and names.seconds_per(cells["start"].strip("[]()")):  # a row of units
                headings = {role: f"{heading} {cells[role]}" for role, heading in headings.items()}
            elif at < 0 and any(row[3:]):
                raise MixresError(f"line {number}: it has more than start, end and label; add a header")
            else:
                numbered[number] = cells
        read_value = value_reader(target, (cells["label"] for cells in numbered.values()))
        for number, cells in numbered.items():
            try:
                if (interval := _interval(cells, headings, read_value)).value is not None:
                    by_file[_file_key(cells.get("file", ""))].append(interval)
            except MixresError as error:
                raise MixresError(f"line {number}: {error}") from None
    return dict(by_file)


def _find_columns(rows: list[list[str]], target: str) -> tuple[int, dict[str, int]]:
    """Return the header's index, which is −1 if there is none, and the column of each role."""
    roles = roles_for(target, _ROLES)
    at, columns = find_header(rows, roles, lambda found: {"start", "label"} < found and bool(found & _ENDINGS))
    if not columns:
        roles["start"] += f"|{POINT_IN_TIME}"
        at, columns = find_header(rows, roles, lambda found: {"start", "label"} <= found)
    if columns:
        return at, columns
    first = next((row for row in rows if row), [""])
    if target != LABEL and parse_number(first[0]) is None and find_header(rows, roles, {"start"}.issubset)[1]:
        raise MixresError(f"it has no column {quote(target)}, which --target names")
    order = ("start", "end", "label") if any(row[2:] for row in rows) else ("start", "label")
    return -1, {role: index for index, role in enumerate(order)}


def _interval(cells: dict[str, str], headings: dict[str, str], read_value: Callable[[str], Value]) -> Interval:
    if len({names.stated_time_unit(headings[role], "") or 1 for role in ("start", "end") if role in headings}) > 1:
        raise MixresError(
            f"the columns '{headings['start']}' and '{headings['end']}' differ in their unit; state one in both"
        )
    end, ends_dated = start, is_dated = _seconds(cells["start"], headings["start"])
    if clean_label(cells.get("end", "")):
        end, ends_dated = _seconds(cells["end"], headings["end"])
    elif clean_label(cells.get("duration", "")):
        end = start + _seconds(cells["duration"], headings["duration"])[0]
    if end < start or ends_dated != is_dated:
        raise MixresError(f"the interval that starts at {quote(cells['start'])} does not end after it starts")
    if max(-start, end) > _LATEST_SECONDS:
        raise MixresError(f"the interval that starts at {quote(cells['start'])} reaches beyond any recording")
    return Interval(start, end, read_value(cells["label"]), is_dated)


def _seconds(cell: str, heading: str) -> tuple[float, bool]:
    """A time, and whether it counts from 1970 rather than from the recording's start."""
    if (number := parse_number(cell)) is not None and math.isfinite(number):
        if re.search(r"\b(samples?|frames?|index)\b", names.words(heading)):
            raise MixresError(f"the column '{heading}' counts samples; give the intervals in seconds")
        seconds = number * (names.stated_time_unit(heading, names.unit_in(heading)) or 1)
        dated = next((seconds * unit for unit in (1, 1e-3) if is_epoch(seconds * unit)), None)
        return (seconds, False) if dated is None else (dated, True)
    moment = parse_moment(cell)
    if moment is None or moment.seconds is None:
        raise MixresError(f"{quote(cell)} is not a time; the columns should be start, end and label")
    if moment.days is None:
        if re.fullmatch(r"\d+:\d+", cell):
            raise MixresError(f"{quote(cell)} may be hours or minutes; write h:mm:ss, or seconds")
        return moment.seconds, False
    days = {day for day in moment.days if not math.isnan(day)}
    if len(days) > 1 or not (moment.zoned or "utc" in names.words(heading)):
        raise MixresError(f"{quote(cell)} is ambiguous; write dates with their zone, like 2024-01-31T10:00:00+01:00")
    return days.pop() * DAY_SECONDS + moment.seconds, True
