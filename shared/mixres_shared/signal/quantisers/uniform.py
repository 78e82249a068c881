"""Quantisers turn a window's values into integers. Those here round each value, and differ only in their steps."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixres_shared.errors import MixresError
from mixres_shared.signal.quantisers.cosine import Cosine
from mixres_shared.stream import Samples

_CODE_RANGE = 2.0**32 - 1
_SMALLEST_STEP = 2.0**-120
_DECIMAL_SCALES = np.sort([*10.0 ** np.arange(1, 10), 255, 65_535])
"""And those of pixels."""


class Quantised(NamedTuple):
    """One step and one offset a channel. `Resolution.decode` gives the values."""

    steps: NDArray[np.float64]
    offsets: NDArray[np.int64]
    codes: NDArray[np.int32]
    """All of the first channel's, then the next's."""


@dataclass(frozen=True)
class Step:
    """One fixed step in the signal's units, widened only where the codes would overflow 32 bits."""

    size: float

    def steps(self, values: Samples, span: Samples, peak: Samples) -> Samples:
        return np.maximum(self.size, np.maximum(span * 2.0**-31, peak * 2.0**-52))

    def __str__(self) -> str:
        return f"step{np.format_float_positional(self.size, trim='-')}"


@dataclass(frozen=True)
class Bits:
    """The smallest power of two that covers the channel's range in this window in 2**count − 1 steps.

    That needs no knowledge of units or levels, and an offset such as gravity costs no precision.
    """

    count: int

    def steps(self, values: Samples, span: Samples, peak: Samples) -> Samples:
        wanted = np.maximum(span / (2**self.count - 1), np.maximum(peak * 2.0**-32, _SMALLEST_STEP))
        steps: Samples = np.exp2(np.ceil(np.log2(wanted)))
        return steps

    def __str__(self) -> str:
        return f"bits{self.count}"


@dataclass(frozen=True)
class Exact:
    """The step that the source itself used, if that was a power of two or of ten, or a pixel's; otherwise 24 bits."""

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

    def __str__(self) -> str:
        return "exact"


Rounding = Step | Bits | Exact
Quantiser = Rounding | Cosine


def parse_quantiser(text: str) -> Quantiser:
    if text == "exact":
        return Exact()
    if (bits := re.fullmatch(r"bits([0-9]{1,2})", text)) and 1 <= int(bits[1]) <= 24:
        return Bits(int(bits[1]))
    step = re.fullmatch(r"step([0-9]*\.?[0-9]+(?:e[-+]?[0-9]{1,2})?)", text)
    if step and 1e-15 <= float(step[1]) <= 1e15:
        return Step(float(step[1]))
    if (spreads := re.fullmatch(r"dct([0-9]*\.?[0-9]+)", text)) and 0.001 <= float(spreads[1]) <= 100:
        return Cosine(float(spreads[1]))
    raise MixresError(
        f"unknown quantiser {text!r}: use bits1 to bits24, dct0.001 to dct100, a step such as step0.1, or exact"
    )


def quantise(values: Samples, channels: int, quantiser: Rounding) -> list[Quantised]:
    """Round some windows' finite values, [windows × channels, ...]. None moves by over half its channel's step."""
    values = values.reshape(len(values), -1)
    low, high = values.min(axis=1), values.max(axis=1)
    steps = quantiser.steps(values, high - low, np.maximum(high, -low))
    # Codes count up from zero, which compresses best, unless they need all 32 bits.
    offsets = np.maximum(np.rint(low / steps), np.rint(high / steps) - (2**31 - 1))
    levels = values / steps[:, None]
    np.rint(levels, out=levels)
    levels -= offsets[:, None]
    parts = (steps, offsets.astype(np.int64), levels.astype(np.int32))
    return list(map(Quantised, *(each.reshape(len(values) // channels, -1) for each in parts)))


def dequantise(quantised: Quantised) -> Samples:
    """[channels, values]"""
    steps, offsets, codes = quantised
    return (offsets[:, None] + codes.reshape(len(steps), -1)) * steps[:, None]
