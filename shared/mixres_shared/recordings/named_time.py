"""A recording's start as its path gives it, through a pattern's field such as `{time:%Y%m%d_%H%M%S}`."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from mixres_shared.errors import MixresError
from mixres_shared.recordings.recording import Recording
from mixres_shared.recordings.table.zones import find_zone, utc_readings

DIRECTIVES = {
    "%Y": r"\d{4}",
    **dict.fromkeys(("%y", "%m", "%d", "%H", "%I", "%M", "%S"), r"\d\d"),
    "%j": r"\d{3}",
    "%b": "[A-Za-z]{3}",
    "%B": "[A-Za-z]{3,9}",
    "%p": "[AaPp][Mm]",
    "%f": r"\d{1,6}",
    "%z": r"Z|[-+]\d\d:?\d\d",
    "%s": r"\d{9,10}",
}
"""The directives that a time field may use, each with the text that it matches."""
_FINEST_SECONDS = {"%s": 1, "%S": 1, "%M": 60, "%H": 3600, "%I": 3600}
_DAY_SECONDS = 86_400
_SLACK_SECONDS = 1.0
_PLAIN_TIME = re.compile(
    r"(?<!\d)(?:19|20)\d\d([-_.]?)(?:0[1-9]|1[0-2])\1(?:0[1-9]|[12]\d|3[01])"
    r"([-_T $]?)(?:[01]\d|2[0-3])([-_.:]?)[0-5]\d\3[0-5]\d(Z|[-+]\d\d:?[03]0(?!\d))?(?!\d)"
)


def check_directives(used: Collection[str]) -> None:
    """Raise MixresError unless a pattern's directives are all known, and together give a date."""
    if unknown := [each for each in used if each not in DIRECTIVES]:
        raise MixresError(f"A pattern's time cannot use {unknown[0]}. It may use {' '.join(DIRECTIVES)}.")
    given = {each[1] for each in used}
    has_date = given & {"Y", "y"} and ("j" in given or ("d" in given and given & {"m", "b", "B"}))
    if not has_date and "s" not in given:
        raise MixresError("A pattern's time needs a year, a month and a day, as in {time:%Y%m%d_%H%M%S}.")
    if "I" in given and "p" not in given:
        raise MixresError("A pattern's time needs %p, for AM or PM, beside %I. For hours from 0 to 23, use %H.")
    if ("M" in given and not given & {"H", "I"}) or ("S" in given and "M" not in given):
        raise MixresError("A pattern's time needs %H beside %M, and %M beside %S. The month is %m, and the minute %M.")


def with_named_start(recording: Recording, parts: Mapping[str, str], timezone: str | None) -> Recording:
    """Return the recording with the start that its path gives. `parts` holds the text of each directive.

    A start of the file's own stays if it agrees, since it may be more exact. Without `parts`, a name that seems to hold
    a start earns a warning.
    """
    own, warnings = recording.start_time, recording.warnings
    if not parts:
        if own is None and (pattern := _likely_pattern(recording.path)):
            warnings.append(f"its name seems to hold its start; to use that, give --pattern '{pattern}'")
        return recording
    written = _parse(recording.path, parts)
    if written.tzinfo:
        readings = [written.timestamp()]
    elif timezone:
        readings = utc_readings(written.replace(tzinfo=UTC).timestamp(), find_zone(timezone))
    else:
        if own is None:
            warnings.append("the time in its name has no zone, so its windows have no time; give --timezone")
        return recording
    step = next((seconds for each, seconds in _FINEST_SECONDS.items() if each in parts), _DAY_SECONDS)
    if own is not None and any(-_SLACK_SECONDS < own - each < step + _SLACK_SECONDS for each in readings):
        return recording
    if len(readings) != 1:
        raise MixresError(
            f"{recording.path}: its name gives {written}, which the clocks of {timezone} "
            f"{'showed twice' if readings else 'skipped'} as they were changed; "
            "give the recorder's offset from UTC instead, as in --timezone +01:00"
        )
    if own is not None:
        warnings.append(f"took its start from its name, {spell_utc(readings[0])}, though it states {spell_utc(own)}")
    elif step == _DAY_SECONDS:
        warnings.append("its name gives only a date, so it is taken to start at midnight")
    return replace(recording, start_time=readings[0])


def spell_utc(seconds: float) -> str:
    """Write seconds since 1970 as a date and time, such as 2024-05-18 02:45:00 UTC."""
    try:
        moment = datetime.fromtimestamp(seconds, UTC).replace(tzinfo=None)
    except (ValueError, OverflowError):
        return f"{seconds:g} s after 1970"
    return f"{moment.isoformat(' ', 'milliseconds').removesuffix('.000')} UTC"


def _parse(path: Path, parts: Mapping[str, str]) -> datetime:
    if "%s" in parts:
        return datetime.fromtimestamp(float(f"{parts['%s']}.{parts.get('%f', 0)}"), UTC)
    text, form = " ".join(parts.values()), " ".join(parts)
    try:
        return datetime.strptime(text, form)
    except ValueError:
        raise MixresError(f"{path}: its name gives '{text}' for '{form}', which is no date and time") from None


def _likely_pattern(path: Path) -> str | None:
    """Return a pattern for a name that plainly holds a date and a time, or else None."""
    if not (found := _PLAIN_TIME.search(path.stem)):
        return None
    in_date, between, in_clock, zone = found.groups()
    form = f"%Y{in_date}%m{in_date}%d{between}%H{in_clock}%M{in_clock}%S{'%z' if zone else ''}"
    before, after = ("*" if text else "" for text in (path.stem[: found.start()], path.stem[found.end() :]))
    return f"{before}{{time:{form}}}{after}{path.suffix}"
