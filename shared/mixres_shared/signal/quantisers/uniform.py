"""The uniform quantisers `stepS`, `bitsN` and `exact`. They round each value, and differ only in their steps."""

import math
import re
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mixres_shared.signal.quantisers.quantiser import LARGEST_VALUE, RANGE_IN_DEVIATIONS, Floor, Quantised, Quantiser
from mixres_shared.stream import Samples

_CODE_RANGE = 2.0**32 - 1
_SMALLEST_STEP = 2.0**-120
_DECIMAL_SCALES = np.sort([*10.0 ** np.arange(1, 10), 255, 65_535])
"""The numbers that a source may have divided its integers by: powers of ten, and the ranges of pixels."""


class Uniform(Quantiser):
    """A quantiser that rounds each value to a multiple of its channel's step: value = (offset + code) × step.

    A subclass supplies `syntax`, `parse`, `__str__`, `precision` and `steps`.
    """

    has_smooth_codes = True

    @abstractmethod
    def steps(self, values: Samples, span: Samples, peak: Samples) -> Samples:
        """Choose a positive step for each row of `values`, [rows, values], given its range and largest magnitude.

        A row's range must come to fewer than 2**32 steps, so that its codes fit 32 bits.
        """

    def encode(self, values: Samples, channels: int, floor: Floor | None) -> list[Quantised]:
        values = values.reshape(len(values), -1)
        low, high = values.min(axis=1), values.max(axis=1)
        steps = self.steps(values, high - low, np.maximum(high, -low))
        # Codes count up from zero, which compresses best, unless they need all 32 bits.
        offsets = np.maximum(np.rint(low / steps), np.rint(high / steps) - (2**31 - 1))
        levels = values / steps[:, None]
        np.rint(levels, out=levels)
        levels -= offsets[:, None]
        parts = (steps, offsets.astype(np.int64), levels.astype(np.int32))
        return list(map(Quantised, *(each.reshape(len(values) // channels, -1) for each in parts)))

    def decode(self, window: Quantised, shape: tuple[int, ...], floor: Floor | None) -> Samples:
        steps, offsets, codes = window
        return ((offsets[:, None] + codes.reshape(len(steps), -1)) * steps[:, None]).reshape(-1, *shape)

    def find_fault(
        self, windows: Quantised, code_counts: NDArray[np.int64], shape: tuple[int, ...], floor: Floor | None
    ) -> str | None:
        steps, offsets, codes = windows
        if (code_counts != len(steps) // len(code_counts) * math.prod(shape)).any():
            return "the number of codes does not fit the stream and the resolution"
        if (np.abs(offsets.astype(np.float64)).max() + 2.0**31) * max(1.0, steps.max() * 2.0**-64) >= 2.0**62:
            for extreme in (np.min, np.max):  # only then could a code take a value out of range
                levels = np.abs(offsets.astype(np.float64) + extreme(codes.reshape(len(steps), -1), axis=1))
                if not ((levels < 2.0**63) & (levels * steps < LARGEST_VALUE)).all():
                    return "a value is out of range"
        return None


@dataclass(frozen=True)
class Step(Uniform):
    """Rounds to one fixed step in the signal's units, which is widened only where codes would overflow 32 bits."""

    size: float

    syntax = "a step such as step0.1"

    @classmethod
    def parse(cls, text: str) -> Self | None:
        match = re.fullmatch(r"step([0-9]*\.?[0-9]+(?:e[-+]?[0-9]{1,2})?)", text)
        return cls(float(match[1])) if match and 1e-15 <= float(match[1]) <= 1e15 else None

    def steps(self, values: Samples, span: Samples, peak: Samples) -> Samples:
        return np.maximum(self.size, np.maximum(span * 2.0**-31, peak * 2.0**-52))

    def precision(self) -> float:
        return math.log2(RANGE_IN_DEVIATIONS / self.size)  # the signal's scale is unknown, so take a deviation of 1

    def __str__(self) -> str:
        return f"step{np.format_float_positional(self.size, trim='-')}"


@dataclass(frozen=True)
class Bits(Uniform):
    """Rounds to the smallest power of two that covers the channel's range in this window in 2**count − 1 steps.

    That needs no knowledge of units or levels, and an offset such as gravity costs no precision.
    """

    count: int

    syntax = "bits1 to bits24"

    @classmethod
    def parse(cls, text: str) -> Self | None:
        match = re.fullmatch(r"bits([0-9]{1,2})", text)
        return cls(int(match[1])) if match and 1 <= int(match[1]) <= 24 else None

    def steps(self, values: Samples, span: Samples, peak: Samples) -> Samples:
        wanted = np.maximum(span / (2**self.count - 1), np.maximum(peak * 2.0**-32, _SMALLEST_STEP))
        steps: Samples = np.exp2(np.ceil(np.log2(wanted)))
        return steps

    def precision(self) -> float:
        return self.count

    def __str__(self) -> str:
        return f"bits{self.count}"


@dataclass(frozen=True)
class Exact(Uniform):
    """Rounds to the step that the source itself used, so that nothing is lost.

    It finds steps that are powers of two or of ten, and those of pixels. Any other values are kept to 24 bits.
    """

    syntax = "exact"

    @classmethod
    def parse(cls, text: str) -> Self | None:
        return cls() if text == "exact" else None

    def steps(self, values: Samples, span: Samples, peak: Samples) -> Samples:
        # In units of 2**-62 of the peak, the lowest bit that any value sets is the source's binary step.
        unit = np.exp2(np.ceil(np.log2(np.maximum(peak, _SMALLEST_STEP))) - 62)
        bits = np.bitwise_or.reduce((values / unit[:, None]).astype(np.int64), axis=1)
        steps: Samples = np.where(bits == 0, 1.0, (bits & -bits) * unit)
        if len(rest := np.flatnonzero(span > steps * _CODE_RANGE)):
            steps[rest] = self._decimal_steps(values[rest], span[rest], peak[rest])
        return steps

    @staticmethod
    def _decimal_steps(values: Samples, span: Samples, peak: Samples) -> Samples:
        """Return each row's coarsest decimal step that loses nothing, or that of 24 bits if there is none."""

        def fit(tried: Samples, scales: Samples) -> Any:
            levels = np.rint(tried * scales)  # text is read as the quotient, and a summary decodes as the product
            return ((levels / scales == tried) | (levels * (1 / scales) == tried)).all(axis=-1)

        steps = Bits(24).steps(values, span, peak)
        # A few values rule out most scales, and nearly always leave the right one as the first.
        possible = fit(values[:, None, :4], _DECIMAL_SCALES[:, None]) & (span[:, None] * _DECIMAL_SCALES < _CODE_RANGE)
        while len(rows := np.flatnonzero(possible.any(axis=1))):
            first = possible[rows].argmax(axis=1)
            fits = fit(values[rows], _DECIMAL_SCALES[first, None])
            steps[rows[fits]] = 1 / _DECIMAL_SCALES[first[fits]]
            possible[rows, first] = possible[rows[fits]] = False
        return steps

    def precision(self) -> float:
        return math.inf

    def __str__(self) -> str:
        return "exact"
