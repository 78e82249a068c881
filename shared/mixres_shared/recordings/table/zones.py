"""From a zone's wall clock to UTC."""

import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from mixres_shared.errors import MixresError


def find_zone(name: str) -> tzinfo:
    """Return the time zone for a name like Europe/Berlin or UTC, or for an offset like +01:00."""
    if offset := re.fullmatch(r"(?:UTC|GMT)?([-+])([01]?\d)(?::?([0-5]\d))?", name):
        return timezone(int(f"{offset[1]}1") * timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0)))
    try:
        return UTC if name.upper() in ("UTC", "Z") else ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise MixresError(f"there is no time zone {name[:60]!r}; write it like Europe/Berlin, UTC or +01:00") from None


def utc_readings(wall_seconds: float, zone: tzinfo) -> list[float]:
    """When the zone's clocks showed this: never or twice while they were being changed, else once. Since 1970."""
    wall = datetime(1970, 1, 1) + timedelta(seconds=wall_seconds)
    readings = sorted({wall.replace(tzinfo=zone, fold=fold).timestamp() for fold in (0, 1)})
    return [each for each in readings if datetime.fromtimestamp(each, zone).replace(tzinfo=None) == wall]
