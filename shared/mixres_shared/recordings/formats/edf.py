"""EDF and BDF, with their "plus" forms: a header of text, then records that each hold a stretch of every signal.

The layout is that of edfplus.info. EDF+ keeps annotations in a signal of text, whose first entry in each record says
when that record begins. In a discontinuous file, EDF+D, there may be gaps between records.
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mixres_shared.errors import MixresError
from mixres_shared.recordings.formats.integers import int24
from mixres_shared.recordings.formats.mixed_rates import speed_up, warn_of_slower
from mixres_shared.recordings.formats.start import start_in_utc
from mixres_shared.recordings.problems import check_width, quote
from mixres_shared.recordings.recording import Block, Mark, ReadOptions, Recording
from mixres_shared.recordings.table.columns import Column, channel_names
from mixres_shared.recordings.table.rate import prefer_file_rate

TARGET = "annotation"
"""The target of an EDF+ file's annotations."""
MAX_RECORD_VALUES = 1 << 25
_PIECE_VALUES = 1 << 18
_SIGNAL_FIELDS = (16, 80, 8, 8, 8, 8, 8, 80, 8, 32)
"""The widths of a signal's label, sensor, unit, physical range, digital range, filters, samples a record, and spare."""
_ENTRY = re.compile(rb"([-+]\d{1,10}(?:\.\d*)?)(?:\x15(\d{1,10}(?:\.\d*)?))?\x14([^\0]*)")
"""An onset, perhaps a duration, and texts that each end in the byte 20."""

Records = NDArray[np.uint8]
"""[records, bytes]."""


@dataclass(frozen=True)
class _Signal:
    label: str
    unit: str
    ranges: tuple[str, ...]
    """The least and the greatest physical value, and the stored integers that stand for them."""
    per_record: int
    place: slice
    """Its bytes within a record."""

    def values(self, records: Records) -> NDArray[np.float64]:
        """Return its samples in these records, in its unit."""
        octets = np.ascontiguousarray(records[:, self.place])
        stored = int24(octets) if octets.shape[1] == 3 * self.per_record else octets.view("<i2").ravel()
        low, high, stored_low, stored_high = map(_number, self.ranges)
        return (stored.astype(np.float64) - stored_low) * ((high - low) / (stored_high - stored_low)) + low

    @property
    def has_scale(self) -> bool:
        """Whether its ranges say what its integers mean."""
        low, high, stored_low, stored_high = map(_number, self.ranges)
        return low != high and stored_low != stored_high


class _File:
    """An EDF or BDF file whose header has been read."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as file:
            self.head = file.read(256).decode("latin-1")
            check_width(count := int(_number(self.head[252:])))
            columns = [[_text(file.read(width)) for _ in range(count)] for width in _SIGNAL_FIELDS]
        self._offset = 256 * (count + 1)
        if count < 1 or path.stat().st_size < self._offset:
            raise MixresError("the EDF header is cut short, or lists no signal")
        labels, _, units, *ranges, _, sizes, _ = columns
        lengths = [max(0, int(_number(each))) for each in sizes]
        edges = list(accumulate((each * (3 if self.head[0] == "\xff" else 2) for each in lengths), initial=0))
        places = [slice(*each) for each in pairwise(edges)]
        signals = list(map(_Signal, labels, units, zip(*ranges, strict=True), lengths, places))
        self.texts = [each for each in signals if each.label in ("EDF Annotations", "BDF Annotations")]
        self.signals = [each for each in signals if each not in self.texts and each.per_record]
        self.record_seconds = _number(self.head[244:252])
        if not self.signals or self.record_seconds <= 0:
            raise MixresError("the EDF file holds no signal" + (", only annotations" if self.texts else ""))
        if (record_values := max(lengths) * count) > MAX_RECORD_VALUES:
            raise MixresError(f"each of its records holds more than the limit of {MAX_RECORD_VALUES:,} values")
        self.piece_records = max(1, _PIECE_VALUES // record_values)
        self._record_bytes = edges[-1]
        self.records = (path.stat().st_size - self._offset) // self._record_bytes

    def read(self, first: int, count: int) -> Records:
        """Return up to `count` records, from the one with the index `first`."""
        size, offset = min(count, self.records - first) * self._record_bytes, self._offset + first * self._record_bytes
        return np.fromfile(self._path, np.uint8, size, offset=offset).reshape(-1, self._record_bytes)

    def onsets(self, records: Records) -> NDArray[np.float64]:
        """Return when each record begins, in seconds after the header's start. NaN where a record does not say."""
        found = [_ENTRY.match(each[self.texts[0].place].tobytes()) if self.texts else None for each in records]
        return np.array([float(each[1]) if each else np.nan for each in found])


def open_edf(path: Path, options: ReadOptions) -> Recording:
    """Open an EDF or BDF file in its signals' own units, at the rate of its fastest signal."""
    file, warnings = _File(path), list[str]()
    if not file.records:
        raise MixresError("the EDF file holds no samples")
    if (stated := int(_number(file.head[236:244]))) not in (file.records, -1):
        warnings.append(f"its header says {stated} records, but it holds {file.records}; read those")
    if not (signals := [each for each in file.signals if each.has_scale]):
        raise MixresError("the EDF header gives no signal a range, so its values have no scale")
    warnings += [f"skipped {quote(each.label)}: its range is empty" for each in file.signals if not each.has_scale]
    names = channel_names([Column(at, each.label, each.unit, "number") for at, each in enumerate(signals)], warnings)
    warn_of_slower(names, [each.per_record / file.record_seconds for each in signals], warnings)
    fastest = max(each.per_record for each in signals)
    own_hz = float(f"{fastest / file.record_seconds:.12g}")
    first_onset = float(np.nan_to_num(file.onsets(file.read(0, 1))[0]))

    def blocks() -> Iterator[Block]:
        position = 0
        for first in range(0, file.records, file.piece_records):
            records = file.read(first, file.piece_records + 1)  # The one more is for slower signals to lead up to.
            starts = (first + np.arange(len(records), dtype=np.float64)) * fastest
            if file.head[195:197] == "+D":
                starts = (file.onsets(records) - first_onset) * own_hz
                if not (np.diff(starts) > fastest - 1).all() or np.isnan(starts[0]):
                    raise MixresError("it is discontinuous, but its records overlap or do not say when they begin")
            for begin, end in pairwise([0, *(np.flatnonzero(np.diff(starts) >= fastest + 1) + 1), len(records)]):
                if size := (min(end, file.piece_records) - begin) * fastest:
                    run, skipped = records[begin:end], max(0, round(starts[begin]) - position)
                    rows = [speed_up(each.values(run), each.per_record / fastest, size) for each in signals]
                    yield Block(np.stack(rows), skipped=skipped)
                    position += skipped + size

    start = _start(file.head, warnings)
    start_time = start_in_utc(start and start + timedelta(seconds=first_onset), options, warnings)
    units, rate_hz = tuple(each.unit for each in signals), prefer_file_rate(own_hz, options, warnings)
    return Recording(
        path, "sensor", names, units, rate_hz, blocks, start_time, warnings, marks=lambda: _marks(file, first_onset)
    )


def _marks(file: _File, first_onset: float) -> Iterator[Mark]:
    for first in range(0, file.records if file.texts else 0, file.piece_records):
        for record in file.read(first, file.piece_records):
            entries = b"\0".join(record[each.place].tobytes() for each in file.texts)
            for onset, duration, texts in _ENTRY.findall(entries):
                start = float(onset) - first_onset
                for text in filter(None, map(_text, texts.split(b"\x14"))):
                    yield Mark(TARGET, start, start + float(duration or 0), text)


def _start(head: str, warnings: list[str]) -> datetime | None:
    """Return the header's start, which has no zone, or None if it is unreadable or was removed for privacy."""
    recording, date, time = head[88:168], head[168:176], head[176:184]
    if date == "01.01.85" and not re.match(r"Startdate \d", recording):
        warnings.append("its date is 01.01.85, which stands for an unknown one, so its windows have no time")
        return None
    try:
        day, month, hour, minute, second = map(int, (date[:2], date[3:5], time[:2], time[3:5], time[6:]))
        in_full = re.match(r"Startdate \d\d-\w{3}-(\d{4})", recording)
        year = int(in_full[1]) if in_full else 1985 + (int(date[6:]) - 85) % 100
        return datetime(year, month, day, hour, minute, second)
    except ValueError:
        warnings.append(f"its start, {quote(f'{date} {time}')}, is not a date and a time, so its windows have no time")
        return None


def _text(field: bytes) -> str:
    """Decode a field. It should be ASCII, or UTF-8 in an annotation, but some programs write µ in Latin-1."""
    try:
        return field.decode().strip(" \0")
    except UnicodeDecodeError:
        return field.decode("latin-1").strip(" \0")


def _number(field: str) -> float:
    with suppress(ValueError):
        if math.isfinite(number := float(field.strip(" \0").replace(",", "."))):
            return number
    raise MixresError(f"the EDF header has {quote(field)} where a number belongs")
