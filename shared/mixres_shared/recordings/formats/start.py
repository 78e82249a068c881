"""From the start that a recorder wrote in its header to UTC."""

from datetime import UTC, datetime

from mixres_shared.recordings.recording import ReadOptions
from mixres_shared.recordings.table.zones import find_zone, utc_readings


def start_in_utc(start: datetime | None, options: ReadOptions, warnings: list[str]) -> float | None:
    """Return a header's start in seconds since 1970, or None with a warning if nothing settles its zone.

    A recorder's clock does not follow a change to summer time, so only its start is converted.
    """
    if start is None:
        return None
    zone = None if options.timezone is None else find_zone(options.timezone)
    shown = f"{start:%Y-%m-%d %H:%M:%S}"
    if start.year <= 1970:
        warnings.append(f"it starts at {shown}, so its clock was not set, and its windows have no time")
        return None
    if start.tzinfo is not None:
        if zone is not None and start.astimezone(zone).utcoffset() != start.utcoffset():
            warnings.append(f"ignored --timezone {options.timezone}, because the file states its zone, {start:%Z}")
        return start.timestamp()
    if zone is None:
        warnings.append(f"it starts at {shown} in an unknown zone, so its windows have no time; give --timezone")
        return None
    readings = utc_readings(start.replace(tzinfo=UTC).timestamp(), zone)
    if len(readings) != 1:
        warnings.append(
            f"it starts at {shown}, while the clocks were being changed, so its windows have no time; "
            "give --timezone as an offset, such as +01:00"
        )
        return None
    return readings[0]


def wall_clock(seconds: float) -> datetime:
    """Return what a clock without a zone shows, given its count of seconds since 1970."""
    return datetime.fromtimestamp(seconds, UTC).replace(tzinfo=None)
