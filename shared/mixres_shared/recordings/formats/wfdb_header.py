"""A WFDB record's header, the `.hea` file that describes its signals and names the files that hold them.

100 2 360 650000
100.dat 212 200 11 1024 995 -22131 0 MLII
100.dat 212 200 11 1024 1011 20052 0 V5
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from mixres_shared.errors import MixresError
from mixres_shared.recordings.problems import check_width, quote

REFERENCE_ANNOTATIONS = ".atr"
"""The suffix of the annotations that are read."""
OTHER_ANNOTATIONS = (".qrs", ".qrsc", ".ann", ".ari", ".ecg", ".apn", ".st", ".sta", ".stb", ".stc", ".man", ".pu")
_VIEWER_SETTINGS = ".xws"
_MAX_HEADER_BYTES = 1 << 20
_NUMBER = r"[-+]?[\d.]+(?:[eE][-+]?\d+)?"
_RECORD = re.compile(r"(\S+)\s+(\d+)(\s+\d[\d.]{0,20}(?:[/(]\S*)?(?:\s+\d+(?:\s.*)?)?)?")
"""A name and the number of signals, and then perhaps the rate, the number of frames, and the start."""
_SIGNAL = re.compile(
    r"(?P<file>\S+)\s+(?P<format>\d+)(?:x(?P<per_frame>\d+))?(?::(?P<skew>\d+))?(?:\+(?P<offset>\d+))?"
    rf"(?:\s+(?P<gain>{_NUMBER})(?:\((?P<baseline>-?\d+)\))?(?:/(?P<unit>\S*))?"
    r"(?:\s+\d+(?:\s+(?P<zero>-?\d+)(?:\s+-?\d+(?:\s+-?\d+(?:\s+\d+(?:\s+(?P<name>.*))?)?)?)?)?)?)?"
)


@dataclass(frozen=True)
class Signal:
    """One signal of a record. Its value in `unit` is (the stored integer − baseline) / gain."""

    name: str
    file: str
    format: int
    per_frame: int
    """How many samples it has in each frame. Frames come at the record's rate."""
    skew: int
    """How many frames late its samples are stored."""
    offset: int
    """How many bytes of the file come before the samples."""
    gain: float
    baseline: int
    unit: str


@dataclass(frozen=True)
class Header:
    """What a `.hea` file says."""

    frame_rate_hz: float
    frames: int | None
    start: str
    """The local time and date of the first sample, as in `13:05:00 25/04/1989`, or as much as is given."""
    signals: list[Signal]


def read_header(path: Path) -> Header:
    """Parse a header, with the defaults of WFDB's specification for what it leaves out."""
    with path.open("rb") as file:
        text = file.read(_MAX_HEADER_BYTES).decode("utf-8-sig", errors="replace")
    first, *lines = [line for each in text.splitlines() if (line := each.strip()) and line[0] != "#"] or [""]
    if not (record := _RECORD.fullmatch(first)):
        raise MixresError(f"the WFDB header's first line, {quote(first)}, does not describe a record")
    name, count, rest = record[1], record[2], (record[3] or "").split()
    if "/" in name:
        raise MixresError("this WFDB record only lists segments; import the segments' own headers")
    check_width(int(count))
    if not 0 < int(count) <= len(lines):
        raise MixresError(f"the WFDB header announces {count} signals, and describes {len(lines)}")
    rate_hz = float(re.split("[/(]", rest[0])[0]) if rest else 0
    frames = int(rest[1]) if len(rest) > 1 else 0
    return Header(rate_hz or 250.0, frames or None, " ".join(rest[2:4]), list(map(_signal, lines[: int(count)])))


def _signal(line: str) -> Signal:
    if not (field := _SIGNAL.fullmatch(line)):
        raise MixresError(f"the WFDB header's line {quote(line)} does not describe a signal")
    if Path(field["file"]).name != field["file"]:
        raise MixresError(f"the WFDB header names {quote(field['file'])}, which is not in its own folder")
    return Signal(
        name=field["name"] or "",
        file=field["file"],
        format=int(field["format"]),
        per_frame=int(field["per_frame"] or 1) or 1,
        skew=int(field["skew"] or 0),
        offset=int(field["offset"] or 0),
        gain=float(field["gain"] or 0) or 200.0,
        baseline=int(field["baseline"] or field["zero"] or 0),
        unit=field["unit"] or "mV",
    )


def signal_files(path: Path) -> list[Path]:
    """Return the files that hold a header's signals, or none if `path` is not a WFDB header."""
    if path.suffix.lower() == ".hea" and path.is_file():
        with suppress(MixresError, OSError, ValueError):  # Opening it as a recording reports these.
            return [path.with_name(name) for name in dict.fromkeys(each.file for each in read_header(path).signals)]
    return []


def record_files(path: Path) -> list[Path]:
    """Return the files of signals and annotations that lie beside a header, or none if `path` is not a header."""
    signals = signal_files(path)
    suffixes = (REFERENCE_ANNOTATIONS, *OTHER_ANNOTATIONS, _VIEWER_SETTINGS) if signals else ()
    return [each for each in (*signals, *map(path.with_suffix, suffixes)) if each != path and each.is_file()]


def records_in(folder: Path) -> Mapping[str, str]:
    """Map the name of each file in a folder that belongs to a WFDB record to the name of that record's header."""
    try:
        return _records_in(folder.absolute(), folder.stat().st_mtime_ns)
    except OSError:
        return {}


@lru_cache(maxsize=16)
def _records_in(folder: Path, _version: int) -> Mapping[str, str]:
    return {each.name: header.name for header in folder.glob("*.[hH][eE][aA]") for each in record_files(header)}
