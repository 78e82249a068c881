"""The quantisers that round a channel's cosine transform, and two that differ only in their steps: `dctS` and `prdP`.

A few coefficients hold most of a signal's variance. A click or a short call has no large coefficient and would vanish,
so values that come out far off are then corrected.
"""

import math
import re
from abc import abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from mixres_shared.signal.entropy import Integers, unzigzag, zigzag
from mixres_shared.signal.quantisers import cosine_packing
from mixres_shared.signal.quantisers.cosine_codes import Layout, Levels, codes_fit, scan_order
from mixres_shared.signal.quantisers.cosine_packing import STEPS_AN_OCTAVE, rungs_of, steps_at
from mixres_shared.signal.quantisers.quantiser import LARGEST_VALUE, RANGE_IN_DEVIATIONS, Floor, Quantised, Quantiser
from mixres_shared.stream import Samples

_CORRECTS_AT = 0.85
"""A value that comes out more than this many steps off gets a correction."""
_FINEST_STEP = 2.0**-24
"""The step is at least this share of the largest coefficient, so that codes fit 32 bits."""
_FINEST_MEAN_STEP = 2.0**-36
"""This share holds for the first coefficient instead, which has an offset's 64 bits."""
_SMALLEST_STEP, _LARGEST_STEP = 2.0**-140, 2.0**126
_ABOVE_FLOOR = 0.5
"""A frame counts as silent unless one of its values lies this many decibels above the floor."""
MOST_PERCENT = 90.0
_USUAL_ERRORS, _MOST_ERRORS = 3.5, 8
"""Under `prd`, a step is usually about so many times the error that is allowed, and never more than so many."""


class CosineQuantiser(Quantiser):
    """A quantiser that rounds each channel's cosine transform to multiples of one step.

    If the method has a floor, frames at the end of a window that lie on it are left out. A subclass supplies `syntax`,
    `parse`, `__str__`, `precision` and `steps`.
    """

    rounds_up_at: ClassVar[float] = 0.64
    """A coefficient rounds away from zero only past this fraction of a step, since smaller levels are cheaper."""
    unit: ClassVar[int] = 1
    """A summary stores this part of each step, which is a power of two, and its levels count in those units."""

    @abstractmethod
    def steps(self, coefficients: Samples, deviations: Samples, channels: Integers) -> Samples:
        """Choose a step that can be packed for each row of coefficients, given its deviation and its channel."""

    def weights(self, shape: tuple[int, ...]) -> Samples:
        """Return each coefficient's step as a whole number of units, in scan order."""
        return np.full(1, float(self.unit))

    def least_step(self, shape: tuple[int, ...]) -> float:
        return float(self.weights(shape).min())

    def steady_steps(self, wanted: Samples, coefficients: Samples, *, is_exact: bool = False) -> Samples:
        """Round steps down to one of two in each octave, so that they seldom change from one window to the next.

        With `is_exact`, which suits steps that are steady already, they go to any that can be packed.
        """
        rungs = _allowed(wanted, self.unit * _finest_steps(coefficients))
        return steps_at(rungs if is_exact else rungs - rungs % (STEPS_AN_OCTAVE // 2))

    def encode(self, values: Samples, channels: int, floor: Floor | None) -> list[Quantised]:
        frames = coded_frames(values, floor)
        steps, levels = np.empty(len(values)), Levels(frames, *np.zeros((2, len(values), values[0].size), np.int32))
        offsets = np.empty(len(values), np.int64)
        for count in set(frames.tolist()):
            rows, size = frames == count, math.prod(values.shape[1:-1]) * count
            rounded = self._round(values[rows, ..., :count], np.flatnonzero(rows) % channels)
            steps[rows], coefficients, levels.corrections[rows, :size] = rounded
            offsets[rows] = zigzag(coefficients[:, 0].astype(np.int64))
            levels.coefficients[rows, 1:size] = coefficients[:, 1:]
        codes, counts = levels.to_codes(Layout(channels, values.shape[1:], bool(floor)))
        by_window = (steps.reshape(-1, channels), offsets.reshape(-1, channels), np.split(codes, counts.cumsum()[:-1]))
        return list(map(Quantised, *by_window))

    def decode(self, window: Quantised, shape: tuple[int, ...], floor: Floor | None) -> Samples:
        steps, offsets, codes = window
        levels = Levels.from_codes(codes, np.array([len(codes)]), Layout(len(steps), shape, bool(floor)))
        values, coefficients = np.full((len(steps), *shape), -np.inf), levels.coefficients.astype(np.float64)
        coefficients[:, 0] = unzigzag(offsets)
        for count in set(levels.frames.tolist()):
            rows, kept, size = levels.frames == count, (*shape[:-1], count), math.prod(shape[:-1]) * count
            in_steps = _synthesise(coefficients[rows, :size], kept) + levels.corrections[rows, :size]
            values[rows, ..., :count] = (in_steps * steps[rows, None]).reshape(-1, *kept)
        return values.clip(floor(values) if floor else -LARGEST_VALUE, LARGEST_VALUE)

    def find_fault(
        self, windows: Quantised, code_counts: Integers, shape: tuple[int, ...], floor: Floor | None
    ) -> str | None:
        if not codes_fit(
            windows.codes, code_counts, Layout(len(windows.steps) // len(code_counts), shape, bool(floor))
        ):
            return "the number of codes does not fit the stream and the resolution"
        return "an offset is negative, which its quantiser does not allow" if windows.offsets.min() < 0 else None

    def pack(self, windows: Quantised, code_counts: Integers, shape: tuple[int, ...], floor: Floor | None) -> bytes:
        layout = Layout(len(windows.steps) // len(code_counts), shape, bool(floor))
        return cosine_packing.pack(windows, code_counts, layout)

    def unpack(
        self, packed: bytes, count: int, shape: tuple[int, ...], floor: Floor | None
    ) -> tuple[Quantised, Integers]:
        return cosine_packing.unpack(packed, count, Layout(shape[0], shape[1:], bool(floor)))

    def _round(self, values: Samples, channels: Integers) -> tuple[Samples, Samples, Samples]:
        """Return each row's unit, and in that unit its coefficients, slowest first, and its corrections."""
        shape, flat = values.shape[1:], values.reshape(len(values), -1)
        coefficients = transform(values).reshape(flat.shape)[:, scan_order(shape)]
        units, weights = self.steps(coefficients, flat.std(axis=1), channels)[:, None] / self.unit, self.weights(shape)
        rounded = weights * self._rounded(coefficients / (units * weights))
        errors = (flat / units - _synthesise(rounded, shape)) / self.unit
        return units[:, 0], rounded, np.where(np.abs(errors) > _CORRECTS_AT, self.unit * np.rint(errors), 0)

    def _rounded(self, exact: Samples) -> Samples:
        """Round coefficients that are given in steps. The first, which is the mean, goes to the nearest level."""
        rounded: Samples = np.trunc(exact + np.copysign(1 - self.rounds_up_at, exact))
        rounded[:, 0] = np.rint(exact[:, 0])
        return rounded


@dataclass(frozen=True)
class Cosine(CosineQuantiser):
    """Rounds with a step of up to `deviations` standard deviations of the channel, so it needs to know no units."""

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

    def steps(self, coefficients: Samples, deviations: Samples, channels: Integers) -> Samples:
        return self.steady_steps(self.deviations * deviations, coefficients)


@dataclass(frozen=True)
class ErrorLimit(CosineQuantiser):
    """Rounds as coarsely as it can while each channel's RMS error stays within `percent` of its standard deviation.

    Those who store ECGs call that ratio the normalised PRD, for percentage root-mean-square difference.
    """

    percent: float

    syntax = "prd0.1 to prd90"

    @classmethod
    def parse(cls, text: str) -> Self | None:
        match = re.fullmatch(r"prd([0-9]*\.?[0-9]+)%?", text)
        return cls(float(match[1])) if match and 0.1 <= float(match[1]) <= MOST_PERCENT else None

    def __str__(self) -> str:
        return f"prd{np.format_float_positional(self.percent, trim='-')}"

    def precision(self) -> float:
        return math.log2(RANGE_IN_DEVIATIONS / (_USUAL_ERRORS * self.percent / 100))

    def steps(self, coefficients: Samples, deviations: Samples, channels: Integers) -> Samples:
        """Bisect from a step that no coefficient can miss by too much. Corrections only lower the error."""
        error = self.percent / 100 * deviations
        finest = _finest_steps(coefficients)
        safe, widest = (_allowed(error * times, finest) for times in (1 / self.rounds_up_at, _MOST_ERRORS))
        while (safe < widest).any():
            tried = (safe + widest + 1) // 2
            exact = coefficients / (steps := steps_at(tried))[:, None]
            is_within = np.sqrt(np.square(exact - self._rounded(exact)).mean(axis=1)) * steps <= error
            safe, widest = np.where(is_within, tried, safe), np.where(is_within, widest, tried - 1)
        return steps_at(safe)


def coded_frames(values: Samples, floor: Floor | None) -> Integers:
    """Return how much of each row's last axis is coded, which is all but the frames at its end that are silent."""
    if not floor:
        return np.full(len(values), values.shape[-1])
    audible = (values - floor(values) > _ABOVE_FLOOR).any(axis=1)
    return np.asarray((audible * np.arange(1, values.shape[-1] + 1)).max(axis=1).clip(1))


def _finest_steps(coefficients: Samples) -> Samples:
    """Return the least step at which each row's levels fit their codes."""
    sizes = np.abs(coefficients)
    return np.asarray(np.maximum(_FINEST_STEP * sizes[:, 1:].max(axis=1, initial=0), _FINEST_MEAN_STEP * sizes[:, 0]))


def _allowed(steps: Samples, finest: Samples) -> Integers:
    """Return the rung of the largest step that is no larger than each of these, or than the `finest` if that is."""
    return rungs_of(np.maximum(steps, finest).clip(_SMALLEST_STEP, _LARGEST_STEP))


def _synthesise(coefficients: Samples, shape: tuple[int, ...]) -> Samples:
    """Turn coefficients in scan order, [channels, values], back into values in row-major order."""
    placed = np.empty(coefficients.shape)
    placed[:, scan_order(shape)] = coefficients
    return transform(placed.reshape(-1, *shape), inverse=True).reshape(coefficients.shape)


def transform(values: Samples, *, inverse: bool = False) -> Samples:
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
