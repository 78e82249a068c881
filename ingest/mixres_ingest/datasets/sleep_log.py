"""A sleep log, which has one row for each subject and a pair of columns for each night, as GGIR takes it.

    ID,onset_N1,wake_N1,onset_N2,wake_N2
    7,23:15,06:50,00:20,07:30

GGIR's advanced form has columns for each day: `D1_date`, `D1_wakeup`, `D1_inbed`, and pairs for naps and non-wear.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta, tzinfo

from mixres_ingest.datasets.diary_times import date_order, read_day, spell_serials
from mixres_shared.errors import MixresError
from mixres_shared.recordings.problems import quote
from mixres_shared.recordings.table import names
from mixres_shared.recordings.table.cells import clean_label
from mixres_shared.recordings.table.dates import DAY_SECONDS, parse_moment

_HEADER_ROWS = 30
_KINDS = {
    "nap": "nap",
    "nonwear": "non ?wear",
    "date": r"\bdate\b",
    "wake": "wake|waking|(sleep|night) (end|offset)",
    "up": "out ?(of )?bed|get ?up|rise",
    "onset": r"onset|asleep|(sleep|night) start|^(\w )?sleep( time)?( \w)?$",
    "bed": "bed|lights",
}
"""What the words of a numbered heading may say. The first that fits counts."""
_SUBJECT = re.compile("(subject|participant|person|patient)( id)?|id")
_FIRST_DATE = re.compile("(start |first )?(date|day|night)")
_MISSING = ("na", "n/a", "nan", "-", ".", "?")
_NOON, _LONGEST_SLEEP = DAY_SECONDS / 2, 18 * 3600
_NIGHT_ENDS = timedelta(hours=4)
"""A recording that starts less than this after midnight starts in its first night."""
_EPOCH = date(1970, 1, 1)

FirstTime = Callable[[str], datetime | None]
"""A function that returns when a subject's first stored window starts, if it has one with a time."""


@dataclass
class SleepLog:
    """A sleep log's spans, as the cells that an ordinary diary would have."""

    columns: dict[str, str]
    """The headings that were taken, by role."""
    spans: list[tuple[int, str, dict[str, str]]] = field(default_factory=list)
    """For each span its row, its place in that row, such as "night 2", and its cells by role."""
    passed_over: list[str] = field(default_factory=list)


def read_sleep_log(
    rows: list[list[str]], dates: str | None, zone: tzinfo | None, first_time: FirstTime
) -> SleepLog | None:
    """Unfold a sleep log, or return None if the table is none. Nights without dates count from `first_time`."""
    for at, header in enumerate(rows[:_HEADER_ROWS]):
        if (columns := _Columns(header)).nights and columns.subject is not None:
            body = {
                number: row + [""] * (len(header) - len(row))
                for number, row in enumerate(rows[at + 1 :], start=at + 2)
                if any(row) and row != header
            }
            return _unfold(body, columns, dates, zone, first_time)
    return None


def is_sleep_log(header: list[str]) -> bool:
    """Return whether a row is the header of a sleep log."""
    return bool(_Columns(header).nights)


class _Columns:
    """The columns of a sleep log's header. `by_day` has those of each numbered night or day, by their kind."""

    def __init__(self, header: list[str]) -> None:
        self.header, words = header, list(map(names.words, header))
        self.subject = next((at for at, each in enumerate(words) if _SUBJECT.fullmatch(each)), None)
        self.first_date = next((at for at, each in enumerate(words) if _FIRST_DATE.fullmatch(each)), None)
        self.by_day: defaultdict[int, defaultdict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for at, each in enumerate(words):
            bare = " ".join(re.sub(r"\d+", " ", each).split())
            kind = next((kind for kind, pattern in _KINDS.items() if re.search(pattern, bare)), None)
            if kind and (number := re.search(r"\d{1,4}", each)):
                self.by_day[int(number[0])][kind].append(at)
        starts, ends = (
            {day: found[0] for day, own in self.by_day.items() if (found := own[exact] or own[rough])}
            for exact, rough in (("onset", "bed"), ("wake", "up"))
        )
        counted = {word[1] for at in starts.values() if (word := re.search(r"\b(n|d)(?:ight|ay)? ?\d", words[at]))}
        wakes_first = any(ends[day] < starts[day] for day in starts.keys() & ends.keys())
        self.is_by_day = "d" in counted or (wakes_first and not counted)
        """Whether the numbers count days rather than nights, so that a day's waking ends the night before."""
        self.unpaired = [] if self.is_by_day else sorted(starts.keys() ^ ends.keys())
        ends = {day - self.is_by_day: at for day, at in ends.items()}
        self.nights = {day: (starts[day], ends[day]) for day in sorted(starts.keys() & ends.keys())}
        """The columns of each night's start and end."""
        self.dates = {day: own["date"][0] for day, own in self.by_day.items() if own["date"]}


def _unfold(
    body: dict[int, list[str]], columns: _Columns, dates: str | None, zone: tzinfo | None, first_time: FirstTime
) -> SleepLog:
    assert columns.subject is not None
    if columns.unpaired:
        raise MixresError(f"night {columns.unpaired[0]} needs a column for its bedtime and one for its waking")
    dated = [*columns.dates.values(), *([] if columns.first_date is None else [columns.first_date])]
    order = date_order((row[at] for row in body.values() for at in dated), dates)
    start, end = next(iter(columns.nights.values()))
    log = SleepLog({"subject": columns.header[columns.subject], "start": columns.header[start]})
    log.columns |= {"end": columns.header[end], "date": columns.header[dated[0]] if dated else "(first stored night)"}
    for number, row in body.items():
        subject = clean_label(row[columns.subject]) or ""
        row = spell_serials(["" if cell.lower() in _MISSING else cell for cell in row])
        try:
            first = None if columns.first_date is None else read_day(row[columns.first_date], order)
            if not dated and (began := first_time(subject)):
                first = ((began.astimezone(zone or UTC) - _NIGHT_ENDS).date() - _EPOCH).days
            days = {day: read_day(row[at], order) for day, at in columns.dates.items()}
            if first is not None:
                days = {day: first + day - min(columns.by_day) for day in columns.by_day} | days
            elif not dated:
                log.passed_over.append(f"row {number}: it has no dates, and '{subject}' has no window with a time")
                continue
            for place, label, span in _spans(row, columns, days):
                if span:
                    log.spans.append((number, place, {"subject": subject, "label": label} | span))
                else:
                    log.passed_over.append(f"row {number}, {place}: it lacks a time or a date")
        except MixresError as error:
            raise MixresError(f"row {number}: {error}") from None
    return log


def _spans(
    row: list[str], columns: _Columns, days: dict[int, float | None]
) -> Iterator[tuple[str, str, dict[str, str]]]:
    """Yield the place, the label, and the start and end of each span in a row. One that is incomplete has neither."""
    pairs = [(night, "sleep", pair) for night, pair in columns.nights.items()]
    for number, own in columns.by_day.items():
        for kind in ("nap", "nonwear"):
            pairs += [(number, kind, pair) for pair in zip(own[kind][::2], own[kind][1::2], strict=False)]
    for number, label, pair in pairs:
        place, day = f"night {number}" if label == "sleep" else f"{label} of day {number}", days.get(number)
        start, end = (_clock(row[at]) for at in pair)
        if label == "sleep" and columns.is_by_day and day is not None and days.get(number + 1) not in (None, day + 1):
            day = None  # the next day's columns are of another morning
        if start is not None and end is not None and day is not None:
            lasts = (end - start) % DAY_SECONDS
            if not lasts or (label != "nonwear" and lasts > _LONGEST_SLEEP):
                raise MixresError(f"its {place} would last {lasts / 3600:.0f} hours; write its times in 24 hours")
            begins = day * DAY_SECONDS + start + DAY_SECONDS * (label == "sleep" and start < _NOON)
            yield place, label, {"start": _wall_clock(begins), "end": _wall_clock(begins + lasts)}
        elif (start, end) != (None, None):
            yield place, label, {}


def _clock(cell: str) -> float | None:
    """Return a time of day in seconds since midnight, or None for an empty cell."""
    if not cell:
        return None
    moment = parse_moment(cell)
    if moment is None or moment.seconds is None or moment.zoned or moment.wraps_after != DAY_SECONDS:
        raise MixresError(f"{quote(cell)} is not a time of day, like 23:15")
    return moment.seconds % DAY_SECONDS


def _wall_clock(seconds: float) -> str:
    return (datetime(1970, 1, 1) + timedelta(seconds=seconds)).isoformat(" ")
