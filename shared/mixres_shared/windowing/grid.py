"""Putting samples on a regular grid, whatever their timestamps did, and finding the gaps."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from mixres_shared.signal.cells import interpolate
from mixres_shared.signal.chunk import Chunk, join

_BURST_SPACING = 0.25
"""Samples stamped closer together than this many periods came in one packet, or share one coarse stamp."""
_SNAP = 0.1
"""A sample this close to a grid point, in periods, is taken as it is: its stamp was only rounded."""
_LONGEST_BURST = 2**16


def gap_samples(rate_hz: float) -> float:
    """More missing samples in a row than this make a gap. Fewer are bridged."""
    return max(4.0, 0.05 * rate_hz)


def regrid(chunks: Iterable[Chunk], rate_hz: float) -> Iterator[Chunk]:
    """Chunks on a grid of that rate. Those without times are only numbered."""
    grid = _Grid(rate_hz)
    held: Chunk | None = None
    count = 0
    for chunk in chunks:
        if chunk.times is None:
            yield replace(chunk, start=count + chunk.skipped, skipped=0)
            count += chunk.skipped + len(chunk)
            continue
        # Where a burst's samples belong depends on the next stamp, so the last burst waits for it.
        held = chunk if held is None else join([held, chunk])
        assert held.times is not None
        last = int(_burst_starts(held.times * rate_hz)[-1])
        if last:
            yield from grid.place(held.part(0, last), held.times[last])
            held = held.part(last)
    if held is not None:
        yield from grid.place(held, math.inf)


def _burst_starts(stamps: NDArray[np.float64]) -> NDArray[np.intp]:
    steps = np.diff(stamps, prepend=-np.inf)
    starts = np.flatnonzero((steps >= _BURST_SPACING) | (steps < -1))
    ends = np.append(starts[1:], len(stamps))
    stuck = [np.arange(starts[k], ends[k], _LONGEST_BURST) for k in np.flatnonzero(ends - starts > _LONGEST_BURST)]
    return np.unique(np.concatenate([starts, *stuck])) if stuck else starts


class _Grid:
    """Positions are in periods of the grid."""

    def __init__(self, rate_hz: float) -> None:
        self._rate_hz = rate_hz
        self._tolerance = gap_samples(rate_hz)
        self._next = 0
        self._added = 0.0
        self._previous: tuple[float, Chunk] | None = None
        """The last sample placed and its position, unless a gap followed it."""

    def place(self, chunk: Chunk, next_time: float) -> Iterator[Chunk]:
        """Place whole bursts, given the stamp that follows them."""
        assert chunk.times is not None
        stamps = chunk.times * self._rate_hz
        starts = _burst_starts(stamps)
        sizes = np.diff(starts, append=len(chunk))
        spans = np.diff(stamps[starts], append=next_time * self._rate_hz)
        # Half a period of slack keeps a dropout of exactly the tolerated length clear of rounding.
        is_gap = np.abs(spans - sizes) > np.maximum(self._tolerance, sizes / 2) + 0.5
        is_gap &= (spans > sizes) | (spans < _BURST_SPACING)
        spacing = np.where(is_gap, 1.0, np.maximum(spans, 0.0) / sizes)
        within = np.arange(len(chunk)) - starts.repeat(sizes)
        positions = stamps[starts].repeat(sizes) + within * spacing.repeat(sizes)

        begin = 0
        for end in (starts + sizes)[is_gap]:
            yield from self._sample(chunk.part(begin, end), positions[begin:end])
            self._previous, begin = None, end
        if begin < len(chunk):
            yield from self._sample(chunk.part(begin), positions[begin:])

    def _sample(self, chunk: Chunk, positions: NDArray[np.float64]) -> Iterator[Chunk]:
        if self._previous is None and self._next and positions[0] + self._added < self._next + 1:
            self._added = self._next + 1 - positions[0]  # the clock went back, but indices must go on
        positions = positions + self._added
        nearest = np.rint(positions)
        positions = np.where(np.abs(positions - nearest) < _SNAP, nearest, positions)
        if self._previous is None:
            self._next = max(self._next, math.ceil(positions[0]))
        else:
            positions = np.append(self._previous[0], positions)
            chunk = join([self._previous[1], chunk])
        positions = np.maximum.accumulate(positions)
        self._previous = (positions[-1], chunk.part(len(chunk) - 1))

        points = np.arange(self._next, math.floor(positions[-1]) + 1)
        if len(points):
            indices = np.interp(points, positions, np.arange(len(positions)))
            closest = (indices + 0.5 + 1e-6).astype(np.intp)
            labels = None if chunk.labels is None else chunk.labels[closest]
            flaws = None if chunk.flaws is None else chunk.flaws[:, closest]
            shift = -self._added / self._rate_hz
            yield Chunk(interpolate(chunk.samples, indices, 1), None, labels, flaws, self._next, shift)
            self._next += len(points)
