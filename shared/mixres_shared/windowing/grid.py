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
LARGEST_VALUE = 1e30
"""Anything beyond is no measurement, and would overflow a model's float32."""
_BURST_SPACING = 0.25
"""Samples stamped closer together than this many periods came in one packet, or share one coarse stamp."""
_SNAP = 0.1
"""A sample this close to a grid point, in periods, is taken as it is: its stamp was only rounded."""
_LONGEST_BURST = 2**16


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive samples, with what is known of each."""

    samples: Samples
    times: NDArray[np.float64] | None = None
    """Seconds since the recording's first sample. None once on a grid."""
    labels: NDArray[np.object_] | None = None
    flaws: NDArray[np.int16] | None = None
    """[2, samples]: how many channels were MISSING, and how many CLIPPED. None if none was."""
    start: int = 0
    """The first sample's index on the grid. If that is not where the last chunk stopped, there is a gap."""
    clock_shift: float = 0.0
    """Seconds to add to start / rate for the source's own time, once its clock has been set back."""
    skipped: int = 0
    """Samples that were lost just before these, if they have no times and are not on a grid yet."""

    def __len__(self) -> int:
        return len(self.samples[0])

    @property
    def stop(self) -> int:
        return self.start + len(self)

    def part(self, start: int, stop: int | None = None) -> "Chunk":
        notes: list[Any] = [self.times, self.labels, self.flaws]
        times, labels, flaws = (None if each is None else each[..., start:stop] for each in notes)
        return Chunk(self.samples[:, start:stop], times, labels, flaws, self.start + start, self.clock_shift)


def join(chunks: Sequence[Chunk]) -> Chunk:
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


def mend(chunks: Iterable[Chunk], *, clip_at: float | None, look_ahead: int) -> Iterator[Chunk]:
    """Chunks with finite samples and with `flaws` set.

    A missing value repeats its channel's last one. At the very start it takes the first one that comes
    within `look_ahead` samples, else zero.
    """
    rest = iter(chunks)
    head: list[Chunk] = []
    for chunk in rest:
        head.append(chunk)
        if sum(map(len, head)) >= look_ahead or _present(chunk.samples).any(axis=1).all():
            break
    if not sum(map(len, head)):
        return
    early = join(head).samples[:, :look_ahead]
    present = _present(early)
    last = np.where(present.any(axis=1), early[np.arange(len(early)), present.argmax(axis=1)], 0.0)

    threshold = min(clip_at or np.inf, LARGEST_VALUE)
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


def _present(samples: Samples) -> np.typing.NDArray[np.bool_]:
    return np.abs(samples) < LARGEST_VALUE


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


def cut(
    chunks: Iterable[Chunk], *, size: int, hop: int, gap: float, pad: bool, counts: Counter[str]
) -> Iterator[list[Chunk]]:
    """For each chunk, the windows that it completes. Adds the gaps that it meets to `counts`.

    More than `gap` samples in a row that lack every channel drop their window. With `pad`, a recording too
    short for any window gives its longest unbroken run instead.
    """
    held: list[Chunk] = []
    longest: Chunk | None = None
    start, stop = 0, None
    is_short = pad

    def end_run() -> None:
        nonlocal longest
        if is_short and held and (longest is None or sum(map(len, held)) > len(longest)):
            longest = join(held)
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
            run = join(held)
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
    if window.flaws is None:
        return False
    present = np.flatnonzero(window.flaws[MISSING] < len(window.samples))
    return bool(np.diff(present, prepend=-1, append=len(window)).max() - 1 > gap)
