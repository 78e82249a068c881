"""From a zone's wall clock to UTC."""

import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
from numpy.typing import NDArray

from mixres_shared.errors import MixresError
from mixres_shared.recordings.problems import warn

_LEAST_CHANGE_SECONDS = 1200
"""No zone changes its clocks by less than this."""
_LATEST_SECONDS = 2e11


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


def offset_at(utc_seconds: float, zone: tzinfo) -> int:
    """Return the seconds by which the zone's clocks are ahead of UTC at that moment."""
    return round((datetime.fromtimestamp(utc_seconds, zone).utcoffset() or timedelta()).total_seconds())


class WallClock:
    """One pass over local times, which takes out the jumps that the zone's changes of summer time put in."""

    def __init__(self, zone: tzinfo, utc_start: float) -> None:
        self._zone = zone
        self._first_offset = self._offset = offset_at(utc_start, zone)
        self._wall_start = utc_start + self._offset
        self._last = 0.0

    def elapsed(self, shown: NDArray[np.float64], step: float, warnings: list[str]) -> NDArray[np.float64]:
        """Return the seconds that have passed, given how far the clock shows itself to be past its first reading."""
        steps = np.diff(shown, prepend=self._last)
        changes = np.zeros(len(shown))
        changes[0] = self._first_offset - self._offset
        for row in np.flatnonzero((np.abs(steps - step) > _LEAST_CHANGE_SECONDS) | (step > 3600)):
            wall = self._wall_start + shown[row]
            before = wall - steps[row] - self._offset
            if min(wall, before) > 0 and max(wall, before) < _LATEST_SECONDS and self._is_in_step(before):
                readings = utc_readings(wall, self._zone)
                utc = next((each for each in readings if each > before - 1 + (step > 60) * 30), None)
                offset = self._offset if utc is None else round(wall - utc)
                changes[row] += self._offset - offset
                self._offset = offset
        self._last = float(shown[-1])
        utc = self._wall_start + self._last - self._offset
        if 0 < utc < _LATEST_SECONDS and not self._is_in_step(utc) and not self._is_in_step(utc - 7200):
            warn(warnings, "its clock runs on through a change of summer time; took it as never having been changed")
        elapsed: NDArray[np.float64] = shown + changes.cumsum()
        return elapsed

    def _is_in_step(self, utc: float) -> bool:
        """Return whether the clock shows what the zone's clocks do at that moment."""
        return offset_at(utc, self._zone) == self._offset
