"""The method `lowpass:240`, which resamples a window to a lower rate."""

import re
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from mixres_shared.errors import MixresError
from mixres_shared.signal.interpolation import resample
from mixres_shared.signal.methods.method import Method
from mixres_shared.signal.quantisers.uniform import Bits
from mixres_shared.stream import Samples, Stream


@dataclass(frozen=True)
class Lowpass(Method):
    """An anti-aliased resampling to `rate` Hz or, for an image, to `rate` pixels on its longer side."""

    rate: float

    name = "lowpass"
    example = "lowpass:240"
    default_quantiser = Bits(8)

    @classmethod
    def parse(cls, size: str) -> Self | None:
        is_number = re.fullmatch(r"[0-9]{1,8}(\.[0-9]{1,6})?", size)
        return cls(float(size)) if is_number and float(size) > 0 else None

    def __str__(self) -> str:
        return f"lowpass:{np.format_float_positional(self.rate, trim='-')}"

    def halved(self) -> Self:
        return replace(self, rate=round(self.rate / 2, 6) or self.rate)

    def shape(self, stream: Stream) -> tuple[int, ...]:
        full = stream.rate_hz or max(stream.shape)
        if self.rate > full:
            unit = "Hz" if stream.rate_hz else "pixels a side"
            raise MixresError(f"the stream has only {full:g} {unit}")
        return tuple(max(1, round(size * self.rate / full)) for size in stream.shape)

    def reduce(self, samples: Samples, stream: Stream) -> Samples:
        return resample(samples, self.shape(stream))
