"""`wavelet:db2/3`: the approximation after some levels of a discrete wavelet, in the signal's own units."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pywt

from mixres_shared.errors import MixresError
from mixres_shared.signal.interpolation import cell_counts, mirrored, spread_cells
from mixres_shared.signal.methods.method import Method
from mixres_shared.signal.quantisers.quantiser import Quantiser
from mixres_shared.signal.quantisers.uniform import Bits
from mixres_shared.stream import Samples, Stream

_FAMILY = frozenset(pywt.wavelist(kind="discrete"))


@dataclass(frozen=True)
class Wavelet(Method):
    """Ends are mirrored, and the filter's delay is taken out: value k describes the k-th run of 2**levels."""

    wavelet: str
    levels: int

    name = "wavelet"
    example = "wavelet:db2/3"

    @classmethod
    def parse(cls, size: str) -> Self | None:
        match = re.fullmatch(r"([a-z0-9.]+)(?:/([1-9][0-9]?))?", size or "db2")
        if not match or match[1] not in _FAMILY:
            return None
        return cls(match[1], int(match[2] or 2))

    def __str__(self) -> str:
        return f"wavelet:{self.wavelet}/{self.levels}"

    @property
    def default_quantiser(self) -> Quantiser:
        return Bits(3)

    def halved(self) -> Self:
        return replace(self, levels=self.levels + 1)

    def shape(self, stream: Stream) -> tuple[int, ...]:
        if 2**self.levels > max(stream.shape):
            most = max(stream.shape).bit_length() - 1
            raise MixresError(f"a window of {max(stream.shape)} samples has at most {most} levels")
        return cell_counts(stream.shape, 2**self.levels)

    def reduce(self, samples: Samples, stream: Stream) -> Samples:
        wavelet, gain, _ = self._filter
        for axis, count in enumerate(cell_counts(stream.shape, 2**self.levels), start=1):
            lines = self._extend(samples.swapaxes(axis, -1), -1)[0]
            # Their margins keep lines apart, so all can pass end to end through one call that skips the details.
            coarse = pywt.downcoef("a", lines.ravel(), wavelet, "periodization", self.levels)
            kept = coarse.reshape(*lines.shape[:-1], -1)[..., wavelet.dec_len : wavelet.dec_len + count]
            samples = kept.swapaxes(axis, -1) / gain
        return samples

    def separate(self, samples: Samples, stream: Stream) -> tuple[Samples, Samples]:
        """What the approximation holds of a window and what the details hold, both at the window's size."""
        wavelet = self._filter[0]
        approximation, residual = samples, np.zeros_like(samples)
        for axis, size in enumerate(stream.shape, start=1):
            coarse, margin = self._extend(approximation, axis)
            details = []
            for _ in range(self.levels):
                coarse, detail = pywt.dwt(coarse, wavelet, "periodization", axis)
                details.append(detail)
            fine = None
            for detail in reversed(details):
                coarse = pywt.idwt(coarse, None, wavelet, "periodization", axis)
                fine = pywt.idwt(fine, detail, wavelet, "periodization", axis)
            assert fine is not None
            approximation, residual = _part(coarse, axis, margin, size), residual + _part(fine, axis, margin, size)
        return approximation, residual

    def spread(self, values: Samples, stream: Stream) -> Samples:
        return spread_cells(values, stream.shape, 2**self.levels)

    def _extend(self, samples: Samples, axis: int) -> tuple[Samples, int]:
        """Mirror both ends, far enough to keep the transform's wrap-around out. Also gives the first margin."""
        wavelet, _, lag = self._filter
        size, width = samples.shape[axis], 2**self.levels
        margin, length = wavelet.dec_len * width + lag, (-(-size // width) + 2 * wavelet.dec_len) * width
        return samples.take(mirrored(size, -margin, length - margin), axis), margin

    @cached_property
    def _filter(self) -> tuple[pywt.Wavelet, float, int]:
        """The wavelet, its gain on a constant, and how many samples after its cell's centre a value lies."""
        wavelet = pywt.Wavelet(self.wavelet)
        taps = np.array(wavelet.dec_lo)
        lag = (len(taps) - 1) / 2 - np.arange(len(taps)) @ taps / taps.sum()
        return wavelet, taps.sum() ** self.levels, round(lag * (2**self.levels - 1))


def _part(values: Samples, axis: int, start: int, count: int) -> Samples:
    return values[(slice(None),) * axis + (slice(start, start + count),)]
