"""The three steps from a source's samples to windows: fill missing values, put them on a regular grid, and cut."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixres_shared.signal.interpolation import interpolate
from mixres_shared.stream import Samples

MISSING, CLIPPED = 0, 1
_LARGEST_SAMPLE = 1e30
"""A value beyond this counts as missing, since it is no measurement and would overflow a model's float32."""
_BURST_SPACING = 0.25
"""Samples stamped closer together than this many periods came in one packet, or share one coarse stamp."""
_SNAP = 0.1
"""A sample this close to a grid point, in periods, is taken as it is: its stamp was only rounded."""
_LONGEST_BURST = 2**16


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive samples, [channels, samples], with the time, label and flaws of each."""

    samples: Samples
    times: NDArray[np.float64] | None = None
    """Each sample's time in seconds since the recording's first, or None if it has none or is on a grid."""
    labels: NDArray[np.object_] | None = None
    flaws: NDArray[np.int16] | None = None
    """For each sample, how many channels were MISSING and how many CLIPPED: [2, samples], or None if none was."""
    start: int = 0
    """The first sample's index on the grid. If that is not where the last chunk stopped, there is a gap."""
    clock_shift: float = 0.0
    """The seconds to add to start / rate to get the source's own time, after its clock was set back."""
    skipped: int = 0
    """How many samples were lost just before these, in a chunk that has no times and is not on a grid yet."""

    def __len__(self) -> int:
        return len(self.samples[0])

    @property
    def stop(self) -> int:
        """The index on the grid just past the last sample."""
        return self.start + len(self)

    def part(self, start: int, stop: int | None = None) -> "Chunk":
        """Return the samples from `start` to `stop`, counted from the chunk's first, without copying them."""
        notes: list[Any] = [self.times, self.labels, self.flaws]
        times, labels, flaws = (None if each is None else each[..., start:stop] for each in notes)
        return Chunk(self.samples[:, start:stop], times, labels, flaws, self.start + start, self.clock_shift)


def _concatenate(chunks: Sequence[Chunk]) -> Chunk:
    if len(chunks) == 1:
        return chunks[0]

    def joined(name: str, blank: NDArray[Any]) -> Any:
        parts = [getattr(chunk, name) for chunk in chunks]
        if all(part is None for part in parts):
            return None
        pairs = zip(parts, chunks, strict=True)
        return np.concatenate([blank.repeat(len(c), axis=-1) if p is None else p for p, c in pairs], axis=-1)

    return Chunk(
        np.concatenate([chunk.samples for chunk in chunks], axis=1),
        joined("times", np.full(1, np.nan)),
        joined("labels", np.full(1, None)),
        joined("flaws", np.zeros((2, 1), np.int16)),
        chunks[0].start,
        chunks[0].clock_shift,
    )


def fill_missing(chunks: Iterable[Chunk], *, clip_at: float | None, look_ahead: int) -> Iterator[Chunk]:
    """Yield the chunks with every missing value filled in, and with their `flaws` counted.

    A missing value repeats its channel's last one. At the very start it takes the first one that comes within
    `look_ahead` samples, or else zero. A value whose magnitude reaches `clip_at` counts as clipped.
    """
    rest = iter(chunks)
    head: list[Chunk] = []
    for chunk in rest:
        head.append(chunk)
        if sum(map(len, head)) >= look_ahead or _present(chunk.samples).any(axis=1).all():
            break
    if not sum(map(len, head)):
        return
    early = _concatenate(head).samples[:, :look_ahead]
    present = _present(early)
    last = np.where(present.any(axis=1), early[np.arange(len(early)), present.argmax(axis=1)], 0.0)

    threshold = min(clip_at or np.inf, _LARGEST_SAMPLE)
    for chunk in filter(len, chain(head, rest)):
        samples = chunk.samples
        if not (-threshold < samples.min() and samples.max() < threshold):  # also true of NaN
            present = _present(samples)
            clipped = present & (np.abs(samples) >= threshold)
            latest = np.maximum.accumulate(present * np.arange(1, len(chunk) + 1), axis=1)
            samples = np.take_along_axis(np.column_stack([last, samples]), latest, axis=1)
            flaws = np.stack([(~present).sum(axis=0), clipped.sum(axis=0)]).astype(np.int16)
            chunk = replace(chunk, samples=samples, flaws=flaws)
        last = samples[:, -1]
        yield chunk


def _present(samples: Samples) -> NDArray[np.bool_]:
    return np.abs(samples) < _LARGEST_SAMPLE


def gap_samples(rate_hz: float) -> float:
    """Return the longest run of missing samples that is bridged. A longer one is a gap."""
    return max(4.0, 0.05 * rate_hz)


def regrid(chunks: Iterable[Chunk], rate_hz: float) -> Iterator[Chunk]:
    """Interpolate chunks that have times onto a grid of this rate. Chunks without times only get their `start`."""
    grid = _Grid(rate_hz)
    held: Chunk | None = None
    count = 0
    for chunk in chunks:
        if chunk.times is None:
            yield replace(chunk, start=count + chunk.skipped, skipped=0)
            count += chunk.skipped + len(chunk)
            continue
        # Where a burst's samples belong depends on the next stamp, so the last burst waits for it.
        held = chunk if held is None else _concatenate([held, chunk])
        assert held.times is not None
        last = int(_burst_starts(held.times * rate_hz)[-1])
        if last:
            yield from grid.place(held.part(0, last), held.times[last])
            held = held.part(last)
    if held is not None:
        yield from grid.place(held, math.inf)


def _burst_starts(stamps: NDArray[np.float64]) -> NDArray[np.intp]:
    """Return the index at which each burst begins, given the samples' stamps in periods of the grid."""
    steps = np.diff(stamps, prepend=-np.inf)
    starts = np.flatnonzero((steps >= _BURST_SPACING) | (steps < -1))
    ends = np.append(starts[1:], len(stamps))
    stuck = [np.arange(starts[k], ends[k], _LONGEST_BURST) for k in np.flatnonzero(ends - starts > _LONGEST_BURST)]
    return np.unique(np.concatenate([starts, *stuck])) if stuck else starts


class _Grid:
    """Interpolates successive chunks onto one grid. All positions are measured in periods of that grid."""

    def __init__(self, rate_hz: float) -> None:
        self._rate_hz = rate_hz
        self._tolerance = gap_samples(rate_hz)
        self._next = 0
        """The index of the next point of the grid to fill."""
        self._added = 0.0
        """The periods that are added to every position, to make up for a clock that was set back."""
        self._previous: tuple[float, Chunk] | None = None
        """The last sample placed and its position, unless a gap followed it."""

    def place(self, chunk: Chunk, next_time: float) -> Iterator[Chunk]:
        """Spread each burst's samples evenly up to the next burst, and yield the grid's points between the gaps.

        The chunk holds whole bursts, and `next_time` is the stamp that follows them.
        """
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
        """Yield the points of the grid that these samples reach, given their positions, which span no gap."""
        if self._previous is None and self._next and positions[0] + self._added < self._next + 1:
            self._added = self._next + 1 - positions[0]  # the clock went back, but indices must go on
        positions = positions + self._added
        nearest = np.rint(positions)
        positions = np.where(np.abs(positions - nearest) < _SNAP, nearest, positions)
        if self._previous is None:
            self._next = max(self._next, math.ceil(positions[0]))
        else:
            positions = np.append(self._previous[0], positions)
            chunk = _concatenate([self._previous[1], chunk])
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


def cut(
    chunks: Iterable[Chunk], *, size: int, hop: int, gap: float, pad: bool, counts: Counter[str]
) -> Iterator[list[Chunk]]:
    """For each chunk, yield the windows of `size` samples that it completes. No window spans a gap.

    A window is dropped if more than `gap` samples in a row lack every channel. Gaps and dropped windows are added to
    `counts`. With `pad`, a recording that is too short for any window yields its longest unbroken run instead.
    """
    held: list[Chunk] = []
    longest: Chunk | None = None
    start, stop = 0, None
    is_short = pad

    def end_run() -> None:
        nonlocal longest
        if is_short and held and (longest is None or sum(map(len, held)) > len(longest)):
            longest = _concatenate(held)
        held.clear()

    for chunk in chunks:
        if chunk.start != stop:
            counts["gaps"] += stop is not None
            end_run()
            start = chunk.start
        stop = chunk.stop
        if stop > start:
            held.append(chunk)
        windows = []
        if stop >= start + size:
            run = _concatenate(held)
            starts = range(start, stop - size + 1, hop)
            windows = [run.part(each - run.start, each - run.start + size) for each in starts]
            start, is_short = starts[-1] + hop, False
            held[:] = [run.part(start - run.start)] if start < stop else []
        whole = [window for window in windows if not _has_hole(window, gap)]
        counts["dropped_missing"] += len(windows) - len(whole)
        yield whole
    end_run()
    if is_short and longest is not None and not _has_hole(longest, min(gap, len(longest) - 1)):
        yield [longest]


def _has_hole(window: Chunk, gap: float) -> bool:
    """Return whether more than `gap` samples in a row lack every channel."""
    if window.flaws is None:
        return False
    present = np.flatnonzero(window.flaws[MISSING] < len(window.samples))
    return bool(np.diff(present, prepend=-1, append=len(window)).max() - 1 > gap)
