"""The quantiser `dctS`. It rounds a channel's cosine transform, where a few coefficients hold most of the variance.

A click or a short call has no large coefficient and would vanish, so values that come out far off are then corrected.
Most levels are zero, so a code stands for a run of zeros and the level after it. That suits zstd, which spends at
least a bit on each symbol. docs/protocol.md has the layout of the codes.
"""

import math
import re
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray

from mixres_shared.signal.quantisers.quantiser import LARGEST_VALUE, RANGE_IN_DEVIATIONS, Floor, Quantised, Quantiser
from mixres_shared.stream import Samples

_ROUNDS_UP_AT = 0.64
"""A coefficient rounds away from zero only past this fraction of a step, since smaller levels are cheaper."""
_CORRECTS_AT = 0.85
"""A value that comes out more than this many steps off gets a correction."""
_FINEST_STEP = 2.0**-24
"""The step is at least this share of the largest coefficient, so that codes fit 32 bits."""
_SMALLEST_STEP, _LARGEST_STEP = 2.0**-140, 2.0**126
_RUN_LIMIT = 16
_NEXT_CHANNEL, _CORRECTIONS = 0, 1
_MARKS = np.array([[_NEXT_CHANNEL], [_CORRECTIONS]])
_ABOVE_FLOOR = 0.5
"""A frame counts as silent unless one of its values lies this many decibels above the floor."""

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Cosine(Quantiser):
    """Rounds with a step of up to `deviations` standard deviations of the channel, which needs no knowledge of units.

    If the method has a floor, frames at the end of a window that lie on it are left out.
    """

    deviations: float

    syntax = "dct0.001 to dct100"

    @classmethod
    def parse(cls, text: str) -> Self | None:
        match = re.fullmatch(r"dct([0-9]*\.?[0-9]+)", text)
        return cls(float(match[1])) if match and 0.001 <= float(match[1]) <= 100 else None

    def __str__(self) -> str:
        return f"dct{np.format_float_positional(self.deviations, trim='-')}"

    def precision(self) -> float:
        return math.log2(RANGE_IN_DEVIATIONS / self.deviations)

    def encode(self, values: Samples, channels: int, floor: Floor | None) -> list[Quantised]:
        frames = np.full(len(values), values.shape[-1])
        if floor:
            audible = (values - floor(values) > _ABOVE_FLOOR).any(axis=1)
            frames = (audible * np.arange(1, values.shape[-1] + 1)).max(axis=1).clip(1)
        steps, offsets = np.empty(len(values)), np.empty(len(values), np.int64)
        parts: list[list[Integers]] = [[] for _ in values]
        for count in set(frames.tolist()):
            rows = np.flatnonzero(frames == count)
            steps[rows], coefficients, corrections = self._round(values[rows, ..., :count])
            offsets[rows] = _zigzag(coefficients[:, 0])
            head = [_MARKS[_NEXT_CHANNEL], np.array([count + 1])] if floor else [_MARKS[_NEXT_CHANNEL]]
            coded = zip(rows.tolist(), _run_codes(coefficients[:, 1:]), _run_codes(corrections), strict=True)
            for row, waves, fixes in coded:
                parts[row] = [*head, waves, *((_MARKS[_CORRECTIONS], fixes) if len(fixes) else ())]
        windows = (slice(first, first + channels) for first in range(0, len(values), channels))
        return [
            Quantised(steps[own], offsets[own], np.concatenate([*chain(*parts[own])], dtype=np.int32)[1:])
            for own in windows
        ]

    def decode(self, window: Quantised, shape: tuple[int, ...], floor: Floor | None) -> Samples:
        steps, offsets, codes = window
        values = np.full((len(steps), *shape), -np.inf)
        coefficients, corrections = np.zeros((2, len(steps), math.prod(shape)), np.int64)
        coefficients[:, 0] = _unzigzag(offsets)
        edges = [-1, *np.flatnonzero(codes == _NEXT_CHANNEL).tolist(), len(codes)]
        frames = codes[np.add(edges[:-1], 1)] - 1 if floor else np.full(len(steps), shape[-1])
        for channel, (edge, end) in enumerate(pairwise(edges)):
            own = codes[edge + (2 if floor else 1) : end]
            mark = int(np.append(own, _CORRECTIONS).tolist().index(_CORRECTIONS))
            for levels, part in ((coefficients[channel, 1:], own[:mark]), (corrections[channel], own[mark + 1 :])):
                levels[np.cumsum(part % _RUN_LIMIT + 1) - 1] = _unzigzag(part // _RUN_LIMIT)
        for count in set(frames.tolist()):
            rows, kept, size = frames == count, (*shape[:-1], count), math.prod(shape[:-1]) * count
            in_steps = _synthesise(coefficients[rows, :size], kept) + corrections[rows, :size]
            values[rows, ..., :count] = (in_steps * steps[rows, None]).reshape(-1, *kept)
        return values.clip(floor(values) if floor else -LARGEST_VALUE, LARGEST_VALUE)

    def find_fault(
        self, windows: Quantised, code_counts: Integers, shape: tuple[int, ...], floor: Floor | None
    ) -> str | None:
        if not _codes_fit(windows.codes, code_counts, len(windows.steps) // len(code_counts), shape, floor):
            return "the number of codes does not fit the stream and the resolution"
        return "an offset is negative, which its quantiser does not allow" if windows.offsets.min() < 0 else None

    def _round(self, values: Samples) -> tuple[Samples, Integers, Integers]:
        """Return each channel's step, and in that step its coefficients, slowest first, and its corrections."""
        shape, flat = values.shape[1:], values.reshape(len(values), -1)
        coefficients = _transform(values).reshape(flat.shape)[:, _scan_order(shape)]
        steps = np.maximum(self.deviations * flat.std(axis=1), _FINEST_STEP * np.abs(coefficients).max(axis=1))
        fractions, exponents = np.frexp(steps.clip(_SMALLEST_STEP, _LARGEST_STEP))
        steps = np.ldexp(np.floor(4 * fractions) / 4, exponents)  # two steps to an octave, which compress well
        exact = coefficients / steps[:, None]
        rounded = (exact + np.copysign(1 - _ROUNDS_UP_AT, exact)).astype(np.int64)
        rounded[:, 0] = np.rint(exact[:, 0])
        errors = flat / steps[:, None] - _synthesise(rounded, shape)
        return steps, rounded, np.where(np.abs(errors) > _CORRECTS_AT, np.rint(errors), 0).astype(np.int64)


def _synthesise(coefficients: Integers, shape: tuple[int, ...]) -> Samples:
    """Turn coefficients in scan order, [channels, values], back into values in row-major order."""
    placed = np.empty(coefficients.shape)
    placed[:, _scan_order(shape)] = coefficients
    return _transform(placed.reshape(-1, *shape), inverse=True).reshape(coefficients.shape)


def _transform(values: Samples, *, inverse: bool = False) -> Samples:
    """Apply the orthonormal DCT-II along every axis but the first. It uses an FFT, since devices have no SciPy."""
    for axis in range(1, values.ndim):
        lines, size = values.swapaxes(axis, -1), values.shape[axis]
        if inverse:
            lines = size * np.fft.irfft(lines * _twiddles(size, inverse), 2 * size)[..., :size]
        else:
            lines = (np.fft.rfft(lines, 2 * size)[..., :size] * _twiddles(size, inverse)).real
        values = lines.swapaxes(axis, -1)
    return values


@lru_cache(maxsize=64)
def _twiddles(size: int, inverse: bool) -> NDArray[np.complex128]:
    """Return the factors that turn an FFT of twice the size into a DCT, or back."""
    twiddles = math.sqrt(2 / size) * np.exp((0.5j if inverse else -0.5j) * np.pi * np.arange(size) / size)
    twiddles[0] *= math.sqrt(2 if inverse else 0.5)
    return np.asarray(twiddles, np.complex128)


@lru_cache(maxsize=64)
def _scan_order(shape: tuple[int, ...]) -> Integers:
    """Return flat indices from the lowest frequency to the highest.

    They are sorted by the sum of the indices, each over its axis's size, and among equals in row-major order.
    """
    total = math.prod(shape)
    sums = sum(each * (total // size) for each, size in zip(np.indices(shape), shape, strict=True))
    return np.ravel(sums).argsort(kind="stable")


def _codes_fit(
    codes: NDArray[np.int32], lengths: Integers, channels: int, shape: tuple[int, ...], floor: Floor | None
) -> bool:
    """Return whether the codes of some windows, end to end, describe the right channels and stay inside them."""
    windows, is_edge = np.arange(len(lengths)).repeat(lengths), codes == _NEXT_CHANNEL
    if (codes < 0).any() or (np.bincount(windows[is_edge], minlength=len(lengths)) != channels - 1).any():
        return False
    owners, codes = (windows + is_edge.cumsum())[~is_edge], codes[~is_edge]
    room, is_mark = np.full(channels * len(lengths), math.prod(shape)), codes == _CORRECTIONS
    advances = np.where(is_mark, 0, codes % _RUN_LIMIT + 1)
    if floor:
        is_count = np.diff(owners, prepend=-1) > 0
        frames = codes[is_count] - 1
        if len(frames) < len(room) or not 1 <= frames.min() <= frames.max() <= shape[-1]:
            return False
        advances[is_count], room = 0, room // shape[-1] * frames
    marks = np.bincount(owners[is_mark], minlength=len(room))
    part = is_mark.cumsum() - (marks.cumsum() - marks)[owners]
    if marks.max() > 1:
        return False
    coefficients, corrections = np.bincount(2 * owners + part, advances, 2 * len(room)).reshape(-1, 2).T
    return bool((coefficients < room).all() and (corrections <= room).all())


def _run_codes(levels: Integers) -> list[Integers]:
    """Return each row's run-length codes. A long run is broken by codes of level 0, each standing for 16 zeros."""
    rows, places = np.nonzero(levels)
    if not len(rows):
        return [rows] * len(levels)
    runs = np.where(np.diff(rows, prepend=-1) > 0, places, np.diff(places, prepend=-1) - 1)
    ends = np.cumsum(np.append(0, runs // _RUN_LIMIT + 1))
    codes = np.full(ends[-1], _RUN_LIMIT - 1)
    codes[ends[1:] - 1] = _RUN_LIMIT * _zigzag(levels[rows, places]) + runs % _RUN_LIMIT
    return [codes[first:last] for first, last in pairwise(ends[rows.searchsorted(np.arange(len(levels) + 1))].tolist())]


def _zigzag(levels: Integers) -> Integers:
    """Number the levels 0, 1, −1, 2, −2 and so on from zero, since a negative integer would fill all its bytes."""
    return np.asarray(2 * np.abs(levels) - (levels > 0))


def _unzigzag(numbers: NDArray[np.integer]) -> Integers:
    """Return the levels that `_zigzag` gave these numbers."""
    return np.where(numbers % 2, numbers // 2 + 1, -(numbers // 2)).astype(np.int64)
