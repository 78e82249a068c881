"""The quantiser `dctS`. It rounds a channel's cosine transform, where a few coefficients hold most of the variance.

A click or a short call has no large coefficient and would vanish, so values that come out far off are then corrected.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixres_shared.stream import Samples

_ROUNDS_UP_AT = 0.64
"""Past a half, as the smaller level is the cheaper one. That is the encoder's choice, like the step."""
_CORRECTS_AT = 0.85
_FINEST = 2.0**-24
"""Of the largest coefficient, so that codes fit 32 bits."""
_SMALLEST_STEP, _LARGEST_STEP = 2.0**-140, 2.0**126

Integers = NDArray[np.int64]


class Levels(NamedTuple):
    """Some channels, in steps. Each array has a row for each."""

    steps: Samples
    coefficients: Integers
    """From the slowest to the quickest."""
    corrections: Integers

    def values(self, shape: tuple[int, ...]) -> Samples:
        """[channels, *shape]"""
        levels = _waves(self.coefficients, shape) + self.corrections
        return (levels * self.steps[:, None]).reshape(-1, *shape)


@dataclass(frozen=True)
class Cosine:
    """A step of up to `deviations` standard deviations of the channel, which needs no knowledge of units."""

    deviations: float

    def levels(self, values: Samples) -> Levels:
        """Of [channels, ...]."""
        shape, flat = values.shape[1:], values.reshape(len(values), -1)
        coefficients = _transform(values).reshape(flat.shape)[:, _order(shape)]
        steps = np.maximum(self.deviations * flat.std(axis=1), _FINEST * np.abs(coefficients).max(axis=1))
        fractions, exponents = np.frexp(steps.clip(_SMALLEST_STEP, _LARGEST_STEP))
        steps = np.ldexp(np.floor(4 * fractions) / 4, exponents)  # two to an octave differ in one byte of a float64
        exact = coefficients / steps[:, None]
        rounded = (exact + np.copysign(1 - _ROUNDS_UP_AT, exact)).astype(np.int64)
        rounded[:, 0] = np.rint(exact[:, 0])
        errors = flat / steps[:, None] - _waves(rounded, shape)
        return Levels(steps, rounded, np.where(np.abs(errors) > _CORRECTS_AT, np.rint(errors), 0).astype(np.int64))

    def __str__(self) -> str:
        return f"dct{np.format_float_positional(self.deviations, trim='-')}"


def _waves(coefficients: Integers, shape: tuple[int, ...]) -> Samples:
    placed = np.empty(coefficients.shape)
    placed[:, _order(shape)] = coefficients
    return _transform(placed.reshape(-1, *shape), inverse=True).reshape(coefficients.shape)


def _transform(values: Samples, *, inverse: bool = False) -> Samples:
    """The orthonormal DCT-II along every axis but the first. A device does not install SciPy."""
    for axis in range(1, values.ndim):
        lines, size = values.swapaxes(axis, -1), values.shape[axis]
        if inverse:
            lines = size * np.fft.irfft(lines * _turns(size, inverse), 2 * size)[..., :size]
        else:
            lines = (np.fft.rfft(lines, 2 * size)[..., :size] * _turns(size, inverse)).real
        values = lines.swapaxes(axis, -1)
    return values


@lru_cache(maxsize=64)
def _turns(size: int, inverse: bool) -> NDArray[np.complex128]:
    turns = math.sqrt(2 / size) * np.exp((0.5j if inverse else -0.5j) * np.pi * np.arange(size) / size)
    turns[0] *= math.sqrt(2 if inverse else 0.5)
    return np.asarray(turns, np.complex128)


@lru_cache(maxsize=64)
def _order(shape: tuple[int, ...]) -> Integers:
    """By the sum of the indices, each over its axis's size; then row by row."""
    total = math.prod(shape)
    sums = sum(each * (total // size) for each, size in zip(np.indices(shape), shape, strict=True))
    return np.ravel(sums).argsort(kind="stable")
