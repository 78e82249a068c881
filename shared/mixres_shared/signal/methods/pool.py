"""The method `pool:mean/8`, which keeps one statistic of each run of samples, or of each square of pixels."""

import re
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from mixres_shared.errors import MixresError
from mixres_shared.signal.interpolation import cell_counts, mirrored, spread_cells
from mixres_shared.signal.methods.method import Method
from mixres_shared.signal.quantisers.uniform import Bits
from mixres_shared.stream import Samples, Stream, View


@dataclass(frozen=True)
class Pool(Method):
    """The mean, max, rms or minmax of each cell of `width` samples.

    `minmax` keeps both extremes of a cell in the order in which they came, so that the result is still a waveform.
    """

    statistic: str
    width: int

    name = "pool"
    example = "pool:mean/8 (also max, rms, minmax)"
    default_quantiser = Bits(4)

    @classmethod
    def parse(cls, size: str) -> Self | None:
        match = re.fullmatch(r"(mean|max|rms|minmax)(?:/([1-9][0-9]{0,6}))?", size or "mean")
        return cls(match[1], int(match[2] or 8)) if match else None

    def __str__(self) -> str:
        return f"pool:{self.statistic}/{self.width}"

    def halved(self) -> Self:
        return replace(self, width=2 * self.width)

    @property
    def family(self) -> str:
        return f"pool:{self.statistic}"

    def shape(self, stream: Stream) -> tuple[int, ...]:
        if self.width > min(stream.shape):
            raise MixresError(f"a window has only {min(stream.shape)} samples to pool")
        *others, last = cell_counts(stream.shape, self.width)
        return (*others, 2 * last if self.statistic == "minmax" else last)

    def views(self, stream: Stream) -> tuple[View, ...]:
        return super().views(stream) if self.statistic == "mean" else ("waveform",)

    def reduce(self, samples: Samples, stream: Stream) -> Samples:
        cells = self._cells(samples, stream.shape)
        values: Samples
        if self.statistic == "mean":
            values = np.einsum("...i->...", cells) / cells.shape[-1]
        elif self.statistic == "rms":
            values = np.sqrt(np.einsum("...i,...i->...", cells, cells) / cells.shape[-1])
        elif self.statistic == "max":
            values = cells.max(axis=-1)
        else:
            low, high = cells.argmin(axis=-1), cells.argmax(axis=-1)
            in_order = np.stack([np.minimum(low, high), np.maximum(low, high)], axis=-1)
            values = np.take_along_axis(cells, in_order, axis=-1).reshape(*cells.shape[:-2], -1)
        return values

    def spread(self, values: Samples, stream: Stream) -> Samples:
        if self.statistic == "minmax":  # interpolating would blunt the peaks that it exists to keep
            return values
        return spread_cells(values, stream.shape, self.width)

    def _cells(self, samples: Samples, shape: tuple[int, ...]) -> Samples:
        """Reshape samples to [channels, *cell counts, samples of a cell], mirroring them to fill the last cell."""
        counts = cell_counts(shape, self.width)
        for axis, (size, count) in enumerate(zip(shape, counts, strict=True), start=1):
            if size != count * self.width:
                samples = samples.take(mirrored(size, 0, count * self.width), axis)
        if len(shape) == 2:
            samples = samples.reshape(-1, counts[0], self.width, counts[1], self.width).swapaxes(2, 3)
        return samples.reshape(len(samples), *counts, -1)
