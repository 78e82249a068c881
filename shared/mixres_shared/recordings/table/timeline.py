"""Turns a clock's readings, chunk by chunk, into every sample's time."""

import numpy as np
from numpy.typing import NDArray

from mixres_shared.recordings.problems import warn

_LONGEST_SECONDS = 1e10


class Timeline:
    """One pass over a time column: carries the clock over midnight, and times rows that have no stamp."""

    def __init__(self, rate_hz: float, wraps_after: float | None) -> None:
        self._step = 1 / rate_hz
        self._wraps_after = wraps_after
        self._last = -self._step
        self._offset: float | None = None
        self._unstamped = 0
        self._steps_back = 0

    def advance(self, stamps: NDArray[np.float64]) -> NDArray[np.float64]:
        """Seconds since the file's first sample, for the next rows' stamps."""
        known = np.isfinite(stamps)
        if self._offset is None and known.any():
            first = int(known.argmax())
            self._offset = self._last + (first + 1) * self._step - stamps[first]
        times = np.concatenate(([self._last], stamps + (self._offset or 0.0)))
        known = np.abs(times) < _LONGEST_SECONDS  # a garbled stamp may have any size
        known[0] = True
        if self._wraps_after:
            back = -np.diff(times[known], prepend=self._last)
            times[known] += np.cumsum(np.maximum(np.round(back / self._wraps_after), 0)) * self._wraps_after
        if not known.all():
            self._unstamped += int(np.sum(~known))
            rows = np.arange(len(times))
            latest = np.maximum.accumulate(np.where(known, rows, 0))
            times = times[latest] + (rows - latest) * self._step
        self._steps_back += int(np.sum(np.diff(times) < -self._step))
        self._last = float(times[-1])
        return times[1:]

    def report(self, warnings: list[str]) -> None:
        """Add warnings about the rows that had no time and the places where time stepped back."""
        if self._unstamped:
            warn(warnings, f"{self._unstamped} row(s) have no time; put each one step after the row before")
        if self._steps_back:
            warn(warnings, f"time steps back in {self._steps_back} place(s)")
