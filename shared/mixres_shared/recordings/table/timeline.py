"""Turns a clock's readings, block by block, into every sample's time."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from mixres_shared.recordings.problems import warn
from mixres_shared.recordings.recording import Block
from mixres_shared.recordings.table.rate import gap_samples
from mixres_shared.recordings.table.zones import WallClock

_LONGEST_SECONDS = 1e10
_LEAP_SECONDS = 2.0
"""A stamp that leaps ahead by more than this may be a stray, so it waits for the next stamps."""
_FEW_STRAYS = 3
_LARGEST_PACKET = 4096
"""So many rows in a row may share one stray stamp, or rely on the stamp of the row before them."""

Floats = NDArray[np.float64]


class Timeline:
    """One pass over a clock. It mends stray and absent stamps, and carries the clock over wraps and summer time."""

    def __init__(
        self, rate_hz: float, warnings: list[str], wraps_after: float | None = None, wall: WallClock | None = None
    ) -> None:
        self._step = 1 / rate_hz
        self._tolerance = gap_samples(rate_hz) / rate_hz
        self._warnings = warnings
        self._wraps_after = wraps_after
        self._wall = wall
        self._offset: float | None = None
        self._last_stamp = np.nan
        """The last stamp that was accepted, as the clock gave it."""
        self._last = -self._step
        """That stamp in seconds since the first sample."""
        self._rows_since = 0
        self._unstamped = self._strays = self._steps_back = 0

    def timed(self, blocks: Iterable[Block]) -> Iterator[Block]:
        """Given blocks whose times are stamps in seconds or NaN, yield their rows with seconds since the first."""
        held: Block | None = None
        for block in blocks:
            block = block if held is None else _joined(held, block)
            assert block.times is not None
            stamps = np.where(np.abs(block.times) < _LONGEST_SECONDS, block.times, np.nan)  # garbled, or absent
            certain = self._mend_strays(stamps)
            held = replace(block, times=stamps).part(certain) if certain < len(stamps) else None
            if certain:
                yield replace(block.part(0, certain) if held else block, times=self._advance(stamps[:certain]))
        if held is not None:
            assert held.times is not None
            yield replace(held, times=self._advance(held.times))
        for count, problem in (
            (self._unstamped, "{} row(s) have no time; placed them after the row before"),
            (self._strays, "{} row(s) have a stray time; placed them between their neighbours"),
            (self._steps_back, "time steps back in {} place(s)"),
        ):
            if count:
                warn(self._warnings, problem.format(count))

    def _mend_strays(self, stamps: Floats) -> int:
        """Replace the stamps from which the clock soon returns. Returns how many rows no later stamp can change."""
        rows = np.flatnonzero(~np.isnan(stamps))
        known = np.append(self._last_stamp, stamps[rows])
        steps, leap = np.diff(known), max(_LEAP_SECONDS, self._tolerance)
        if not np.any((steps < -self._tolerance) | (steps > leap)):
            return len(stamps)
        for back in np.flatnonzero(steps < -self._tolerance) + 1:
            if strays := self._strays_around(known, int(back), leap):
                first, stop = strays
                known[first - 1 : stop + 1] = np.linspace(known[first - 1], known[stop], stop - first + 2)
                self._strays += stop - first
        stamps[rows], steps = known[1:], np.diff(known)
        for jump in np.flatnonzero((steps < -self._tolerance) | (steps > leap))[-1:]:
            if len(stamps) - rows[jump] <= _LARGEST_PACKET and _are_few(known[jump + 1 :]):
                return int(rows[jump])
        return len(stamps)

    def _strays_around(self, known: Floats, back: int, leap: float) -> tuple[int, int] | None:
        """Return the range of stamps that a step back shows to be too early, or else too late, if there is one."""
        drop = known[back - 1] - known[back]
        if drop <= self._tolerance:
            return None
        after, before = known[back : back + _LARGEST_PACKET + 1], known[max(0, back - 1 - _LARGEST_PACKET) : back]
        ranges = [(back, back + int(n)) for n in np.flatnonzero(after >= known[back - 1] - self._tolerance)[:1]]
        if drop > leap:
            ranges += [(back - int(n), back) for n in np.flatnonzero(before[::-1] <= known[back] + self._tolerance)[:1]]
        for first, stop in sorted(ranges, key=lambda each: abs(known[each[1]] - known[each[0] - 1])):
            is_far = stop - first <= _FEW_STRAYS or drop > 4 * (stop - first) * self._step
            leaps = min(abs(known[first] - known[first - 1]), abs(known[stop] - known[stop - 1]))
            if is_far and leaps > drop / 2 and _are_few(known[first:stop]):
                return first, stop
        return None

    def _advance(self, stamps: Floats) -> Floats:
        """Return the next rows' times. A row without a stamp shares the last one, as a packet's rows do."""
        is_known = ~np.isnan(stamps)
        known = stamps[is_known]
        if len(known):
            self._last_stamp = known[-1]
            if self._offset is None:
                self._offset = (self._rows_since + int(is_known.argmax())) * self._step - known[0]
            known = known + self._offset
            if self._wraps_after:
                back = -np.diff(known, prepend=self._last)
                known += np.cumsum(np.maximum(np.round(back / self._wraps_after), 0)) * self._wraps_after
            known = self._wall.elapsed(known, self._step, self._warnings) if self._wall else known
            self._steps_back += int(np.sum(np.diff(known, prepend=self._last) < -self._step))
        times, rows_since = known, 0
        if len(known) < len(stamps):
            self._unstamped += len(stamps) - len(known)
            latest = np.cumsum(is_known)
            since = np.arange(len(stamps)) - np.append(-1 - self._rows_since, np.flatnonzero(is_known))[latest]
            is_alone = (since > _LARGEST_PACKET) | ((latest == 0) & (self._last < 0))
            times, rows_since = np.append(self._last, known)[latest] + is_alone * since * self._step, int(since[-1])
        self._last, self._rows_since = float(known[-1]) if len(known) else self._last, rows_since
        return times


def _are_few(stamps: Floats) -> bool:
    return len(stamps) <= _FEW_STRAYS or bool(np.all(stamps == stamps[0]))


def _joined(first: Block, second: Block) -> Block:
    assert first.times is not None
    assert second.times is not None
    labels = None
    if first.labels is not None or second.labels is not None:
        parts = [
            np.full(each.samples.shape[1], None) if each.labels is None else each.labels for each in (first, second)
        ]
        labels = np.concatenate(parts)
    return Block(np.hstack([first.samples, second.samples]), np.append(first.times, second.times), labels)
